"""The loop of ``fit``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ..runs import History
from .callbacks import Callback
from .state import TrainingState

_IN_FLIGHT = 2  # Calls that the host runs ahead of the losses that it has read.


def fit(
    state: TrainingState,
    epochs: int,
    updates: Callable[[], Any],
    scores: Callable[[], dict[str, Any]],
    callbacks: Sequence[Callback],
) -> History:
    """Train until ``state`` has ``epochs`` epochs, or a callback has had enough.

    Args:
        updates: makes a generator that starts an update each time, until the epoch is over.
        scores: ends an epoch, and returns its row of the history.
    """
    with ExitStack() as stack:
        for callback in callbacks:
            stack.enter_context(callback.around(state))
        stack.callback(state.settle)
        first = state.place
        state.fit_began_at = state.started
        for callback in callbacks:
            callback.begin(state)
        while state.epochs.rows < epochs and not any(callback.is_done(state) for callback in callbacks):
            with closing(updates()) as epoch:
                if not _ran_to_its_end(state, epoch, callbacks):
                    break
            row = scores()
            state.end_epoch(row)
            for callback in callbacks:
                callback.after_epoch(state, {"epoch": state.epochs.rows, **row})
        state.settle()
        for callback in callbacks:
            callback.end(state)
    return state.history(*first)


def _ran_to_its_end(state: TrainingState, epoch: Iterator[None], callbacks: Sequence[Callback]) -> bool:
    for _ in epoch:
        state.settle(leave=_IN_FLIGHT * state.pending[-1].sharing)
        for callback in callbacks:
            callback.after_update(state)
        if state.signal:
            return False
    state.settle()
    return True
