"""Counting the occurrences of ids that have no row, by column and by example."""

from typing import NamedTuple

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.kernels.embedding.pool import BagIndex
from sparseloom.kernels.jit import inline, kernel, u64


class Pulled(NamedTuple):
    """A batch's distinct ids, as in `UniqueIds`, with their rows and their counts."""

    id_offsets: Ints  # [tables + 1]
    rows: Floats
    counts: Array  # The flat array of `UniqueIds.for_counts`, viewed as float64.
    count_offsets: Ints  # [tables + 1], in float32s.


class Tally(NamedTuple):
    """What `count_unknown` adds to."""

    num_ids: Ints  # [columns]
    num_unknown: Ints  # [columns]
    has_unknown: Array  # [columns, examples] of bool, or with no examples if that isn't wanted.


@inline
def _has_row(bags: BagIndex, pulled: Pulled, t: int, index: int) -> bool:
    """An imported row has no shows and FTRL leaves rows at zero, so only both together mean that there is none."""
    counts_start = pulled.count_offsets[t] // 2 + 3 * index
    for k in range(3):
        if pulled.counts[u64(counts_start + k)] != 0:
            return True
    row_start = bags.value_offsets[t] + bags.dims[t] * index
    has_weights = False
    for k in range(bags.dims[t]):
        has_weights |= pulled.rows[u64(row_start + k)] != 0
    return has_weights


@kernel
def count_unknown(bags: BagIndex, pulled: Pulled, column_of_field: Ints, is_unknown: Array, tally: Tally) -> None:
    """Count each column's ids. A field whose column is -1 is passed over. `is_unknown` is scratch, [distinct ids]."""
    field_mask = (1 << bags.field_bits) - 1
    by_example = tally.has_unknown.shape[1] > 0
    for t in range(len(bags.dims)):
        is_counted = False
        for k in range(bags.field_offsets[t], bags.field_offsets[t + 1]):
            is_counted |= column_of_field[bags.fields_by_table[k]] >= 0
        if not is_counted:
            continue

        for index in range(pulled.id_offsets[t + 1] - pulled.id_offsets[t]):
            is_unknown[u64(index)] = not _has_row(bags, pulled, t, index)
        for occurrence in range(u64(bags.occurrence_offsets[t]), u64(bags.occurrence_offsets[t + 1])):
            position = bags.bag_positions[occurrence]
            column = column_of_field[u64(position & field_mask)]
            if column >= 0:
                lacks_row = is_unknown[u64(bags.inverse_indices[occurrence])]
                tally.num_ids[u64(column)] += 1
                tally.num_unknown[u64(column)] += lacks_row
                if by_example:
                    tally.has_unknown[u64(column), u64(position >> bags.field_bits)] |= lacks_row
