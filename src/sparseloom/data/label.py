"""A label: how one column's cells become the numbers to predict."""

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Floats
from sparseloom.data.bad_rows import raise_if_any
from sparseloom.data.cells.numbers import numbers, to_words
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.options import DecimalSeparator, Task
from sparseloom.kernels.parse.encode import Use


class Label(BaseModel):
    """The transform from one column to the numbers that a model is to predict.

    A model's output stands for `offset + scale * output`, which is a logit or a value. So one set of defaults suits any
    base rate and any unit.

    A checkpoint's manifest stores these fields by name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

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
