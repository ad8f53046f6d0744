"""From a batch's ids to each table's distinct ids, without sorting.

A batch is a grid of bags, row by row: bag `row * fields + field` holds `ids[offsets[bag] : offsets[bag + 1]]`, or just
`ids[bag]` when `offsets` is None. Table t is read by the fields `by_table[table_bounds[t] : table_bounds[t + 1]]`.

All later kernels go table by table, so that one table's rows stay in the cache and threads share nothing. Table t has
the entries `regions[t]` to `regions[t + 1]`, one for each occurrence, in input order. An entry's `number` counts the
table's distinct ids in the order of their first occurrence, and its `spot` is `row << shift | field`.
"""

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u32, u64
from sparseloom.kernels.simd import copy_bytes, like_at, prefetch, uint32s_at, uint64s_at
from sparseloom.kernels.table.hashing import GOLDEN
from sparseloom.kernels.work_queue import parallel_kernel

_SLOTS_PER_ID = 8
_CACHED_BITS = 16  # More slots than this counts leave the cache, so they are fewer for each id, and prefetched.
_AHEAD = 32

# One allocation holds all arrays, as Python is slow between kernels that have emptied the cache. It has room for every
# entry in each of these, counted in 32-bit words; then each seat has its slots.
_NUMBERS, _SPOTS, _IDS, _COUNTS, _LOOSE_COUNTS, _LOOSE_IDS, _SEATS = 0, 1, 2, 4, 5, 6, 8


def workspace(entries: int, seats: int, most: int) -> int:
    """Its length as uint64s."""
    return _SEATS * (entries + 1 >> 1) + seats * most * _SLOTS_PER_ID // 2


def results(work: Ids, entries: int, found: int) -> tuple[Indices, Indices, Ids, Indices]:
    """The entries' numbers and spots, and the distinct ids with their counts."""
    words, room = work.view(u32), entries + 1 & -2
    numbers, spots, counts = _NUMBERS * room, _SPOTS * room, _COUNTS * room
    ids = work[_IDS * room // 2 :][:found]
    return words[numbers : numbers + entries], words[spots : spots + entries], ids, words[counts : counts + found]


@inline
def _address(work: Ids, regions: Ints, array: int) -> int:
    return int(i64(work.ctypes.data) + 4 * array * (regions[len(regions) - 1] + 1 & -2))


@kernel
def measure(offsets: Indices, table_of: Ints, sizes: Indices, regions: Ints) -> int:
    """`sizes` has a zero for each field, and `regions` is all zeros. Returns the length of the largest region."""
    fields = len(sizes)
    for first in range(0, len(offsets) - 1, fields):
        for field in range(fields):
            sizes[field] += offsets[u64(first + field + 1)] - offsets[u64(first + field)]
    for field in range(fields):
        regions[table_of[field] + 1] += sizes[field]
    most = 0
    for t in range(1, len(regions)):
        most = max(most, regions[t])
        regions[t] += regions[t - 1]
    return most


@inline
def _collect(
    ids: Ids,
    offsets: Indices | None,
    rows: int,
    shift: int,
    table_of: Ints,
    own: Ints,
    ends: Ints,
    cursors: Ints,
    out: Native,
) -> None:
    """Write the ids and spots of some fields, in which each table's are in order, from `cursors[t]` to `ends[t]`."""
    keys, spots = out
    for row in range(rows):
        for field in own:
            t = u64(table_of[u64(field)])
            e, (start, size) = cursors[t], _bag(offsets, row * len(table_of) + field)
            if e < ends[t]:
                # An empty bag writes an entry too, which the next one overwrites. A branch on blanks would cost more.
                keys[e], spots[e], cursors[t] = ids[u64(start)], row << shift | field, e + size
                if size > 1:
                    for i in range(1, size):
                        keys[e + i], spots[e + i] = ids[u64(start + i)], row << shift | field


@inline
def _bag(offsets: Indices | None, bag: int) -> tuple[int, int]:
    """Its start and size."""
    if offsets is None:
        return bag, 1
    return i64(offsets[u64(bag)]), i64(offsets[u64(bag + 1)]) - i64(offsets[u64(bag)])


@inline
def _sort_weights(
    given: Floats | None, offsets: Indices | None, fields: int, shift: int, spots: Native, span: Native, weights: Native
) -> None:
    if given is None:
        return
    last = at = -1
    for e in range(span[0], span[1]):
        bag = (i64(spots[e]) >> shift) * fields + (i64(spots[e]) & ((1 << shift) - 1))
        at = at + 1 if bag == last else _bag(offsets, bag)[0]
        weights[u64(e)], last = given[u64(at)], bag


@inline
def _home(key: Native, shift: Native) -> Native:
    return ((key ^ (key >> u64(32))) * GOLDEN) >> shift


@inline
def _number(ids: Native, step: int, count: int, slots: Native, keys: Native, counts: Native, numbers: Native) -> int:
    """Of every `step`th id. The distinct ones go to `keys`, which may be the same memory."""
    bits = 1
    while 2 << bits <= _SLOTS_PER_ID * count and (bits < _CACHED_BITS or 1 << bits < 3 * count):
        bits += 1
    for slot in range(1 << bits):
        slots[slot] = 0
    shift, mask, found = u64(64 - bits), u64((1 << bits) - 1), u64(0)
    for e in range(count):
        # Whether an id is new can't be predicted, so it isn't branched on: the id is written to the next free place
        # regardless, and an empty slot points there.
        prefetch(ids, (e + _AHEAD) * step)
        if bits > _CACHED_BITS:
            prefetch(slots, _home(ids[min(e + _AHEAD // 2, count - 1) * step], shift))
        key = keys[found] = ids[e * step]
        counts[found] = 0
        at = _home(key, shift)
        number = min(u64(slots[at]) - u64(1), found)
        while keys[number] != key:
            at = (at + u64(1)) & mask
            number = min(u64(slots[at]) - u64(1), found)
        slots[at], numbers[e] = number + u64(1), number
        counts[number] += u32(1)
        found += u64(number == found)
    return int(i64(found))


@parallel_kernel
def dedupe(
    group: int,
    seat: int,
    groups: int,
    ids: Ids,
    offsets: Indices | None,
    given: Floats | None,
    rows: int,
    shift: int,
    table_of: Ints,
    by_table: Ints,
    table_bounds: Ints,
    regions: Ints,
    most: int,
    slot: Array,
    scratch: Ints,
    work: Ids,
    weights: Floats | None,
    sizes: Ints,
) -> None:
    """A group of tables' entries, with any weights that are `given` in the order of `ids`, and their distinct ids.

    Table t gets `sizes[t]` of those. `slot` is an array of a type that can count to `most`, the largest region's
    length, and `scratch[seat]` has a word for each table. With one id a bag, no weights and a table for each field, the
    spots are the same for every batch, and aren't written.
    """
    tables, fields = len(regions) - 1, len(by_table)
    first, last = tables * group // groups, tables * (group + 1) // groups
    keys, spots = _address(work, regions, _LOOSE_IDS), _address(work, regions, _SPOTS)
    counts, numbers = _address(work, regions, _LOOSE_COUNTS), _address(work, regions, _NUMBERS)
    slots = like_at(slot, _address(work, regions, _SEATS) + 4 * _SLOTS_PER_ID * most * seat)
    in_place = offsets is None and given is None and tables == fields  # Each table's ids are a column of the grid.
    if not in_place:
        for t in range(first, last):
            scratch[seat, t] = regions[t]
        own, out = by_table[table_bounds[first] : table_bounds[last]], (uint64s_at(keys), uint32s_at(spots))
        _collect(ids, offsets, rows, shift, table_of, own, regions[1:], scratch[seat], out)
    for t in range(first, last):
        at, count = regions[t], regions[t + 1] - regions[t]
        _sort_weights(given, offsets, fields, shift, uint32s_at(spots), (at, at + count), weights)
        source, step = (i64(ids.ctypes.data) + 8 * t, fields) if in_place else (keys + 8 * at, 1)
        own_keys, own_counts, own_numbers = (
            uint64s_at(keys + 8 * at),
            uint32s_at(counts + 4 * at),
            uint32s_at(numbers + 4 * at),
        )
        sizes[t] = _number(uint64s_at(source), step, count, slots, own_keys, own_counts, own_numbers) if count else 0


@parallel_kernel
def close_gaps(t: int, seat: int, regions: Ints, sizes: Ints, work: Ids, bounds: Ints) -> None:
    """Move a table's distinct ids and their counts from the start of its region to `bounds[t]` to `bounds[t + 1]`."""
    before = bounds[0] = 0
    for earlier in range(t):
        before += sizes[earlier]
    bounds[t + 1] = before + sizes[t]
    for target, source, size in ((_IDS, _LOOSE_IDS, 8), (_COUNTS, _LOOSE_COUNTS, 4)):
        to, at = _address(work, regions, target) + size * before, _address(work, regions, source) + size * regions[t]
        copy_bytes(to, at, size * sizes[t])


@parallel_kernel
def tally_clicks(
    t: int,
    seat: int,
    numbers: Indices,
    spots: Indices,
    regions: Ints,
    shift: int,
    clicked: Array,
    bounds: Ints,
    clicks: Indices,
) -> None:
    """Count each of a table's distinct ids' occurrences in the rows that were clicked."""
    own = clicks[bounds[t] : bounds[t + 1]]
    for i in range(len(own)):
        own[i] = 0
    for e in range(u64(regions[t]), u64(regions[t + 1])):
        own[numbers[e]] += u32(clicked[u64(spots[e] >> shift)])
