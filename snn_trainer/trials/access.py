"""What the rest of the package needs of a ``Trials`` beyond its public face."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..batch import Batch
from .augment import IMAGE_OPTIONS, Augment
from .augment import max_steps as max_steps
from .core import Trials, contents_of


def make_batch(trials: Trials, indices: Any, **options: Any) -> Batch:
    """The trials at ``indices``, padded to ``size`` trials and ``steps`` steps."""
    return trials._batch(indices, **options)


def fingerprint_of(trials: Trials) -> dict[str, str]:
    """A short value for each field, equal for equal content however it is stored."""
    return trials._fingerprint()


def like_inputs(trials: Trials, per_trial: Sequence[np.ndarray]) -> Any:
    """One (T_i, F) array a trial, rearranged into the shape that the inputs came in."""
    return trials._like_inputs(per_trial)


def augment_settings(augment: Augment | None) -> dict[str, Any] | None:
    """What a run's configuration records. Image options appear only if used, so that runs without them resume."""
    if augment is None:
        return None
    return {name: value for name, value in asdict(augment).items() if value or name not in IMAGE_OPTIONS}


def holds_counts(trials: Trials) -> bool:
    """Whether the inputs count spikes: binned from times, or whole numbers from 0 to 255 in any type."""
    return contents_of(trials)[0].store.spikes


def numbering_advice(trials: Trials) -> str | None:
    """What to tell a user whose integer labels are not 0, 1, 2, ... and so ask for outputs that nothing trains."""
    targets = trials.targets
    if targets is None or targets.dtype.kind != "i" or trials.classes is not None:
        return None
    if trials.per_step:
        inside = np.arange(trials.steps)[:, None] < trials.lengths
        targets = targets[inside if trials.mask is None else inside & trials.mask]
    found = np.unique(targets)
    if np.array_equal(found, np.arange(len(found))):
        return None
    listed = ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")
    problem = "which cannot be negative" if found[0] < 0 else f"so they need {found[-1] + 1} outputs"
    return (
        f"The labels are {listed}. Integer labels are the numbers of outputs, counted from 0, {problem}. "
        f"To number these {len(found)} classes from 0 and keep their names, give them as text: targets.astype(str)."
    )
