"""TFRecord files of `tf.train.Example`.

A record is its length in 8 bytes, their checksum in 4, the message, and its checksum in 4. In protocol buffers,

    Example  {1: Features}
    Features {1, repeated: {1: name, 2: Feature}}
    Feature  {1: list of bytes | 2: list of float32 | 3: list of int64}, and a list is {1, repeated or packed: value}
"""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import eight_bytes
from sparseloom.kernels.parse.records import (
    FIRST_FAULT,
    FLOAT,
    INTEGER,
    NOTHING,
    RECORDS,
    REPEATED_NAME,
    Output,
    add,
    add_text,
    column_of,
    finish,
)

BAD_CHECKSUM, NOT_AN_EXAMPLE, BAD_LENGTH, TOO_LONG = range(FIRST_FAULT, FIRST_FAULT + 4)
HEADER = 12

# A field's tag is its number times eight plus how it is written.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND, _THIRD = 8, 16, 24


def _crc_tables() -> Array:
    """For CRC-32C, eight bytes at a time. Table k has the remainder of each byte followed by k zero bytes."""
    tables, remainders = [], np.arange(256, dtype=np.uint32)
    for _ in range(8):
        for _ in range(8):
            remainders = (remainders >> 1) ^ (remainders & 1) * np.uint32(0x82F63B78)
        tables.append(remainders)
    return np.array(tables)


_CRC = _crc_tables()


@inline
def _four_bytes(data: Array, at: int) -> Native:
    word = u64(0)
    for k in range(4):
        word |= u64(data[u64(at + k)]) << u64(8 * k)
    return word


@kernel
def is_sound(data: Array, at: int, stop: int) -> bool:
    """Whether these bytes are followed by their masked CRC-32C."""
    low_half = u64(0xFFFFFFFF)
    crc = low_half
    while at + 8 <= stop:
        word, crc = eight_bytes(data, at) ^ crc, u64(0)
        for k in range(8):
            crc ^= u64(_CRC[7 - k, (word >> u64(8 * k)) & u64(0xFF)])
        at += 8
    for k in range(at, stop):
        crc = u64(_CRC[0, (crc ^ u64(data[u64(k)])) & u64(0xFF)]) ^ (crc >> u64(8))
    crc ^= low_half
    return bool(((crc >> u64(15) | crc << u64(17)) + u64(0xA282EAD8)) & low_half == _four_bytes(data, stop))


@inline
def _varint(data: Array, at: int, stop: int) -> tuple[Native, int]:
    """Its value and its end, which is past `stop` if it is malformed."""
    value, shift = u64(0), 0
    while at < stop and shift < 70:
        byte = u64(data[u64(at)])
        value, shift, at = value | (byte & u64(0x7F)) << u64(shift), shift + 7, at + 1
        if byte < u64(0x80):
            return value, at
    return value, stop + 1


@inline
def _field(data: Array, at: int, stop: int) -> tuple[int, int, int]:
    """A field's tag, and the start and end of its content. The tag is -1 if it is malformed."""
    tag, start = _varint(data, at, stop)
    form = i64(tag & u64(7))
    if form in (_SIZED, _VARINT):
        size, end = _varint(data, start, stop)
        if form == _SIZED:
            start, end = end, end + i64(min(size, u64(stop + 1)))
    else:
        end = start + 4 if form == _FIXED32 else start + 8 if form == _FIXED64 else stop + 1
    return i64(tag) if end <= stop and u64(8) <= tag < u64(1 << 32) else -1, start, end


@inline
def _feature(data: Array, at: int, stop: int, column: int, out: Output) -> bool:
    empty = True
    while at < stop:
        kind, inner, at = _field(data, at, stop)
        if kind not in (_FIRST + _SIZED, _SECOND + _SIZED, _THIRD + _SIZED):
            return False
        while inner < at:
            tag, start, inner = _field(data, inner, at)
            if kind == _FIRST + _SIZED and tag == _FIRST + _SIZED:
                add_text(out, column, start, inner)
            elif kind == _SECOND + _SIZED and tag in (_FIRST + _SIZED, _FIRST + _FIXED32) and (inner - start) % 4 == 0:
                for each in range(start, inner, 4):
                    add(out, column, FLOAT, _four_bytes(data, each), 0, 1.0)
            elif kind == _THIRD + _SIZED and tag in (_FIRST + _SIZED, _FIRST + _VARINT):
                each = start
                while each < inner:
                    value, each = _varint(data, each, inner)
                    if each > inner:
                        return False
                    add(out, column, INTEGER, value, 0, 1.0)
            else:
                return False
            empty &= start == inner
    if empty:
        add(out, column, NOTHING, u64(0), 0, 1.0)
    return True


@inline
def _example(data: Array, at: int, stop: int, out: Output) -> int:
    """Returns its fault. A field that an Example doesn't have is one, or a SequenceExample would lose its lists."""
    while at < stop:
        tag, pair, at = _field(data, at, stop)
        if tag != _FIRST + _SIZED:
            return NOT_AN_EXAMPLE
        while pair < at:
            tag, part, pair = _field(data, pair, at)
            if tag != _FIRST + _SIZED:
                return NOT_AN_EXAMPLE
            name = name_end = value = value_end = 0
            while part < pair:
                tag, start, part = _field(data, part, pair)
                if tag == _FIRST + _SIZED:
                    name, name_end = start, part
                elif tag == _SECOND + _SIZED:
                    value, value_end = start, part
                else:
                    return NOT_AN_EXAMPLE
            column, repeated = column_of(out, data, name, name_end, -1)
            if repeated:
                return REPEATED_NAME
            if not _feature(data, value, value_end, column, out):
                return NOT_AN_EXAMPLE
    return 0


@kernel
def parse(data: Array, longest: int, out: Output) -> int:
    """Read the whole records, stopping at a BAD_LENGTH or one that is TOO_LONG. Returns the bytes that were read."""
    at = 0
    while at + HEADER <= len(data):
        size, start = eight_bytes(data, at), at + HEADER
        sound = is_sound(data, at, at + 8)
        if not sound or size > u64(longest):
            finish(out, out.counts[RECORDS], TOO_LONG if sound else BAD_LENGTH, 0)
            break
        stop = start + i64(size)
        if stop + 4 > len(data):
            break
        fault = _example(data, start, stop, out) if is_sound(data, start, stop) else BAD_CHECKSUM
        finish(out, out.counts[RECORDS], fault, 0)
        at = stop + 4
    return at
