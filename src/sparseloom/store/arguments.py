"""Users' ids and values, checked and converted to what the kernels take."""

import math
import numbers
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids
from sparseloom.errors import InputError

_KERNEL_FLAGS: Final = ("C", "A", "W")  # Contiguous, aligned and writable: Numba compiles again for any other kind.


def as_ids(ids: Any) -> Ids:
    """Return any array or nested list of integers as uint64, in the same shape. int64 -1 is uint64 2**64 - 1."""
    array = as_array(ids, "ids")
    if array.dtype.kind not in "iu" and (array.dtype == object or not hasattr(ids, "dtype")):
        # NumPy makes floats of a list that mixes negative numbers with those above 2**63.
        objects = np.array(ids, dtype=object)
        if all(isinstance(value, numbers.Integral) and not isinstance(value, bool) for value in objects.flat):
            array = _from_python_integers(objects)
    if array.dtype.kind not in "iu":
        reason = " Floats lose the low digits of large ids." if array.dtype.kind == "f" else ""
        raise InputError(f"ids must be integers, not {array.dtype}.{reason}")
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.require(array, np.uint64, _KERNEL_FLAGS)


def _from_python_integers(objects: Array) -> Ids:
    for value in objects.flat:
        if not -(2**63) <= int(value) < 2**64:
            raise InputError(f"The id {value} doesn't fit in 64 bits.")
    return np.array([int(value) % 2**64 for value in objects.flat], np.uint64).reshape(objects.shape)


def as_floats(values: Any, shape: tuple[int, ...], what: str) -> Floats:
    """Return real numbers of a given shape as float32, or refuse them under the name `what`."""
    array = as_array(values, what)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{what} must be real numbers, not {array.dtype}.")
    both_empty = array.size == 0 and math.prod(shape) == 0  # An empty list can't show its other axes.
    if array.shape != shape and not both_empty:
        raise InputError(f"{what} must have the shape {list(shape)}, not {list(array.shape)}.")
    with np.errstate(over="ignore"):  # What overflows is refused later, with its id.
        return np.require(array, np.float32, _KERNEL_FLAGS).reshape(shape)


def as_array(value: Any, what: str) -> Array:
    """Return an array, a tensor or a nested list as a NumPy array."""
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array or a rectangular list: {error}") from None


def as_clicks(clicks: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return a flat flag for each place in `shape`. Clicks may be given for its first axes only, as one an example."""
    array = as_array(clicks, "clicks")
    if array.shape != shape[: array.ndim] or array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise InputError(f"clicks must be zeros and ones, of the shape {list(shape)} or its first axes.")
    return np.repeat(array.reshape(-1) == 1, math.prod(shape[array.ndim :]))
