"""The vectors of a catalogue's items, and of users."""

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Floats
from sparseloom.data.bad_rows import Locate
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.schema import Schema
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.runtime.towers import Towers


def item_vectors(catalogue: Catalogue, schema: Schema, towers: Towers) -> Floats:
    """Return [items, dim]. An item's features are its newest in the log, and those of the files joined on it."""
    vectors = np.empty((catalogue.size, towers.dim), np.float32)
    start = 0
    for batch in catalogue.batches():
        chunk = Chunk(batch, np.arange(start, start + len(batch)))
        examples = _encode_with_blanks(schema, chunk, lambda index: f"The catalogue's item {catalogue.items[index]}")
        vectors[start : start + len(batch)] = towers.item_vectors(examples)
        start += len(batch)
    return vectors


class UserTower:
    """Gives users' vectors, and zeros for an *unknown* user: one who has the vector of a user with every column blank.

    That is whoever has neither a recent item nor a feature that training has met.
    """

    def __init__(self, schema: Schema, towers: Towers) -> None:
        assert schema.retrieval is not None
        self._towers = towers
        nobody = Chunk(pa.record_batch({schema.retrieval.user: pa.nulls(1)}), np.arange(1))
        self._blank_vector = towers.user_vectors(_encode_with_blanks(schema, nobody, lambda _: "A blank user"))

    def vectors(self, examples: Examples) -> Floats:
        """Return [examples, dim]."""
        vectors = self._towers.user_vectors(examples)
        vectors[(vectors == self._blank_vector).all(axis=1)] = 0
        return vectors


def are_known(vectors: Floats) -> Array:
    """Mark the users or the items that the model knows anything of. The others' vectors are zeros."""
    return np.asarray(vectors.any(axis=1))


def _encode_with_blanks(schema: Schema, chunk: Chunk, locate: Locate) -> Examples:
    """Encode rows that have only some of the schema's columns."""
    schema = schema.model_copy(update={"weight": None, "group": None})
    columns = dict.fromkeys(schema.columns, pa.nulls(len(chunk.rows)))
    columns |= dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
    return schema.encode(Chunk(pa.record_batch(columns), chunk.rows), locate)
