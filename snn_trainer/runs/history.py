"""The numbers that a training produces."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class History(Mapping[str, np.ndarray]):
    """NumPy arrays by name: ``history.batch_loss`` is ``history["batch_loss"]``.

    For each update: ``batch_loss`` and ``grad_norm`` (before clipping), and every scalar given to ``st.watch``.
    For each epoch: ``train_loss``, ``val_loss``, ``train_<metric>``, ``val_<metric>``, ``lr``, ``epoch_end`` (updates
    so far), ``skipped_updates``, ``empty_windows``, and with a column a spiking layer ``rate_hz`` and ``silent_share``.
    NaN marks an entry that was not measured.

    Example:
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> history = st.History({"batch_loss": np.array([3.0, 2.0]), "train_loss": np.array([2.5])})
        >>> history.batch_loss
        array([3., 2.])
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __getattr__(self, name: str) -> np.ndarray:
        if name.startswith("_") or name not in self._arrays:
            raise AttributeError(f"The history has no {name!r}; it has {', '.join(vars(self).get('_arrays', ()))}.")
        return self._arrays[name]

    def __repr__(self) -> str:
        return f"History({len(self.batch_loss)} updates, {len(self.train_loss)} epochs: {', '.join(self)})"


class Table:
    """Named columns of floats that grow a row at a time, at 8 bytes an entry."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        arrays = {name: np.asarray(values, np.float64) for name, values in columns.items()}
        self._columns = {name: array("d", values.tobytes()) for name, values in arrays.items()}
        self._shapes = {name: values.shape[1:] for name, values in arrays.items()}
        self.rows = max(map(len, arrays.values()))

    def append(self, row: Mapping[str, Any]) -> None:
        for name in sorted(row.keys() - self._columns.keys()):
            self._shapes[name] = np.shape(row[name])
            self._columns[name] = array("d", [np.nan] * (self.rows * np.size(row[name])))
        for name, column in self._columns.items():
            value = row.get(name, np.nan)
            column.extend(np.broadcast_to(value, self._shapes[name]).flat if self._shapes[name] else [value])
        self.rows += 1

    def arrays(self, first: int = 0) -> dict[str, np.ndarray]:
        return {
            name: np.frombuffer(column).reshape(self.rows, *self._shapes[name])[first:].copy()
            for name, column in self._columns.items()
        }
