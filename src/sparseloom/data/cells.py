"""An Arrow column to ids or numbers. The rules go by value, so a cell means the same in every format."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparseloom.data.base import is_list
from sparseloom.kernels import cells
from sparseloom.kernels.jit import Array, Ids, Indices

SEPARATOR = "|"

_MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"


class BadCell(Exception):
    """Raised with a cell's position, for the caller to say which file, line and column that is."""

    def __init__(self, position: int, fault: str) -> None:
        self.position, self.fault = position, fault


class Bags(NamedTuple):
    lengths: Indices
    ids: Ids

    def newest(self, count: int) -> "Bags":
        """The last `count` ids of each bag."""
        from_end = np.repeat(np.cumsum(self.lengths, dtype=np.int64), self.lengths) - np.arange(len(self.ids))
        return Bags(np.minimum(self.lengths, count), self.ids[from_end <= count])


class Numbers(NamedTuple):
    values: NDArray[np.float64]
    """NaN where the cell is missing or text."""
    text: NDArray[np.bool_]


def to_id(array: pa.Array) -> Bags:
    """One id a cell, or none for a blank."""
    if is_list(array.type):
        raise BadCell(0, "a list. Name the column in --multi or --ignore")
    ids, present = _ids(array)
    return Bags(present.astype(np.uint32), ids if present.all() else ids[present])


def to_bags(array: pa.Array) -> Bags:
    """The ids in lists, or in text joined by `SEPARATOR`."""
    if _is_text(array.type):
        array = pc.split_pattern(array, SEPARATOR)
    if not is_list(array.type):
        return to_id(array)
    owners = np.repeat(np.arange(len(array)), _filled(pc.list_value_length(array)))
    try:
        ids, present = _ids(array.flatten())
    except BadCell as error:
        raise BadCell(int(owners[error.position]) if len(owners) else 0, error.fault) from None
    return Bags(np.bincount(owners[present], minlength=len(array)).astype(np.uint32), ids[present])


def to_numbers(array: pa.Array, *, truths: bool = False) -> Numbers:
    """With `truths`, true and yes count as 1, and false and no as 0."""
    kind, text = array.type, np.zeros(len(array), bool)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or (truths and pa.types.is_boolean(kind)):
        return Numbers(np.asarray(array.cast(pa.float64(), safe=False)), text)
    array = _as_text(array)
    values, kinds = np.empty(len(array)), np.empty(len(array), np.uint8)
    if cells.text_to_wholes(*_buffers(array), values, kinds):
        others = np.flatnonzero(kinds == cells.OTHER)
        values[others], text[others] = _parse(array.take(others), truths)
    return Numbers(values, text)


def _parse(array: pa.Array, truths: bool) -> Numbers:
    try:
        return Numbers(np.asarray(array.cast(pa.float64())), np.zeros(len(array), bool))
    except pa.ArrowInvalid:
        words = pc.ascii_lower(pc.ascii_trim_whitespace(array.cast(pa.large_binary()).view(pa.large_string())))
    for word, digit in _TRUTHS.items() if truths else ():
        words = pc.if_else(pc.equal(words, word), digit, words)
    numeric = pc.match_substring_regex(words, _NUMBER)
    values = pc.ascii_ltrim(pc.if_else(numeric, words, None), "+").cast(pa.float64())
    return Numbers(np.asarray(values), ~np.asarray(pc.or_(numeric, pc.is_in(words, pa.array(_MISSING, words.type)))))


def _ids(array: pa.Array) -> tuple[Ids, NDArray[np.bool_]]:
    """Each cell's id, and whether it has one."""
    if pa.types.is_integer(array.type):
        return _filled(array).astype(np.uint64), np.asarray(array.is_valid())
    if pa.types.is_floating(array.type):
        return _float_ids(array)
    ids, present = np.empty(len(array), np.uint64), np.empty(len(array), bool)
    cells.text_to_ids(*_buffers(_as_text(array)), ids, present)
    return ids, present


def _float_ids(array: pa.Array) -> tuple[Ids, NDArray[np.bool_]]:
    """pandas makes floats of an integer column that has blanks."""
    values = np.asarray(array)
    present, whole = ~np.isnan(values), values == np.floor(values)
    exact_to = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    for position in np.flatnonzero(np.abs(values) > exact_to)[:1]:
        fault = "too large for a float to hold as an id. Store the column as integers or text, or name it in --numeric"
        raise BadCell(int(position), fault)
    ids = np.where(whole, values, 0).astype(np.int64).view(np.uint64)
    if len(fractional := np.flatnonzero(present & ~whole)):
        ids[fractional] = _ids(_as_text(array.take(fractional)))[0]
    return ids, present


def _filled(integers: pa.Array) -> Array:
    return np.asarray(integers.fill_null(0) if integers.null_count else integers)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _as_text(array: pa.Array) -> pa.Array:
    """Text without nulls."""
    if not _is_text(array.type):
        kind = array.type
        try:
            array = array.cast(pa.string())
        except pa.ArrowException:
            raise BadCell(0, f"of the type {kind}, which can't be used so. Name the column in --ignore") from None
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):  # The unit that it is stored in must not show.
            array = pc.replace_substring_regex(array, r"(?:\.0+|(\.\d*[1-9])0+)(\D.*)?$", r"\1\2")
    return array.fill_null("") if array.null_count else array


def _buffers(text: pa.Array) -> tuple[Array, Array]:
    """The bytes and the offsets of a text array, always as the same types so that one compiled kernel serves."""
    _, offsets, data = text.buffers()
    kind = np.int64 if text.type in (pa.large_string(), pa.large_binary()) else np.int32
    bounds = np.frombuffer(offsets, kind)[text.offset : text.offset + len(text) + 1] if len(text) else np.zeros(1, kind)
    content = np.frombuffer(data or b"", np.uint8)
    content.flags.writeable = False
    return content, bounds.astype(np.int64)
