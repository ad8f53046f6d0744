"""Text cells to ids and numbers, and columns of ids to a grid of bags.

Text comes as Arrow holds it: cell i is the bytes `data[offsets[i] : offsets[i + 1]]`.
"""

import numpy as np
from xxhash import xxh64_intdigest

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import (
    EVERY_BYTE,
    EXACT,
    ROUNDED,
    copy_cell,
    decimal,
    eight_bytes,
    plain_integer,
    scientific,
    short_integer,
    trim,
)
from sparseloom.kernels.simd import like_at, look_up, prefetch, uint32s_at
from sparseloom.kernels.table.hashing import xxh64

_ZERO = ord("0")
_ROWS_AHEAD = 8
_BOOLEANS = tuple(
    (u64(xxh64_intdigest(word)), u64(xxh64_intdigest(word.lower()))) for word in (b"True", b"TRUE", b"False", b"FALSE")
)
_NAN_IF_TRUE = np.array([0, np.nan])
_NANS = tuple(u64(xxh64_intdigest(word)) for word in (b"nan", b"NaN"))


@inline
def _is_token(word: Native) -> bool:
    """Whether eight bytes hold a letter and no space, sign or point, as most hashed tokens do."""
    tops = EVERY_BYTE * u64(0x80)
    none_below_zero = ((word | tops) - EVERY_BYTE * u64(0x30)) & tops == tops
    return bool(none_below_zero & (word & (EVERY_BYTE * u64(0x40)) != 0))


@inline
def _id(data: Array, start: int, stop: int) -> tuple[int, Native]:
    """How many ids a cell has, or ROUNDED; and the id."""
    start, stop = trim(data, start, stop)
    if start == stop:
        return 0, u64(0)
    plain, value = plain_integer(data, start, stop)
    if plain:
        return 1, value
    verdict, value = scientific(data, start, stop)
    if verdict:
        return verdict, value
    value = xxh64(data, start, stop)
    for spelling, meaning in _BOOLEANS:  # pandas writes True, spreadsheets TRUE and others true.
        value = meaning if value == spelling else value
    return i64((value != _NANS[0]) & (value != _NANS[1])), value


@kernel
def text_to_ids(data: Array, offsets: Array, ids: Ids, lengths: Indices) -> tuple[int, bool]:
    """A whole number is that id, other text is its XXH64, and a blank has none.

    The ids are written without gaps. Returns their number, and whether any cell's length is the mark ROUNDED.
    """
    count, rounded = 0, False
    for i in range(len(lengths)):
        start, stop = i64(offsets[i]), i64(offsets[i + 1])
        size = stop - start
        if size <= 8 and start + 8 <= len(data):  # Most cells, with no branch on whether they are blank.
            word = eight_bytes(data, start)
            if (size == 0) | ((size == 8) & _is_token(word)):
                lengths[i], ids[u64(count)] = size >> 3, xxh64(data, start, start + 8)
                count += size >> 3
                continue
            all_digits, number = short_integer(word, size)
            if all_digits & ((size == 1) | (data[u64(start)] != _ZERO)):
                lengths[i], ids[u64(count)] = 1, number
                count += 1
                continue
        length, value = _id(data, start, stop)
        lengths[i], ids[u64(count)] = length, value
        count += length == 1
        rounded |= length == ROUNDED
    return count, rounded


@kernel
def text_to_numbers(data: Array, offsets: Array, values: Array, unread: Array) -> int:
    """Read blanks, as NaN, and the short decimals that most numbers in logs are. Returns how many are left unread."""
    left = 0
    for i in range(len(values)):
        start, stop = i64(offsets[i]), i64(offsets[i + 1])
        values[i], unread[i] = float("nan"), False
        if stop - start <= 8 and start + 8 <= len(data):
            all_digits, number = short_integer(eight_bytes(data, start), stop - start)
            if all_digits:
                values[i] = i64(number) + _NAN_IF_TRUE[u64(stop == start)]
                continue
        if stop > start:
            verdict, values[i] = decimal(data, start, stop)
            unread[i] = verdict != EXACT
            left += verdict != EXACT
    return left


@kernel
def gather(data: Array, starts: Indices, sizes: Indices, offsets: Array, text: Array) -> None:
    """Copy pieces of `data` one after another. `text` has room for them and for eight bytes more."""
    end = offsets[0] = 0
    for i in range(len(starts)):
        copy_cell(data, i64(starts[i]), i64(sizes[i]), text, end)
        end += i64(sizes[i])
        offsets[i + 1] = end


@kernel
def bucketize(values: Floats, edges: Floats, ids: Ids) -> None:
    """0 for NaN, and otherwise one more than the number of edges below the value."""
    for i in range(len(values)):
        ids[i] = 0
    # A binary search that finds one bit at a time for all values, so that none waits for a branch or a load. It sees
    # the last edge repeated up to a power of two.
    span, most = u64(1), u64(len(edges))
    while span <= most:
        span <<= u64(1)
    while span > 1:
        span >>= u64(1)
        for i in range(len(values)):
            twice = ids[i] << u64(1)
            ids[i] = twice + u64(look_up(edges, min(twice * span + span, most) - u64(1)) < values[i])
    for i in range(len(values)):
        ids[i] = (min(ids[i], most) + u64(1)) * u64(values[i] == values[i])


@kernel
def bucketize_columns(values: Floats, edges: Floats, bounds: Ints, ids: Ids) -> None:
    """The columns follow each other in `values`, and column n has `edges[bounds[n] : bounds[n + 1]]`."""
    rows = len(values) // (len(bounds) - 1)
    for n in range(len(bounds) - 1):
        start, stop = n * rows, (n + 1) * rows
        bucketize(values[start:stop], edges[bounds[n] : bounds[n + 1]], ids[start:stop])


@kernel
def interleave(lengths: Ints, cursors: Ints, offsets: Indices, by_row: Array) -> None:
    """Deal columns out into a grid of bags, and fill in its offsets. `by_row` has room for one value too many.

    Field f's lengths are at the address `lengths[f]`, and its values from the address `cursors[f]` on.
    """
    fields, end, anywhere = len(cursors), 0, i64(by_row.ctypes.data)
    offsets[0] = 0
    for row in range((len(offsets) - 1) // fields):
        for field in range(fields):
            sizes, cursor = uint32s_at(lengths[field]), cursors[field]
            if (row + field) & 7 == 0:  # There are more streams than the processor can follow.
                prefetch(sizes, row + 32)
                prefetch(like_at(by_row, cursor), 32)
            size = i64(sizes[row])
            # An empty bag copies a value too, which the next one overwrites. A branch on blanks would cost more.
            values = like_at(by_row, cursor + ((anywhere - cursor) & ((size - 1) >> 63)))
            by_row[u64(end)] = values[0]
            if size > 1:
                for i in range(1, size):
                    by_row[u64(end + i)] = values[i]
            end += size
            offsets[u64(row * fields + field + 1)], cursors[field] = end, cursor + size * by_row.itemsize


@inline
def _prefetch_part(values: Array, start: int, stop: int) -> None:
    for at in range(start, min(stop, start + 64), 8):
        prefetch(values, at)
    prefetch(values, stop - 1)


@kernel
def take_offsets(offsets: Indices, fields: int, rows: Ints, taken: Indices) -> int:
    """The offsets of the grid that some rows of a grid make. Returns its number of ids."""
    end = taken[0] = 0
    for n in range(len(rows)):
        source, coming = offsets[rows[n] * fields :], rows[min(n + _ROWS_AHEAD, len(rows) - 1)] * fields
        _prefetch_part(offsets, coming, coming + fields + 1)
        for field in range(fields):
            taken[u64(n * fields + field + 1)] = end + i64(source[field + 1]) - i64(source[0])
        end += i64(source[fields]) - i64(source[0])
    return end


@kernel
def take_values(values: Array, offsets: Indices, fields: int, rows: Ints, taken: Array) -> None:
    """The ids or weights of some rows of a grid."""
    end = u64(0)
    for n, row in enumerate(rows):
        coming = rows[min(n + _ROWS_AHEAD, len(rows) - 1)] * fields
        _prefetch_part(values, i64(offsets[coming]), i64(offsets[coming + fields]))
        start, size = u64(offsets[row * fields]), i64(offsets[(row + 1) * fields]) - i64(offsets[row * fields])
        for i in range(size):
            taken[end + u64(i)] = values[start + u64(i)]
        end += u64(size)
