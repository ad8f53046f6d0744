"""Which of a user's columns each of a model's fields comes from, and examples with some fields shuffled or blank."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data.examples import Examples, join_bag_fields
from sparseloom.data.schema import Schema


def columns_by_field(schema: Schema) -> list[tuple[str, ...]]:
    """Return the columns that each field is read from: `ts` for `ts:hour`, and two or more for a cross.

    A position has none, as no prediction depends on it.
    """
    column_of = {feature.name: feature.column for feature in schema.column_features}
    by_field: list[tuple[str, ...]] = []
    for feature in schema.features:
        names = () if feature.role == "position" else feature.crossed or (feature.name,)
        by_field.append(tuple(dict.fromkeys(column_of[name] for name in names)))
    return by_field


def fields_by_column(schema: Schema) -> dict[str, list[int]]:
    """Return the fields that change with each column, but for the crosses.

    A user brings their history along, and a key the columns that are joined by it. Those are listed alone too.
    """
    user_of = {history.name: history.user for history in schema.histories}
    by_column: dict[str, list[int]] = {}
    for field, feature in enumerate(schema.column_features):
        if feature.role == "position":
            continue
        origins = [feature.column]
        if feature.column in user_of:
            origins.append(user_of[feature.column])
        for join in reversed(schema.joins):
            if join.key not in origins and any(name in join.columns for name in origins):
                origins.append(join.key)
        for name in origins:
            by_column.setdefault(name, []).append(field)
    return by_column


def with_fields_of(donors: Examples, fields: Sequence[int], examples: Examples) -> Examples:
    """Return the examples with some fields taken from as many others."""
    is_taken = np.zeros(examples.fields, bool)
    is_taken[list(fields)] = True

    one_hot = np.flatnonzero(is_taken[~examples.is_bag])
    if len(one_hot):
        examples = replace(examples, ids=examples.ids.copy(), present=examples.present.copy())
        examples.ids[one_hot] = donors.ids[one_hot]
        examples.present[one_hot] = donors.present[one_hot]

    if is_taken[examples.is_bag].any():
        bag_fields = []
        for field in np.flatnonzero(examples.is_bag).tolist():
            source = donors if is_taken[field] else examples
            bag_fields.append((source.field(field), source.id_weights(field)))
        offsets, ids, weights = join_bag_fields(bag_fields)
        examples = replace(examples, bag_offsets=offsets, bag_ids=ids, bag_weights=weights)
    return examples


def with_only(is_kept: Array, examples: Examples) -> Examples:
    """Return the examples without ids in any field that isn't marked. `is_kept` is [fields] of bool."""
    keeps_one_hot = is_kept[~examples.is_bag, None]
    keeps_bag = is_kept[examples.is_bag]
    lengths = examples.bag_lengths
    keeps_id = np.repeat(keeps_bag, lengths.sum(axis=1, dtype=np.int64))
    return replace(
        examples,
        ids=examples.ids * keeps_one_hot,
        present=examples.present & keeps_one_hot,
        bag_offsets=np.append(0, (lengths * keeps_bag[:, None]).cumsum(dtype=np.int64)).astype(np.uint32),
        bag_ids=examples.bag_ids[keeps_id],
        bag_weights=examples.bag_weights[keeps_id],
    )
