"""How a model reads columns. A schema is stored with its model, and training and prediction share this code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.data.base import Chunk
from sparseloom.data.cells import BadCell, Bags, to_bags, to_id, to_numbers
from sparseloom.data.examples import Examples, check_size
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.kernels import cells
from sparseloom.kernels.jit import Array, Floats

Role: TypeAlias = Literal["categorical", "numeric", "multi", "sequence"]
Transform: TypeAlias = Literal["buckets", "log", "none"]
Task: TypeAlias = Literal["binary", "regression"]

LARGEST_NUMBER = 1e19
"""Beyond this, a square overflows float32."""


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Feature(_Model):
    name: str
    role: Role
    transform: Transform | None = None
    edges: tuple[float, ...] = ()
    length: int | None = None

    @property
    def weighted(self) -> bool:
        return self.role in ("multi", "sequence") or self.transform in ("log", "none")

    @cached_property
    def _edges(self) -> Floats:
        return np.array(self.edges, np.float32)

    def encode(self, array: pa.Array) -> tuple[Bags, Floats | None]:
        """The column's bags, with their ids' weights if it is `weighted`."""
        if self.role == "categorical":
            return to_id(array), None
        if self.role in ("multi", "sequence"):
            bags = to_bags(array) if self.length is None else to_bags(array).newest(self.length)
            return bags, np.repeat(1 / np.maximum(bags.lengths, 1).astype(np.float32), bags.lengths)
        values = numbers(array, "Fix the row, or name the column in --categorical")
        # A missing number is id 0, so that a model learns what missing means.
        bags = Bags(np.ones(len(values), np.uint32), np.empty(len(values), np.uint64))
        cells.bucketize(values, self._edges, bags.ids)
        if self.transform == "buckets":
            return bags, None
        if self.transform == "log":
            values = (np.sign(values) * np.log1p(np.abs(values, dtype=np.float64))).astype(np.float32)
        return bags, np.nan_to_num(values, nan=1)


class Label(_Model):
    """A model's output stands for `offset + scale * output`: a logit or a value. So one set of defaults suits any
    base rate and any unit."""

    name: str
    task: Task
    offset: float = 0.0
    scale: float = 1.0
    only_if: str | None = None

    def encode(self, array: pa.Array, may_be_blank: bool) -> Floats:
        values = numbers(array, "Fix the row, or name another --label", truths=True)
        if not may_be_blank:
            _refuse(np.isnan(values), "but every row needs a label. Fix or remove the row")
        if self.task == "regression":
            return values
        wrong = ~(np.isin(values, (-1, 0, 1)) | np.isnan(values))
        _refuse(wrong, "not 0 or 1. Fix the row, or pass --task regression to predict a number")
        return np.maximum(values, 0)


class Schema(_Model):
    features: tuple[Feature, ...]
    labels: tuple[Label, ...]
    weight: str | None = None
    mean_weight: float = 1.0
    group: str | None = None

    @property
    def columns(self) -> list[str]:
        names = [feature.name for feature in self.features] + [label.name for label in self.labels]
        return list(dict.fromkeys([*names, *(name for name in (self.weight, self.group) if name is not None)]))

    def for_prediction(self, source: Source) -> Self:
        source.require([feature.name for feature in self.features], "which the model was trained on")
        return self.model_copy(update={"labels": (), "weight": None, "group": None})

    def for_evaluation(self, source: Source) -> Self:
        """Examples are weighted and grouped if the data has those columns."""
        self.for_prediction(source)
        source.require([label.name for label in self.labels], "which is the label")
        optional = {"weight": self.weight, "group": self.group}
        present = {key: name if name is not None and source.has(name) else None for key, name in optional.items()}
        source.require([name for name in present.values() if name is not None], "which the other files have")
        return self.model_copy(update=present)

    def encode(self, chunk: Chunk, locate: Callable[[int], str]) -> Examples:
        rows = len(chunk.rows)
        labels, weights = np.empty((rows, len(self.labels)), np.float32), np.ones(rows, np.float32)
        for number, label in enumerate(self.labels):
            with reading("label", label.name, chunk, locate) as array:
                labels[:, number] = label.encode(array, may_be_blank=len(self.labels) > 1)
            if label.only_if is not None:
                labels[labels[:, [each.name for each in self.labels].index(label.only_if)] != 1, number] = np.nan
        groups = None
        if self.group is not None:
            with reading("group", self.group, chunk, locate) as array:
                bags, groups = to_id(array), np.zeros(rows, np.uint64)
                groups[bags.lengths > 0] = bags.ids
        if self.weight is not None:
            with reading("weight", self.weight, chunk, locate) as array:
                weights = numbers(array, "Fix the row")
                _refuse(~(weights >= 0), "but a weight must be a number of at least 0. Fix the row")
        columns = []
        for feature in self.features:
            with reading("column", feature.name, chunk, locate) as array:
                columns.append(feature.encode(array))

        sizes = [len(bags.ids) for bags, _ in columns]
        check_size(sum(sizes))
        offsets = np.empty(rows * len(columns) + 1, np.uint32)
        cells.lengths_to_offsets(np.stack([bags.lengths for bags, _ in columns]), offsets)

        def by_row(by_field: Iterable[Array]) -> Array:
            values = np.concatenate(list(by_field))
            dealt = np.empty_like(values)
            cells.interleave(values, np.cumsum([0, *sizes[:-1]]), offsets, dealt)
            return dealt

        id_weights = None
        if any(feature.weighted for feature in self.features):
            id_weights = by_row(np.ones(len(bags.ids), np.float32) if w is None else w for bags, w in columns)
        ids = by_row(bags.ids for bags, _ in columns)
        return Examples(len(columns), ids, offsets, id_weights, labels, weights, groups)


def numbers(array: pa.Array, fix: str, *, truths: bool = False) -> Floats:
    """A column that must hold numbers, with NaN for the missing."""
    values, text = to_numbers(array, truths=truths)
    _refuse(text, f"not a number. {fix}")
    _refuse(np.abs(values) > LARGEST_NUMBER, f"but numbers must be finite and at most {LARGEST_NUMBER:g}. Fix the row")
    return values.astype(np.float32)


def _refuse(wrong: Array, fault: str) -> None:
    if wrong.any():
        raise BadCell(int(wrong.argmax()), fault)


@contextmanager
def reading(kind: str, name: str, chunk: Chunk, locate: Callable[[int], str]) -> Iterator[pa.Array]:
    """One column of a chunk. A bad cell met in the block is reported with its file, line and value."""
    array = chunk.batch.column(name)
    try:
        yield array
    except BadCell as error:
        value = array[error.position].as_py()
        shown = "blank" if value is None or value == "" else '"' + repr(str(value)[:60])[1:-1] + '"'
        where = locate(int(chunk.rows[error.position]))
        raise InputError(f'{where}: {kind} "{name}" is {shown}, {error.fault}.') from None
