"""How a model reads columns. A schema is stored with its model, and training and prediction share this code."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.data.base import Chunk, Role
from sparseloom.data.cells import SEPARATOR, Bags, to_bags, to_id, to_weighted
from sparseloom.data.examples import GROUP, Examples, interleave
from sparseloom.data.faults import Locate, reading, refuse
from sparseloom.data.joins import Join, needed, still_to_make, widen, with_sent_columns
from sparseloom.data.numerals import MISSING, Mark, numbers, to_words
from sparseloom.data.source import Source
from sparseloom.kernels import cells
from sparseloom.kernels.jit import Array, Floats, Indices

Transform: TypeAlias = Literal["buckets", "log", "none"]
Task: TypeAlias = Literal["binary", "regression"]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Feature(_Model):
    name: str
    role: Role
    transform: Transform | None = None
    edges: tuple[float, ...] = ()
    length: int | None = None
    separator: str = SEPARATOR

    @property
    def weighted(self) -> bool:
        return self.role in ("multi", "weighted", "sequence") or self.transform in ("log", "none")

    @cached_property
    def _edges(self) -> Floats:
        return np.array(self.edges, np.float32)

    def encode(self, array: pa.Array, mark: Mark | None = None) -> tuple[Bags, Floats | None]:
        """The column's bags, with their ids' weights if it is `weighted`."""
        if self.role == "categorical":
            return to_id(array), None
        if self.role in ("multi", "sequence"):
            bags = to_bags(array, self.separator)
            bags = bags if self.length is None else bags.newest(self.length)
            return bags, np.repeat(1 / np.maximum(bags.lengths, 1).astype(np.float32), bags.lengths)
        if self.role == "weighted":
            bags, weights = to_weighted(array, self.separator, mark)
            return bags, self._transformed(weights)
        values = numbers(array, "not a number. Fix the row, or name the column in --categorical", mark=mark)
        # A missing number is id 0, so that a model learns what missing means.
        bags = Bags(np.ones(len(values), np.uint32), np.empty(len(values), np.uint64))
        cells.bucketize(values, self._edges, bags.ids)
        if self.transform == "buckets":
            return bags, None
        return bags, np.nan_to_num(self._transformed(values), nan=1)

    def _transformed(self, values: Floats) -> Floats:
        if self.transform == "log":
            return np.asarray(np.sign(values) * np.log1p(np.abs(values, dtype=np.float64)), np.float32)
        return values


class Label(_Model):
    """A model's output stands for `offset + scale * output`: a logit or a value. So one set of defaults suits any
    base rate and any unit."""

    name: str
    task: Task
    offset: float = 0.0
    scale: float = 1.0
    only_if: str | None = None
    positive: str | None = None
    negative: str | None = None
    """A label's two words, as `numerals.word` gives them. Without a negative one, any other will do."""

    def encode(self, array: pa.Array, may_be_blank: bool, mark: Mark | None = None) -> Floats:
        if self.positive is None:
            fault = "not a number. Fix the row, name another --label, or if it has two words say which is --positive"
            values = numbers(array, fault, truths=True, mark=mark)
        else:
            words, codes = to_words(array)
            values = np.array([self._meaning(each) for each in words], np.float32)[codes]
            refuse(np.isinf(values), f'neither "{self.positive}" nor "{self.negative}". Fix the row')
        if not may_be_blank:
            refuse(np.isnan(values), "but every row needs a label. Fix or remove the row")
        if self.task == "regression":
            return values
        wrong = ~(np.isin(values, (-1, 0, 1)) | np.isnan(values))
        refuse(wrong, "not 0 or 1. Fix the row, or pass --task regression to predict a number")
        return np.maximum(values, 0)

    def _meaning(self, word: str) -> float:
        if word in (self.positive, self.negative):
            return word == self.positive
        return np.nan if word in MISSING else 0 if self.negative is None else np.inf


class Schema(_Model):
    features: tuple[Feature, ...]
    labels: tuple[Label, ...]
    weight: str | None = None
    mean_weight: float = 1.0
    group: str | None = None
    joins: tuple[Join, ...] = ()
    decimal: Mark | None = None

    @property
    def columns(self) -> list[str]:
        """Those that the data must have: a join's key stands for the columns that it brings."""
        names = [feature.name for feature in self.features] + [label.name for label in self.labels]
        return needed(self.joins, [*names, *(name for name in (self.weight, self.group) if name is not None)])

    @property
    def feature_columns(self) -> list[str]:
        return needed(self.joins, [feature.name for feature in self.features])

    def for_prediction(self, source: Source) -> Self:
        """The schema by which a source's rows are read. Like the next two, it says which of them are bad."""
        return self._reading(source, joins=still_to_make(self.joins, source), labels=(), weight=None, group=None)

    def for_evaluation(self, source: Source) -> Self:
        """Examples are weighted and grouped if the data has those columns."""
        optional = {"weight": self.weight, "group": self.group}
        absent = [key for key, name in optional.items() if name and not source.has(*needed(self.joins, [name]))]
        return self._reading(source, joins=still_to_make(self.joins, source), **dict.fromkeys(absent))

    def for_training(self, source: Source) -> Self:
        return self._reading(source)

    def _reading(self, source: Source, **changes: object) -> Self:
        schema = self.model_copy(update=changes)
        source.require(schema.feature_columns, "which the model was trained on", blank_will_do=True)
        source.require(needed(schema.joins, [label.name for label in schema.labels]), "which is the label")
        source.require(needed(schema.joins, filter(None, (schema.weight, schema.group))), "which training had")
        separators = {
            each.name: each.separator for each in self.features if each.role not in ("categorical", "numeric")
        }
        schema = schema.model_copy(update={"joins": with_sent_columns(schema.joins, source, separators)})
        source.check = schema.encode
        return schema

    def encode(self, chunk: Chunk, locate: Locate) -> Examples:
        chunk = widen(self.joins, chunk, locate)
        rows = len(chunk.rows)
        labels, weights = np.empty((rows, len(self.labels)), np.float32), np.ones(rows, np.float32)
        for number, label in enumerate(self.labels):
            with reading("label", label.name, chunk, locate) as array:
                labels[:, number] = label.encode(array, len(self.labels) > 1, self.decimal)
            if label.only_if is not None:
                labels[labels[:, [each.name for each in self.labels].index(label.only_if)] != 1, number] = np.nan
        groups = None
        if self.group is not None:
            with reading("group", self.group, chunk, locate) as array:
                bags, groups = to_id(array), np.zeros(rows, GROUP)
                groups["given"] = bags.lengths > 0
                groups["id"][groups["given"]] = bags.ids
        if self.weight is not None:
            with reading("weight", self.weight, chunk, locate) as array:
                weights = numbers(array, "not a number. Fix the row", mark=self.decimal)
                refuse(~(weights >= 0), "but a weight must be a number of at least 0. Fix the row")
        columns = []
        for feature in self.features:
            with reading("column", feature.name, chunk, locate) as array:
                columns.append(feature.encode(array, self.decimal))

        count = sum(len(bags.ids) for bags, _ in columns)

        def by_row(by_field: Iterable[Array], kind: type[np.generic]) -> tuple[Array, Indices]:
            lengths = [np.ascontiguousarray(bags.lengths, np.uint32) for bags, _ in columns]
            values = [np.ascontiguousarray(each, kind) for each in by_field]
            addresses = np.array([[each.ctypes.data for each in arrays] for arrays in (lengths, values)])
            return interleave(addresses[0], addresses[1], rows, count, kind)

        id_weights = None
        if any(feature.weighted for feature in self.features):
            id_weights, _ = by_row(
                (np.ones(len(b.ids), np.float32) if w is None else w for b, w in columns), np.float32
            )
        ids, offsets = by_row((bags.ids for bags, _ in columns), np.uint64)
        return Examples(len(columns), ids, offsets, id_weights, labels, weights, groups)
