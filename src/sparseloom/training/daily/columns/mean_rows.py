"""What dropped columns gave the model on average, moved into its biases so that the scores stay calibrated."""

from collections.abc import Collection, Mapping
from itertools import combinations

import numpy as np

from sparseloom.arrays import Array
from sparseloom.config.resolved import InputConfig
from sparseloom.store.backend import Backend
from sparseloom.store.reading import read_counts, read_rows
from sparseloom.store.spec import DENSE, WIDE
from sparseloom.training.rearranging import DOT, ROW, Block, Moves
from sparseloom.training.state import RunState

_ROWS_READ_AT_ONCE = 1 << 16


class MeanRows:
    """Each input's mean over recent examples, by its table's counts. A day that lacks the column needn't be read."""

    def __init__(self, state: RunState, backend: Backend) -> None:
        self._job = state.job
        self._backend = backend
        self._inputs = InputConfig.of(state.job)
        self._table_means: dict[str, Array] = {}
        self._shares = _shares_with_a_value(state)

    def of(self, name: str) -> Array:
        """Return an input's mean row, in float64. A blank counts as zeros."""
        share = self._shares.get(name.removesuffix(WIDE), 1.0)
        if not share or name in self._inputs.sequences:
            return np.zeros(np.prod(self._inputs.shapes[name]))
        return share * self._mean_of_table(self._inputs.table_of[name])

    def of_block(self, block: Block) -> Array:
        """Return the mean of what some of a layer's weights multiply, taking columns to be independent."""
        if block.kind == ROW:
            return self.of(block.columns[0])
        if block.kind == DOT and len(block.columns) == 2:
            first, second = block.columns
            return np.array([(self.of(first) * self.of(second)).sum()])
        return np.zeros(block.size)

    def _mean_of_table(self, table: str) -> Array:
        """Return the mean of a table's rows, weighted by their shows. They are added in the order of their ids."""
        if table not in self._table_means:
            ids = np.sort(self._backend.ids(table))
            weighted_sum = np.zeros(self._inputs.tables[table].dim)
            total = 0.0
            for start in range(0, len(ids), _ROWS_READ_AT_ONCE):
                some_ids = ids[start : start + _ROWS_READ_AT_ONCE]
                shows = read_counts(self._backend, table, some_ids).show
                weighted_sum += (shows[:, None] * read_rows(self._backend, table, some_ids)).sum(axis=0)
                total += float(shows.sum())
            self._table_means[table] = weighted_sum / (total or 1.0)
        return self._table_means[table]

    def add_to_biases(
        self, weights: Mapping[str, Array], input_moves: Mapping[str, Moves], dropped: Collection[str]
    ) -> None:
        """Change the old model's dense `weights` in place.

        Args:
            weights: By table, each in its parameter's shape.
            input_moves: For each matrix [outputs, inputs] that changes, where its inputs go.
            dropped: The inputs that go.
        """
        for name, moves in input_moves.items():
            shift = np.zeros(len(weights[name]))
            for block, places in moves.lost.items():
                if any(column in dropped for column in block.columns):
                    shift += (weights[name][:, places] * self.of_block(block)).sum(axis=1)
            bias = name.removesuffix("weight") + "bias"
            if self._job.model == "dcnv2" and name.startswith(DENSE + "crosses.") and name.endswith(".0.weight"):
                layer = name.removesuffix("0.weight")
                bias = layer + "1.bias"
                shift = (weights[layer + "1.weight"] * shift).sum(axis=1)
            elif self._job.model == "deepfm" and bias not in weights:
                bias = self._output_bias
            if bias in weights and weights[bias].shape == shift.shape:
                weights[bias][:] += shift

        if self._output_bias in weights:
            weights[self._output_bias][:] += self._outside_layers(dropped)

    @property
    def _output_bias(self) -> str:
        last_layer = 2 * len(self._job.hidden or ())
        names = {"deepfm": "fm.bias", "wide-deep": f"deep.{last_layer}.bias"}
        return DENSE + names.get(self._job.model, "bias")

    def _outside_layers(self, dropped: Collection[str]) -> float:
        """Return the mean of the linear weights and the pairs of factors that go with the dropped inputs."""
        model = self._job.model
        names = list(self._inputs.shapes)
        if model == "wide-deep":
            return sum(float(self.of(name)[0]) for name in names if name in dropped and name.endswith(WIDE))
        if model not in ("lr", "fm", "deepfm", "ffm"):
            return 0.0
        total = sum(float(self.of(name)[0]) for name in names if name in dropped)
        if model == "lr":
            return total
        for (i, first), (j, second) in combinations(enumerate(names), 2):
            if first in dropped or second in dropped:
                first_factors = self.of(first)[1:]
                second_factors = self.of(second)[1:]
                if model == "ffm":
                    first_factors = first_factors.reshape(len(names), -1)[j]
                    second_factors = second_factors.reshape(len(names), -1)[i]
                total += float((first_factors * second_factors).sum())
        return total


def _shares_with_a_value(state: RunState) -> dict[str, float]:
    """Return each feature's share of the last day's examples, or 0 if its ids have weights, as no count has those."""
    last = next((day for day in reversed(state.days) if day.rows), None)
    blank = {}
    if last is not None:
        blank = last.drift.blank if last.drift else dict.fromkeys(last.blank_columns, 1.0)
    shares = {}
    for feature in state.encoding.features:
        if feature.weighted and feature.role not in ("multi", "sequence"):
            shares[feature.name] = 0.0
        elif feature.role != "numeric":  # A missing number has a row.
            shares[feature.name] = 1 - blank.get(feature.name, 0.0)
    return shares
