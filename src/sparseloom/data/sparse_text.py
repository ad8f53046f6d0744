"""libsvm and libfm, libffm, and Vowpal Wabbit: lines of a label and weighted ids."""

import re

import numpy as np
import pyarrow as pa

from sparseloom.data.keyed import Grid, KeyedInput
from sparseloom.data.parsed import Block
from sparseloom.kernels import sparse_text
from sparseloom.kernels.sparse_text import FIXED_COLUMNS

_FEATURES = "features"
_NOT_IDS = FIXED_COLUMNS[:-1]
_MOST_PLACES = 64
_PLACE = re.compile(r"f([1-9]\d{0,3})(\+?)")


class _SparseInput(KeyedInput):
    sparse = True
    _pair: str
    _hint = ""

    def _parse(self, data: bytes, final: bool) -> Block[Grid]:
        grid = Grid(np.frombuffer(data, np.uint8), FIXED_COLUMNS)
        lines = self._run(grid)
        return Block(grid, grid.records, len(data), lines)

    def _run(self, grid: Grid) -> int:
        return sparse_text.parse_pairs(grid.data, isinstance(self, LibffmInput), grid.out)

    def _id_columns(self, grid: Grid) -> list[str]:
        return [name for name in self._kinds if name not in _NOT_IDS]

    def _arrange(self, grid: Grid) -> None:
        ids = self._id_columns(grid)
        self.stored = [*(name for name in _NOT_IDS if name in self._kinds), *ids]
        self.roles = {name: "ignore" for name in self.stored if name in ("base", "tag", "qid")}
        self.roles.update(dict.fromkeys(ids, "weighted"))

    def _is_weighted(self, name: str) -> bool:
        return name not in _NOT_IDS

    def _explain(self, found: Grid, fault: int, detail: int) -> str:
        words = found.data[detail : detail + 60].tobytes().decode(errors="ignore").split()
        word = repr(words[0])[1:-1] if words else ""
        reasons = {
            sparse_text.BAD_PAIR: f': "{word}" is not {self._pair}. Fix the row',
            sparse_text.BAD_VALUE: f': the value in "{word}" is not a number of at most 1e19. Fix the row',
            sparse_text.BAD_LABEL: f': "{word}" is not a single label{self._hint}. Fix the row',
            sparse_text.NO_BAR: " has no | before its features. Fix the row",
        }
        return reasons.get(fault) or super()._explain(found, fault, detail)


class LibsvmInput(_SparseInput):
    """Models cross columns, and not the ids within one. So where every line has the same few pairs, as with one user
    and one item, each place is a column: `f1`, `f2`, and last `f3+`, which also takes any further pairs. They share a
    table, so an index means the same in any place. `features` has all of a line's pairs."""

    format = "libsvm"
    keyed = False  # Any file has every place, so the first decides.
    _pair = "index:value"
    _places: int | None = None

    def _id_columns(self, grid: Grid) -> list[str]:
        if grid.rows:
            lengths = np.diff(self._column(grid, _FEATURES).offsets)
            alike = (lengths == (self._places or lengths[0])).all() and 1 < lengths[0] <= _MOST_PLACES
            self._places = int(lengths[0]) if alike else 1
        if not self._places or self._places == 1:
            self.tables = {}
            return [_FEATURES] if self._places else []
        names = [*(f"f{place}" for place in range(1, self._places)), f"f{self._places}+"]
        self.tables = dict.fromkeys(names, _FEATURES)
        return names

    def _arrange(self, grid: Grid) -> None:
        super()._arrange(grid)
        self.roles[_FEATURES] = "weighted"

    def _find(self, column: str) -> str | None:
        return column if column == _FEATURES or _PLACE.fullmatch(column) else super()._find(column)

    def _column(self, found: Grid, name: str) -> pa.Array:
        if not (place := _PLACE.fullmatch(name)):
            return super()._column(found, name)
        pairs, before = super()._column(found, _FEATURES), int(place[1]) - 1
        offsets = np.asarray(pairs.offsets)
        lengths = np.clip(np.diff(offsets) - before, 0, None if place[2] else 1)
        ends = np.append(0, np.cumsum(lengths))
        taken = np.repeat(offsets[:-1] + before - ends[:-1], lengths) + np.arange(ends[-1])
        return pa.LargeListArray.from_arrays(ends, pairs.values.take(taken))


class LibffmInput(_SparseInput):
    """Each field is a column: `field0`, `field1` and so on."""

    format = "libffm"
    _pair = "field:index:value"

    def _run(self, grid: Grid) -> int:
        lines = super()._run(grid)
        grid.names = [f"field{name}" if name.isdecimal() else name for name in grid.names]
        return lines

    def _id_columns(self, grid: Grid) -> list[str]:
        return sorted(super()._id_columns(grid), key=lambda name: (len(name), name))


class WabbitInput(_SparseInput):
    """Each namespace is a column, and the one without a name is `features`."""

    format = "Vowpal Wabbit"
    _pair = "name or name:value"
    _hint = ", and ids come after a |"

    def _run(self, grid: Grid) -> int:
        return sparse_text.parse_wabbit(grid.data, grid.out)

    def _arrange(self, grid: Grid) -> None:
        super()._arrange(grid)
        if "weight" in self.stored:
            self.roles["weight"] = "weight"

    def _find(self, column: str) -> str | None:
        """Every line has a weight, which is 1 unless it says otherwise."""
        return column if column == "weight" else super()._find(column)

    def _column(self, found: Grid, name: str) -> pa.Array:
        column = super()._column(found, name)
        return column.fill_null("1") if name == "weight" else column
