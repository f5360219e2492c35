"""The run or NIR file that a training starts from: what it holds, and which trials it has seen."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..runs import RunFolder
from ..trials import Trials
from ..trials.access import fingerprint_of, shared_trials, split_by_size
from .recipe import is_nir


def files_of(source: str | Path | None) -> list[Path]:
    """The NIR file, or the files that a run has or would take for its own."""
    if source is None:
        return []
    if is_nir(str(source)):
        return [Path(source)]
    run = RunFolder(source)
    return [*run.files(), run.best, run.last, run.previous, run.path / "history.npz", run.path / "decoded.png"]


def digest(values: Mapping[str, Any]) -> str:
    """Of some named arrays, texts or bytes."""
    summed = hashlib.sha256()
    for name in sorted(values):
        array = np.asarray(values[name])
        summed.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return summed.hexdigest()[:16]


def contents(source: str | None) -> str | None:
    """A digest of the network that ``--start-from`` would load now."""
    if source is None:
        return None
    if is_nir(source):
        return digest({"file": np.fromfile(source, np.uint8)})
    run = RunFolder(source)
    stored = json.loads((run.path / "config.json").read_bytes())  # As it was written, which no upgrade changes.
    described = json.dumps([stored["network"], stored.get("classes")], sort_keys=True)
    return digest(run.weights(best=True) | {"config.json": described})


def refuse_if_seen(source: str | None, held_out: Trials, whole: Trials) -> None:
    """Refuse to score trials that the run, or one that it started from, is known to have trained or validated on.

    ``held_out`` is all or a part of ``whole``.
    """
    if source is None:
        return
    own, of_whole = (fingerprint_of(trials)["inputs"] for trials in (held_out, whole))
    for run, config in _lineage(source):
        used = [config[part]["inputs"] for part in ("data", "validation") if isinstance(config[part], dict)]
        sets = _given_to(run, config, whole if config["notes"].get("inputs") == of_whole else None)
        if own in used or of_whole in used or any(shared_trials(held_out, seen) for seen in sets):
            raise InputError(
                f"{run} has already learned from trials that would be held out here, so their score would be too "
                "high. Start from a run of other trials, such as another session's, or leave out --start-from."
            )


def _lineage(source: str | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The run, the one that it started from, and so on, for as long as they are still the same networks."""
    visited = set()
    while source is not None and source not in visited and Path(source, "config.json").is_file():
        visited.add(source)
        config = RunFolder(source).config()
        notes = config.get("notes") or {}
        notes = notes if isinstance(notes.get("recipe"), dict) else {}  # Notes from Python may hold anything.
        yield Path(source), config | {"notes": notes}
        source = notes.get("recipe", {}).get("start_from")
        if source and RunFolder(source).last.exists() and notes.get("start") not in (None, contents(source)):
            return


def _given_to(run: Path, config: Mapping[str, Any], given: Trials | None) -> Iterator[Trials]:
    """The trials of the run's command, less its test share. Unless they are ``given``, they come from its file."""
    flags = config["notes"].get("flags", {})
    if (trials := given or _unchanged(flags.get("trials"), run)) is not None:
        if isinstance(share := flags.get("test"), float):
            by_class = "groups" not in flags or config["notes"].get("groups_by_class")
            split: Any = Trials.split if by_class else split_by_size
            trials = split(trials, share, seed=flags["seed"], groups=flags.get("groups"))[0]
        yield trials
    if (validation := _unchanged(flags.get("validation"), run)) is not None:
        yield validation


def _unchanged(file: object, run: Path) -> Trials | None:
    """The trials in a file that the run read, unless it is gone or has been written since."""
    if not (isinstance(file, str) and Path(file).is_file()):
        return None
    return Trials.load(file) if Path(file).stat().st_mtime <= (run / "config.json").stat().st_mtime else None
