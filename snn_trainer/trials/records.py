"""Reading the arguments of ``Trials`` from an Awkward Array with one record a trial."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from .checks import is_awkward

if TYPE_CHECKING:
    import awkward


_FIELDS = {
    "inputs": ("inputs", "targets", "onsets", "lengths", "mask"),
    "spikes": ("spikes", "targets", "start", "stop", "onset"),
}
_SHARED = ("dt", "events", "classes", "info", "channel_info", "target_info")
_SETTINGS = {"inputs": (*_SHARED, "image_shape"), "spikes": (*_SHARED, "time_unit", "channels")}


def arguments_of(records: "awkward.Array", given: Mapping[str, object]) -> dict[str, Any]:
    """Keyword arguments for ``Trials`` or, if there is one named "spikes", for ``Trials.from_spike_times``."""
    if not is_awkward(records) or not records.fields or records.ndim != 1:
        found = records.type if is_awkward(records) else f"a {type(records).__name__}"
        raise InputError(f"from_awkward takes an Awkward Array with one record a trial, not {found}.")
    fields = records.fields
    kinds = [kind for kind in _FIELDS if kind in given] or [kind for kind in _FIELDS if kind in fields]
    if len(kinds) != 1:
        raise InputError(f"Name the field of the data with either spikes= or inputs=. The fields are {fields}.")
    names = _FIELDS[kinds[0]]
    settings = _SETTINGS[kinds[0]]
    for name in given:
        if name not in names + settings:
            raise InputError(f"With {kinds[0]}, from_awkward takes {', '.join(names[1:] + settings)}, not {name}.")
    # The two constructors spell this one differently because one takes steps and the other times.
    wanted, other = ("onsets", "onset") if kinds[0] == "inputs" else ("onset", "onsets")
    if other in fields and wanted not in fields and wanted not in given:
        unit = "steps" if wanted == "onsets" else "times"
        raise InputError(f'The field {other} would be ignored. If it holds {unit}, pass {wanted}="{other}".')

    def resolved(value: object) -> Any:
        if isinstance(value, str) and value not in fields:
            raise InputError(f"The records have no field {value!r}; they have {fields}.")
        return records[value] if isinstance(value, str) else value

    arguments = {name: resolved(given.get(name, name)) for name in names if name in given or name in fields}
    arguments |= {"dt": None} | {name: given[name] for name in settings if name in given}
    for table in ("events", "info"):
        if isinstance(arguments.get(table), Mapping):
            arguments[table] = {name: resolved(column) for name, column in arguments[table].items()}
    return arguments
