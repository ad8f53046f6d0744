"""A two-tower model's vectors for encoded examples. Validation, `recommend`, `serve` and `export` all get them here."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.data.examples import Examples
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.inputs import Inputs
from sparseloom.runtime.two_tower.runtime import TwoTowerRuntime
from sparseloom.store.backend import RowReader
from sparseloom.store.dense import DenseGroup
from sparseloom.store.lookup import Lookup

_EXAMPLES_AT_ONCE = 4096


class Towers:
    """A two-tower model over any reader of rows. It may be used from any number of threads.

    Examples have all the schema's fields, and each tower ignores the other's. A vector has length 1, so the dot product
    of a user's and an item's is their cosine, which is the score. An item of which no id has a row is all zeros. An
    example's bits don't depend on its neighbours.
    """

    def __init__(self, model: ModelRuntime, reader: RowReader) -> None:
        assert isinstance(model, TwoTowerRuntime)
        self._model = model
        self._reader = reader
        config = model.config.inputs
        self._inputs = Inputs(config)
        self._item_inputs = Inputs(replace(config, sequences={}))
        self._dense = DenseGroup.stored(reader, model.weights())
        self.dim = next(iter(config.tables.values())).dim

    def load_weights(self) -> None:
        """Give the model the dense parameters that the reader has now."""
        [dense] = self._reader.pull([self._dense.unique_ids], train=False)
        self._model.load(self._dense.split(dense), [], training=False)

    def user_vectors(self, examples: Examples) -> Floats:
        """Return [examples, dim], from each example's history and the user's features."""
        return self._vectors(examples, self._inputs, self._model.user_vectors)

    def item_vectors(self, examples: Examples) -> Floats:
        """Return [examples, dim], from each example's item and the item's features."""
        return self._vectors(examples, self._item_inputs, self._model.item_vectors)

    def _vectors(self, examples: Examples, inputs: Inputs, tower: Callable[[Floats, Lookup], Floats]) -> Floats:
        vectors = np.empty((len(examples), self.dim), np.float32)
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            part = examples.part(start, start + _EXAMPLES_AT_ONCE)
            lookup = inputs.slices(part, [len(part)], part.weights, seed=lambda _: 0).lookup
            [rows] = self._reader.pull([lookup.unique_ids], train=False)
            vectors[start : start + len(part)] = tower(rows, lookup)
        return vectors
