"""What a run's stored files hold, and how those of earlier versions are brought up to date.

To store one more thing, raise ``FORMAT`` and add a step to each list of upgrades. The step gives an old file the value
that keeps the old behaviour. Reading takes a file through every step after its own format.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..errors import InputError, warn

FORMAT = 2

Json = dict[str, Any]

_MUST_MATCH = ("trainer", "network", "optimiser", "data", "validation")
_SCHEDULE_LENGTHS = ("optimiser.schedule.T_max", "optimiser.schedule.decay_steps")


def _config_2(config: Json) -> Json:
    added = {"rule": "bptt", "substeps": 1, "signs": None, "masks": None}
    return config | {"notes": {}, "trainer": added | config["trainer"]}


def _notes_2(notes: Json) -> Json:
    # Format 1 stepped a bounded parameter in its own unit, such as ms, and its optimiser's moments assume that.
    return notes | {"steps_in_ranges": False}


_CONFIG_UPGRADES = [_config_2]
_NOTES_UPGRADES = [_notes_2]


def current_config(file: object, config: Json) -> Json:
    """The contents of a ``config.json`` of any version so far, in the present format."""
    return _upgraded(file, config, _CONFIG_UPGRADES)


def current_notes(file: object, notes: Json) -> Json:
    """The notes of a checkpoint of any version so far, in the present format."""
    return _upgraded(file, notes, _NOTES_UPGRADES)


def _upgraded(file: object, stored: Json, upgrades: Sequence[Callable[[Json], Json]]) -> Json:
    version = stored["format"]
    if version > FORMAT:
        raise InputError(
            f"{file} was written by a later version of snn_trainer: it has format {version}, and this one reads up to "
            f"{FORMAT}. Upgrade snn_trainer."
        )
    for upgrade in upgrades[version - 1 :]:
        stored = upgrade(stored)
    return stored | {"format": FORMAT}


def check_resumable(saved: Json, now: Json, folder: object) -> None:
    """Raise, naming each difference, unless the two configurations describe the same training."""
    found = [row for group in _MUST_MATCH for row in _differences(group, saved[group], now[group])]
    found = [row for row in found if row[:2] != ("network.rewritten", None)]  # Format 1 does not say.
    if now["epochs"] != saved["epochs"]:
        for name, old, new in [row for row in found if row[0] in _SCHEDULE_LENGTHS]:
            found.remove((name, old, new))
            verb = "stretched" if new > old else "shortened"
            warn(f"The run now has {now['epochs']} epochs, not {saved['epochs']}, so its schedule is {verb} to match.")
    if found:
        lines = "".join(f"\n  {name}: was {_brief(old)}, is now {_brief(new)}" for name, old, new in found[:8])
        raise InputError(f"{folder} cannot be resumed with other data or settings:{lines}")


def _differences(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        # A digest of trials may cover more fields than the version that stored it knew.
        for key in old if name in ("data", "validation") else old | new:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif repr(old) != repr(new) and old != new:  # By its text, NaN equals itself.
        yield name, old, new


def _brief(value: Any) -> str:
    return re.sub(r"^(.{60}).+", r"\1...", str(value))
