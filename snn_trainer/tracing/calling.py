"""How a user's step is called: what its arguments are, the shape of its input, and which result is the output."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import brainunit as u
import jax
import numpy as np

from ..errors import InputError

_TIME = ("t", "time")
_INDEX = ("i", "index", "idx")
# Older BrainPy code takes bp.share first, and is still given it. BrainPy knows the first three names in any case.
_SHARED = ("tdi", "sh", "sha", "s", "share", "shared")


@dataclass(frozen=True)
class Calling:
    """The Trainer's ``output`` and ``input_unit``, and the data's step in ms and its channels, if known from the start.

    Attributes:
        simulated: for a simulation, which needs no output, the number of input channels.
        assigned: the paths of the states that are set from those channels, each with its number of them.
    """

    output: int | str | None = None
    input_unit: Any = None
    dt: float | None = None
    channels: int | None = None
    simulated: int | None = None
    assigned: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.output, bool) or not isinstance(self.output, int | str | None):
            raise InputError(
                f"output must be an index or a key of what update returns, or a state's path, not {self.output!r}."
            )
        if not isinstance(self.input_unit, u.Unit | None):
            raise InputError(f"input_unit must be a unit of brainunit's, such as u.mA, not {self.input_unit!r}.")


@dataclass(frozen=True)
class InputShape:
    """One trial's input as the network takes it: its values in ``shape``, perhaps with the first axis last."""

    shape: tuple[int, ...]
    channels_last: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), *self.shape)
        return x.transpose(0, 2, 3, 1) if self.channels_last else x


def input_shapes(channels: int, image: tuple[int, ...] | None) -> list[InputShape]:
    """Those that a network may mean. The first that its step accepts is the one."""
    images = [InputShape(image), InputShape(image, channels_last=True)] if image else []
    return [InputShape((channels,)), *images, *([InputShape(())] if channels == 1 else [])]


def roles(update: Callable[..., Any], has_input: bool = True) -> tuple[str, ...]:
    """What each argument of an unbound ``update`` stands for: "time", "index" or "input"."""
    _, *parameters = inspect.signature(update).parameters.values()
    parameters = [x for x in parameters if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
    has_input_second = len(parameters) > 1 and parameters[1].default is parameters[1].empty
    if parameters and parameters[0].name in (_SHARED if has_input_second else _SHARED[:3]):
        del parameters[0]
    found: list[str] = []
    for parameter in parameters:
        is_optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_POSITIONAL
        if is_optional and "input" in found:
            break
        is_index = (
            parameter.name in _INDEX and len(parameters) > 1 and (found or parameters[1].default is parameter.empty)
        )
        role = "time" if parameter.name in _TIME else "index" if is_index else "input"
        if role == "input" and not has_input:
            if is_optional:
                break
            raise InputError(f"The network's update takes an input, {parameter.name}. Give it, such as inputs=20.0.")
        if role in found:
            names = ", ".join(x.name for x in parameters)
            raise InputError(
                f"The network's update({names}) must take one step, from one input and perhaps the time t or the index "
                "i. Wrap its layers in a class whose update does so; targets belong in the Trainer's loss."
            )
        found.append(role)
    return tuple(found)


def chosen(result: object, output: int | str | None) -> Any:
    """The part of what ``update`` returned that is the output."""
    if isinstance(result, tuple) and hasattr(result, "_asdict") and isinstance(output, str):
        result = result._asdict()
    keys = (
        list(result) if isinstance(result, Mapping) else range(len(result)) if isinstance(result, tuple | list) else ()
    )
    if output is None and result is not None and not keys:
        return result
    if output in keys or (isinstance(keys, range) and isinstance(output, int) and -len(keys) <= output < 0):
        return result[output]  # type: ignore[index]
    returns = f"a {type(result).__name__} with {list(keys)}" if keys else "nothing" if result is None else "one array"
    asked = "so the Trainer must be told which is the output" if output is None else f"which has no {output!r}"
    example = f"output={keys[0]!r}, or a" if keys else "a"
    raise InputError(
        f"The network's update returns {returns}, {asked}. Give the Trainer {example} state's path, such as "
        'output="readout.V".'
    )


def plain(value: object) -> Any:
    """An array without its unit or its BrainPy wrapper."""
    value = u.get_mantissa(getattr(value, "value", value))
    return jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value
