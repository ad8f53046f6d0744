"""What a column holds, counted chunk by chunk, and the role or task that follows from it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Ints
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells import numbers
from sparseloom.data.cells.arrow_text import as_text, is_text, matches, stored_numbers
from sparseloom.data.cells.ids import SEPARATOR, to_id, to_weighted
from sparseloom.data.cells.numbers import LARGEST_NUMBER, to_numbers, to_words
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator, Role, Task

_MAX_VALUES_PER_CHUNK = 64
_MAX_VALUES = 1024
_LARGE_WEIGHT = 32
_LARGEST_EXACT_FLOAT32 = 2**24


@dataclass
class ColumnStats:
    """Counts of a column's cells by kind, and the first example of each kind. `stats["text"]` gives a count.

    The cells `3`, ``, `2.5` and `cheap` give:

        counts          {"number": 2, "missing": 1, "fraction": 1, "text": 1}
        first_examples  {"number": 0, "missing": 1, "fraction": 2, "text": 3}

    The kinds, which overlap, depend on `read_as`:

        numbers    missing, number, fraction, negative, huge, text; by their commas, unclear (1,234), grouped (1,234.5)
                   and decimal comma (1,5); and beside decimal commas, thousands point (1.234) and decimal point (1.5)
        undecided  those of numbers, and rounded: an id that has lost digits
        label      those of numbers, and zero, one, minus one and other
        words      "word W" for each word W
        weighted   large weight, which counts items and has no first example

    A cell that can't be read in that way is "unreadable".
    """

    read_as: Literal["undecided", "numbers", "label", "words", "weighted"]
    separator: str = SEPARATOR
    rules: CellRules = DEFAULT_RULES
    counts_points: bool = False
    """Whether to count the kinds that matter beside decimal commas."""
    list_role: Role | None = None
    """The role of an undecided column that turns out to hold lists."""
    holds_quantities: bool = False
    """Whether an undecided column's whole numbers have been found to be no ids."""
    counts: Counter[str] = field(default_factory=Counter)
    first_examples: dict[str, int] = field(default_factory=dict)
    words: Counter[str] = field(default_factory=Counter)
    """How often a label has each of its commonest words."""
    other_values: dict[float, int] = field(default_factory=dict)
    """How often a label has each of its commonest numbers besides 0, 1 and -1."""
    lowest: float = math.inf
    highest: float = -math.inf

    def __getitem__(self, kind: str) -> int:
        return self.counts[kind]

    @property
    def varies(self) -> bool:
        """Whether the column has shown what it holds, which blanks and a single number don't."""
        return self.read_as == "weighted" or bool(self.list_role or self["text"] or self.lowest < self.highest)

    @property
    def strays(self) -> int:
        """How many of a label's numbers a binary label couldn't have."""
        return self["number"] - self["one"] - max(self["zero"], self["minus one"])

    @property
    def has_both_classes(self) -> bool:
        """Whether a label has ones, and zeros or minus ones."""
        return bool(self["one"] and (self["zero"] or self["minus one"]))

    @property
    def task(self) -> Task:
        """A label's task. A few strays among zeros and ones are faults in a binary label."""
        if not self.strays or (self.has_both_classes and 20 * self.strays <= self["number"]):
            return "binary"
        return "regression"

    def role(self, decimal_separator: DecimalSeparator | None) -> Role:
        """Return an undecided column's role. A few words among fractions are bad cells in a numeric column."""
        if self.list_role is not None:
            return self.list_role
        commas_may_mark_decimals = self["unclear"] and not self["grouped"] and decimal_separator != "."
        has_fractions = self["fraction"] or commas_may_mark_decimals
        if (has_fractions or self.holds_quantities) and 100 * self["text"] <= self["number"]:
            return "numeric"
        return "categorical"

    def is_settled(self, total_examples: int) -> bool:
        """Return whether an undecided column is clearly lists or text, whatever its other cells hold."""
        return self.read_as == "undecided" and (self.list_role is not None or 100 * self["text"] > total_examples)

    def emptied(self) -> "ColumnStats":
        """Return statistics that are collected as these are, without any cell."""
        return ColumnStats(self.read_as, self.separator, self.rules, self.counts_points)

    def merge(self, later: "ColumnStats") -> None:
        """Take in the statistics of the cells that follow."""
        if self.read_as == "undecided" and self.list_role is None:
            self.list_role = later.list_role
            self.read_as = later.read_as
        self.lowest = min(self.lowest, later.lowest)
        self.highest = max(self.highest, later.highest)

        _add_counts(self.words, later.words)
        _add_counts(self.other_values, later.other_values)
        dropped = {f"word {word}" for word in later.words.keys() - self.words.keys()}
        self.counts.update({kind: count for kind, count in later.counts.items() if kind not in dropped})
        for kind, example in later.first_examples.items():
            if kind not in dropped:
                self.first_examples.setdefault(kind, example)

    def add(self, cells: pa.Array, examples: Ints) -> None:
        """Count some cells. `examples` has their numbers in the source."""
        if self.read_as == "undecided" and is_list(cells.type):
            if not _is_id_and_weight(cells.type.value_type):
                self.list_role = "multi"
                return
            self.list_role = "weighted"
            self.read_as = "weighted"

        try:
            if self.read_as == "words":
                self._add_words(cells, examples)
            elif self.read_as == "weighted":
                self._add_weights(cells)
            elif self.read_as != "label" and self._are_plain_integers(cells):
                self._add_integers(stored_numbers(cells), examples)
            else:
                self._add_numbers(cells, examples)
        except BadCell as error:  # Such an example is reported or skipped once there is a schema.
            if not error.may_be_skipped:
                raise
            self._count({"unreadable": error.wrong}, examples)
            self.add(cells.filter(~error.wrong), examples[~error.wrong])

    def _count(self, masks: dict[str, Array], examples: Ints) -> None:
        for kind, mask in masks.items():
            count = int(np.count_nonzero(mask))
            if count:
                self.counts[kind] += count
                first = int(examples[mask.argmax()])
                self.first_examples[kind] = min(self.first_examples.get(kind, first), first)

    def _add_weights(self, cells: pa.Array) -> None:
        _, weights = to_weighted(cells, self.separator, decimal_separator=",", rules=self.rules)
        self.counts["large weight"] += int(np.count_nonzero(np.abs(weights) > _LARGE_WEIGHT))

    def _add_words(self, cells: pa.Array, examples: Ints) -> None:
        words, codes = to_words(cells)
        counts = np.bincount(codes, minlength=len(words))
        for code in _commonest(counts):
            word = words[code]
            if word in self.words or len(self.words) < _MAX_VALUES:
                self.words[word] += int(counts[code])
                self._count({f"word {word}": codes == code}, examples)

    def _are_plain_integers(self, cells: pa.Array) -> bool:
        """Return whether cells are stored as integers, none of which is missing. Most columns of ids are."""
        are_stored = pa.types.is_integer(cells.type) and len(cells) > 0 and not cells.null_count
        return bool(are_stored and not numbers_among(self.rules.missing_numbers))

    def _add_integers(self, values: Array, examples: Ints) -> None:
        """Do what `_add_numbers` would, in two passes for its dozen."""
        lowest = float(values.min())
        highest = float(values.max())
        self.lowest = min(self.lowest, lowest)
        self.highest = max(self.highest, highest)

        masks = {"number": np.ones(len(values), np.bool_)}
        if lowest < 0:
            masks["negative"] = values < 0
        if highest > LARGEST_NUMBER:
            masks["huge"] = values > LARGEST_NUMBER
        self._count(masks, examples)

    def _add_numbers(self, cells: pa.Array, examples: Ints) -> None:
        values, styles = to_numbers(cells, truths=self.read_as == "label", rules=self.rules)
        self.lowest = float(np.fmin.reduce(values, initial=self.lowest))
        self.highest = float(np.fmax.reduce(values, initial=self.highest))

        is_number = ~np.isnan(values)
        magnitudes = np.abs(values)
        masks = {
            "missing": ~is_number,
            "number": is_number,
            "fraction": is_number & (values != np.floor(values)),
            "negative": values < 0,
            "huge": magnitudes > LARGEST_NUMBER,
        }
        if self.read_as == "label":
            masks["zero"] = values == 0
            masks["one"] = values == 1
            masks["minus one"] = values == -1
            masks["other"] = is_number & (magnitudes != 1) & (magnitudes != 0)
            self._add_other_values(values[masks["other"]])
        elif self.read_as == "undecided" and (magnitudes >= _LARGEST_EXACT_FLOAT32).any():
            try:
                to_id(cells, self.rules)
            except BadCell as error:
                masks["rounded"] = error.wrong
        if styles is not None:
            _add_styles(masks, styles)
        if self.counts_points and is_text(cells.type):
            _add_points(masks, cells, styles)
        self._count(masks, examples)

    def _add_other_values(self, values: Array) -> None:
        distinct, counts = np.unique(values, return_counts=True)
        _add_counts(self.other_values, {float(distinct[index]): int(counts[index]) for index in _commonest(counts)})


def _add_styles(masks: dict[str, Array], styles: Array) -> None:
    """Add the kinds that go by how a number is written."""
    masks["text"] = styles == numbers.TEXT
    masks["unclear"] = styles == numbers.UNCLEAR
    masks["grouped"] = styles == numbers.GROUPED
    masks["decimal comma"] = styles == numbers.DECIMAL_COMMA
    masks["missing"] &= ~masks["text"]
    masks["fraction"] &= ~masks["unclear"]


def _add_points(masks: dict[str, Array], cells: pa.Array, styles: Array | None) -> None:
    masks["thousands point"] = matches(as_text(cells), r"^-?[1-9]\d{0,2}\.\d{3}$")
    masks["decimal point"] = masks["fraction"] & ~masks["thousands point"]
    if styles is not None:
        masks["decimal point"] &= styles == numbers.PLAIN


def _add_counts(counts: dict[Any, int], more: Mapping[Any, int]) -> None:
    """Add to the counts of some values, of which no more than `_MAX_VALUES` are kept."""
    for value, count in more.items():
        if value in counts or len(counts) < _MAX_VALUES:
            counts[value] = counts.get(value, 0) + count


def _commonest(counts: Ints) -> list[int]:
    """Return the indices of the largest counts."""
    return list(np.argsort(-counts, kind="stable")[:_MAX_VALUES_PER_CHUNK].tolist())


def _is_id_and_weight(item_type: pa.DataType) -> bool:
    """Tell an id with its weight from other pairs, such as an item and a time."""
    if not pa.types.is_struct(item_type) or item_type.num_fields != 2:
        return False
    second = item_type[1]
    return bool(pa.types.is_floating(second.type) or second.name in ("weight", "value"))
