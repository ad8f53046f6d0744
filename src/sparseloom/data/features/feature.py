"""A feature: how one column's cells become ids."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Floats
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
from sparseloom.data.cells.numbers import LARGEST_NUMBER, numbers, to_numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.features.positions import Positions
from sparseloom.data.features.text import to_words_and_pairs
from sparseloom.data.features.time import TimeColumn, TimePart
from sparseloom.data.features.vectors import VectorScaling
from sparseloom.data.options import DecimalSeparator, Role, Transform
from sparseloom.kernels.parse.buckets import bucketize, bucketize_columns
from sparseloom.kernels.parse.encode import Use

IDS_PER_POSITION = 1000
"""In a vector, bucket b of position p is the id 1000 p + b."""


class Feature(BaseModel):
    """The transform from one column, or for a cross from other features, to bags of ids.

    `Feature(name="price", role="numeric", transform="buckets", edges=(10, 50))` gives the id 1 for a price of 5, 2 for
    20, 3 for 99, and 0 for a missing one, so that a model learns what missing means.

    A checkpoint's manifest stores these fields by name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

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
    dates: TimeColumn | None = None
    """How the cells are read, if it is numeric and they are dates. Its numbers are then the days since 1970."""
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
        if self.is_list or self.role == "text" or self.source is not None or self.dates is not None:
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
        if self.dates is not None:
            return self.dates.days(cells, is_strict=self.source is None)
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
