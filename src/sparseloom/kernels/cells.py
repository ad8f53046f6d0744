"""Text cells to ids and numbers, and columns of ids to a grid of bags.

Text comes as Arrow holds it: cell i is the bytes `data[offsets[i] : offsets[i + 1]]`.
"""

from xxhash import xxh64_intdigest

from sparseloom.kernels.hashing import xxh64
from sparseloom.kernels.jit import Array, Floats, Ids, Indices, Ints, Native, i64, inline, kernel, u64

BLANK, WHOLE, OTHER = range(3)

_MINUS, _POINT, _ZERO = b"-.0"
_BOOLEANS = tuple(
    (u64(xxh64_intdigest(word)), u64(xxh64_intdigest(word.lower()))) for word in (b"True", b"TRUE", b"False", b"FALSE")
)


@inline
def _plain_integer(data: Array, start: int, stop: int) -> tuple[bool, Native]:
    """Whether the text is `-?(0|[1-9][0-9]*)(\\.0+)?` and fits in 64 bits, signed or not; and if so, its size."""
    negative = data[u64(start)] == _MINUS
    first = at = start + negative
    size = u64(0)
    while at < stop:
        digit = u64(data[u64(at)]) - u64(_ZERO)
        if digit > u64(9):
            break
        if at - first >= 19 and size > (~u64(0) - digit) // u64(10):
            return False, size
        size = size * u64(10) + digit
        at += 1
    if at == first or (at - first > 1 and data[u64(first)] == _ZERO) or (negative and size > u64(1) << u64(63)):
        return False, size
    if at < stop:
        if data[u64(at)] != _POINT or at + 1 == stop:
            return False, size
        for k in range(at + 1, stop):
            if data[u64(k)] != _ZERO:
                return False, size
    return True, size


@inline
def _hash(data: Array, start: int, stop: int) -> Native:
    """pandas writes a boolean as True, spreadsheets as TRUE and others as true. They are one value."""
    hashed = xxh64(data, start, stop)
    for spelling, meaning in _BOOLEANS:
        hashed = meaning if hashed == spelling else hashed
    return hashed


@kernel
def text_to_ids(data: Array, offsets: Array, ids: Ids, present: Array) -> None:
    """A plain decimal integer is that id, other text is its XXH64, and an empty cell has none."""
    for i in range(len(ids)):
        start, stop = i64(offsets[i]), i64(offsets[i + 1])
        present[i] = stop > start
        ids[i] = 0
        if stop > start:
            plain, size = _plain_integer(data, start, stop)
            if not plain:
                ids[i] = _hash(data, start, stop)
            else:
                ids[i] = u64(0) - size if data[u64(start)] == _MINUS else size


@kernel
def text_to_wholes(data: Array, offsets: Array, values: Array, kinds: Array) -> int:
    """Read the cells that are plain integers, which most numbers in logs are. Returns how many are of kind OTHER."""
    others = 0
    for i in range(len(values)):
        start, stop = i64(offsets[i]), i64(offsets[i + 1])
        kinds[i], values[i] = BLANK, float("nan")
        if stop > start:
            plain, size = _plain_integer(data, start, stop)
            kinds[i] = WHOLE if plain else OTHER
            others += not plain
            if plain:
                values[i] = -float(size) if data[u64(start)] == _MINUS else float(size)
    return others


@kernel
def bucketize(values: Floats, edges: Floats, ids: Ids) -> None:
    """0 for NaN, and otherwise one more than the number of edges below the value."""
    for i in range(len(values)):
        below, left = 0, len(edges)
        while left > 0:  # A binary search without a branch on the data.
            half = (left + 1) >> 1
            below += half * (edges[u64(below + half - 1)] < values[i])
            left >>= 1
        ids[i] = (below + 1) * (values[i] == values[i])


@kernel
def lengths_to_offsets(lengths: Array, offsets: Indices) -> None:
    """From `lengths[field, row]` to the offsets of a grid of bags, which goes row by row."""
    fields, rows = lengths.shape
    end = offsets[0] = 0
    for row in range(rows):
        for field in range(fields):
            end += lengths[field, row]
            offsets[row * fields + field + 1] = end


@kernel
def interleave(by_field: Array, cursors: Ints, offsets: Indices, by_row: Array) -> None:
    """Deal values out into a grid of bags. Field f's values start at `by_field[cursors[f]]`."""
    fields = len(cursors)
    for row in range((len(offsets) - 1) // fields):
        for field in range(fields):
            bag = u64(row * fields + field)
            for i in range(i64(offsets[bag]), i64(offsets[bag + u64(1)])):
                by_row[u64(i)] = by_field[u64(cursors[field])]
                cursors[field] += 1


@kernel
def take_offsets(offsets: Indices, fields: int, rows: Ints, taken: Indices) -> int:
    """The offsets of the grid that some rows of a grid make. Returns its number of ids."""
    end = taken[0] = 0
    for n in range(len(rows)):
        source = offsets[rows[n] * fields :]
        for field in range(fields):
            taken[u64(n * fields + field + 1)] = end + i64(source[field + 1]) - i64(source[0])
        end += i64(source[fields]) - i64(source[0])
    return end


@kernel
def take_values(values: Array, offsets: Indices, fields: int, rows: Ints, taken: Array) -> None:
    """The ids or weights of some rows of a grid."""
    end = u64(0)
    for row in rows:
        start, size = u64(offsets[row * fields]), i64(offsets[(row + 1) * fields]) - i64(offsets[row * fields])
        for i in range(size):
            taken[end + u64(i)] = values[start + u64(i)]
        end += u64(size)
