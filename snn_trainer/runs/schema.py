"""What a run's stored files hold, and how those of earlier versions are brought up to date.

To store one more thing, raise ``FORMAT`` and add a step to each list of upgrades. The step gives an old file the value
that keeps the old behaviour. Reading takes a file through every step after its own format.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, inform

FORMAT = 3

Json = dict[str, Any]

_MUST_MATCH = ("trainer", "network", "optimiser", "data", "validation")
_SCHEDULE_LENGTHS = ("optimiser.schedule.T_max", "optimiser.schedule.decay_steps")

# What a network's description holds that does not shape its answers, or that a checkpoint's variables replace.
_NOT_SHAPING = re.compile(
    r"\.(seed|calibrate|dtype|groups|rewritten|frozen|trained|noise|rate|excitatory|surrogate|custom|(recurrent_)?mask|initial)\b"
)


def _config_2(config: Json) -> Json:
    added = {"rule": "bptt", "substeps": 1, "signs": None, "masks": None}
    return config | {"notes": {}, "trainer": added | config["trainer"]}


def _config_3(config: Json) -> Json:
    """Format 2 left out each setting that format 1 lacked, unless it differed from its default."""
    network: Json = {name: value for name, value in config["network"].items() if name != "substeps"}
    if "class" not in network:
        network = {"input_scaling": False, "output_scaling": False, "rewritten": [], **network}
        for group in network.keys() & {"layers", "populations"}:
            network[group] = [_neurons_3(own) if "cell" in own else own for own in network[group]]
    network["identity"] = None
    if "projections" in network:
        network["projections"] = [{"groups": 1} | own for own in network["projections"]]
    augment = config["trainer"]["augment"]
    augment = augment and {"image_shift": 0, "flip_x": False, "flip_y": False} | augment
    return config | {"network": network, "trainer": config["trainer"] | {"augment": augment}}


def _neurons_3(neurons: Json) -> Json:
    added = {"noise": 0.0, "biases": neurons["size"][0] if isinstance(neurons["size"], list) else neurons["size"]}
    if "kind" in neurons:
        added |= {"bits": None, "delay": 0.0}
    if neurons.get("recurrent"):
        added |= {"recurrent_bits": neurons.get("bits"), "recurrent_delay": 0.0}
    return added | neurons


def _notes_2(notes: Json) -> Json:
    # Format 1 stepped a bounded parameter in its own unit, such as ms, and its optimiser's moments assume that.
    return notes | {"steps_in_ranges": False}


def _notes_3(notes: Json) -> Json:
    renamed = {"streak": "consecutive_skips", "culprit": "first_nonfinite"}
    return {renamed.get(name, name): value for name, value in notes.items()}


_CONFIG_UPGRADES = [_config_2, _config_3]
_NOTES_UPGRADES = [_notes_2, _notes_3]


def current_config(file: object, config: Json) -> Json:
    """The contents of a ``config.json`` of any version so far, in the present format."""
    return _upgraded(file, config, _CONFIG_UPGRADES)


def current_study(file: object, study: Json, now: Json | None = None) -> Json:
    """The same for a ``study.json``, which begins with format 2 and describes a Trainer only if it is the user's.

    What format 2 did not record cannot be compared, and is taken from ``now``, the study that is to continue it.
    """
    upgraded = _upgraded(file, {"format": 2} | study, _CONFIG_UPGRADES if "network" in study else [])
    upgraded |= {} if "format" in study else _study_3(study, now or {})
    if "drop_spikes" in upgraded:  # Its defaults did not yet follow the training part, and stay as they were.
        upgraded = current_recipe(upgraded) | {"suits_data": False}
    old, new = upgraded.get("network", {}), (now or {}).get("network", {})
    if (
        "identity" in old
        and "identity" in new
        and not _own_differences(old["identity"], new["identity"], "training_step")
    ):
        upgraded["network"] = old | {"identity": new["identity"]}
    return upgraded


def _study_3(study: Json, now: Json) -> Json:
    # Format 2 took each label for the number of an output.
    added = {"labels_are_names": False} | {name: now[name] for name in ("division", "start") if name in now}
    old, new = study.get("network", {}), now.get("network", {})
    # Of any network but a plain Stack or Network, it gave only these two.
    if old.keys() == {"class", "dt"} and all(new.get(name, value) == value for name, value in old.items()):
        added["network"] = new
    return added


def current_recipe(recipe: Json) -> Json:
    """The recipe in a run's notes or in a study, with the settings that earlier versions lacked."""
    if "drop_spikes" not in recipe:
        return recipe
    augment = f"drop={recipe['drop_spikes']}" if recipe["drop_spikes"] else "none"
    added = {"augment": augment, "weight_decay": 0.0, "class_weight": "none", "latency": 0}
    added |= {"conv": [], "kernel": 3, "downsample": "max", "norm": "none", "for_nir": None}
    return {name: value for name, value in recipe.items() if name != "drop_spikes"} | added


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
    plain = [config | {"network": config["network"] | {"identity": None}} for config in (saved, now)]
    found = [row for group in _MUST_MATCH for row in _differences(group, plain[0][group], plain[1][group])]
    # Format 1 does not say what a subclass rewrote. Format 2 gives only the class of a Network with signs or masks.
    found = [row for row in found if row[:2] != ("network.rewritten", [])]
    # Format 2 holds a convolution's groups in its mask alone, which the checkpoint restores.
    found = [row for row in found if not (re.fullmatch(r"network\.projections\.\d+\.groups", row[0]) and row[1] == 1)]
    if (
        saved["network"].keys() == {"class", "dt", "identity"}
        and saved["network"]["identity"] is None
        and "class" not in now["network"]
    ):
        found = [row for row in found if not row[0].startswith("network.")]
    found += _own_differences(saved["network"]["identity"], now["network"]["identity"], "training_step")
    if now["epochs"] != saved["epochs"]:
        for name, old, new in [row for row in found if row[0] in _SCHEDULE_LENGTHS]:
            found.remove((name, old, new))
            verb = "stretched" if new > old else "shortened"
            inform(
                f"The run now has {now['epochs']} epochs, not {saved['epochs']}, so its schedule is {verb} to match."
            )
    if found:
        raise InputError(f"{folder} cannot be resumed with other data or settings:{_listed(found)}")


def check_same_network(trained: Json, now: Json, folder: object) -> None:
    """Raise, naming each difference, unless the same variables would give the same answers in both networks."""
    found = _own_differences(trained["identity"], now["identity"], "step")
    if "class" not in trained and "class" not in now:
        old, new = (_shaping(network, now["identity"]["cell_parameters"]) for network in (trained, now))
        found += [(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]
    if found:
        raise InputError(
            f"{folder} trained another network than this one, so nothing was loaded:{_listed(found)}\n"
            "To load its variables into this one all the same, pass strict=False."
        )


def shape_of(network: Json) -> str:
    """Equal for two descriptions of one network, unless an edit between them has changed its answers."""
    own = network["identity"]
    return json.dumps([_shaping(network, own["cell_parameters"]), own["step"]], sort_keys=True)


def as_stored(config: Json) -> Json:
    """As it would come back from a file."""
    return json.loads(json.dumps(config, default=lambda value: np.asarray(value).tolist()))


def _shaping(network: Json, cell_parameters: list[str]) -> Json:
    """A description's entries that shape the network's answers, by their dotted names."""
    entries = _flattened("network", network | {"identity": None})
    return {
        name: value
        for name, value in entries
        if not _NOT_SHAPING.search(name) and name.partition(".cell.")[2].partition(".")[0] not in cell_parameters
    }


def _flattened(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        yield from _flattened(name, {i: item for i, item in enumerate(value) if item.get("kind") != "Dropout"})
    else:
        yield name, value


def _own_differences(old: Json | None, new: Json, step: str) -> list[tuple[str, Any, Any]]:
    """Those of a user's own code. Its traced step decides; across versions, which trace otherwise, its numbers do."""
    if old is None:
        return []
    numbers = [(f"net.{path}", x, new["numbers"].get(path, x)) for path, x in old["numbers"].items()]
    numbers = [row for row in numbers if row[1] != row[2]]
    if old["versions"] != new["versions"] or None in (old[step], new[step]):
        return numbers
    if old[step] == new[step]:
        return []
    return numbers or [("the checksum of its step's code and constants", old[step], new[step])]


def _listed(found: list[tuple[str, Any, Any]]) -> str:
    return "".join(f"\n  {name}: was {_brief(old)}, is now {_brief(new)}" for name, old, new in found[:8])


def _differences(name: str, old: object, new: object) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        # A digest of trials may cover more fields than the version that stored it knew.
        for key in old if name in ("data", "validation") else old | new:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif repr(old) != repr(new) and old != new:  # By its text, NaN equals itself.
        yield name, old, new


def _brief(value: object) -> str:
    return re.sub(r"^(.{60}).+", r"\1...", str(value))
