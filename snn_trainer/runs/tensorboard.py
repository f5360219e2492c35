"""Logging to TensorBoard."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import require


class TensorBoard:
    """A callback for ``fit`` that writes each epoch's row of the history as scalars. Needs the extra "tensorboard".

    Example:
        >>> import snn_trainer as st
        >>> log = st.TensorBoard("logs")  # For trainer.fit(10, callbacks=[log]), which calls it so:
        >>> log(None, {"epoch": 1, "train_loss": 0.5})
        >>> log.close()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._writer_class = require("tensorboardX", "tensorboard").SummaryWriter
        self._folder = os.fspath(folder)
        self._writer: Any = None

    def __call__(self, trainer: Any, row: Mapping[str, Any]) -> None:
        self._writer = self._writer or self._writer_class(self._folder)
        for name, values in row.items():
            for index, value in enumerate(np.atleast_1d(values)):
                if name != "epoch":
                    self._writer.add_scalar(f"{name}/{index}" if np.ndim(values) else name, value, row["epoch"])

    def close(self) -> None:
        """Write out what is queued. ``fit`` does this when it ends."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None
