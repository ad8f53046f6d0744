"""How a model reads columns. A schema is stored with its model, and training and prediction share this code."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NoReturn, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from sparseloom import notices
from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data.bad_rows import BadRows, Locate, column_errors, raise_if_any
from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.cells.ids import (
    SEPARATOR,
    Bags,
    IdColumn,
    items_of,
    to_bags,
    to_id,
    to_vectors,
    to_weighted,
    write_ids,
)
from sparseloom.data.cells.numbers import LARGEST_NUMBER, numbers, to_numbers, to_words
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.examples import GROUP, Examples, PartlyEncoded, join_bag_fields
from sparseloom.data.features.crosses import append_crosses, cross_name
from sparseloom.data.features.positions import Positions
from sparseloom.data.features.text import to_words_and_pairs
from sparseloom.data.features.time import TimeColumn, TimePart, write_part
from sparseloom.data.features.vectors import VectorScaling
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.projection import Projection
from sparseloom.data.histories.history import History
from sparseloom.data.join_overrides import Overlay
from sparseloom.data.joins import Join, apply_joins, joins_still_needed, source_columns, with_sent_columns
from sparseloom.data.one_hot import OneHotFields
from sparseloom.data.options import DecimalSeparator, Role, Task, Transform
from sparseloom.data.retrieval import Retrieval
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.kernels.parse.buckets import bucketize, bucketize_columns
from sparseloom.kernels.parse.encode import Use

IDS_PER_POSITION = 1000
"""In a vector, bucket b of position p is the id 1000 p + b."""


class _Stored(BaseModel):
    """A part of a checkpoint's manifest, so the names of its fields can't change."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Feature(_Stored):
    """The transform from one column, or for a cross from other features, to bags of ids.

    `Feature(name="price", role="numeric", transform="buckets", edges=(10, 50))` gives the id 1 for a price of 5, 2 for
    20, 3 for 99, and 0 for a missing one, so that a model learns what missing means.
    """

    name: str
    role: Role
    source: str | None = None
    """The column that it is made from, if that has another name. One column may so give several features."""
    transform: Transform | None = None
    edges: tuple[float, ...] = ()
    """The bucket edges of a numeric column."""
    vector_edges: tuple[tuple[float, ...], ...] = ()
    """If each cell of a numeric column is a list of numbers, the bucket edges of each position."""
    length: int | None = None
    """How many of a sequence's newest ids are kept."""
    separator: str = SEPARATOR
    """What joins the items of a list that is written as text."""
    rules: CellRules = DEFAULT_RULES
    scaling: VectorScaling | None = None
    positions: Positions | None = None
    time_part: TimePart | None = None
    """What it takes from the schema's `time`, which is its source."""
    crossed: tuple[str, ...] = ()
    """The features of which it is the cross. It then has no column."""

    @classmethod
    def cross_of(cls, parts: Sequence["Feature"]) -> Self:
        """Return the cross of some features. It has one id an example unless one of them is a bag."""
        names = tuple(part.name for part in parts)
        role: Role = "multi" if any(part.weighted for part in parts) else "categorical"
        return cls(name=cross_name(names), role=role, crossed=names)

    @property
    def column(self) -> str:
        """The column that it reads."""
        return self.source or self.name

    @property
    def is_second_reading(self) -> bool:
        """Whether it is the buckets of a column that another feature reads as ids."""
        return self.role == "numeric" and self.source is not None

    @property
    def vector_size(self) -> int:
        """How many numbers a cell holds, or 0 if it is no list of numbers."""
        return self.scaling.size if self.scaling else len(self.vector_edges)

    @property
    def is_list(self) -> bool:
        """Whether a cell holds several values."""
        return self.role in ("multi", "weighted", "sequence") or bool(self.vector_size)

    @property
    def weighted(self) -> bool:
        """Whether `encode` gives the ids weights."""
        return self.is_list or self.role == "text" or self.transform in ("log", "none")

    @property
    def may_be_crossed(self) -> bool:
        return not (self.crossed or self.vector_size or self.role == "position")

    @property
    def use(self) -> Use | None:
        """What a reader may turn the column's plain cells into, if anything."""
        if self.is_list or self.role == "text" or self.source is not None:
            return None
        if self.role == "numeric":
            return Use.NUMBER
        changes_words = self.rules.missing_ids or self.rules.whole_numbers or self.rules.fold
        return Use.DIGITS if changes_words else Use.ID

    @property
    def drops_values(self) -> bool:
        """Whether some ids or numbers stand for a blank."""
        if self.role == "numeric":
            return bool(numbers_among(self.rules.missing_numbers))
        return self.rules.pad is not None or bool(numbers_among(self.rules.missing_ids))

    @property
    def edge_array(self) -> Floats:
        """The bucket edges as a kernel takes them: for a vector, those of one position after another."""
        return self._edge_array

    @cached_property
    def _edge_array(self) -> Floats:
        """The cache. Under a public name, pydantic would list it among the fields."""
        return np.array(self.edges or [edge for edges in self.vector_edges for edge in edges], np.float32)

    def split(self, cells: pa.Array) -> pa.Array:
        """Return cells of text as the lists that they stand for."""
        lengths, items = items_of(cells, self.separator, self.rules)
        return as_lists(lengths, items)

    def numbers(self, cells: pa.Array, decimal_separator: DecimalSeparator | None) -> Floats:
        """Return a numeric column's values, with NaN for the missing: [examples], or for vectors [examples, size].

        With a `source`, a cell that is no number is missing, as it may be a valid id to that column's own feature.
        """
        if self.vector_size:
            return to_vectors(cells, self.vector_size, self.separator, decimal_separator, self.rules)
        if self.source is not None:
            values = to_numbers(cells, rules=self.rules).values
            return np.where(np.abs(values) <= LARGEST_NUMBER, values, np.nan).astype(np.float32)
        unit = f' in "{self.rules.units[0]}"' if self.rules.units else ""
        return numbers(
            cells,
            if_text=f"not a number{unit}. Fix the row",
            advice="name the word in --missing, or the column in --categorical",
            decimal_separator=decimal_separator,
            rules=self.rules,
        )

    def encode(self, cells: pa.Array, decimal_separator: DecimalSeparator | None = None) -> tuple[Bags, Floats | None]:
        """Return the column's bags, with their ids' weights if it is `weighted`."""
        if self.role in ("categorical", "position"):
            return to_id(cells, self.rules), None
        if self.role == "text":
            return to_words_and_pairs(cells, self.rules)
        if self.scaling is not None:
            return self.scaling.encode(self.numbers(cells, decimal_separator))
        if self.role in ("multi", "sequence"):
            return self._encode_lists(cells)
        if self.role == "weighted":
            bags, weights = to_weighted(cells, self.separator, decimal_separator, self.rules)
            return bags, self.transform_values(weights)
        if self.vector_edges:
            return self._encode_vectors(self.numbers(cells, decimal_separator))
        return self._encode_numbers(self.numbers(cells, decimal_separator))

    def write_column(self, cells: pa.Array, decimal_separator: DecimalSeparator | None, out: IdColumn) -> None:
        """Write the ids of a column that isn't `weighted`. A position's is the slot of its bias."""
        if self.role == "categorical":
            write_ids(cells, self.rules, out)
        elif self.positions is not None:
            write_ids(cells, self.rules, out)
            self.positions.to_slots(out)
        else:
            bucketize(self.numbers(cells, decimal_separator), self.edge_array, out.ids)
            out.present[:] = True

    def transform_values(self, values: Floats) -> Floats:
        """Return numbers or weights as the model gets them: sign(x) ln(1 + |x|) under "log", or else as they are."""
        if self.transform == "log":
            return np.asarray(np.sign(values) * np.log1p(np.abs(values, dtype=np.float64)), np.float32)
        return values

    def _encode_lists(self, cells: pa.Array) -> tuple[Bags, Floats]:
        """Weigh the ids so that a bag's sum is its mean."""
        bags = to_bags(cells, self.separator, self.rules)
        if self.length is not None:
            bags = bags.newest(self.length)
        inverse_lengths = 1 / np.maximum(bags.lengths, 1).astype(np.float32)
        return bags, np.repeat(inverse_lengths, bags.lengths)

    def _encode_numbers(self, values: Floats) -> tuple[Bags, Floats | None]:
        bags = Bags(np.ones(len(values), np.uint32), np.empty(len(values), np.uint64))
        bucketize(values, self.edge_array, bags.ids)
        if self.transform == "buckets":
            return bags, None
        return bags, np.nan_to_num(self.transform_values(values), nan=1)

    def _encode_vectors(self, vectors: Floats) -> tuple[Bags, Floats]:
        """Encode each position as a numeric column is, and pool them so that the sum's spread is that of one."""
        num_examples, size = vectors.shape
        buckets = np.empty((size, num_examples), np.uint64)
        edge_offsets = np.cumsum([0, *map(len, self.vector_edges)])
        bucketize_columns(vectors.T.flatten(), self.edge_array, edge_offsets, buckets.reshape(-1))
        ids = buckets.T + np.arange(size, dtype=np.uint64) * np.uint64(IDS_PER_POSITION)
        bags = Bags(np.full(num_examples, size, np.uint32), ids.flatten())

        weights = np.ones_like(vectors)
        if self.transform != "buckets":
            weights = np.nan_to_num(self.transform_values(vectors), nan=1)
        return bags, weights.flatten() / np.float32(np.sqrt(size))


class Label(_Stored):
    """The transform from one column to the numbers that a model is to predict.

    A model's output stands for `offset + scale * output`, which is a logit or a value. So one set of defaults suits any
    base rate and any unit.
    """

    name: str
    task: Task
    offset: float = 0.0
    scale: float = 1.0
    only_if: str | None = None
    """An earlier label. Where that isn't 1, this one counts as blank."""
    positive: str | None = None
    negative: str | None = None
    """A label's two words, as `cells.numbers.word` gives them. Without a negative one, any other will do."""
    rules: CellRules = DEFAULT_RULES

    @property
    def use(self) -> Use | None:
        """What a reader may turn the column's plain cells into, if anything."""
        is_plain = self.task == "binary" and self.positive is None and not numbers_among(self.rules.missing_numbers)
        return Use.BINARY_LABEL if is_plain else None

    def encode(self, cells: pa.Array, may_be_blank: bool, decimal_separator: DecimalSeparator | None = None) -> Floats:
        """Return the column's values: 0 and 1 for a binary label, and NaN for a blank if it `may_be_blank`."""
        if self.positive is None:
            advice = "name another --label, or if it has two words say which is --positive"
            values = numbers(cells, advice=advice, truths=True, decimal_separator=decimal_separator, rules=self.rules)
        else:
            words, codes = to_words(cells)
            values = np.array([self._value_of(word) for word in words], np.float32)[codes]
            raise_if_any(np.isinf(values), f'neither "{self.positive}" nor "{self.negative}". Fix the row')
        if not may_be_blank:
            raise_if_any(np.isnan(values), "but every row needs a label. Fix or remove the row")
        if self.task == "regression":
            return values

        is_valid = (values == 0) | (np.abs(values) == 1) | np.isnan(values)
        raise_if_any(~is_valid, "not 0 or 1. Fix the row", advice="pass --task regression to predict a number")
        return np.maximum(values, 0)

    def _value_of(self, word: str) -> float:
        """Return 1 or 0, NaN for a blank, or infinity for a word that the label can't have."""
        if word == self.positive:
            return 1
        if word == self.negative:
            return 0
        if word in self.rules.missing_numbers:
            return np.nan
        return 0 if self.negative is None else np.inf


class Schema(_Stored):
    """The transform from a chunk of the data to `Examples`.

    The `for_...` methods return the schema by which one source is read. They refuse a source that lacks a column, and
    tell it which of its rows are bad.
    """

    features: tuple[Feature, ...]
    """One for each field of the examples. The crosses come last."""
    labels: tuple[Label, ...]
    weight: str | None = None
    """The column of the examples' weights."""
    mean_weight: float = 1.0
    group: str | None = None
    """The column of GAUC's groups."""
    time: TimeColumn | None = None
    joins: tuple[Join, ...] = ()
    histories: tuple[History, ...] = ()
    decimal: DecimalSeparator | None = None
    retrieval: Retrieval | None = None
    """For a two-tower model, which has no labels."""
    is_new: bool = Field(default=False, exclude=True)
    """Whether the flags in hand made this schema, so that an error may advise other flags."""
    reads_positions: bool = Field(default=True, exclude=True)
    """Otherwise a position is blank in every example, and needs no column."""

    @property
    def column_features(self) -> list[Feature]:
        """The features that are read from a column, which are all but the crosses."""
        return [feature for feature in self.features if not feature.crossed]

    @property
    def read_both_ways(self) -> list[str]:
        """The columns that give both ids and buckets."""
        return [feature.column for feature in self.features if feature.is_second_reading]

    @property
    def crosses(self) -> list[list[int]]:
        """The fields of each cross, as `append_crosses` takes them."""
        names = [feature.name for feature in self.features]
        return [[names.index(name) for name in feature.crossed] for feature in self.features if feature.crossed]

    @property
    def columns(self) -> list[str]:
        """The columns that the data must have, features first. A join's key stands for the columns that it brings."""
        names = [*self._scored_columns, *(label.name for label in self.labels)]
        names += [*self._optional_columns.values(), *self._positions, *self._time_column, *self._history_columns]
        return source_columns(self.joins, names)

    @property
    def projection(self) -> Projection:
        """The `columns`, for chunks that are only to be encoded. Readers may then convert some of them early."""
        uses = [(feature.column, feature.use) for feature in self.column_features]
        uses += [(label.name, label.use) for label in self.labels]
        purposes = Counter([*(name for name, _ in uses), *self._optional_columns.values(), *self._time_column])
        purposes.update(self._history_columns)
        for join in self.joins:
            purposes.update([join.key, *join.columns])
        return Projection(self.columns, {name: use for name, use in uses if use is not None and purposes[name] == 1})

    @property
    def feature_columns(self) -> list[str]:
        """Those of the `columns` that a prediction needs."""
        return source_columns(self.joins, self._scored_columns)

    @property
    def target_columns(self) -> list[str]:
        """Those of the `columns` that only the labels, the weight and the group need."""
        names = [*(label.name for label in self.labels), *self._optional_columns.values()]
        return [name for name in source_columns(self.joins, names) if name not in self.feature_columns]

    @property
    def _scored_columns(self) -> list[str]:
        """A history's user stands for it, unless the data has the history itself."""
        names = [feature.column for feature in self.column_features if feature.role != "position"]
        users = {history.name: history.name if history.is_sent else history.user for history in self.histories}
        return [users.get(name, name) for name in names]

    @property
    def _history_columns(self) -> list[str]:
        return [name for history in self.histories for name in history.columns]

    @property
    def used_histories(self) -> list[History]:
        """The histories that are features."""
        return [history for history in self.histories if any(each.name == history.name for each in self.features)]

    def with_histories(self, histories: Sequence[History]) -> Self:
        return self.model_copy(update={"histories": tuple(histories)})

    def without_events(self) -> Self:
        """Return the schema in which every history is empty. What it encodes then follows from the data alone."""
        return self.with_histories([history.model_copy(update={"logs": ()}) for history in self.histories])

    def can_read(self, column: str, source: Source) -> bool:
        """Return whether a source has a column, or the key that brings it."""
        stored = source_columns(self.joins, [column])[0]
        if not source.has(stored):
            source.discover()
        return source.has(stored)

    def _histories_for_scoring(self, source: Source) -> tuple[History, ...]:
        schema = self.model_copy(update={"joins": joins_still_needed(self.joins, source)})
        return tuple(history.for_data(partial(schema.can_read, source=source)) for history in self.histories)

    @property
    def _positions(self) -> list[str]:
        """The columns of positions that are read."""
        return [feature.column for feature in self.features if feature.role == "position" and self.reads_positions]

    @property
    def _time_column(self) -> list[str]:
        return [self.time.name] if self.time else []

    @property
    def _time_for_scoring(self) -> TimeColumn | None:
        """The time, if a prediction depends on it."""
        return self.time if any(feature.time_part for feature in self.features) else None

    @property
    def _optional_columns(self) -> dict[str, str]:
        """The columns of the "weight" and the "group", as far as there are any."""
        columns = {"weight": self.weight, "group": self.group}
        return {purpose: name for purpose, name in columns.items() if name is not None}

    def for_training(self, source: Source) -> Self:
        """Return the schema for more training data, which needs every column."""
        return self._bound_to(source)

    def for_prediction(self, source: Source) -> Self:
        """Return the schema for data that needs only the features."""
        return self._bound_to(
            source,
            joins=joins_still_needed(self.joins, source),
            labels=(),
            weight=None,
            group=None,
            time=self._time_for_scoring,
            histories=self._histories_for_scoring(source),
            reads_positions=False,
        )

    def for_evaluation(self, source: Source, ignore: Collection[str] = (), reads_positions: bool = False) -> Self:
        """Return the schema for data to be scored. It is weighted and grouped as in training, unless `ignore` says."""
        unknown = sorted(set(ignore) - set(self._optional_columns.values()))
        if unknown:
            raise InputError(f'--ignore names "{unknown[0]}", which is neither the weight nor the group of this model.')
        for purpose, name in self._optional_columns_absent_from(source).items():
            if name not in ignore:
                raise InputError(
                    f'{source.name} has no column "{name}", which is the {purpose} that the model is scored with. '
                    f"Add it, or to score without a {purpose}, pass --ignore {name}."
                )
        return self._bound_to(
            source,
            joins=joins_still_needed(self.joins, source),
            weight=None if self.weight in ignore else self.weight,
            group=None if self.group in ignore else self.group,
            time=self._time_for_scoring,
            histories=self._histories_for_scoring(source),
            reads_positions=reads_positions,
        )

    def for_validation(self, source: Source) -> Self:
        """Return the schema for --valid. A new run needs the weight and the group; one that began without goes on.

        Positions are read if the data has them. Without their bias, a model that takes a position's effect for the
        item's would look the best.
        """
        absent = self._optional_columns_absent_from(source)
        for purpose, name in absent.items():
            fault = f'{source.name} has no column "{name}", which --{purpose} names'
            if self.is_new:
                raise InputError(f"{fault}. Add it, as validation is scored with the same {purpose}s as training.")
            notices.warn(f"{fault}, so validation is scored without a {purpose}.")
        positions = source_columns(self.joins, self._positions)
        if not all(map(source.has, positions)):
            source.discover()
        return self.for_evaluation(source, absent.values(), reads_positions=all(map(source.has, positions)))

    def _optional_columns_absent_from(self, source: Source) -> dict[str, str]:
        joins = joins_still_needed(self.joins, source)
        absent = {}
        for purpose, name in self._optional_columns.items():
            column = source_columns(joins, [name])[0]
            if not source.has(column):
                source.discover()
            if not source.has(column):
                absent[purpose] = name
        return absent

    def _bound_to(self, source: Source, **changes: object) -> Self:
        schema = self.model_copy(update={**changes, "is_new": False})
        label_names = [label.name for label in schema.labels]
        source.require(schema.feature_columns, "which the model was trained on", blank_will_do=True)
        source.require(source_columns(schema.joins, label_names), "which is the label")
        others = [*schema._optional_columns.values(), *schema._positions, *schema._time_column]
        source.require(source_columns(schema.joins, others), "which training had")
        for history in schema.histories:
            source.require(source_columns(schema.joins, history.columns), "which --history needs")
        for history in schema.used_histories:
            if schema.labels and history.time and not history.is_sent:  # Or a row could see its own label.
                source.require(source_columns(schema.joins, [history.time.name]), "by which --history goes")

        schema = schema.model_copy(update={"joins": with_sent_columns(schema.joins, source, self.overlay_of)})
        source.encoder = schema
        return schema

    def overlay_of(self, column: str) -> Overlay:
        """Return how values that are sent for a joined column replace the stored ones."""
        for feature in self.features:
            if feature.name == column:
                separator = feature.separator if feature.is_list else None
                return Overlay(column, feature.rules, separator, is_numeric=feature.role in ("numeric", "vector"))
        return Overlay(column)

    def rules_of(self, column: str) -> CellRules:
        """Return the rules for a column's ids, which are the default ones unless it is a feature."""
        for feature in self.features:
            if feature.name == column:
                return feature.rules
        if self.retrieval and column == self.retrieval.user:
            return self.histories[0].user_rules
        return DEFAULT_RULES

    def encode(self, chunk: Chunk, locate: Locate) -> Examples:
        """Encode a chunk that has the `columns`. A bad cell raises `BadRows`, with the place that `locate` gives."""
        examples = self._encode_columns(chunk, locate).finish()
        return append_crosses(examples, self.crosses) if self.features[-1].crossed else examples

    def partly_encode(self, chunk: Chunk, locate: Locate) -> PartlyEncoded | Examples:
        """Begin to `encode` a chunk that `rebatch` will cut up, which saves a copy. That may raise `BadRows` too."""
        return self.encode(chunk, locate) if self.features[-1].crossed else self._encode_columns(chunk, locate)

    def instants(self, chunk: Chunk, locate: Locate) -> Ints:
        """Return each example's time, as `TimeColumn.instants` gives it. Any joins must have been applied."""
        assert self.time is not None
        with self._fitting_advice(), column_errors("time", self.time.name, chunk, locate) as cells:
            return self.time.instants(cells)

    def _encode_columns(self, chunk: Chunk, locate: Locate) -> PartlyEncoded:
        with self._fitting_advice():
            chunk = apply_joins(self.joins, chunk, locate)
            for history in self.used_histories:
                chunk = history.apply(chunk, locate)
            labels = self._encode_labels(chunk, locate)
            groups = self._encode_groups(chunk, locate)
            weights = self._encode_weights(chunk, locate)
            is_bag, one_hot, bag_fields = self._encode_features(chunk, locate)

        bag_offsets, bag_ids, bag_weights = join_bag_fields(bag_fields)
        unfinished = Examples(
            is_bag=is_bag,
            ids=one_hot.ids,
            present=one_hot.present,
            bag_offsets=bag_offsets,
            bag_ids=bag_ids,
            bag_weights=bag_weights,
            labels=labels,
            weights=weights,
            groups=groups,
        )
        return PartlyEncoded(unfinished, one_hot)

    @contextmanager
    def _fitting_advice(self) -> Iterator[None]:
        try:
            yield
        except BadRows as error:
            raise (error if self.is_new else error.without_advice()) from None

    def _encode_labels(self, chunk: Chunk, locate: Locate) -> Floats:
        names = [label.name for label in self.labels]
        labels = np.empty((len(chunk.rows), len(names)), np.float32)
        for index, label in enumerate(self.labels):
            with column_errors("label", label.name, chunk, locate) as cells:
                labels[:, index] = label.encode(cells, may_be_blank=len(names) > 1, decimal_separator=self.decimal)
            if label.only_if is not None:
                condition = labels[:, names.index(label.only_if)]
                labels[condition != 1, index] = np.nan
        return labels

    def _encode_groups(self, chunk: Chunk, locate: Locate) -> Array | None:
        if self.group is None:
            return None
        with column_errors("group", self.group, chunk, locate) as cells:
            bags = to_id(cells, self.rules_of(self.group))
        groups = np.zeros(len(chunk.rows), GROUP)
        groups["given"] = bags.lengths > 0
        groups["id"][groups["given"]] = bags.ids
        return groups

    def _encode_weights(self, chunk: Chunk, locate: Locate) -> Floats:
        if self.weight is None:
            return np.ones(len(chunk.rows), np.float32)
        with column_errors("weight", self.weight, chunk, locate) as cells:
            weights = numbers(cells, truths=not self.labels, decimal_separator=self.decimal)
            raise_if_any(~(weights >= 0), "but a weight must be a number of at least 0. Fix the row")
        return weights

    def _encode_features(self, chunk: Chunk, locate: Locate) -> tuple[Array, OneHotFields, list[tuple[Bags, Floats]]]:
        """Return which fields are bags, the others, and each bag field's ids and weights."""
        features = self.column_features
        is_bag = [feature.weighted for feature in features]
        one_hot = OneHotFields(is_bag.count(False), len(chunk.rows))
        bag_fields = []
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        instants = self.instants(chunk, locate) if self.time else np.empty(0, np.int64)
        for feature, is_bag_field in zip(features, is_bag, strict=True):
            if is_bag_field:
                with column_errors("column", feature.column, chunk, locate) as cells:
                    bags, id_weights = feature.encode(cells, self.decimal)
                assert id_weights is not None
                bag_fields.append((bags, id_weights))
            elif feature.time_part is not None:
                write_part(instants, feature.time_part, one_hot.add_encoded())
            elif feature.role == "position" and not self.reads_positions:
                one_hot.add_encoded().drop(np.ones(len(chunk.rows), bool))
            elif not self._add_as_stored(feature, columns[feature.column], one_hot, chunk.rows, locate):
                with column_errors("column", feature.column, chunk, locate) as cells:
                    feature.write_column(cells, self.decimal, one_hot.add_encoded())
        return np.array(is_bag), one_hot, bag_fields

    def _add_as_stored(
        self, feature: Feature, stored: pa.Array, one_hot: OneHotFields, rows: Ints, locate: Locate
    ) -> bool:
        """Add a one-hot field if a kernel can encode it from where it lies, and return whether it can."""
        if feature.drops_values or feature.role == "position":
            return False
        if feature.role != "numeric":
            return one_hot.add_ids(stored)
        if feature.source is not None and not pa.types.is_integer(stored.type):  # The kernel refuses a huge float.
            return False
        refuse = partial(self._refuse_numbers, feature, stored, rows, locate)
        return one_hot.add_numbers(stored, feature.edge_array, refuse)

    def _refuse_numbers(self, feature: Feature, stored: pa.Array, rows: Ints, locate: Locate) -> NoReturn:
        chunk = Chunk(pa.record_batch([stored], [feature.column]), rows)
        with self._fitting_advice(), column_errors("column", feature.column, chunk, locate) as cells:
            feature.numbers(cells, self.decimal)
        raise AssertionError(f'"{feature.name}" has no bad number after all.')
