"""What is known of each trial or channel beside its inputs: named columns of numbers or text."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, whole_number
from .checks import as_array, as_text, as_vector

Columns = dict[str, np.ndarray]
ImageShape = tuple[int, int, int]


def checked_columns(argument: str, table: Mapping[str, ArrayLike] | None, size: int, each: str) -> Columns:
    """A copy of a mapping or a data frame that has a value for ``each`` of ``size`` trials or channels."""
    if table is None:
        return {}
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        raise InputError(
            f'{argument} must map names to columns, as in {{"name": values}}, not be a {type(table).__name__}.'
        )
    columns = {}
    for name in table if isinstance(table, Mapping) else table.columns:
        if not isinstance(name, str) or name in ("", "."):
            raise InputError(f"The name of a column of {argument} must be text, not {name!r}.")
        label = f"{argument}[{name!r}]"
        column = as_vector(_numbers_or_text(label, table[name]), size)
        if column.shape[:1] != (size,):
            hint = f" To give all the same, pass [value] * {size}." if column.size == 1 else ""
            raise InputError(f"{label} must have one value a {each}, shape ({size},), not {column.shape}.{hint}")
        columns[name] = column.copy()
    return columns


def _numbers_or_text(label: str, values: ArrayLike) -> np.ndarray:
    array = as_array(label, values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        array = np.array(values, object)  # NumPy has made text of any NaN among the words.
    if array.dtype == object:
        present = np.array([not _is_missing(value) for value in array.flat], bool).reshape(array.shape)
        if all(isinstance(value, Real | np.bool_) for value in array[present]):
            return np.array(np.where(present, array, np.nan).tolist())
        if any(np.ndim(value) for value in array[present]):
            raise InputError(f"{label} holds lists of unequal length. A column holds numbers or text.")
        return np.where(present, array, "").astype(str)
    if array.dtype.kind in "USTMm":
        return as_text(array)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{label} must hold real numbers or text, not values of type {array.dtype}.")
    return array


def _is_missing(value: object) -> bool:
    """Whether this is None, NaN, or one of pandas' NA and NaT."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def checked_image_shape(shape: ArrayLike | None, channels: int) -> ImageShape | None:
    if shape is None:
        return None
    sizes = as_array("image_shape", shape).ravel().tolist()
    if len(sizes) != 3:
        raise InputError(f"image_shape must be (channels, height, width), such as (2, 34, 34), not {shape!r}.")
    planes, height, width = (whole_number("Each size of image_shape", size) for size in sizes)
    if planes * height * width != channels:
        raise InputError(
            f"image_shape={(planes, height, width)} has {planes * height * width} values, "
            f"but the inputs have {channels} channels."
        )
    return planes, height, width
