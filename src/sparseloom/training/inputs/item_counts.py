"""Counting the items of the events that a two-tower model is about to train on."""

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data import spread
from sparseloom.data.cells.ids import to_id
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.retrieval import ItemCounts
from sparseloom.data.schema import Schema
from sparseloom.training.inputs.cataloguing import catalogue_of


def item_counts_of(dataset: IndexedDataset, schema: Schema, held_out: Ints | None = None) -> ItemCounts | None:
    """Return a dataset's counts without those of some events, or None if the schema is no two-tower model's."""
    if schema.retrieval is None:
        return None
    return spread.run(_count, dataset, schema, schema.retrieval.item, held_out)


@spread.task
def _count(dataset: IndexedDataset, schema: Schema, item: str, held_out: Ints | None) -> ItemCounts:
    catalogue = catalogue_of(dataset, schema, [item])
    counts = catalogue.counts.astype(np.int64)
    for chunk in [] if held_out is None else dataset.gather(held_out, [item]):
        ids = to_id(chunk.batch[item], schema.rules_of(item)).ids
        np.subtract.at(counts, catalogue.indices_of(ids), 1)
    item_field = [feature.name for feature in schema.features].index(item)
    return ItemCounts.of(item_field, catalogue.ids, counts)
