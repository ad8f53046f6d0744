"""`predict --explain`: what each column adds to an example's score, which is its logit, or for regression its value.

Both methods give Shapley values, in which a column that is left out has no ids. It reads as zeros, like an unknown id.
"""

from functools import lru_cache
from itertools import permutations

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Floats
from sparseloom.data.examples import Examples
from sparseloom.data.schema import Schema
from sparseloom.inference.explaining.columns import columns_by_field, with_only
from sparseloom.repro import seeds
from sparseloom.runtime.metrics import score_key
from sparseloom.runtime.objectives import Outputs
from sparseloom.store.dense import DenseGroup
from sparseloom.store.store import backend_of
from sparseloom.training.scoring import AddedColumns, Scorer

_PAIRWISE_MODELS = ("lr", "fm", "ffm")
_POOLED_FLOATS = 1 << 21
_MOST_COLUMNS_IN_EVERY_ORDER = 6
_PASSES = 200
"""About how often a batch is scored to explain it, if its columns are too many to take in every order."""


class Contributions(AddedColumns):
    """For each label, a `base` that all examples share and a `contribution_COLUMN` for each column.

    They add up to the score. A joined column and a history count as columns of their own.
    """

    def __init__(self, schema: Schema) -> None:
        by_field = columns_by_field(schema)
        self.labels = [label.name for label in schema.labels]
        self.columns = list(dict.fromkeys(name for names in by_field for name in names))
        places = {name: place for place, name in enumerate(self.columns)}
        self._columns_by_field = [[places[name] for name in names] for names in by_field]

    def fields(self) -> list[pa.Field]:
        return [pa.field(name, pa.float32()) for label in self.labels for name in self.names_for(label)]

    def names_for(self, label: str) -> list[str]:
        """Return the output's names for a label's base, and then for each column's contribution."""
        prefix = score_key("contribution", label, len(self.labels))
        return [score_key("base", label, len(self.labels)), *(f"{prefix}_{column}" for column in self.columns)]

    def compute(self, scorer: Scorer, examples: Examples, outputs: Outputs) -> list[pa.Array]:
        explain = self._by_formula if scorer.job.model in _PAIRWISE_MODELS else self._by_adding_columns
        terms = explain(scorer, examples)  # [1 + columns, examples, labels]
        by_label = np.ascontiguousarray(terms.transpose(2, 0, 1), np.float32)
        return [pa.array(values) for of_label in by_label for values in of_label]

    def _by_formula(self, scorer: Scorer, examples: Examples) -> Array:
        """Give each field its own weight and half of each pair that it is in. A cross's columns share its part."""
        inputs = scorer.runtime.config.inputs
        columns_by_input = [columns for columns in self._columns_by_field if columns]
        for counted in inputs.counted:  # Its shows, and its rate.
            columns_by_input += [self._columns_by_field[counted.field]] * 2

        by_input = []
        row_floats = sum(dim for (dim,) in inputs.shapes.values())
        for part in examples.split(max(_POOLED_FLOATS // row_floats, 1)):
            slices = scorer.predictor.plan(part)
            rows = slices.lookup.pool(scorer.predictor.pull(slices)).reshape(len(part), len(columns_by_input), -1)
            by_input.append(_shares_of_pairs(rows, is_field_aware=scorer.job.model == "ffm").T)

        terms = np.zeros((1 + len(self.columns), len(examples)))
        terms[0] = _bias(scorer)
        for columns, shares in zip(columns_by_input, np.concatenate(by_input, axis=1), strict=True):
            for column in columns:
                terms[1 + column] += shares / len(columns)

        [label] = scorer.schema.labels
        terms *= label.scale
        terms[0] += label.offset
        return terms[:, :, None]

    def _by_adding_columns(self, scorer: Scorer, examples: Examples) -> Array:
        """Fill the columns in one by one, credit each with the change in the score, and average over some orders."""
        num_columns = len(self.columns)
        needs = np.zeros((examples.fields, num_columns), bool)
        for field, columns in enumerate(self._columns_by_field):
            needs[field, columns] = True

        @lru_cache(maxsize=1 << _MOST_COLUMNS_IN_EVERY_ORDER)
        def score(is_left_out: bytes) -> Array:
            is_blank = np.asarray(needs[:, np.frombuffer(is_left_out, bool)].any(axis=1))
            return scorer.outputs(with_only(~is_blank, examples)).raw.astype(np.float64)

        base = score(np.ones(num_columns, bool).tobytes())
        terms = np.zeros((1 + num_columns, *base.shape))
        orders = _orders(num_columns)
        for order in orders:
            is_left_out = np.ones(num_columns, bool)
            before = base
            for column in order:
                is_left_out[column] = False
                after = score(is_left_out.tobytes())
                terms[1 + column] += after - before
                before = after
        terms /= len(orders)
        terms[0] = base
        return terms


def _shares_of_pairs(pooled: Floats, is_field_aware: bool) -> Array:
    """Return w_i + sum_{j != i} <v_i, v_j> / 2 as [examples, fields], from the rows (w_i, v_i) of each."""
    weights = pooled[:, :, 0].astype(np.float64)
    factors = pooled[:, :, 1:].astype(np.float64)
    if not is_field_aware:
        others = factors.sum(axis=1, keepdims=True) - factors
        return np.asarray(weights + (factors * others).sum(axis=2) / 2)

    num_examples, num_fields = weights.shape
    factors = factors.reshape(num_examples, num_fields, num_fields, -1)
    pairs = (factors * factors.swapaxes(1, 2)).sum(axis=3) * (1 - np.eye(num_fields))
    return np.asarray(weights + pairs.sum(axis=2) / 2)


def _bias(scorer: Scorer) -> float:
    reader = backend_of(scorer.store)
    group = DenseGroup.stored(reader, ["bias"])
    [values] = reader.pull([group.unique_ids], train=False)
    [bias] = group.split(values)
    return float(bias.item())


def _orders(num_columns: int) -> list[list[int]]:
    """Return every order of a few columns. Of more, return some with their reverses, which split each pair evenly.

    All examples get the same orders, so no explanation depends on the example's place in the data.
    """
    if num_columns <= _MOST_COLUMNS_IN_EVERY_ORDER:
        return [list(order) for order in permutations(range(num_columns))]
    orders = []
    for number in range(max(_PASSES // (2 * num_columns), 1)):
        order = seeds.shuffled(np.arange(num_columns), seeds.stream(0, "explain", number)).tolist()
        orders += [order, order[::-1]]
    return orders
