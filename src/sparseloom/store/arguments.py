"""Users' ids and values, checked and converted to what the kernels take."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids
from sparseloom.errors import InputError


def as_ids(ids: Any) -> Ids:
    """Any array or nested list of integers as uint64, of the same shape. int64 -1 is uint64 2**64 - 1."""
    array = as_array(ids, "ids")
    if array.dtype.kind not in "iu" and (array.dtype == object or not hasattr(ids, "dtype")):
        # NumPy makes floats of a list that mixes negative numbers with those above 2**63.
        exact = np.array(ids, dtype=object)
        if all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in exact.flat):
            for each in exact.flat:
                if not -(2**63) <= int(each) < 2**64:
                    raise InputError(f"The id {each} doesn't fit in 64 bits.")
            array = np.array([int(each) % 2**64 for each in exact.flat], np.uint64).reshape(exact.shape)
    if array.dtype.kind not in "iu":
        why = " Floats lose the low digits of large ids." if array.dtype.kind == "f" else ""
        raise InputError(f"ids must be integers, not {array.dtype}.{why}")
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.require(array, np.uint64, ("C", "A", "W"))


def as_floats(values: Any, shape: tuple[int, ...], what: str) -> Floats:
    array = as_array(values, what)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{what} must be real numbers, not {array.dtype}.")
    if array.shape != shape and not array.size == 0 == np.prod(shape):
        raise InputError(f"{what} must have the shape {list(shape)}, not {list(array.shape)}.")
    with np.errstate(over="ignore"):  # What overflows is refused later, with its id.
        return np.require(array, np.float32, ("C", "A", "W")).reshape(shape)


def as_array(value: Any, what: str) -> Array:
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array or a rectangular list: {error}") from None


def as_clicks(clicks: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Flat, with one for each place in `shape`. They may be given for its leading axes only, such as one an example."""
    array = as_array(clicks, "clicks")
    if array.shape != shape[: array.ndim] or array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise InputError(f"clicks must be zeros and ones, of the shape {list(shape)} or its first axes.")
    return np.repeat(array.reshape(-1) == 1, math.prod(shape[array.ndim :]))
