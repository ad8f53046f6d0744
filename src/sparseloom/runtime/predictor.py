"""A model's outputs for encoded examples. Validation, `eval`, `predict` and `serve` all get them here."""

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.data.examples import Examples
from sparseloom.repro import seeds
from sparseloom.runtime import counts
from sparseloom.runtime.base import ModelRuntime, Slices
from sparseloom.runtime.fused.models import NETWORKS
from sparseloom.runtime.inputs import Inputs, slice_sizes
from sparseloom.runtime.objectives import Outputs
from sparseloom.store.backend import RowReader
from sparseloom.store.dense import DenseGroup
from sparseloom.store.statistics import StatisticsLayout


class Predictor:
    """A model over any reader of rows, in this process or on shards. It may be used from any number of threads.

    Examples are cut into slices by their number, and a slice's outputs always have the same bits.
    """

    def __init__(self, model: ModelRuntime, reader: RowReader) -> None:
        self.model = model
        self._reader = reader
        self._inputs = Inputs(model.config.inputs)
        self._slice_size = model.config.slice_size
        self._seed = int(seeds.stream(model.config.seed, "slice"))
        self._dense = DenseGroup.stored(reader, model.weights())
        self._statistics = [StatisticsLayout.stored(reader, name) for name in model.statistics()]

    def load_weights(self) -> None:
        """Give the model the dense parameters and the running statistics that the reader has now."""
        [dense] = self._reader.pull([self._dense.unique_ids], train=False)
        moments = [layout.read(self._reader) for layout in self._statistics]
        self.model.load(self._dense.split(dense), moments, training=False)

    def plan(self, examples: Examples, is_shared: Array | None = None) -> Slices:
        """Dedupe the examples' ids, and cut the examples into slices. `model.outputs` takes those, with their rows.

        `is_shared` [fields] may say which fields are the same in all examples. A fused network pools those once.
        """
        examples = counts.with_count_features(examples, self.model.config.inputs.counted, self._reader)
        if self.model.config.name not in NETWORKS:
            is_shared = None
        if is_shared is not None and len(is_shared) < examples.fields:
            is_shared = np.append(is_shared, np.zeros(examples.fields - len(is_shared), np.bool_))
        sizes = slice_sizes(len(examples), self._slice_size)
        slices = self._inputs.slices(examples, sizes, examples.weights, lambda _: self._seed, is_shared)
        return slices._replace(model_plan=self.model.plan(slices))

    def pull(self, slices: Slices) -> Floats:
        """Return the rows of some slices' distinct ids."""
        [rows] = self._reader.pull([slices.lookup.unique_ids], train=False)
        return rows

    def outputs(self, examples: Examples) -> Outputs:
        """Compute with the weights as they were last loaded. This is for rows that never change: no thread waits."""
        slices = self.plan(examples)
        return self.model.outputs(self.pull(slices), slices)
