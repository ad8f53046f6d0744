"""A request's plain cells as ids, all fields in one call. It has too few examples to pay for a call each."""

from typing import NamedTuple

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.kernels.jit import inline, kernel
from sparseloom.kernels.parse.buckets import bucketize
from sparseloom.kernels.parse.encode import LARGEST_NUMBER, Use, cell_to_number, text_to_ids

_NUMBER = int(Use.NUMBER)


class PlainFields(NamedTuple):
    """Some one-hot fields, whose plain cells are read alike under any rules."""

    uses: Ints  # [fields] of `Use`
    places: Ints  # [fields]: each one's place among all the one-hot fields.
    edges: Floats  # Field f has the bucket edges `edges[edge_offsets[f] : edge_offsets[f + 1]]`.
    edge_offsets: Ints  # [fields + 1]


@inline
def _read_numbers(data: Array, offsets: Array, values: Floats) -> bool:
    """Return whether all the cells are blanks or plain numbers."""
    for i in range(len(values)):
        is_exact, value = cell_to_number(data, offsets[i], offsets[i + 1])
        if not is_exact or abs(value) > LARGEST_NUMBER:
            return False
        values[i] = value
    return True


@kernel
def encode_plain(
    data: Array, offsets: Array, fields: PlainFields, values: Floats, ids: Ids, present: Array, is_written: Array
) -> int:
    """Write the fields whose cells are all plain, and return how many those are.

    offsets:       [fields * cells + 1], one field after another. A single cell stands for every instance.
    values:        [cells], scratch.
    ids, present:  [one-hot fields, instances], written. `present` is uint8.
    is_written:    [one-hot fields] bool, set for those that are.
    """
    num_cells = len(values)
    num_written = 0
    for field in range(len(fields.uses)):
        place = fields.places[field]
        cell_offsets = offsets[field * num_cells :]
        field_ids = ids[place]
        field_present = present[place]
        if fields.uses[field] == _NUMBER:
            if not _read_numbers(data, cell_offsets, values):
                continue
            bucketize(values, fields.edges[fields.edge_offsets[field] : fields.edge_offsets[field + 1]], field_ids)
            for i in range(num_cells):
                field_present[i] = 1
        elif not text_to_ids(data, cell_offsets, fields.uses[field], field_ids[:num_cells], field_present):
            continue

        first_id = field_ids[0]
        first_present = field_present[0]
        for i in range(num_cells, len(field_ids)):
            field_ids[i] = first_id
            field_present[i] = first_present
        is_written[place] = True
        num_written += 1
    return num_written
