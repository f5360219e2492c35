"""Whatever may stand for trials: ``Trials``, a data set, a loader, or a callable that yields batches."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike

from ..errors import InputError
from .core import Trials
from .loaders import as_source

Source = Trials | Callable[..., Iterable[Any]]


def checked_source(name: str, source: object, required: bool = False) -> Any:
    if isinstance(source, Iterator):
        raise InputError(
            f"{name} is a generator, which would be spent after one epoch. Pass a callable that makes a new one: "
            "make_batches, not make_batches()."
        )
    if not isinstance(source, Trials) and not callable(as_source(source)) and (required or source is not None):
        advice = " Wrap (T, N, F) inputs: st.Trials(X)." if hasattr(source, "shape") else ""
        raise InputError(
            f"{name} must be st.Trials, a PyTorch or tonic data set or loader, or a callable that yields "
            f"(X, Y, onset) batches, not a {type(source).__name__}.{advice}"
        )
    return source


def gathered(source: object, *, dt: float | None = None) -> Trials:
    """All of a source's trials: a data set's in its own order, and others in the order in which they come.

    Args:
        dt: the step in ms at which raw events are binned.
    """
    if isinstance(source, Trials):
        return source
    source = as_source(checked_source("The data", source, required=True), dt=dt, seed=None)
    return Trials.concat(list(batches_of(source, epoch=0)))


def batches_of(
    source: Callable[..., Iterable[Any]], epoch: int, check: Callable[[Trials], None] | None = None
) -> Iterator[Trials]:
    """One epoch of a callable. A refusal, by ``check`` too, names the batch."""
    try:
        takes_epoch = "epoch" in inspect.signature(source).parameters
    except ValueError:  # A built-in without a signature.
        takes_epoch = False
    items = source(epoch=epoch) if takes_epoch else source()
    if not isinstance(items, Iterable) or (isinstance(items, tuple) and items and hasattr(items[0], "shape")):
        raise InputError("The data callable must yield its (X, Y, onset) batches, or return a list of them.")
    position = -1
    for position, item in enumerate(items):
        try:
            trials = _as_trials(item)
            if check is not None:
                check(trials)
        except InputError as error:
            raise InputError(f"Batch {position} of epoch {epoch + 1}: {error}") from None
        yield trials
    if position < 0:
        raise InputError(
            f"The data callable gave no batches in epoch {epoch + 1}. If it returns one generator each time, that "
            "is spent: pass a callable that makes a new one."
        )


def from_arrays(inputs: ArrayLike, targets: ArrayLike, onsets: ArrayLike | None = None) -> Trials:
    """A batch from a caller who has no ``batch_first`` to pass."""
    try:
        return Trials(inputs, targets, onsets=onsets)
    except InputError as error:
        advice = "use X.swapaxes(0, 1), or train on st.Trials(X, Y, batch_first=True)"
        raise InputError(str(error).replace("pass batch_first=True", advice)) from None


def _as_trials(item: object) -> Trials:
    if isinstance(item, Trials):
        return item
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        came = f"{len(item)} items" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"A batch must be (X, Y, onset), (X, Y) or st.Trials, not {came}.")
    return from_arrays(*item)
