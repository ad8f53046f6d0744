"""libsvm, with its variants for libfm and XGBoost, and libffm: a label, and then pairs of an index and a value."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.data.formats.file_reader import HEAD_BYTES, FileReader
from sparseloom.data.formats.format_reader import FileHead
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.data.formats.sparse_text import FEATURES, NUMBER, SparseTextReader
from sparseloom.errors import InputError
from sparseloom.kernels.parse import libsvm

_SEPARATOR = f"[{libsvm.SEPARATORS}]"
_GAP = rf"(?!\S*\s+\||\|.*\s){_SEPARATOR}+"
"""What comes between two pairs. A bar next to a space is Vowpal Wabbit's."""
_LABEL = rf"[-+\d][^\s:|;,]*(?:,\d+)*|{NUMBER}:{NUMBER}"
_BEFORE_PAIRS = rf"(?:(?:{_LABEL}){_GAP})?(?:qid:[^\s,;|]+{_GAP})?"
_LINE_END = rf"{_SEPARATOR}*(?:#|$)"
_LIBSVM_LINE = rf"{_BEFORE_PAIRS}\d+:{NUMBER}(?:{_GAP}\d+:|{_LINE_END})"
_LIBFFM_LINE = rf"{_BEFORE_PAIRS}\d+:\d+:{NUMBER}(?:{_GAP}\d+:\d+:|{_LINE_END})"

_MOST_PLACES = 64
_PLACE_NAME = re.compile(r"f(?P<place>[1-9]\d{0,3})(?P<and_later>\+?)")

_LINE_START = re.compile(rf"^[ \t]*({NUMBER})(?::({NUMBER}))?(?:{_SEPARATOR}+(qid|\d{{1,20}}):|[ \t]*$)", re.MULTILINE)
_MOST_GRADES = 11
"""How many different labels ratings or grades of relevance have."""


class LibsvmReader(SparseTextReader):
    """Lines of `label index:value ...`, whose pairs are all in the column `features`.

    Models cross columns, and not the ids within one. So where every line has the same few pairs, as with one user and
    one item, each place is a column: `f1`, `f2`, and last `f3+`, which also takes any further pairs. They share a
    table, so an index means the same in any place.
    """

    format = "libsvm"
    keyed = False  # Any file has every place, so the first decides.
    _pair_form = "index:value"

    def __init__(self, file: FileReader, options: Options, head: FileHead) -> None:
        # These come first, as opening the file parses its first block.
        self._has_weights = options.format == "xgboost" or _starts_with_weights(file.name, head.text, options)
        self._num_places: int | None = None
        """The number of pairs that every line has had so far. It is 1 if they aren't to be columns of their own."""
        super().__init__(file, options, head)

    @classmethod
    def _fits_line(cls, line: str, options: Options) -> bool:
        return bool(re.match(_LIBSVM_LINE, line))

    def _run_parser(self, parsed: ParsedRecords) -> int:
        return libsvm.parse(parsed.data, has_fields=False, has_weights=self._has_weights, out=parsed.out)

    def _id_columns(self, parsed: ParsedRecords) -> list[str]:
        if parsed.num_examples:
            self._count_places(parsed)
        if self._num_places is None:
            return []
        if self._num_places == 1:
            return [FEATURES]
        single_places = [f"f{place}" for place in range(1, self._num_places)]
        return [*single_places, f"f{self._num_places}+"]

    def _count_places(self, parsed: ParsedRecords) -> None:
        lengths = np.diff(self._column(parsed, FEATURES).offsets)
        expected = self._num_places or int(lengths[0])
        are_places = 1 < expected <= _MOST_PLACES and (lengths == expected).all()
        self._num_places = expected if are_places else 1

    def _settle_columns(self, parsed: ParsedRecords) -> None:
        super()._settle_columns(parsed)
        self.roles[FEATURES] = "weighted"
        self.tables = {name: FEATURES for name in self.stored_columns if _PLACE_NAME.fullmatch(name)}

    def _stored_name(self, column: str) -> str | None:
        if column == FEATURES or _PLACE_NAME.fullmatch(column):
            return column
        return super()._stored_name(column)

    def _column(self, parsed: ParsedRecords, name: str) -> pa.Array:
        match = _PLACE_NAME.fullmatch(name)
        if match is None:
            return super()._column(parsed, name)
        pairs = super()._column(parsed, FEATURES)
        return _slice_lists(pairs, first=int(match["place"]) - 1, most=None if match["and_later"] else 1)


def _slice_lists(lists: pa.Array, first: int, most: int | None) -> pa.Array:
    """Return up to `most` items of each list, from its item `first` on."""
    old_offsets = np.asarray(lists.offsets)
    lengths = np.clip(np.diff(old_offsets) - first, 0, most)
    offsets = np.append(0, np.cumsum(lengths))
    shifts = old_offsets[:-1] + first - offsets[:-1]
    taken = np.repeat(shifts, lengths) + np.arange(offsets[-1])
    return pa.LargeListArray.from_arrays(offsets, lists.values.take(taken))


class _LeadingPair(NamedTuple):
    """A pair at the start of a line, read as a label and a weight. It may also be an index and a value."""

    label: str
    weight: float
    next_index: str
    """The next pair's index, which may be "qid" or blank."""


def _starts_with_weights(file_name: str, head: str, options: Options) -> bool:
    """Tell whether lines start with XGBoost's `label:weight`, which looks like the first pair of an unlabelled line."""
    pairs = []
    bare_labels = set()
    for label, weight, next_index in _LINE_START.findall(head[:HEAD_BYTES]):
        if weight:
            pairs.append(_LeadingPair(label, float(weight), next_index))
        else:
            bare_labels.add(label)
    if not pairs:
        return False
    if any(not pair.label.isdecimal() or pair.next_index == "qid" for pair in pairs):
        return True  # No line without a label starts so.

    labels = {pair.label for pair in pairs}
    is_training = not options.targets
    expects_weights = is_training or "weight" in options.targets
    has_varied_weights = any(pair.weight != 1 for pair in pairs)
    is_binary = labels == {"0", "1"} and not _are_ascending_indices(pairs)
    if (is_binary and (has_varied_weights or is_training)) or (labels <= bare_labels and expects_weights):
        notices.note(f"The lines of {file_name} are taken to start with label:weight, as XGBoost has it.")
        return True

    fewest_grades = 2 if is_training else 1
    may_be_grades = has_varied_weights and fewest_grades <= len(labels) <= _MOST_GRADES
    if (is_binary or may_be_grades) and expects_weights and options.format is None:
        raise InputError(
            f'The lines of {file_name} start with a pair, such as "{pairs[0].label}:{pairs[0].weight:g}". If that is '
            "a label and its weight, pass --format xgboost. If the lines have no labels, pass --format libsvm."
        )
    return False


def _are_ascending_indices(pairs: list[_LeadingPair]) -> bool:
    """Tell whether leading 0s and 1s are indices that ascend from 0. Then the index 1 follows 0, and nothing else."""
    successions = {(pair.label, pair.next_index) for pair in pairs}
    return ("0", "1") in successions and not successions & {("0", "0"), ("1", "0"), ("1", "1")}


class LibffmReader(SparseTextReader):
    """Lines of `label field:index:value ...`. Each field is a column: `field0`, `field1` and so on."""

    format = "libffm"
    _pair_form = "field:index:value"

    @classmethod
    def _fits_line(cls, line: str, options: Options) -> bool:
        return bool(re.match(_LIBFFM_LINE, line))

    def _run_parser(self, parsed: ParsedRecords) -> int:
        num_lines = libsvm.parse(parsed.data, has_fields=True, has_weights=False, out=parsed.out)
        parsed.names = [f"field{name}" if name.isdecimal() else name for name in parsed.names]
        return num_lines

    def _id_columns(self, parsed: ParsedRecords) -> list[str]:
        return sorted(super()._id_columns(parsed), key=lambda name: (len(name), name))
