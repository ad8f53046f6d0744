"""The page of `predict --explain`: how far each column moves the score on average, and the first rows' own terms."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.data.bad_rows import shown
from sparseloom.inference.explaining.contributions import Contributions
from sparseloom.report import page
from sparseloom.report.explanations import shortened

_ROWS_DRAWN = 6
_COLUMNS_PER_ROW = 8


class _Term(NamedTuple):
    name: str
    value: float


class _Row(NamedTuple):
    """One example's score for one label."""

    title: str
    prediction: float
    base: float
    terms: list[_Term]
    """The largest first, and then the sum of any others."""


class ContributionsPage:
    """Takes in the output of `predict --explain` a table at a time, in bounded memory.

    Args:
        contributions: What adds the columns to the tables.
        keep: The columns that the tables begin with. The labels' predictions follow them.
    """

    def __init__(self, contributions: Contributions, keep: Sequence[str]) -> None:
        self._contributions = contributions
        self._keep = list(keep)
        self._num_rows = 0
        self._total_sizes = np.zeros((len(contributions.labels), len(contributions.columns)))
        self._rows: list[list[_Row]] = [[] for _ in contributions.labels]

    def passing(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the tables, and take each in on its way."""
        for table in tables:
            self._add(table)
            yield table

    def _add(self, table: pa.Table) -> None:
        for place, label in enumerate(self._contributions.labels):
            base, *terms = (table[name].to_numpy() for name in self._contributions.names_for(label))
            self._total_sizes[place] += [np.abs(values).sum(dtype=np.float64) for values in terms]

            predictions = table.column(len(self._keep) + place)
            for row in range(min(_ROWS_DRAWN - self._num_rows, len(table))):
                kept = [f"{name} {shown(table[name][row])}" for name in self._keep]
                title = ", ".join([f"Row {self._num_rows + row + 1}", *kept])
                largest = self._largest([float(values[row]) for values in terms])
                self._rows[place].append(_Row(title, predictions[row].as_py(), float(base[row]), largest))
        self._num_rows += len(table)

    def _largest(self, values: Sequence[float]) -> list[_Term]:
        terms = self._by_size(values)
        others = terms[_COLUMNS_PER_ROW:]
        if len(others) < 2:
            return terms
        return [*terms[:_COLUMNS_PER_ROW], _Term(f"({len(others):,} others)", sum(term.value for term in others))]

    def _by_size(self, values: Iterable[float]) -> list[_Term]:
        names = map(shortened, self._contributions.columns)
        return sorted(map(_Term, names, values), key=lambda term: -abs(term.value))

    def render(self) -> str:
        means = map(self._by_size, (self._total_sizes / max(self._num_rows, 1)).tolist())
        sections = zip(self._contributions.labels, means, self._rows, strict=True)
        return page.template("contributions.html").render(num_rows=self._num_rows, sections=sections)
