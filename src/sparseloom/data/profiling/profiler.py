"""A look at the data before training: what its columns hold, and the numbers that a schema needs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data import sampler
from sparseloom.data.bad_rows import column_errors, without_bad_cells
from sparseloom.data.cells.numbers import implied_decimal_separator, numbers
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import Join, source_columns
from sparseloom.data.label import Label
from sparseloom.data.options import DecimalSeparator
from sparseloom.data.profiling.buckets import MIN_BUCKETS, bucket_edges, num_buckets_for
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.label_checks import check_weighted_label
from sparseloom.data.profiling.sample import ColumnSample
from sparseloom.data.profiling.stats_pass import collect_stats, with_joins
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, choices

SAMPLE_ROWS = 1 << 17
"""The examples from which bucket edges and labels' scales are taken."""
_SMALL_SAMPLE = 4096
_SMALLEST_SAMPLE = 512
_SMALL_SAMPLE_CELLS = 1 << 18
_MAX_BUCKETS_PER_VECTOR = 2048


class Profiler:
    """Reads a dataset, with its joined columns, to learn what a schema needs.

    Its steps come in this order: `sample_columns`, from which the columns' forms are guessed; `collect_stats`, from
    which their roles follow; and then `complete`, `check` and `fit` on the schema that has those roles.
    """

    def __init__(self, dataset: IndexedDataset, joins: Sequence[Join]) -> None:
        self.rows = len(dataset)
        self.columns = dataset.source.columns
        self.locate = dataset.source.locate
        self.stats: Mapping[str, ColumnStats] = {}
        self._dataset = dataset
        self.joins = joins
        self._examples_with_bad_keys: list[int] = []

    def sample(self, columns: Sequence[str], count: int, seed: int) -> Iterator[Chunk]:
        """Return up to `count` examples from all over the data."""
        return self._take(sampler.stratified_sample(self.rows, min(self.rows, count), seed, "sample"), columns)

    def _take(self, examples: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        chunks = self._dataset.gather(examples, source_columns(self.joins, columns))
        return with_joins(chunks, self.joins, self.locate, self._examples_with_bad_keys)

    def sample_columns(self, columns: Sequence[str], seed: int) -> dict[str, ColumnSample]:
        """Return a small sample of each column, and a smaller one if there are hundreds."""
        if not columns:
            return {}
        count = _SMALL_SAMPLE_CELLS // len(columns)
        count = min(max(count, _SMALLEST_SAMPLE), _SMALL_SAMPLE)
        count = min(self.rows, count)
        examples = sampler.stratified_sample(self.rows, count, seed, "glance", sampler.FEW_BLOCKS_SAMPLED)
        chunks = list(self._take(examples, columns))
        return {name: ColumnSample.of(chunks, name) for name in columns}

    def collect_stats(self, stats: Mapping[str, ColumnStats]) -> None:
        """Fill in these columns' statistics."""
        self.stats, with_bad_keys = collect_stats(self._dataset, self.joins, stats)
        self._examples_with_bad_keys += with_bad_keys

    def decimal_separator(self, given: DecimalSeparator | None) -> DecimalSeparator | None:
        """Return the given separator, or else the one that the columns of numbers imply, if a cell needs one."""
        if given is not None:
            return given
        numeric = [
            stats for stats in self.stats.values() if stats.read_as != "undecided" or stats.role(None) == "numeric"
        ]
        if not any(stats["unclear"] for stats in numeric):
            return None
        return implied_decimal_separator(
            has_decimal_commas=any(stats["decimal comma"] for stats in numeric),
            has_thousands_commas=any(stats["grouped"] for stats in numeric),
        )

    def complete(self, schema: Schema) -> Schema:
        """Return the schema with what it needs to tell a bad row: labels' other words, and the decimal separator."""
        labels = tuple(self._with_negative(label) for label in schema.labels)
        return schema.model_copy(update={"labels": labels, "decimal": self.decimal_separator(schema.decimal)})

    def _with_negative(self, label: Label) -> Label:
        """Give a label of words its negative: the commonest other word, and if possible none for a missing value."""
        if label.positive is None:
            return label
        counts = self.stats[label.name].words
        missing = label.rules.missing_numbers
        others = sorted(counts.keys() - {label.positive, ""}, key=lambda word: (word in missing, -counts[word], word))
        if label.positive not in counts and len(others) > 1:
            raise InputError(
                f'--positive is "{label.positive}", which the label "{label.name}" never is. '
                + choices(label.positive, others)
            )
        return label.model_copy(update={"negative": others[0] if others else None})

    def check(self, schema: Schema) -> None:
        """Report a bad cell now, and not hours into training. The first cell of each kind stands for the rest."""
        suspects = set(self._examples_with_bad_keys)
        for stats in self.stats.values():
            suspects.update(stats.first_examples.values())
        for chunk in self._dataset.take_by_source_row(np.array(sorted(suspects), np.int64), schema.columns):
            schema.encode(chunk, self.locate)

        for label in schema.labels:
            self._check_one_negative(label)
        id_columns = {feature.name for feature in schema.features if feature.role != "numeric"}
        for name in self.stats:
            if name not in id_columns:
                self._check_points_among_commas(name)

    def _check_one_negative(self, label: Label) -> None:
        stats = self.stats[label.name]
        if label.task == "binary" and stats["zero"] and stats["minus one"]:
            rarer = "zero" if stats["zero"] < stats["minus one"] else "minus one"
            raise InputError(
                f'{self.locate(stats.first_examples[rarer])}: label "{label.name}" has both 0 and -1 beside 1. Use one '
                "of them for a negative, or pass --task regression."
            )

    def _check_points_among_commas(self, name: str) -> None:
        stats = self.stats[name]
        if stats["thousands point"] and not stats["decimal point"]:
            raise InputError(
                f'{self.locate(stats.first_examples["thousands point"])}: column "{name}" has decimal commas, and here '
                "a point that may mark thousands. Save the numbers without thousands marks."
            )

    def fit(self, schema: Schema, seed: int) -> Schema:
        """Return the schema with its bucket edges, labels' scales and mean weight. It must have passed `check`."""
        columns = [feature.column for feature in _bucketed_scalars(schema.features)]
        sample = list(self.sample([*columns, *_target_names(schema)], SAMPLE_ROWS, seed))
        features = self.fit_features(schema.features, schema.decimal, seed, sample)
        targets = self._targets_in(sample, schema)
        if schema.weight is None:
            weights = np.ones(len(targets[schema.labels[0].name]), np.float32)
        else:
            weights = targets[schema.weight]
            if not weights.any():
                raise InputError(f'The weights in "{schema.weight}" are all 0, so there is nothing to train on.')
            for label in schema.labels:
                is_whole = self.rows <= SAMPLE_ROWS
                check_weighted_label(label, targets[label.name], weights, schema.weight, is_whole)

        labels = tuple(_with_scale(label, targets[label.name], weights) for label in schema.labels)
        mean_weight = _exact_sum(weights) / len(weights)
        return schema.model_copy(update={"features": features, "labels": labels, "mean_weight": mean_weight})

    def _targets_in(self, sample: Iterable[Chunk], schema: Schema) -> dict[str, Floats]:
        """Return a sample's labels and weights, by column. A label is NaN where it is blank or doesn't count."""
        parts: dict[str, list[Floats]] = {name: [] for name in _target_names(schema)}
        for chunk in sample:
            if schema.weight:
                with column_errors("weight", schema.weight, chunk, self.locate) as cells:
                    parts[schema.weight].append(numbers(cells, decimal_separator=schema.decimal))
            for label in schema.labels:
                with column_errors("label", label.name, chunk, self.locate) as cells:
                    parts[label.name].append(label.encode(cells, may_be_blank=True, decimal_separator=schema.decimal))

        targets = {name: np.concatenate(values) for name, values in parts.items()}
        for label in schema.labels:
            if label.only_if is not None:
                targets[label.name][targets[label.only_if] != 1] = np.nan
        return targets

    def fit_features(
        self,
        features: Sequence[Feature],
        decimal_separator: DecimalSeparator | None,
        seed: int,
        sample: Iterable[Chunk] | None = None,
    ) -> tuple[Feature, ...]:
        """Return the features with their bucket edges. A `sample` of `SAMPLE_ROWS` may have been taken already."""
        num_buckets = num_buckets_for(self.rows)
        changes: dict[str, dict[str, Any]] = {}

        scalars = _bucketed_scalars(features)
        if sample is None:
            sample = self._sample_of(scalars, SAMPLE_ROWS, seed)
        for name, values in self._numbers_in(sample, scalars, decimal_separator).items():
            changes[name] = {"edges": bucket_edges(values, num_buckets)}

        # A vector may have hundreds of positions, so it gets a smaller sample, and fewer buckets for each.
        vectors = [feature for feature in features if feature.transform == "buckets" and feature.vector_edges]
        small_sample = self._sample_of(vectors, _SMALL_SAMPLE, seed)
        for name, values in self._numbers_in(small_sample, vectors, decimal_separator).items():
            per_position = min(num_buckets, max(_MAX_BUCKETS_PER_VECTOR // values.shape[1], MIN_BUCKETS))
            changes[name] = {"vector_edges": tuple(bucket_edges(position, per_position) for position in values.T)}

        # Built anew, since a copy would keep the edges that the feature has cached.
        return tuple(Feature(**(dict(feature) | changes.get(feature.name, {}))) for feature in features)

    def _sample_of(self, features: Sequence[Feature], count: int, seed: int) -> Iterable[Chunk]:
        return self.sample([feature.column for feature in features], count, seed) if features else ()

    def _numbers_in(
        self, sample: Iterable[Chunk], features: Sequence[Feature], decimal_separator: DecimalSeparator | None
    ) -> dict[str, Floats]:
        parts: dict[str, list[Floats]] = {feature.name: [] for feature in features}
        for chunk in sample:
            for feature in features:
                read = partial(feature.numbers, decimal_separator=decimal_separator)
                with column_errors("column", feature.column, chunk, self.locate) as cells:
                    parts[feature.name].append(without_bad_cells(read, cells))
        return {name: np.concatenate(values) for name, values in parts.items()}


def _bucketed_scalars(features: Sequence[Feature]) -> list[Feature]:
    return [feature for feature in features if feature.transform == "buckets" and not feature.vector_edges]


def _target_names(schema: Schema) -> list[str]:
    names = [label.name for label in schema.labels]
    return [*names, schema.weight] if schema.weight else names


def _with_scale(label: Label, values: Floats, weights: Array) -> Label:
    """Return the label with the offset and scale by which an output of 0 is the best constant."""
    is_known = ~np.isnan(values)
    known = values[is_known].astype(np.float64)
    weights = weights[is_known].astype(np.float64)
    total_weight = _exact_sum(weights)
    if total_weight == 0:
        return label

    if label.task == "binary":
        positives = _exact_sum(weights[known == 1]) / total_weight * len(known)
        rate = (positives + 1) / (len(known) + 2)  # Never 0 or 1, which have no logit.
        logit = math.log(rate / (1 - rate))
        return label.model_copy(update={"offset": float(np.float32(logit))})

    mean = _exact_sum(weights * known) / total_weight
    deviation = math.sqrt(_exact_sum(weights * (known - mean) ** 2) / total_weight)
    return label.model_copy(update={"offset": mean, "scale": deviation or 1.0})


def _exact_sum(values: Array) -> float:
    """Add without rounding on the way, so that the result is the same on any machine."""
    return math.fsum(values.tolist())
