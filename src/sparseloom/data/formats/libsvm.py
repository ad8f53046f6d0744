"""libsvm and libfm, libffm, and Vowpal Wabbit: lines of a label and weighted ids."""

import re
from abc import abstractmethod

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.data.formats.file_reader import HEAD, FileReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import KeyedTextReader, ParsedRecords
from sparseloom.errors import InputError
from sparseloom.kernels.parse import libsvm
from sparseloom.kernels.parse.libsvm import FIXED_COLUMNS

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
SEPARATOR = f"[{libsvm.SEPARATORS}]"

_FEATURES = "features"
_NOT_IDS = FIXED_COLUMNS[:-1]
_MOST_PLACES = 64
_PLACE = re.compile(r"f([1-9]\d{0,3})(\+?)")
_LINE_START = re.compile(rf"^[ \t]*({NUMBER})(?::({NUMBER}))?(?:{SEPARATOR}+(qid|\d{{1,20}}):|[ \t]*$)", re.MULTILINE)
_MOST_GRADES = 11
"""How many different labels ratings or grades of relevance have."""


class _SparseReader(KeyedTextReader):
    sparse = True
    _pair: str
    _hint = ""

    def _parse_lines(self, data: bytes) -> tuple[ParsedRecords, int]:
        grid = ParsedRecords(np.frombuffer(data, np.uint8), FIXED_COLUMNS)
        return grid, self._run(grid)

    @abstractmethod
    def _run(self, grid: ParsedRecords) -> int:
        """Fill the grid from its text, and return the number of lines."""

    def _id_columns(self, grid: ParsedRecords) -> list[str]:
        return [name for name in self._kinds if name not in _NOT_IDS]

    def _arrange(self, grid: ParsedRecords) -> None:
        ids = self._id_columns(grid)
        self.stored_columns = [*(name for name in _NOT_IDS if name in self._kinds), *ids]
        self.roles = {name: "ignore" for name in self.stored_columns if name in ("base", "tag", "qid")}
        self.roles.update(dict.fromkeys(ids, "weighted"))
        if "weight" in self.stored_columns:
            self.roles["weight"] = "weight"

    def _find(self, column: str) -> str | None:
        """Every line has a weight, which is 1 unless it says otherwise."""
        return column if column == "weight" else super()._find(column)

    def _column(self, found: ParsedRecords, name: str) -> pa.Array:
        column = super()._column(found, name)
        return column.fill_null("1") if name == "weight" else column

    def _is_weighted(self, name: str) -> bool:
        return name not in _NOT_IDS

    def _explain(self, found: ParsedRecords, fault: int, detail: int) -> str:
        words = found.data[detail : detail + 60].tobytes().decode(errors="ignore").split()
        word = repr(words[0])[1:-1] if words else ""
        reasons = {
            libsvm.BAD_PAIR: f': "{word}" is not {self._pair}. Fix the row',
            libsvm.BAD_VALUE: f': the value in "{word}" is not a number of at most 1e19. Fix the row',
            libsvm.BAD_LABEL: f': "{word}" is not a single label{self._hint}. Fix the row',
            libsvm.NO_BAR: " has no | before its features. Fix the row",
        }
        return reasons.get(fault) or super()._explain(found, fault, detail)


class LibsvmReader(_SparseReader):
    """Models cross columns, and not the ids within one. So where every line has the same few pairs, as with one user
    and one item, each place is a column: `f1`, `f2`, and last `f3+`, which also takes any further pairs. They share a
    table, so an index means the same in any place. `features` has all of a line's pairs."""

    format = "libsvm"
    keyed = False  # Any file has every place, so the first decides.
    _pair = "index:value"
    _places: int | None = None

    def __init__(self, content: FileReader, options: Options, head: str) -> None:
        self._has_weights = options.format == "xgboost" or _starts_with_weights(content.name, head, options)
        super().__init__(content, options)

    def _run(self, grid: ParsedRecords) -> int:
        return libsvm.parse_pairs(grid.data, False, self._has_weights, grid.out)

    def _id_columns(self, grid: ParsedRecords) -> list[str]:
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

    def _arrange(self, grid: ParsedRecords) -> None:
        super()._arrange(grid)
        self.roles[_FEATURES] = "weighted"

    def _find(self, column: str) -> str | None:
        return column if column == _FEATURES or _PLACE.fullmatch(column) else super()._find(column)

    def _column(self, found: ParsedRecords, name: str) -> pa.Array:
        if not (place := _PLACE.fullmatch(name)):
            return super()._column(found, name)
        pairs, before = super()._column(found, _FEATURES), int(place[1]) - 1
        offsets = np.asarray(pairs.offsets)
        lengths = np.clip(np.diff(offsets) - before, 0, None if place[2] else 1)
        ends = np.append(0, np.cumsum(lengths))
        taken = np.repeat(offsets[:-1] + before - ends[:-1], lengths) + np.arange(ends[-1])
        return pa.LargeListArray.from_arrays(ends, pairs.values.take(taken))


def _starts_with_weights(name: str, head: str, options: Options) -> bool:
    """Tell whether lines start with XGBoost's `label:weight`, which looks like the first pair of an unlabelled line."""
    starts = _LINE_START.findall(head[:HEAD])
    pairs = [(label, float(weight), following) for label, weight, following in starts if weight]
    if not pairs:
        return False
    labels = {label for label, _, _ in pairs}
    if any(not label.isdecimal() or following == "qid" for label, _, following in pairs):
        return True  # No line without a label starts so.

    is_training = not options.targets
    expected = is_training or "weight" in options.targets
    varied = any(weight != 1 for _, weight, _ in pairs)
    # Unlabelled lines whose indices ascend from 0 also start with 0 or 1, but the index 1 then follows 0 alone.
    next_indices = {(label, following) for label, _, following in pairs}
    are_indices = ("0", "1") in next_indices and not next_indices & {("0", "0"), ("1", "0"), ("1", "1")}
    binary = labels == {"0", "1"} and not are_indices
    also_bare = labels <= {label for label, weight, _ in starts if not weight}
    if (binary and (varied or is_training)) or (also_bare and expected):
        notices.note(f"The lines of {name} are taken to start with label:weight, as XGBoost has it.")
        return True

    may_be_labels = binary or (varied and is_training < len(labels) <= _MOST_GRADES)
    if may_be_labels and expected and options.format is None:
        label, weight, _ = pairs[0]
        raise InputError(
            f'The lines of {name} start with a pair, such as "{label}:{weight:g}". If that is a label and its weight, '
            "pass --format xgboost. If the lines have no labels, pass --format libsvm."
        )
    return False


class LibffmReader(_SparseReader):
    """Each field is a column: `field0`, `field1` and so on."""

    format = "libffm"
    _pair = "field:index:value"

    def _run(self, grid: ParsedRecords) -> int:
        lines = libsvm.parse_pairs(grid.data, True, False, grid.out)
        grid.names = [f"field{name}" if name.isdecimal() else name for name in grid.names]
        return lines

    def _id_columns(self, grid: ParsedRecords) -> list[str]:
        return sorted(super()._id_columns(grid), key=lambda name: (len(name), name))


class WabbitReader(_SparseReader):
    """Each namespace is a column, and the one without a name is `features`."""

    format = "Vowpal Wabbit"
    _pair = "name or name:value"
    _hint = ", and ids come after a |"

    def _run(self, grid: ParsedRecords) -> int:
        return libsvm.parse_wabbit(grid.data, grid.out)
