"""From a batch's ids to each table's distinct ids, without sorting.

A batch is a grid of bags, row by row: bag `row * fields + field` holds `ids[offsets[bag] : offsets[bag + 1]]`, or just
`ids[bag]` when `offsets` is None. Field f reads table `table_of[f]`.
"""

from sparseloom.kernels.hashing import GOLDEN
from sparseloom.kernels.jit import Ids, Indices, Ints, i64, inline, kernel, u32, u64

SLOTS_PER_ID = 8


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
def measure(offsets: Indices | None, rows: int, table_of: Ints, regions: Ints) -> None:
    """Give each table a region, `regions[t]` to `regions[t + 1]`, with room for all the ids that it is asked for."""
    for t in range(len(regions)):
        regions[t] = 0
    for field in range(len(table_of)):
        size = rows
        if offsets is not None:
            size = 0
            for row in range(rows):
                start, stop = bag_range(offsets, row * len(table_of) + field)
                size += stop - start
        regions[table_of[field] + 1] += size
    for t in range(1, len(regions)):
        regions[t] += regions[t - 1]


@kernel
def dedupe(
    ids: Ids,
    offsets: Indices | None,
    repeats: Indices | None,
    rows: int,
    fields: Ints,
    field_bounds: Ints,
    regions: Ints,
    slots: Indices,
    distinct: Ids,
    counts: Indices,
    numbers: Indices,
    sizes: Ints,
    part: int,
    parts: int,
) -> None:
    """Number each table's ids in order of first appearance. A thread takes whole tables.

    Table t is read by `fields[field_bounds[t] : field_bounds[t + 1]]`. Its region of `distinct` and `counts` gets its
    `sizes[t]` distinct ids and their occurrences (an id stands for `repeats` of them), and its region of `numbers` gets
    each occurrence's number. `slots` is scratch, `SLOTS_PER_ID` times the size of `ids`.
    """
    first_table, last_table = share(len(sizes), part, parts)
    table = slots[SLOTS_PER_ID * regions[first_table] :]
    for t in range(first_table, last_table):
        base, room = u64(regions[t]), regions[t + 1] - regions[t]
        sizes[t] = 0
        if room == 0:
            continue
        bits = 1
        while 2 << bits <= SLOTS_PER_ID * room:
            bits += 1
        for slot in range(1 << bits):
            table[slot] = 0
        for i in range(room):
            counts[base + u64(i)] = 0
        shift, mask = u64(64 - bits), u64((1 << bits) - 1)
        found, seen = u64(0), base
        for row in range(rows):
            for f in range(field_bounds[t], field_bounds[t + 1]):
                start, stop = bag_range(offsets, row * len(fields) + fields[u64(f)])
                for i in range(start, stop):
                    key = ids[u64(i)]
                    # Whether an id is new can't be predicted, so it isn't branched on: the id is written to the next
                    # free place regardless, and an empty slot points there.
                    distinct[base + found] = key
                    at = ((key ^ (key >> u64(32))) * GOLDEN) >> shift
                    number = min(u64(u32(table[at] - u32(1))), found)
                    while distinct[base + number] != key:
                        at = (at + u64(1)) & mask
                        number = min(u64(u32(table[at] - u32(1))), found)
                    table[at] = number + u64(1)
                    found += u64(number == found)
                    counts[base + number] += u32(1) if repeats is None else repeats[u64(i)]
                    numbers[seen] = number
                    seen += u64(1)
        sizes[t] = found


@kernel
def close_gaps(distinct: Ids, counts: Indices, regions: Ints, sizes: Ints, bounds: Ints) -> None:
    """Move each table's distinct ids and counts up against the last one's, to `bounds[t]` to `bounds[t + 1]`."""
    bounds[0] = 0
    for t in range(len(sizes)):
        source, target = u64(regions[t]), u64(bounds[t])
        bounds[t + 1] = bounds[t] + sizes[t]
        for i in range(sizes[t]):
            distinct[target + u64(i)] = distinct[source + u64(i)]
            counts[target + u64(i)] = counts[source + u64(i)]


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
    """`places[i] = starts[t] + steps[t] * (the number of id i)`, in the batch's order. `cursors` starts as `regions`."""
    for row in range(rows):
        for field in range(len(table_of)):
            t = u64(table_of[field])
            start, stop = bag_range(offsets, row * len(table_of) + field)
            for i in range(start, stop):
                places[u64(i)] = starts[t] + steps[t] * numbers[u64(cursors[t])]
                cursors[t] += 1
