"""What libsvm, libffm and Vowpal Wabbit share: lines of a label and weighted ids."""

import re
from abc import abstractmethod

import numpy as np
import pyarrow as pa

from sparseloom.data.formats.format_reader import FileHead
from sparseloom.data.formats.keyed import KeyedTextReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.kernels.parse.libsvm import BAD_LABEL, BAD_PAIR, BAD_VALUE, FIXED_COLUMNS

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"

FEATURES = "features"
"""The column of the ids that have no field or namespace."""
_NOT_IDS = tuple(name for name in FIXED_COLUMNS if name != FEATURES)
_IGNORED = ("base", "tag", "qid")


class SparseTextReader(KeyedTextReader):
    """A format whose lines have some of the `FIXED_COLUMNS`, and then weighted ids."""

    sparse = True
    _pair_form: str
    """How a message describes one id and its weight."""
    _label_hint = ""

    @classmethod
    @abstractmethod
    def _fits_line(cls, line: str, options: Options) -> bool:
        """Tell whether a line starts as those of this format do."""

    @abstractmethod
    def _run_parser(self, parsed: ParsedRecords) -> int:
        """Fill `parsed` from its text, and return the number of lines."""

    @classmethod
    def recognizes(cls, head: FileHead, options: Options) -> bool:
        if options.names is not None or options.vectors:
            return False
        # A label alone fits any of these formats.
        lines = [line for line in head.sniffed_lines if not re.fullmatch(NUMBER, line)]
        fits = [cls._fits_line(line, options) for line in lines]
        if 2 * sum(fits) <= len(lines):
            return False
        is_header = not fits[0] and not re.match(NUMBER, lines[0])
        return not is_header

    def _parse_lines(self, data: bytes) -> tuple[ParsedRecords, int]:
        parsed = ParsedRecords(np.frombuffer(data, np.uint8), FIXED_COLUMNS)
        return parsed, self._run_parser(parsed)

    def _id_columns(self, parsed: ParsedRecords) -> list[str]:
        """Return the columns of weighted ids, now that this block has been seen too."""
        return [name for name in self._kinds if name not in _NOT_IDS]

    def _settle_columns(self, parsed: ParsedRecords) -> None:
        id_columns = self._id_columns(parsed)
        other_columns = [name for name in _NOT_IDS if name in self._kinds]
        self.stored_columns = [*other_columns, *id_columns]

        self.roles = {name: "ignore" for name in other_columns if name in _IGNORED}
        for name in id_columns:
            self.roles[name] = "weighted"
        if "weight" in other_columns:
            self.roles["weight"] = "weight"

    def _stored_name(self, column: str) -> str | None:
        if column == "weight":  # Every line has one, which is 1 unless it says otherwise.
            return column
        return super()._stored_name(column)

    def _column(self, parsed: ParsedRecords, name: str) -> pa.Array:
        column = super()._column(parsed, name)
        return column.fill_null("1") if name == "weight" else column

    def _is_weighted(self, name: str) -> bool:
        return name not in _NOT_IDS

    def _explain(self, parsed: ParsedRecords, fault: int, detail: int) -> str:
        words = parsed.data[detail : detail + 60].tobytes().decode(errors="ignore").split()
        word = repr(words[0])[1:-1] if words else ""
        if fault == BAD_PAIR:
            return f': "{word}" is not {self._pair_form}. Fix the row'
        if fault == BAD_VALUE:
            return f': the value in "{word}" is not a number of at most 1e19. Fix the row'
        if fault == BAD_LABEL:
            return f': "{word}" is not a single label{self._label_hint}. Fix the row'
        return super()._explain(parsed, fault, detail)
