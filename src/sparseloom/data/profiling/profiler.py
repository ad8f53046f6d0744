"""A look at the data before training: what its columns hold, and the numbers that a schema needs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.data import sampler
from sparseloom.data.bad_rows import BadRows, Locate, column_errors, without_bad_cells
from sparseloom.data.cells.numbers import implied_mark, numbers
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import Join, apply_joins, source_columns
from sparseloom.data.options import DecimalSeparator
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.sample import ColumnSample
from sparseloom.data.schema import Feature, Label, Schema
from sparseloom.errors import InputError, choices

SAMPLE_ROWS = 1 << 17
_GLANCE_ROWS = 4096
_GLANCE_CELLS = 1 << 18
_MOST_BUCKETS_A_VECTOR = 2048
_FEWEST_BUCKETS = 8


class Profiler:
    def __init__(self, shelf: IndexedDataset, locate: Locate, joins: Sequence[Join]) -> None:
        self.rows, self.locate = len(shelf), locate
        self.stats: Mapping[str, ColumnStats] = {}
        self._shelf, self._joins = shelf, joins
        self._bad_keys: list[int] = []

    def sample_columns(self, columns: Sequence[str], seed: int) -> dict[str, ColumnSample]:
        """Return a small sample of each column, and a smaller one if there are hundreds."""
        rows = min(max(_GLANCE_CELLS // max(len(columns), 1), _GLANCE_ROWS // 8), _GLANCE_ROWS)
        chunks = list(self.sample(columns, rows, seed, "glance"))
        return {name: ColumnSample.of(chunks, name) for name in columns}

    def collect_stats(self, facts: Mapping[str, ColumnStats]) -> None:
        """Read the columns of `facts` through. One without a role yet is left once it is clearly text or lists."""
        self.stats = facts
        wanted = list(facts)
        for chunk in self._widened(self._shelf.scan(lambda: source_columns(self._joins, wanted))):
            for name in tuple(wanted):
                with column_errors("column", name, chunk, self.locate) as array:
                    facts[name].add(array, chunk.rows)
                if facts[name].is_settled(self.rows):
                    wanted.remove(name)
            if not wanted:
                break

    def _widened(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Add the joined columns. A row with a bad key is passed over here, and reported or skipped later."""
        for chunk in chunks:
            while len(chunk.rows):
                try:
                    yield apply_joins(self._joins, chunk, self.locate)
                    break
                except BadRows as error:
                    if error.wrong is None or error.wrong.all():
                        raise
                    self._bad_keys.append(int(chunk.rows[error.wrong.argmax()]))
                    chunk = Chunk(chunk.batch.filter(~error.wrong), chunk.rows[~error.wrong])

    def sample(self, columns: Sequence[str], count: int, seed: int, purpose: str = "sample") -> Iterator[Chunk]:
        """Rows from all over."""
        rows = sampler.stratified_sample(self.rows, min(self.rows, count), seed, purpose)
        return self._widened(self._shelf.take(rows, source_columns(self._joins, columns)))

    def complete(self, schema: Schema) -> Schema:
        """The schema with what it needs to tell a bad row: each label's other word, and the decimal mark."""
        labels = tuple(label if label.positive is None else self._with_negative(label) for label in schema.labels)
        return schema.model_copy(update={"labels": labels, "decimal": self.decimal_separator(schema.decimal)})

    def decimal_separator(self, given: DecimalSeparator | None) -> DecimalSeparator | None:
        """Return the mark that the columns of numbers imply, if any of their cells needs one."""
        counted = [
            facts for facts in self.stats.values() if facts.read_as != "undecided" or facts.role(None) == "numeric"
        ]
        if given is not None or not any(facts["unclear"] for facts in counted):
            return given
        has_decimal_commas = any(facts["decimal comma"] for facts in counted)
        return implied_mark(has_decimal_commas, any(facts["grouped"] for facts in counted))

    def _with_negative(self, label: Label) -> Label:
        assert label.positive is not None
        words = self.stats[label.name].words
        missing = label.rules.missing_numbers
        others = sorted(words.keys() - {label.positive, ""}, key=lambda word: (word in missing, -words[word], word))
        if label.positive not in words and len(others) > 1:
            raise InputError(
                f'--positive is "{label.positive}", which the label "{label.name}" never is. '
                + choices(label.positive, others)
            )
        return label.model_copy(update={"negative": others[0] if others else None})

    def fit(self, schema: Schema, seed: int) -> Schema:
        """The schema with its bucket edges and scales, once it has passed `check`."""
        features = self.fit_features(schema.features, schema.decimal, seed)
        targets = [label.name for label in schema.labels] + ([schema.weight] if schema.weight else [])
        parts: dict[str, list[Floats]] = {name: [] for name in targets}
        for chunk in self.sample(targets, SAMPLE_ROWS, seed):
            if schema.weight:
                with column_errors("weight", schema.weight, chunk, self.locate) as array:
                    parts[schema.weight].append(numbers(array, decimal_separator=schema.decimal))
            for label in schema.labels:
                with column_errors("label", label.name, chunk, self.locate) as array:
                    parts[label.name].append(label.encode(array, True, schema.decimal))
        sample = {name: np.concatenate(values) for name, values in parts.items()}
        for label in schema.labels:
            if label.only_if is not None:
                sample[label.name][sample[label.only_if] != 1] = np.nan
        weights = np.ones(len(sample[schema.labels[0].name])) if schema.weight is None else sample[schema.weight]
        if not weights.any():
            raise InputError(f'The weights in "{schema.weight}" are all 0, so there is nothing to train on.')
        labels = [_scaled(label, sample[label.name], weights) for label in schema.labels]
        mean_weight = math.fsum(weights.tolist()) / len(weights)
        return schema.model_copy(update={"features": features, "labels": tuple(labels), "mean_weight": mean_weight})

    def fit_features(
        self, features: Sequence[Feature], decimal_separator: DecimalSeparator | None, seed: int
    ) -> tuple[Feature, ...]:
        """Return the features with their bucket edges."""
        bucketed = [feature for feature in features if feature.transform == "buckets"]
        buckets = bucket_count(self.rows)
        changes: dict[str, dict[str, object]] = {}
        scalars = [feature for feature in bucketed if not feature.vector_edges]
        for name, values in self._numbers(scalars, SAMPLE_ROWS, decimal_separator, seed).items():
            changes[name] = {"edges": edges(values, buckets)}
        # A vector may have hundreds of positions, so it gets a smaller sample, and fewer buckets for each.
        vectors = [feature for feature in bucketed if feature.vector_edges]
        for name, values in self._numbers(vectors, _GLANCE_ROWS, decimal_separator, seed).items():
            count = min(buckets, max(_MOST_BUCKETS_A_VECTOR // values.shape[1], _FEWEST_BUCKETS))
            changes[name] = {"vector_edges": tuple(edges(position, count) for position in values.T)}
        return tuple(Feature(**{**dict(feature), **changes.get(feature.name, {})}) for feature in features)

    def _numbers(
        self, features: Sequence[Feature], rows: int, decimal_separator: DecimalSeparator | None, seed: int
    ) -> dict[str, Floats]:
        if not features:
            return {}
        parts: dict[str, list[Floats]] = {feature.name: [] for feature in features}
        for chunk in self.sample(list(parts), rows, seed):
            for feature in features:
                with column_errors("column", feature.name, chunk, self.locate) as array:
                    parts[feature.name].append(
                        without_bad_cells(partial(feature.numbers, decimal_separator=decimal_separator), array)
                    )
        return {name: np.concatenate(values) for name, values in parts.items()}

    def check(self, schema: Schema) -> None:
        """The first cell of each kind stands for the rest, so a bad one is reported now and not hours into training."""
        suspects = sorted({row for facts in self.stats.values() for row in facts.firsts.values()}.union(self._bad_keys))
        for chunk in self._shelf.take_by_source_row(np.array(suspects, np.int64), schema.columns):
            schema.encode(chunk, self.locate)
        for label in schema.labels:
            facts = self.stats[label.name]
            if label.task == "binary" and facts["zero"] and facts["minus one"]:
                rarer = min(("minus one", "zero"), key=facts.__getitem__)
                raise InputError(
                    f'{self.locate(facts.firsts[rarer])}: label "{label.name}" has both 0 and -1 beside 1. Use one of '
                    "them for a negative, or pass --task regression."
                )
        ids = {feature.name for feature in schema.features if feature.role != "numeric"}
        for name, facts in self.stats.items():
            if name not in ids and facts["thousands point"] and not facts["decimal point"]:
                raise InputError(
                    f'{self.locate(facts.firsts["thousands point"])}: column "{name}" has decimal commas, and here a '
                    "point that may mark thousands. Save the numbers without thousands marks."
                )


def bucket_count(rows: int) -> int:
    return min(max(round(rows ** (1 / 3)), _FEWEST_BUCKETS), 256)


def edges(values: Floats, buckets: int) -> tuple[float, ...]:
    """Quantiles, closer together towards both ends, where a heavy tail's values differ most."""
    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return ()
    even = np.arange(1, buckets) / buckets
    shares = even * even * (3 - 2 * even)
    chosen = np.unique(known[(shares * len(known)).astype(np.int64)])
    if chosen[-1] == known[-1]:  # Nothing would fall above it, so put the edge just below: the top value is common.
        chosen = np.unique(np.append(chosen[:-1], known[known < known[-1]][-1:]))
    return tuple((chosen + 0).tolist())


def _scaled(label: Label, values: Floats, weights: Array) -> Label:
    known = ~np.isnan(values)
    values, weights = values[known].astype(np.float64), weights[known].astype(np.float64)
    total = math.fsum(weights.tolist())
    if total == 0:
        return label
    if label.task == "binary":
        share = (math.fsum(weights[values == 1].tolist()) / total * len(values) + 1) / (len(values) + 2)
        return label.model_copy(update={"offset": float(np.float32(math.log(share / (1 - share))))})
    mean = math.fsum((weights * values).tolist()) / total
    spread = math.sqrt(math.fsum((weights * (values - mean) ** 2).tolist()) / total)
    return label.model_copy(update={"offset": mean, "scale": spread or 1.0})
