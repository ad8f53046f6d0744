"""A look at the data before training: what its columns hold, and the numbers that a schema needs."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sparseloom.data import order
from sparseloom.data.base import is_list
from sparseloom.data.cells import to_numbers
from sparseloom.data.schema import LARGEST_NUMBER, Feature, Label, Role, Schema, Task, numbers, reading
from sparseloom.data.shelf import Shelf
from sparseloom.errors import InputError
from sparseloom.kernels.jit import Array, Floats, Ints

SAMPLE_ROWS = 1 << 17


@dataclass
class Facts:
    """Counts of a column's cells by kind, and the first row of each kind."""

    is_list: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, kind: str) -> int:
        return self.counts.get(kind, 0)

    def add(self, array: pa.Array, rows: Ints, truths: bool) -> None:
        values, text = to_numbers(array, truths=truths)
        number, size = ~np.isnan(values), np.abs(values)
        kinds = {
            "text": text,
            "missing": ~(number | text),
            "number": number,
            "fraction": number & (values != np.floor(values)),
            "zero": values == 0,
            "one": values == 1,
            "minus one": values == -1,
            "other": number & (size != 1) & (size != 0),
            "negative": values < 0,
            "inexact": size > 2**53,
            "huge": size > LARGEST_NUMBER,
        }
        for kind, cells in kinds.items():
            if count := int(np.count_nonzero(cells)):
                self.counts[kind] = self[kind] + count
                self.firsts.setdefault(kind, int(rows[cells.argmax()]))

    @property
    def role(self) -> Role:
        """A few words among fractions make a numeric column with bad cells, to be reported, not a categorical one."""
        if self.is_list:
            return "multi"
        return "numeric" if self["fraction"] and 100 * self["text"] <= self["number"] else "categorical"

    @property
    def task(self) -> Task:
        """Likewise, a few strays among zeros and ones are faults in a binary label."""
        negatives = max(self["zero"], self["minus one"])
        strays = self["number"] - self["one"] - negatives
        return "binary" if not strays or (self["one"] and negatives and 20 * strays <= self["number"]) else "regression"


class Survey:
    def __init__(
        self,
        shelf: Shelf,
        locate: Callable[[int], str],
        columns: Sequence[str],
        labels: Collection[str],
        undecided: Collection[str],
    ) -> None:
        """Read `columns` through. The `undecided` have no role yet, and are left once they are clearly text."""
        self._shelf, self._locate = shelf, locate
        self.facts = {name: Facts() for name in columns}
        wanted = list(columns)
        for chunk in shelf.scan(lambda: tuple(wanted)):
            for name in tuple(wanted):
                facts = self.facts[name]
                with reading("column", name, chunk, locate) as array:
                    facts.is_list = is_list(array.type) and name in undecided
                    if not facts.is_list:
                        facts.add(array, chunk.rows, truths=name in labels)
                if name in undecided and (facts.is_list or 100 * facts["text"] > len(shelf)):
                    wanted.remove(name)

    def fit(self, schema: Schema, seed: int) -> Schema:
        """The schema with its bucket edges and scales, once its rules are known to hold for the rows."""
        # The first cell of each kind stands for the rest, so a bad one is reported now and not hours into training.
        suspects = sorted({row for facts in self.facts.values() for row in facts.firsts.values()})
        for chunk in self._shelf.take(np.array(suspects, np.int64), schema.columns):
            schema.encode(chunk, self._locate)

        for label in schema.labels:
            facts = self.facts[label.name]
            if label.task == "binary" and facts["zero"] and facts["minus one"]:
                rarer = min(("minus one", "zero"), key=facts.__getitem__)
                raise InputError(
                    f'{self._locate(facts.firsts[rarer])}: label "{label.name}" has both 0 and -1 beside 1. Use one of '
                    "them for a negative, or pass --task regression."
                )

        bucketed = [feature.name for feature in schema.features if feature.transform == "buckets"]
        targets = [label.name for label in schema.labels] + ([] if schema.weight is None else [schema.weight])
        sample = self._sample([*bucketed, *targets], seed)
        for label in schema.labels:
            if label.only_if is not None:
                sample[label.name][sample[label.only_if] != 1] = np.nan
        weights = np.ones(len(sample[schema.labels[0].name])) if schema.weight is None else sample[schema.weight]
        if not weights.any():
            raise InputError(f'The weights in "{schema.weight}" are all 0, so there is nothing to train on.')
        buckets = bucket_count(len(self._shelf))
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

    def doubts(self, undecided: Collection[str]) -> Iterator[str]:
        for name in undecided:
            facts = self.facts[name]
            if facts.role == "numeric" and 100 * facts["fraction"] < facts["number"]:
                yield (
                    f'Warning: "{name}" is taken as numeric for only {facts["fraction"]:,} fraction(s), the first at '
                    f"{self._locate(facts.firsts['fraction'])}. Say which it is with --numeric or --categorical."
                )

    def _sample(self, columns: list[str], seed: int) -> dict[str, Floats]:
        rows = order.scattered(len(self._shelf), min(len(self._shelf), SAMPLE_ROWS), seed, "sample")
        chunks = list(self._shelf.take(rows, columns))
        return {name: np.concatenate([numbers(c.batch[name], "", truths=True) for c in chunks]) for name in columns}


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
