"""Matching labels to outputs by name. Integers such as 0, 45 and 90 are names too."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import windows
from ..errors import InputError
from ..runs import RunFolder
from ..trials import Trials
from .recipe import Recipe, is_nir
from .rows import Rows

_FEW = 20  # Distinct labels that are classes however few trials there are.


def _new_names(sets: Sequence[Trials], window: str) -> tuple[str, ...] | None:
    """Names for the outputs of a new network: those of the first set, or else the labels that the sets have.

    None if the labels count from 0 without a gap, and so are the outputs' numbers.
    """
    first = sets[0]
    if not _has_numbers(first):
        return first.classes
    labels = np.concatenate([_scored(trials, window) for trials in sets if _has_numbers(trials)])
    found = np.unique(labels)
    # At a step, a negative label marks a gap, and the Trainer says how to mask it.
    if np.array_equal(found, np.arange(len(found))) or (first.per_step and found[0] < 0):
        return None
    if len(found) > max(_FEW, len(labels) / 2):
        raise InputError(
            f"Integer targets are classes, but these {len(labels):,} take {len(found):,} values from {found[0]} to "
            f"{found[-1]}. Save them as floats to regress."
        )
    return tuple(map(str, found.tolist()))


def output_names(sets: Sequence[Trials], recipe: Recipe, stored: Path | None = None) -> Sequence[str] | None:
    """What the outputs stand for. Those of the run being resumed in ``stored``, or of a trained network, stay."""
    if stored is not None and (stored / "config.json").exists():
        return RunFolder(stored).config().get("classes")
    if recipe.start_from is None:
        return _new_names(sets, recipe.window)
    return None if is_nir(recipe.start_from) else RunFolder(recipe.start_from).config().get("classes")


def for_run(trials: Trials, run: str | Path) -> Trials:
    """The trials with their labels numbered as the run's outputs are."""
    config = RunFolder(run).config()
    return with_classes(trials, config.get("classes"), config["trainer"]["window"])


def with_classes(trials: Trials, names: Sequence[str] | None, window: str) -> Trials:
    """The trials with each label as the number of the class that it names, if the classes have such names.

    Labels that are not all among the names stay the numbers of outputs, if they can be.
    """
    if names and trials.classes and trials.targets is not None and set(trials.classes) <= set(names):
        if trials.classes == tuple(names[: len(trials.classes)]):
            return trials
        numbers = np.array([names.index(name) for name in trials.classes]).take(trials.targets, mode="clip")
        return trials.replace(targets=np.where(trials.targets < 0, -1, numbers), classes=names)
    if not names or not _has_numbers(trials) or not all(name.removeprefix("-").isdecimal() for name in names):
        return trials
    values = np.array([int(name) for name in names])
    labels = _scored(trials, window)
    unknown = np.setdiff1d(labels, values)
    if len(unknown) == 0:
        order = values.argsort()
        numbers = order[values[order].searchsorted(np.asarray(trials.targets)).clip(max=len(values) - 1)]
        return trials.replace(targets=np.where(values[numbers] == trials.targets, numbers, -1), classes=names)
    if np.isin(labels, range(len(names))).all():
        return trials
    raise InputError(f"The label {unknown[0]} is not among the network's classes, which are {', '.join(names)}.")


def _has_numbers(trials: Trials) -> bool:
    """Whether the targets are integers without names, one an answer."""
    first = trials[0].targets
    if trials.classes is not None or first is None or first.dtype.kind != "i":
        return False
    return first[(0, 0) if trials.per_step else 0].size == 1


def _scored(trials: Trials, window: str) -> np.ndarray:
    if not trials.per_step:
        return np.asarray(trials.targets).ravel()
    return Rows.of(trials, windows.parse(window)).take(trials.targets)
