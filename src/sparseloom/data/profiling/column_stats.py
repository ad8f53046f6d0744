"""What a column holds, counted chunk by chunk, and the role or task that follows from it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ints
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells import numbers
from sparseloom.data.cells.ids import SEPARATOR, to_id, to_weighted
from sparseloom.data.cells.numbers import LARGEST_NUMBER, as_text, to_numbers, to_words
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator, Role, Task

_MOST_WORDS = 64
_LARGE_WEIGHT = 32


def _is_id_and_weight(kind: pa.DataType) -> bool:
    """An item and a time are a pair too."""
    paired = pa.types.is_struct(kind) and kind.num_fields == 2
    return bool(paired and (pa.types.is_floating(kind[1].type) or kind[1].name in ("weight", "value")))


@dataclass
class ColumnStats:
    """Counts of a column's cells by kind, and the first row of each kind."""

    read_as: Literal["undecided", "numbers", "label", "words", "weighted"]
    separator: str = SEPARATOR
    rules: CellRules = DEFAULT_RULES
    listed: Role | None = None
    """The role of an undecided column that turns out to hold lists."""
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, int] = field(default_factory=dict)
    words: Counter[str] = field(default_factory=Counter)
    lowest: float = math.inf
    highest: float = -math.inf

    def __getitem__(self, kind: str) -> int:
        return self.counts.get(kind, 0)

    def is_settled(self, rows: int) -> bool:
        return self.read_as == "undecided" and (self.listed is not None or 100 * self["text"] > rows)

    def add(self, array: pa.Array, rows: Ints) -> None:
        if self.read_as == "undecided" and is_list(array.type):
            paired = _is_id_and_weight(array.type.value_type)
            self.listed, self.read_as = ("weighted", "weighted") if paired else ("multi", "undecided")
            if not paired:
                return
        try:
            if self.read_as == "words":
                self._add_words(array, rows)
            elif self.read_as == "weighted":
                heavy = np.abs(to_weighted(array, self.separator, ",", self.rules)[1]) > _LARGE_WEIGHT
                self.counts["large weight"] = self["large weight"] + int(heavy.sum())
            else:
                self._add_numbers(array, rows)
        except BadCell as error:  # Such a row is reported or skipped once there is a schema.
            if not error.may_be_skipped:
                raise
            self._count({"unreadable": error.wrong}, rows)
            self.add(array.filter(~error.wrong), rows[~error.wrong])

    def _count(self, kinds: dict[str, Array], rows: Ints) -> None:
        for kind, cells in kinds.items():
            if count := int(np.count_nonzero(cells)):
                self.counts[kind] = self[kind] + count
                first = int(rows[cells.argmax()])
                self.firsts[kind] = min(self.firsts.get(kind, first), first)

    def _add_words(self, array: pa.Array, rows: Ints) -> None:
        words, codes = to_words(array)
        counts = np.bincount(codes, minlength=len(words))
        for code in np.argsort(-counts, kind="stable")[:_MOST_WORDS].tolist():
            if words[code] in self.words or len(self.words) < 16 * _MOST_WORDS:
                self.words[words[code]] += int(counts[code])
                self._count({f"word {words[code]}": codes == code}, rows)

    def _add_numbers(self, array: pa.Array, rows: Ints) -> None:
        values, styles = to_numbers(array, truths=self.read_as == "label", rules=self.rules)
        self.lowest = float(np.fmin.reduce(values, initial=self.lowest))
        self.highest = float(np.fmax.reduce(values, initial=self.highest))
        number, size = ~np.isnan(values), np.abs(values)
        kinds = {"missing": ~number, "number": number, "fraction": number & (values != np.floor(values))}
        kinds |= {"negative": values < 0, "huge": size > LARGEST_NUMBER}
        if self.read_as == "label":
            kinds |= {"zero": values == 0, "one": values == 1, "minus one": values == -1}
            kinds["other"] = number & (size != 1) & (size != 0)
        elif self.read_as == "undecided" and (size >= 2**24).any():
            try:
                to_id(array, self.rules)
            except BadCell as error:
                kinds["rounded"] = error.wrong
        if styles is not None:
            kinds |= {"text": styles == numbers.TEXT, "unclear": styles == numbers.UNCLEAR}
            kinds |= {"grouped": styles == numbers.GROUPED, "decimal comma": styles == numbers.DECIMAL_COMMA}
            kinds["missing"] &= ~kinds["text"]
            kinds["fraction"] &= ~kinds["unclear"]
            if kinds["decimal comma"].any() and not is_list(array.type):
                kinds["thousands point"] = np.asarray(
                    pc.match_substring_regex(as_text(array), r"^-?[1-9]\d{0,2}\.\d{3}$")
                )
                kinds["decimal point"] = kinds["fraction"] & (styles == numbers.PLAIN) & ~kinds["thousands point"]
        self._count(kinds, rows)

    @property
    def varies(self) -> bool:
        """Whether the column has shown what it holds, which blanks and a single number don't."""
        return self.read_as == "weighted" or bool(self.listed or self["text"] or self.lowest < self.highest)

    def role(self, decimal_separator: DecimalSeparator | None) -> Role:
        """A few words among fractions make a numeric column with bad cells, to be reported, not a categorical one."""
        fractional = self["fraction"] or (self["unclear"] and not self["grouped"] and decimal_separator != ".")
        return self.listed or ("numeric" if fractional and 100 * self["text"] <= self["number"] else "categorical")

    @property
    def strays(self) -> int:
        """How many of a label's numbers a binary label couldn't have."""
        return self["number"] - self["one"] - max(self["zero"], self["minus one"])

    @property
    def task(self) -> Task:
        """Likewise, a few strays among zeros and ones are faults in a binary label."""
        has_both = self["one"] and (self["zero"] or self["minus one"])
        return "binary" if not self.strays or (has_both and 20 * self.strays <= self["number"]) else "regression"
