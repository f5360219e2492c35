"""When the loop of ``fit`` calls a callback."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..state import TrainingState


class Callback:
    def around(self, state: TrainingState) -> AbstractContextManager[None]:
        """Entered before anything else, and left however the fit ends."""
        return nullcontext()

    def begin(self, state: TrainingState) -> None:
        """The state is now the one that training goes on from, a resumed run's included."""

    def after_update(self, state: TrainingState) -> None:
        """An update has been started. The state lags a few behind, until ``state.drain_reports()``."""

    def after_epoch(self, state: TrainingState, row: dict[str, Any]) -> None:
        """``row`` holds the epoch's number and its entries in the history."""

    def is_done(self, state: TrainingState) -> bool:
        """Whether to start no further epoch."""
        return False

    def end(self, state: TrainingState) -> None:
        """The last epoch is over, or a signal has stopped the training."""
