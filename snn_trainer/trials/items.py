"""The items of PyTorch's and tonic's data sets, as arrays. Neither library is imported."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from .checks import as_array


def is_loader(data: object) -> bool:
    return hasattr(data, "collate_fn") and hasattr(data, "dataset")


def is_indexed(data: object) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def is_data_set(data: object) -> bool:
    return is_indexed(data) and not hasattr(data, "shape") and not isinstance(data, Sequence | Mapping)


def checked_item(item: object, what: str) -> Sequence[Any]:
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        came = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"{what} must be (inputs, target) or (inputs, target, onset), not {came}.")
    return item


def dense(value: Any) -> np.ndarray:
    array = as_array("A batch", value.to_dense() if getattr(value, "is_sparse", False) else value)
    if array.dtype.kind == "U":
        raise InputError("Batches of text labels would each be numbered differently. Give class numbers instead.")
    return array


def stacked(name: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := sorted({array.shape for array in arrays})) != 1:
        raise InputError(f"Still inputs need {name} of one shape, but those that came have {shapes[:3]}.")
    return np.stack(arrays)


def stacked_items(data: Any) -> tuple[np.ndarray, np.ndarray]:
    """All the inputs and all the targets of a data set or a loader, with the items first."""
    inputs: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    for item in data if is_loader(data) else (data[index] for index in range(len(data))):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError("from_static reads (input, target) pairs from a data set or loader, and these are not.")
        for found, values in zip((inputs, targets), item, strict=True):
            found.extend(dense(values) if is_loader(data) else [dense(values)])
    return stacked("inputs", inputs), stacked("targets", targets)
