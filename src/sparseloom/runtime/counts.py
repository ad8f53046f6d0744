"""--counts: how often an id has been shown and clicked, as two more features."""

from collections.abc import Sequence

import numpy as np

from sparseloom.arrays import Array, Ids
from sparseloom.config.resolved import CountedColumn
from sparseloom.data.examples import Examples
from sparseloom.store.backend import RowReader
from sparseloom.store.reading import read_counts


def with_count_features(examples: Examples, counted: Sequence[CountedColumn], reader: RowReader) -> Examples:
    """Return the examples with two more fields for each counted column, from the counts as they are now.

    One is a bucket of the id's shows, and the other of its shows per click. A blank cell counts as a new id.
    """
    if not counted:
        return examples
    new_fields = []
    for column in counted:
        shows, clicks = _shows_and_clicks(examples, column, reader)
        new_fields.append(_bucket(shows + 1, parts=2))
        new_fields.append(_bucket((shows + 2) / (clicks + 1), parts=4))
    return _append_fields(examples, np.stack(new_fields, axis=1))


def _shows_and_clicks(examples: Examples, column: CountedColumn, reader: RowReader) -> tuple[Array, Array]:
    bags = np.arange(len(examples)) * examples.fields + column.field
    starts = examples.offsets[bags]
    has_id = examples.offsets[bags + 1] > starts
    counts = read_counts(reader, column.table, examples.ids[starts[has_id]])

    shows = np.zeros(len(examples))
    clicks = np.zeros(len(examples))
    shows[has_id] = counts.show
    clicks[has_id] = counts.click
    return shows, clicks


def _bucket(values: Array, parts: int) -> Ids:
    """Number values from 1 up by their power of two, and which of its equal `parts`. No logarithm, so no rounding."""
    fractions, exponents = np.frexp(np.maximum(values, 1))
    return np.asarray(parts * (exponents - 1) + (2 * fractions - 1) * parts, np.uint64)


def _append_fields(examples: Examples, new_ids: Ids) -> Examples:
    """Return the examples with more fields of one id each. `new_ids` is [examples, new fields]."""
    example_ends = examples.offsets[examples.fields :: examples.fields].astype(np.int64)
    positions = example_ends.repeat(new_ids.shape[1])
    old_sizes = np.diff(examples.offsets).reshape(len(examples), examples.fields)
    sizes = np.hstack([old_sizes, np.ones(new_ids.shape, np.uint32)])
    return Examples(
        fields=examples.fields + new_ids.shape[1],
        ids=np.insert(examples.ids, positions, new_ids.reshape(-1)),
        offsets=np.append(0, sizes.cumsum()).astype(np.uint32),
        id_weights=None if examples.id_weights is None else np.insert(examples.id_weights, positions, 1),
        labels=examples.labels,
        weights=examples.weights,
        groups=examples.groups,
    )
