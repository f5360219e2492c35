"""Reading those settings of a recipe that come in several forms: as typed in the shell, or as Python's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..errors import InputError, one_of, positive, whole_number
from ..trials import Augment


def augment_of(text: str) -> Augment | None:
    """From "none", or from options such as "drop=0.2,stretch=0.8:1.25,flip_x"."""
    if text == "none":
        return None
    options: dict[str, Any] = {}
    usual = asdict(Augment())
    for word in text.split(","):
        name, _, value = (part.strip() for part in word.partition("="))
        one_of("Each option of --augment", name := name.replace("-", "_"), usual)
        try:
            if isinstance(usual[name], bool):
                options[name] = {"": True, "true": True, "false": False}[value.lower()]
            else:
                options[name] = tuple(map(float, value.split(":"))) if name == "stretch" else type(usual[name])(value)
        except (KeyError, ValueError):
            raise InputError(
                f"--augment takes options such as drop=0.2,shift=3,stretch=0.8:1.25,flip_x; or none. Not {word!r}."
            ) from None
    return Augment(**options)


def class_weight_of(text: str, classes: Sequence[str]) -> str | list[float] | None:
    """From "none", "balanced", weights in the classes' order, or "name=weight" for those whose weight is not 1."""
    if text in ("none", "balanced"):
        return None if text == "none" else text
    words = [word.rpartition("=") for word in text.split(",")]
    try:
        weights = [float(weight) for _, _, weight in words]
    except ValueError:
        raise InputError(f"--class-weight takes balanced, none, 1,3 or left=1,right=3; not {text!r}.") from None
    if not any(sign for _, sign, _ in words):
        return weights
    named = {name.strip(): weight for (name, _, _), weight in zip(words, weights, strict=True)}
    for name in named:
        one_of("Each class in --class-weight", name, classes)
    return [named.get(name, 1.0) for name in classes]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _time_constants(name: str, value: Any) -> tuple[float, float]:
    ends = [positive(_flag(name), end) for end in np.ravel(value).tolist()]
    if len(ends) not in (1, 2) or ends[0] > ends[-1]:
        raise InputError(f"{_flag(name)} is a time constant in ms, or the shortest and the longest, not {value}.")
    return ends[0], ends[-1]


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    return tuple(whole_number(_flag(name), size) for size in np.ravel(value).tolist())


def _pieces(name: str, value: Any) -> tuple[int, int, int]:
    given = [whole_number("--pieces, which counts steps,", x, least=0) for x in np.ravel(value).tolist()]
    if 1 <= len(given) <= 3:
        length, stride, warmup = given + [0, max(given[0] // 3, 1), given[0] // 6][len(given) :]
        if stride and warmup < length:
            return length, stride, warmup
    raise InputError(
        f"--pieces is a length in steps, then perhaps a stride above 0 and a shorter warm-up, not {value}."
    )


def _augment(name: str, value: Any) -> str:
    """The one way to write it, so that equal settings compare equal."""
    if not isinstance(value, str | Augment):
        raise InputError(f'augment must be st.Augment(...), or text such as "drop=0.2" or "none", not {value!r}.')
    augment = (augment_of(value.strip().lower()) if isinstance(value, str) else value) or Augment()
    options = {name: x for name, x in asdict(augment).items() if x != getattr(Augment(), name)}
    return ",".join(f"{name}={':'.join(map(str, np.ravel(x).tolist()))}" for name, x in options.items()) or "none"


def _class_weight(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{label}={weight}" for label, weight in value.items()) or "none"
    return ",".join(map(str, np.ravel(value).tolist()))


READERS: dict[str, Callable[[str, Any], Any]] = {
    "hidden": _sizes,
    "conv": _sizes,
    "kernel": lambda name, value: whole_number("--kernel", value),
    "for_nir": lambda name, value: "any" if value is True else value or None,
    "tau": _time_constants,
    "readout_tau": _time_constants,
    "pieces": _pieces,
    "latency": lambda name, value: whole_number("--latency, which counts steps,", value, least=0),
    "augment": _augment,
    "weight_decay": lambda name, value: positive(_flag(name), value, or_zero=True),
    "class_weight": _class_weight,
}
"""For each such setting, a function from its name and its value to the value that the recipe holds."""
