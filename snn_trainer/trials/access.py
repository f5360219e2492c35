"""What the rest of the package needs of a ``Trials`` beyond its public face."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .augment import IMAGE_OPTIONS, Augment
from .augment import max_steps as max_steps
from .core import Trials, contents_of
from .fingerprint import fingerprint

if TYPE_CHECKING:
    from ..batch import Batch


def make_batch(
    trials: Trials,
    indices: ArrayLike,
    *,
    size: int,
    steps: int,
    compact: bool = False,
    dtype: DTypeLike = np.float32,
    augment: Augment | None = None,
    seed: Sequence[int] = (),
) -> "Batch":
    """The trials at ``indices`` as NumPy arrays, padded to ``size`` trials and exactly ``steps`` steps.

    Counts up to 255 come as uint8 or, if ``compact`` and sparse, as a ``SpikeList`` whose capacity is the same
    for every batch. A trial's augmentation depends only on ``seed`` and its index. Safe to call from several threads.
    """
    from . import batching  # Imports JAX, which converting and inspecting files can do without.

    data, rows = contents_of(trials)
    indices = np.asarray(indices, np.intp)
    form = batching.Form(int(size), int(steps), compact, dtype)
    if augment is None or augment == Augment():
        return batching.plain_batch(data, rows[indices], form)
    return batching.augmented_batch(data, rows[indices], form, augment, seed, indices)


def listed_a_step(trials: Trials) -> float:
    """The room that a compact batch has for each step of a trial, in spikes. Infinite unless the inputs are sparse."""
    sparse = contents_of(trials)[0].store.sparse
    return np.inf if sparse is None else sparse.capacity / trials.steps


def fingerprint_of(trials: Trials) -> dict[str, str]:
    """A short value for each field, equal for equal content however it is stored."""
    return fingerprint(*contents_of(trials))


def like_inputs(trials: Trials, per_trial: Sequence[np.ndarray]) -> Any:
    """One (T_i, F) array a trial, rearranged into the shape that the inputs came in."""
    data, rows = contents_of(trials)
    cut = [np.asarray(x)[:length] for x, length in zip(per_trial, trials.lengths, strict=True)]
    return data.layout(cut, rows, trials.steps)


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
