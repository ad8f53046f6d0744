"""A look at the data before training: what its columns hold, and the numbers that a schema needs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sparseloom.data import order
from sparseloom.data.base import Chunk
from sparseloom.data.facts import Facts
from sparseloom.data.faults import Locate, reading
from sparseloom.data.joins import Join, needed, widen
from sparseloom.data.numerals import MISSING, Mark, implied_mark, numbers
from sparseloom.data.schema import Feature, Label, Schema
from sparseloom.data.shelf import Shelf
from sparseloom.errors import InputError, choices
from sparseloom.kernels.jit import Array, Floats

SAMPLE_ROWS = 1 << 17


class Survey:
    def __init__(self, shelf: Shelf, locate: Locate, joins: Sequence[Join], facts: Mapping[str, Facts]) -> None:
        """Read the columns of `facts` through. One without a role yet is left once it is clearly text or lists."""
        self.rows, self.locate, self.facts = len(shelf), locate, facts
        self._shelf, self._joins = shelf, joins
        wanted = list(facts)
        for chunk in self._widened(shelf.scan(lambda: needed(joins, wanted))):
            for name in tuple(wanted):
                with reading("column", name, chunk, locate) as array:
                    facts[name].add(array, chunk.rows)
                if facts[name].is_settled(self.rows):
                    wanted.remove(name)

    def _widened(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return (widen(self._joins, chunk, self.locate) for chunk in chunks)

    def sample(self, columns: Sequence[str], count: int, seed: int, purpose: str = "sample") -> Iterator[Chunk]:
        """Rows from all over."""
        rows = order.scattered(self.rows, min(self.rows, count), seed, purpose)
        return self._widened(self._shelf.take(rows, needed(self._joins, columns)))

    def complete(self, schema: Schema) -> Schema:
        """The schema with what it needs to tell a bad row: each label's other word, and the decimal mark."""
        numeric = [each.name for each in schema.features if each.role == "numeric"]
        counted = [
            self.facts[name] for name in (*numeric, *(each.name for each in schema.labels), schema.weight) if name
        ]
        mark: Mark | None = schema.decimal
        if mark is None and any(facts["unclear"] for facts in counted):
            mark = implied_mark(*(any(facts[kind] for facts in counted) for kind in ("decimal comma", "grouped")))
        labels = tuple(label if label.positive is None else self._with_negative(label) for label in schema.labels)
        return schema.model_copy(update={"labels": labels, "decimal": mark})

    def _with_negative(self, label: Label) -> Label:
        assert label.positive is not None
        words = self.facts[label.name].words
        others = sorted(words.keys() - {label.positive, ""}, key=lambda word: (word in MISSING, -words[word], word))
        if label.positive not in words and len(others) > 1:
            raise InputError(
                f'--positive is "{label.positive}", which the label "{label.name}" never is. '
                + choices(label.positive, others)
            )
        return label.model_copy(update={"negative": others[0] if others else None})

    def fit(self, schema: Schema, seed: int) -> Schema:
        """The schema with its bucket edges and scales, once its rules are known to hold for the rows."""
        self.check(schema)
        bucketed = [feature.name for feature in schema.features if feature.transform == "buckets"]
        plain = bucketed + ([] if schema.weight is None else [schema.weight])
        parts: dict[str, list[Floats]] = {name: [] for name in (*plain, *(label.name for label in schema.labels))}
        for chunk in self.sample(list(parts), SAMPLE_ROWS, seed):
            for name in plain:
                with reading("column", name, chunk, self.locate) as array:
                    parts[name].append(numbers(array, "not a number. Fix the row", mark=schema.decimal))
            for label in schema.labels:
                with reading("label", label.name, chunk, self.locate) as array:
                    parts[label.name].append(label.encode(array, True, schema.decimal))
        sample = {name: np.concatenate(values) for name, values in parts.items()}
        for label in schema.labels:
            if label.only_if is not None:
                sample[label.name][sample[label.only_if] != 1] = np.nan
        weights = np.ones(len(sample[schema.labels[0].name])) if schema.weight is None else sample[schema.weight]
        if not weights.any():
            raise InputError(f'The weights in "{schema.weight}" are all 0, so there is nothing to train on.')
        buckets = bucket_count(self.rows)
        features = [
            Feature(**{**each.model_dump(), "edges": edges(sample[each.name], buckets)})
            if each.name in bucketed
            else each
            for each in schema.features
        ]
        labels = [_scaled(label, sample[label.name], weights) for label in schema.labels]
        mean_weight = math.fsum(weights.tolist()) / len(weights)
        return schema.model_copy(
            update={"features": tuple(features), "labels": tuple(labels), "mean_weight": mean_weight}
        )

    def check(self, schema: Schema) -> None:
        """The first cell of each kind stands for the rest, so a bad one is reported now and not hours into training."""
        suspects = sorted({row for facts in self.facts.values() for row in facts.firsts.values()})
        for chunk in self._shelf.again(np.array(suspects, np.int64), schema.columns):
            schema.encode(chunk, self.locate)
        for label in schema.labels:
            facts = self.facts[label.name]
            if label.task == "binary" and facts["zero"] and facts["minus one"]:
                rarer = min(("minus one", "zero"), key=facts.__getitem__)
                raise InputError(
                    f'{self.locate(facts.firsts[rarer])}: label "{label.name}" has both 0 and -1 beside 1. Use one of '
                    "them for a negative, or pass --task regression."
                )
        ids = {feature.name for feature in schema.features if feature.role != "numeric"}
        for name, facts in self.facts.items():
            if name not in ids and facts["thousands point"] and not facts["decimal point"]:
                raise InputError(
                    f'{self.locate(facts.firsts["thousands point"])}: column "{name}" has decimal commas, and here a '
                    "point that may mark thousands. Save the numbers without thousands marks."
                )


def bucket_count(rows: int) -> int:
    return min(max(round(rows ** (1 / 3)), 8), 256)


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
