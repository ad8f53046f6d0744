"""TFRecord files of `tf.train.Example`.

A record is its length in 8 bytes, their checksum in 4, the message, and its checksum in 4. In protocol buffers,

    Example  {1: Features}
    Features {1, repeated: {1: name, 2: Feature}}
    Feature  {1: list of bytes | 2: list of float32 | 3: list of int64}, and a list is {1, repeated or packed: value}
"""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import NO_FAULT, eight_bytes
from sparseloom.kernels.parse.records import (
    FIRST_FAULT,
    FLOAT,
    INTEGER,
    NO_PARENT,
    NOTHING,
    NUM_RECORDS,
    REPEATED_NAME,
    Output,
    add,
    add_text,
    column_of,
    finish,
)

BAD_CHECKSUM = FIRST_FAULT
NOT_AN_EXAMPLE = FIRST_FAULT + 1
BAD_LENGTH = FIRST_FAULT + 2
TOO_LONG = FIRST_FAULT + 3

LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
HEADER_BYTES = LENGTH_BYTES + _CHECKSUM_BYTES

# A field's tag is its number times eight, plus one of these wire types.
_VARINT = 0
_FIXED64 = 1
_SIZED = 2
_FIXED32 = 5

_MALFORMED = -1
_FEATURES_TAG = 1 << 3 | _SIZED
_MAP_ENTRY_TAG = 1 << 3 | _SIZED
_NAME_TAG = 1 << 3 | _SIZED
_FEATURE_TAG = 2 << 3 | _SIZED
_BYTES_LIST_TAG = 1 << 3 | _SIZED
_FLOAT_LIST_TAG = 2 << 3 | _SIZED
_INT64_LIST_TAG = 3 << 3 | _SIZED
_BYTES_TAG = 1 << 3 | _SIZED
_PACKED_TAG = 1 << 3 | _SIZED
_FLOAT_TAG = 1 << 3 | _FIXED32
_INT64_TAG = 1 << 3 | _VARINT

_CRC_POLYNOMIAL = 0x82F63B78
_CRC_MASK = 0xA282EAD8


def _crc_tables() -> Array:
    """Return [8, 256] tables for CRC-32C. Table k has the remainder of each byte followed by k zero bytes."""
    tables = []
    remainders = np.arange(256, dtype=np.uint32)
    for _table in range(8):
        for _bit in range(8):
            remainders = (remainders >> 1) ^ (remainders & 1) * np.uint32(_CRC_POLYNOMIAL)
        tables.append(remainders)
    return np.array(tables)


_CRC_TABLES = _crc_tables()


@inline
def _four_bytes(data: Array, at: int) -> Native:
    word = u64(0)
    for k in range(4):
        word |= u64(data[u64(at + k)]) << u64(8 * k)
    return word


@kernel
def is_sound(data: Array, start: int, stop: int) -> bool:
    """Tell whether `data[start:stop]` is followed by its masked CRC-32C, in four bytes that must be there."""
    low_half = u64(0xFFFFFFFF)
    crc = low_half
    at = start
    while at + 8 <= stop:
        word = eight_bytes(data, at) ^ crc
        crc = u64(0)
        for k in range(8):
            crc ^= u64(_CRC_TABLES[7 - k, (word >> u64(8 * k)) & u64(0xFF)])
        at += 8
    for k in range(at, stop):
        crc = u64(_CRC_TABLES[0, (crc ^ u64(data[u64(k)])) & u64(0xFF)]) ^ (crc >> u64(8))
    crc ^= low_half

    rotated = crc >> u64(15) | crc << u64(17)
    masked = (rotated + u64(_CRC_MASK)) & low_half
    return bool(masked == _four_bytes(data, stop))


@inline
def _varint(data: Array, at: int, stop: int) -> tuple[Native, int]:
    """Return a varint's value and its end, which is past `stop` if it is malformed."""
    value = u64(0)
    shift = 0
    while at < stop and shift < 70:
        byte = u64(data[u64(at)])
        value |= (byte & u64(0x7F)) << u64(shift)
        shift += 7
        at += 1
        if byte < u64(0x80):
            return value, at
    return value, stop + 1


@inline
def _field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """Return a field's tag, or _MALFORMED; and where its content starts and stops."""
    tag, start = _varint(data, at, stop)
    wire_type = i64(tag & u64(7))
    if wire_type == _SIZED:
        size, start = _varint(data, start, stop)
        end = start + i64(min(size, u64(stop + 1)))
    elif wire_type == _VARINT:
        _, end = _varint(data, start, stop)
    elif wire_type == _FIXED32:
        end = start + 4
    elif wire_type == _FIXED64:
        end = start + 8
    else:
        end = stop + 1

    if end <= stop and u64(8) <= tag < u64(1 << 32):
        return i64(tag), start, end
    return _MALFORMED, start, end


@inline
def _add_values(data: Array, list_tag: int, tag: int, start: int, stop: int, column: int, out: Output) -> bool:
    """Add what one field of a list holds, which is a value or a packed run of them. Return whether it is valid."""
    if list_tag == _BYTES_LIST_TAG and tag == _BYTES_TAG:
        add_text(out, column, start, stop)
        return True
    if list_tag == _FLOAT_LIST_TAG and tag in (_PACKED_TAG, _FLOAT_TAG) and (stop - start) % 4 == 0:
        for at in range(start, stop, 4):
            add(out, column, FLOAT, _four_bytes(data, at), 0, 1.0)
        return True
    if list_tag == _INT64_LIST_TAG and tag in (_PACKED_TAG, _INT64_TAG):
        at = start
        while at < stop:
            value, at = _varint(data, at, stop)
            if at > stop:
                return False
            add(out, column, INTEGER, value, 0, 1.0)
        return True
    return False


@inline
def _feature(data: Array, at: int, stop: int, column: int, out: Output) -> bool:
    """Add a Feature's values to a column, and return whether it is valid."""
    is_empty = True
    while at < stop:
        list_tag, at, list_stop = _field(data, at, stop)
        if list_tag not in (_BYTES_LIST_TAG, _FLOAT_LIST_TAG, _INT64_LIST_TAG):
            return False
        while at < list_stop:
            tag, values_start, at = _field(data, at, list_stop)
            if not _add_values(data, list_tag, tag, values_start, at, column, out):
                return False
            is_empty &= values_start == at
    if is_empty:
        add(out, column, NOTHING, u64(0), 0, 1.0)
    return True


@inline
def _map_entry(data: Array, at: int, stop: int, out: Output) -> int:
    """Add a name and its Feature, which may come in either order. Return any fault."""
    name_start = name_stop = 0
    feature_start = feature_stop = 0
    while at < stop:
        tag, start, at = _field(data, at, stop)
        if tag == _NAME_TAG:
            name_start = start
            name_stop = at
        elif tag == _FEATURE_TAG:
            feature_start = start
            feature_stop = at
        else:
            return NOT_AN_EXAMPLE

    column, is_repeated = column_of(out, data, name_start, name_stop, NO_PARENT)
    if is_repeated:
        return REPEATED_NAME
    if not _feature(data, feature_start, feature_stop, column, out):
        return NOT_AN_EXAMPLE
    return NO_FAULT


@inline
def _example(data: Array, at: int, stop: int, out: Output) -> int:
    """Add an Example's features, and return any fault.

    A field that an Example doesn't have is a fault, or a SequenceExample would silently lose its lists.
    """
    while at < stop:
        tag, at, features_stop = _field(data, at, stop)
        if tag != _FEATURES_TAG:
            return NOT_AN_EXAMPLE
        while at < features_stop:
            tag, entry_start, at = _field(data, at, features_stop)
            if tag != _MAP_ENTRY_TAG:
                return NOT_AN_EXAMPLE
            fault = _map_entry(data, entry_start, at, out)
            if fault:
                return fault
    return NO_FAULT


@kernel
def parse(data: Array, longest_record: int, out: Output) -> int:
    """Add the whole records to `out`, and return the number of their bytes.

    It stops after a record with a BAD_LENGTH or one that is TOO_LONG, since the next one can't be found.
    """
    at = 0
    while at + HEADER_BYTES <= len(data):
        number = out.counters[NUM_RECORDS]
        if not is_sound(data, at, at + LENGTH_BYTES):
            finish(out, number, BAD_LENGTH, 0)
            break
        length = eight_bytes(data, at)
        if length > u64(longest_record):
            finish(out, number, TOO_LONG, 0)
            break

        start = at + HEADER_BYTES
        stop = start + i64(length)
        if stop + _CHECKSUM_BYTES > len(data):
            break
        fault = BAD_CHECKSUM
        if is_sound(data, start, stop):
            fault = _example(data, start, stop, out)
        finish(out, number, fault, 0)
        at = stop + _CHECKSUM_BYTES
    return at
