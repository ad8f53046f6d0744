"""How a model reads columns. A schema is stored with its model, and training and prediction share this code."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from sparseloom import notices
from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data.bad_rows import BadRows, Locate, column_errors, raise_if_any
from sparseloom.data.cells.ids import Bags, to_id
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.examples import GROUP, Examples, PartlyEncoded, join_bag_fields
from sparseloom.data.features.crosses import append_crosses
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn, write_part
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.projection import Projection
from sparseloom.data.histories.history import History
from sparseloom.data.join_overrides import Overlay
from sparseloom.data.joins import Join, apply_joins, joins_still_needed, source_columns, with_sent_columns
from sparseloom.data.label import Label
from sparseloom.data.one_hot import OneHotFields
from sparseloom.data.options import DecimalSeparator
from sparseloom.data.retrieval import Retrieval
from sparseloom.data.source import Source
from sparseloom.errors import InputError


class Schema(BaseModel):
    """The transform from a chunk of the data to `Examples`.

    The `for_...` methods return the schema by which one source is read. They refuse a source that lacks a column, and
    tell it which of its rows are bad.

    A checkpoint's manifest stores these fields by name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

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
        if feature.drops_values or feature.role == "position" or feature.dates is not None:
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
