"""What the rest of the package needs of a ``Trials`` beyond its public face."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..batch import Batch
from .augment import Augment
from .core import Trials


def make_batch(trials: Trials, indices: Any, **options: Any) -> Batch:
    """The trials at ``indices``, padded to ``size`` trials and ``steps`` steps."""
    return trials._batch(indices, **options)


def fingerprint_of(trials: Trials) -> dict[str, str]:
    """A short value for each field, equal for equal content however it is stored."""
    return trials._fingerprint()


def like_inputs(trials: Trials, per_trial: Sequence[np.ndarray]) -> Any:
    """One (T_i, F) array a trial, rearranged into the shape that the inputs came in."""
    return trials._like_inputs(per_trial)


def max_steps(augment: Augment | None, steps: int) -> int:
    """The longest that a trial of ``steps`` steps can become."""
    return steps if augment is None else augment._max_steps(steps)


def augment_settings(augment: Augment | None) -> dict[str, Any] | None:
    """What a run's configuration records."""
    return augment and dict(vars(augment))
