"""What a model is asked and what it answers, counted for /metrics."""

import threading
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data.cells.ids import Bags
from sparseloom.data.examples import Examples
from sparseloom.data.features.feature import IDS_PER_POSITION, Feature
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.kernels.embedding.request_counts import count_blanks, count_predictions
from sparseloom.kernels.embedding.unknown_ids import Tally

_PROBABILITIES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_DEVIATIONS = (-4, -3, -2, -1.5, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)


class Counts(NamedTuple):
    """Some requests' sums."""

    instances: Ints  # [1]
    blanks: Ints  # [columns]
    ids: Ints  # [id columns]
    unknown_ids: Ints  # [id columns]
    buckets: Ints  # [labels, edges + 1]: the predictions up to each edge and above the one before.
    prediction_sums: Array  # [labels]


class Traffic:
    """Counts one checkpoint's requests, on any number of threads.

    Args:
        schema: The model's encoding.
        id_columns: Its columns whose unknown ids are counted.
    """

    def __init__(self, schema: Schema, id_columns: list[str]) -> None:
        self._blank_counter = _BlankCounter(schema)
        self.columns = self._blank_counter.columns
        self.id_columns = id_columns
        self.edges = {label.name: _edges_of(label) for label in schema.labels}
        """The upper bounds of each label's buckets."""
        self._edge_matrix = np.array(list(self.edges.values()), np.float64)
        self._lock = threading.Lock()
        self._totals = Counts(
            instances=np.zeros(1, np.int64),
            blanks=np.zeros(len(self.columns), np.int64),
            ids=np.zeros(len(id_columns), np.int64),
            unknown_ids=np.zeros(len(id_columns), np.int64),
            buckets=np.zeros((len(self.edges), len(_PROBABILITIES) + 1), np.int64),
            prediction_sums=np.zeros(len(self.edges)),
        )
        self._at_start = self.totals()

    def carry_on_from(self, earlier: "Traffic") -> None:
        """Add to an earlier checkpoint's totals from now on, unless that had other columns or labels."""
        if (self.columns, self.id_columns, self.edges) == (earlier.columns, earlier.id_columns, earlier.edges):
            self._lock = earlier._lock
            self._totals = earlier._totals
            self._at_start = self.totals()

    def add(self, examples: Examples, tally: Tally, predictions: Floats) -> None:
        """Count a request that has been answered. `predictions` is [instances, labels]."""
        instances, blanks, ids, unknown_ids, buckets, sums = self._totals
        with self._lock:
            instances[0] += len(examples)
            ids += tally.num_ids
            unknown_ids += tally.num_unknown
            self._blank_counter.add(examples, blanks)
            count_predictions(np.ascontiguousarray(predictions), self._edge_matrix, buckets, sums)

    def totals(self) -> Counts:
        """Return a copy of the totals."""
        with self._lock:
            return Counts(*(total.copy() for total in self._totals))

    def since_start(self, totals: Counts) -> Counts:
        """Return the part of some totals that came after this checkpoint was taken up."""
        return Counts(*(now - then for now, then in zip(totals, self._at_start, strict=True)))


def _edges_of(label: Label) -> list[float]:
    """Return probabilities, or for a regression values around its training labels' mean."""
    if label.task == "binary":
        return list(_PROBABILITIES)
    digits = 2 - int(np.floor(np.log10(label.scale)))
    return [round(label.offset + deviations * label.scale, digits) for deviations in _DEVIATIONS]


class _BlankCounter:
    """Tells the blank cells by their ids, for the features that a request's columns give."""

    def __init__(self, schema: Schema) -> None:
        one_hot = [feature for feature in schema.features if not feature.weighted]
        self._is_bucket = np.array([feature.role == "numeric" for feature in one_hot], np.bool_)
        self._places = np.flatnonzero([_is_read(feature) for feature in one_hot])
        self._bags = [(field, each) for field, each in enumerate(schema.features) if each.weighted and _is_read(each)]
        self.columns = [one_hot[place].name for place in self._places] + [feature.name for _, feature in self._bags]

    def add(self, examples: Examples, blanks: Ints) -> None:
        """Add to the number of blanks in each of `columns`."""
        count_blanks(examples.ids, examples.present.view(np.uint8), self._is_bucket, self._places, blanks)
        for column, (field, feature) in enumerate(self._bags, len(self._places)):
            blanks[column] += _num_blank_bags(feature, examples.field(field))


def _is_read(feature: Feature) -> bool:
    return not feature.crossed and feature.role != "position"


def _num_blank_bags(feature: Feature, bags: Bags) -> int:
    """Count a field's blanks. Those of numbers and vectors have ids of their own, as `Feature.encode` says."""
    if feature.scaling is not None:
        is_blank = bags.ids == feature.scaling.size
    elif feature.vector_edges:
        buckets = bags.ids.reshape(len(bags.lengths), -1) % np.uint64(IDS_PER_POSITION)
        is_blank = ~buckets.any(axis=1)
    elif feature.role == "numeric":
        is_blank = bags.ids == 0
    else:
        is_blank = bags.lengths == 0
    return int(np.count_nonzero(is_blank))
