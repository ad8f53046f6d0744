"""How a model reads columns. A schema is stored with its model, and training and prediction share this code."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from sparseloom import notices
from sparseloom.arrays import Array, Floats, Indices
from sparseloom.data.bad_rows import BadRows, Locate, column_errors, raise_if_any
from sparseloom.data.cells.ids import SEPARATOR, Bags, as_lists, items_of, to_bags, to_id, to_vectors, to_weighted
from sparseloom.data.cells.numbers import numbers, to_words
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.examples import GROUP, Examples, interleave
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.join_overrides import Overlay
from sparseloom.data.joins import Join, apply_joins, source_columns, still_to_make, with_sent_columns
from sparseloom.data.options import DecimalSeparator, Role, Task, Transform
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.kernels.parse import encode
from sparseloom.kernels.parse.encode import bucketize_columns

IDS_PER_POSITION = 1000
"""In a vector, bucket b of position p is the id 1000 p + b."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Feature(_Model):
    """The transform from one column to bags of ids."""

    name: str
    role: Role
    transform: Transform | None = None
    edges: tuple[float, ...] = ()
    vector_edges: tuple[tuple[float, ...], ...] = ()
    """If each cell of a numeric column is a list of numbers, the bucket edges of each position."""
    length: int | None = None
    separator: str = SEPARATOR
    rules: CellRules = DEFAULT_RULES

    @property
    def is_list(self) -> bool:
        """Whether a cell holds several values."""
        return self.role in ("multi", "weighted", "sequence") or bool(self.vector_edges)

    @property
    def weighted(self) -> bool:
        return self.is_list or self.transform in ("log", "none")

    @cached_property
    def _edges(self) -> Floats:
        return np.array(self.edges or [edge for edges in self.vector_edges for edge in edges], np.float32)

    def split(self, array: pa.Array) -> pa.Array:
        """Return cells of text as the lists that they stand for."""
        return as_lists(*items_of(array, self.separator, self.rules))

    def numbers(self, array: pa.Array, decimal_separator: DecimalSeparator | None) -> Floats:
        """Return the values of a numeric column, with NaN for the missing: [rows], or for vectors [rows, size]."""
        if self.vector_edges:
            return to_vectors(array, len(self.vector_edges), self.separator, decimal_separator, self.rules)
        unit = f' in "{self.rules.units[0]}"' if self.rules.units else ""
        advice = "name the word in --missing, or the column in --categorical"
        return numbers(
            array,
            f"not a number{unit}. Fix the row",
            advice=advice,
            decimal_separator=decimal_separator,
            rules=self.rules,
        )

    def encode(self, array: pa.Array, decimal_separator: DecimalSeparator | None = None) -> tuple[Bags, Floats | None]:
        """Return the column's bags, with their ids' weights if it is `weighted`."""
        if self.role == "categorical":
            return to_id(array, self.rules), None
        if self.role in ("multi", "sequence"):
            bags = to_bags(array, self.separator, self.rules)
            bags = bags if self.length is None else bags.newest(self.length)
            return bags, np.repeat(1 / np.maximum(bags.lengths, 1).astype(np.float32), bags.lengths)
        if self.role == "weighted":
            bags, weights = to_weighted(array, self.separator, decimal_separator, self.rules)
            return bags, self._transformed(weights)
        values = self.numbers(array, decimal_separator)
        if self.vector_edges:
            return self._encode_vectors(values)
        # A missing number is id 0, so that a model learns what missing means.
        bags = Bags(np.ones(len(values), np.uint32), np.empty(len(values), np.uint64))
        encode.bucketize(values, self._edges, bags.ids)
        if self.transform == "buckets":
            return bags, None
        return bags, np.nan_to_num(self._transformed(values), nan=1)

    def _encode_vectors(self, vectors: Floats) -> tuple[Bags, Floats]:
        """Encode each position as a numeric column is, and pool them so that the sum's spread is that of one."""
        rows, size = vectors.shape
        buckets = np.empty((size, rows), np.uint64)
        bounds = np.cumsum([0, *map(len, self.vector_edges)])
        bucketize_columns(vectors.T.flatten(), self._edges, bounds, buckets.reshape(-1))
        ids = buckets.T + np.arange(size, dtype=np.uint64) * np.uint64(IDS_PER_POSITION)
        weights = np.ones_like(vectors)
        if self.transform != "buckets":
            weights = np.nan_to_num(self._transformed(vectors), nan=1)
        return Bags(np.full(rows, size, np.uint32), ids.flatten()), weights.flatten() / np.float32(np.sqrt(size))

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
    rules: CellRules = DEFAULT_RULES

    def encode(self, array: pa.Array, may_be_blank: bool, decimal_separator: DecimalSeparator | None = None) -> Floats:
        if self.positive is None:
            advice = "name another --label, or if it has two words say which is --positive"
            values = numbers(array, advice=advice, truths=True, decimal_separator=decimal_separator, rules=self.rules)
        else:
            words, codes = to_words(array)
            values = np.array([self._meaning(each) for each in words], np.float32)[codes]
            raise_if_any(np.isinf(values), f'neither "{self.positive}" nor "{self.negative}". Fix the row')
        if not may_be_blank:
            raise_if_any(np.isnan(values), "but every row needs a label. Fix or remove the row")
        if self.task == "regression":
            return values
        wrong = ~(np.isin(values, (-1, 0, 1)) | np.isnan(values))
        raise_if_any(wrong, "not 0 or 1. Fix the row", "pass --task regression to predict a number")
        return np.maximum(values, 0)

    def _meaning(self, word: str) -> float:
        if word in (self.positive, self.negative):
            return word == self.positive
        return np.nan if word in self.rules.missing_numbers else 0 if self.negative is None else np.inf


class Schema(_Model):
    features: tuple[Feature, ...]
    labels: tuple[Label, ...]
    weight: str | None = None
    mean_weight: float = 1.0
    group: str | None = None
    joins: tuple[Join, ...] = ()
    decimal: DecimalSeparator | None = None
    is_new: bool = Field(default=False, exclude=True)
    """Whether the flags in hand made this schema, so that an error may advise other flags."""

    @property
    def columns(self) -> list[str]:
        """Those that the data must have: a join's key stands for the columns that it brings."""
        names = [feature.name for feature in self.features] + [label.name for label in self.labels]
        return source_columns(self.joins, [*names, *(name for name in (self.weight, self.group) if name is not None)])

    @property
    def feature_columns(self) -> list[str]:
        return source_columns(self.joins, [feature.name for feature in self.features])

    def for_prediction(self, source: Source) -> Self:
        """The schema by which a source's rows are read. Like the next two, it says which of them are bad."""
        return self._reading(source, joins=still_to_make(self.joins, source), labels=(), weight=None, group=None)

    def for_evaluation(self, source: Source, ignore: Collection[str] = ()) -> Self:
        """Examples are weighted and grouped as in training, unless `ignore` names the weight or the group."""
        optional = {"weight": self.weight, "group": self.group}
        if unknown := sorted(set(ignore) - set(optional.values())):
            raise InputError(f'--ignore names "{unknown[0]}", which is neither the weight nor the group of this model.')
        for purpose, name in self._absent_from(source).items():
            if name not in ignore:
                raise InputError(
                    f'{source.name} has no column "{name}", which is the {purpose} that the model is scored with. '
                    f"Add it, or to score without a {purpose}, pass --ignore {name}."
                )
        dropped = {purpose: None for purpose, name in optional.items() if name in ignore}
        return self._reading(source, joins=still_to_make(self.joins, source), **dropped)

    def for_validation(self, source: Source) -> Self:
        """A new run's validation data needs the weight and the group. One that began without them goes on so."""
        absent = self._absent_from(source)
        for purpose, name in absent.items():
            lack = f'{source.name} has no column "{name}", which --{purpose} names'
            if self.is_new:
                raise InputError(f"{lack}. Add it, as validation is scored with the same {purpose}s as training.")
            notices.warn(f"{lack}, so validation is scored without a {purpose}.")
        return self.for_evaluation(source, absent.values())

    def _absent_from(self, source: Source) -> dict[str, str]:
        """Return the columns of the "weight" and the "group", as far as the schema has them and the source doesn't."""
        optional = {"weight": self.weight, "group": self.group}
        joins = still_to_make(self.joins, source)
        columns = {purpose: source_columns(joins, [name])[0] for purpose, name in optional.items() if name is not None}
        if not all(map(source.has, columns.values())):
            source.discover()
        return {purpose: name for purpose, name in optional.items() if name and not source.has(columns[purpose])}

    def for_training(self, source: Source) -> Self:
        return self._reading(source)

    def _reading(self, source: Source, **changes: object) -> Self:
        schema = self.model_copy(update={**changes, "is_new": False})
        source.require(schema.feature_columns, "which the model was trained on", blank_will_do=True)
        source.require(source_columns(schema.joins, [label.name for label in schema.labels]), "which is the label")
        source.require(source_columns(schema.joins, filter(None, (schema.weight, schema.group))), "which training had")
        schema = schema.model_copy(update={"joins": with_sent_columns(schema.joins, source, self.overlay_of)})
        source.check_chunk = schema.encode
        return schema

    def overlay_of(self, column: str) -> Overlay:
        """Return how values that are sent for a joined column replace the stored ones."""
        for feature in self.features:
            if feature.name == column:
                separator = feature.separator if feature.is_list else None
                return Overlay(column, feature.rules, separator, is_numeric=feature.role == "numeric")
        return Overlay(column)

    def rules_of(self, column: str) -> CellRules:
        """Return the rules for a column's ids, which are the default ones unless it is a feature."""
        return next((feature.rules for feature in self.features if feature.name == column), DEFAULT_RULES)

    def encode(self, chunk: Chunk, locate: Locate) -> Examples:
        try:
            return self._encode(chunk, locate)
        except BadRows as error:
            raise (error if self.is_new else error.without_advice()) from None

    def _encode(self, chunk: Chunk, locate: Locate) -> Examples:
        chunk = apply_joins(self.joins, chunk, locate)
        rows = len(chunk.rows)
        labels, weights = np.empty((rows, len(self.labels)), np.float32), np.ones(rows, np.float32)
        for number, label in enumerate(self.labels):
            with column_errors("label", label.name, chunk, locate) as array:
                labels[:, number] = label.encode(array, len(self.labels) > 1, self.decimal)
            if label.only_if is not None:
                labels[labels[:, [each.name for each in self.labels].index(label.only_if)] != 1, number] = np.nan
        groups = None
        if self.group is not None:
            with column_errors("group", self.group, chunk, locate) as array:
                bags, groups = to_id(array, self.rules_of(self.group)), np.zeros(rows, GROUP)
                groups["given"] = bags.lengths > 0
                groups["id"][groups["given"]] = bags.ids
        if self.weight is not None:
            with column_errors("weight", self.weight, chunk, locate) as array:
                weights = numbers(array, decimal_separator=self.decimal)
                raise_if_any(~(weights >= 0), "but a weight must be a number of at least 0. Fix the row")
        columns = []
        for feature in self.features:
            with column_errors("column", feature.name, chunk, locate) as array:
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
