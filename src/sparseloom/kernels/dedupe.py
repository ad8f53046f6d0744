"""From a batch's ids to each table's distinct ids, without sorting.

A batch is a grid of bags, row by row: bag `row * fields + field` holds `ids[offsets[bag] : offsets[bag + 1]]`, or just
`ids[bag]` when `offsets` is None. Field f reads table `table_of[f]`.
"""

from sparseloom.kernels.hashing import GOLDEN
from sparseloom.kernels.jit import Array, Ids, Indices, Ints, i64, inline, kernel, u32, u64

SLOTS_PER_ID = 8
_ROWS_AT_ONCE = 64  # So that a pass down one field leaves its cache lines for the next field.


@inline
def bag_range(offsets: Indices | None, bag: int) -> tuple[int, int]:
    if offsets is None:
        return bag, bag + 1
    return i64(offsets[u64(bag)]), i64(offsets[u64(bag + 1)])


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` things that falls to one of `parts` threads."""
    return count * part // parts, count * (part + 1) // parts


@kernel
def measure(offsets: Indices | None, rows: int, by_table: Ints, table_bounds: Ints, regions: Ints, firsts: Ints) -> int:
    """Line the fields up in the order `by_table`, the nth with room for its ids from `regions[n]` to `regions[n + 1]`.

    `firsts` gets the same starts by field number. Returns the most ids that one table is asked for.
    """
    fields = len(by_table)
    for field in range(fields):
        firsts[field] = rows if offsets is None else 0
    if offsets is not None:
        for row in range(rows):
            for field in range(fields):
                start, stop = bag_range(offsets, row * fields + field)
                firsts[field] += stop - start
    regions[0] = 0
    for n in range(fields):
        regions[n + 1] = regions[n] + firsts[by_table[n]]
        firsts[by_table[n]] = regions[n]
    most = 0
    for t in range(len(table_bounds) - 1):
        most = max(most, regions[table_bounds[t + 1]] - regions[table_bounds[t]])
    return most


@kernel
def dedupe(
    ids: Ids,
    offsets: Indices | None,
    repeats: Indices | None,
    rows: int,
    by_table: Ints,
    table_bounds: Ints,
    regions: Ints,
    slots: Array,
    distinct: Ids,
    counts: Indices,
    numbers: Indices,
    sizes: Ints,
    part: int,
    parts: int,
) -> None:
    """Number each table's distinct ids. A thread takes whole tables.

    Table t is read by the fields `by_table[table_bounds[t] : table_bounds[t + 1]]`. From the start of their regions,
    `distinct` and `counts` get its `sizes[t]` distinct ids and their occurrences (an id stands for `repeats` of them),
    and `numbers` gets each occurrence's number. `slots` is scratch, `SLOTS_PER_ID` times the size of `ids`.
    """
    first_table, last_table = share(len(sizes), part, parts)
    table = slots[SLOTS_PER_ID * regions[table_bounds[first_table]] :]
    for t in range(first_table, last_table):
        base, end = regions[table_bounds[t]], regions[table_bounds[t + 1]]
        sizes[t] = 0
        if base == end:
            continue
        keys, tally, numbered = distinct[base:end], counts[base:end], numbers[base:end]
        bits = 1
        while 2 << bits <= SLOTS_PER_ID * len(keys):
            bits += 1
        for slot in range(1 << bits):
            table[slot] = 0
        for i in range(len(tally)):
            tally[i] = 0
        shift, mask = u64(64 - bits), u64((1 << bits) - 1)
        found, seen = u64(0), u64(0)
        for field in by_table[table_bounds[t] : table_bounds[t + 1]]:
            for row in range(rows):
                start, stop = bag_range(offsets, row * len(by_table) + field)
                for i in range(stop - start):
                    key = ids[u64(start + i)]
                    # Whether an id is new can't be predicted, so it isn't branched on: the id is written to the next
                    # free place regardless, and an empty slot points there.
                    keys[found] = key
                    at = ((key ^ (key >> u64(32))) * GOLDEN) >> shift
                    number = min(u64(table[at]) - u64(1), found)
                    while keys[number] != key:
                        at = (at + u64(1)) & mask
                        number = min(u64(table[at]) - u64(1), found)
                    table[at] = number + u64(1)
                    found += u64(number == found)
                    tally[number] += u32(1) if repeats is None else repeats[u64(start + i)]
                    numbered[seen] = number
                    seen += u64(1)
        sizes[t] = found


@kernel
def close_gaps(distinct: Ids, counts: Indices, table_bounds: Ints, regions: Ints, sizes: Ints, bounds: Ints) -> None:
    """Move each table's distinct ids and counts up against the last one's, to `bounds[t]` to `bounds[t + 1]`."""
    bounds[0] = 0
    for t in range(len(sizes)):
        source, target = u64(regions[table_bounds[t]]), u64(bounds[t])
        bounds[t + 1] = bounds[t] + sizes[t]
        for i in range(sizes[t]):
            distinct[target + u64(i)] = distinct[source + u64(i)]
            counts[target + u64(i)] = counts[source + u64(i)]


@kernel
def lay_out(bounds: Ints, dims: Ints, line: int, starts: Ints) -> int:
    """Where each table's rows start in a flat array, on a multiple of `line`. Returns the array's length."""
    starts[0] = 0
    for t in range(len(dims)):
        starts[t + 1] = starts[t] + -(-(bounds[t + 1] - bounds[t]) * dims[t] // line) * line
    return int(starts[len(dims)])


@kernel
def place(
    numbers: Indices,
    offsets: Indices | None,
    rows: int,
    table_of: Ints,
    cursors: Ints,
    starts: Ints,
    steps: Ints,
    places: Indices,
) -> None:
    """`places[i] = starts[t] + steps[t] * (the number of id i)`, in the batch's order. `cursors` starts as `firsts`."""
    fields = len(table_of)
    for block in range(0, rows, _ROWS_AT_ONCE):
        for field in range(fields):
            origin, step, cursor = starts[table_of[field]], steps[table_of[field]], u64(cursors[field])
            for row in range(block, min(block + _ROWS_AT_ONCE, rows)):
                start, stop = bag_range(offsets, row * fields + field)
                for i in range(stop - start):
                    places[u64(start + i)] = origin + step * numbers[cursor]
                    cursor += u64(1)
            cursors[field] = cursor


@kernel
def tally_clicks(
    places: Indices,
    offsets: Indices | None,
    clicked: Array,
    table_of: Ints,
    bounds: Ints,
    starts: Ints,
    dims: Ints,
    clicks: Indices,
) -> None:
    """Count each distinct id's occurrences in the rows that were clicked."""
    for row in range(len(clicked)):
        for field in range(len(table_of) * clicked[row]):
            t = table_of[field]
            start, stop = bag_range(offsets, row * len(table_of) + field)
            for i in range(start, stop):
                clicks[bounds[t] + u32(places[u64(i)] - starts[t]) // u32(dims[t])] += 1
