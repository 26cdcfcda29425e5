"""A list, or an array of numpy, pandas or torch, as plain numbers."""

import numbers
import sys
from typing import Any

import numpy as np

from ..base.errors import InputError, first_line


def real_numbers(values: Any) -> np.ndarray:
    """One axis, without the entries that are masked, None or pandas' NA."""
    try:
        array = np.squeeze(np.asanyarray(_without_library(values)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"A fit takes one list of numbers: {first_line(error)}") from error
    if array.ndim > 1 and array.shape.count(1) < array.ndim - 1:
        raise InputError(
            f"A fit takes one list of values, not an array of shape {array.shape}. "
            "For the spectrum of a matrix, use inspect."
        )
    array = array.compressed() if hasattr(array, "compressed") else np.asarray(array).ravel()
    if array.dtype == object:
        return _present(array)
    if array.dtype.kind not in "iuf":
        raise InputError(f"A fit takes real numbers, not {array.dtype}.")
    return array


def _without_library(values: Any) -> Any:
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        if tensor.is_quantized:
            return tensor.dequantize().numpy()
        # numpy has no bfloat16 or float8.
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(values, pandas.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if pandas and getattr(getattr(values, "dtype", None), "na_value", None) is pandas.NA:
        return values[~values.isna()].to_numpy()  # with its NA, it would give NaN
    return values


def _present(objects: np.ndarray) -> np.ndarray:
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    present = [item for item in objects if item is not None and item is not missing]
    for item in present:
        if isinstance(item, bool) or not isinstance(item, numbers.Real):
            raise InputError(f"A fit takes real numbers, not {type(item).__name__}.")
    try:
        return np.array(present, dtype=np.float64)
    except OverflowError as error:
        raise InputError("A value is too large for a float64.") from error
