"""The vectors of a catalogue's items."""

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.schema import Schema
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.runtime.towers import Towers


def item_vectors(catalogue: Catalogue, schema: Schema, towers: Towers) -> Floats:
    """Return [items, dim]. An item's features are its newest in the log, and those of the files joined on it."""
    schema = schema.model_copy(update={"weight": None, "group": None})
    vectors = np.empty((catalogue.size, towers.dim), np.float32)
    start = 0
    for batch in catalogue.batches():
        columns = dict.fromkeys(schema.columns, pa.nulls(len(batch)))
        columns |= dict(zip(batch.schema.names, batch.columns, strict=True))
        chunk = Chunk(pa.record_batch(columns), np.arange(start, start + len(batch)))
        examples = schema.encode(chunk, lambda index: f"The catalogue's item {catalogue.items[index]}")
        vectors[start : start + len(batch)] = towers.item_vectors(examples)
        start += len(batch)
    return vectors
