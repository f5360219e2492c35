"""What the rest of the package needs of a ``Trials`` beyond its public face."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .augment import Augment
from .augment import max_steps as max_steps
from .core import Trials, contents_of
from .fingerprint import fingerprint
from .origins import overlaps

if TYPE_CHECKING:
    from ..batch import Batch

_DISTINCTIVE = 8  # Trials with fewer inputs that are not zero may be alike by chance.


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
    for every batch. Still inputs come as ``StillInputs``. A trial's augmentation depends only on ``seed`` and its
    index. Safe to call from several threads.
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


def shared_trials(trials: Trials, others: Trials) -> bool:
    """Whether the two sets have a trial, or a step of a recording, in common."""
    own, theirs = (data.origins[rows] for data, rows in map(contents_of, (trials, others)))
    alike = np.flatnonzero(overlaps(own, theirs)).tolist()
    return any(np.count_nonzero(trials[n].inputs) >= _DISTINCTIVE for n in alike)


def like_inputs(trials: Trials, per_trial: Sequence[np.ndarray]) -> Any:
    """One (T_i, F) array a trial, rearranged into the shape that the inputs came in."""
    data, rows = contents_of(trials)
    cut = [np.asarray(x)[:length] for x, length in zip(per_trial, trials.lengths, strict=True)]
    return data.layout(cut, rows, trials.steps)


def split_by_size(trials: Trials, fraction: float, seed: int, groups: str) -> tuple[Trials, Trials]:
    """Hold out groups without regard to their classes, as was done for runs that may still be resumed."""
    numbered = trials.replace(targets=None, info=trials.info | {"row number": np.arange(len(trials))})
    rest, held = (trials[part.info["row number"]] for part in numbered.split(fraction, seed=seed, groups=groups))
    return rest, held


def frames_of(trials: Trials, index: int) -> np.ndarray:
    """One trial's (length, F) inputs, without the copy that ``inputs`` makes. They must not be written to."""
    data, rows = contents_of(trials)
    return data.store.frames(int(rows[index]))


def holds_counts(trials: Trials) -> bool:
    """Whether the inputs count spikes: binned from times, or whole numbers from 0 to 255 in any type."""
    return contents_of(trials)[0].store.spikes
