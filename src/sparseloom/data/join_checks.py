"""Whether the data's keys find their rows in a joined file, and if they don't, why."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.data.bad_rows import shown
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.numbers import as_text
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.joins import Join
from sparseloom.errors import InputError

_NEGLIGIBLE = 0.01
"""Real keys have a few strays, such as an ISBN that was typed without its zero."""
_OTHERWISE = "If they are meant to stay unmatched, pass --allow-unmatched."


class _Slip(NamedTuple):
    """A way in which two spellings of one key come to differ."""

    undo: Callable[[pa.Array], pa.Array]
    cause: str
    fix: str


def _without_zeros(keys: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(keys, r"^0*(.+?)(?:\.0+)?$", r"\1")


_SLIPS = (
    _Slip(_without_zeros, "leading zeros, which spreadsheets drop", "Save both files again with the key as text."),
    _Slip(pc.utf8_lower, "letter case", "To make them one, name the key in --fold."),
)


def check_matches(join: Join, file_name: str, file_keys: pa.Array, data_keys: Iterable[pa.Array]) -> None:
    """Refuse a join that matches none of a sample of the data's keys, or misses rows by a slip of spelling."""
    rows = 0
    matched = 0
    parts = []
    for keys in data_keys:
        has_match = np.asarray(join.match_keys(keys).is_valid())
        rows += len(keys)
        matched += int(has_match.sum())
        parts.append(_comparable(keys.filter(~has_match & (to_id(keys, join.rules).lengths > 0))))
    unmatched = pa.concat_arrays(parts)

    if len(unmatched):
        file_texts = pc.unique(_comparable(file_keys.filter(to_id(file_keys, join.rules).lengths > 0)))
        for slip in _SLIPS:
            _check_slip(slip, join.key, file_name, file_texts, unmatched, matched + len(unmatched))
    if not matched:
        example = f'has keys such as "{shown(unmatched[0])}"' if len(unmatched) else "is blank there"
        raise InputError(
            f'No row matches {file_name} on "{join.key}": the data {example}, and the file has '
            f'"{shown(file_keys.drop_null()[0])}". Check --join. {_OTHERWISE}'
        )
    if 2 * matched < rows:
        notices.warn(f'Most rows have no match for "{join.key}" in {file_name}, so the joined columns are blank there.')


def _check_slip(slip: _Slip, key: str, file_name: str, file_keys: pa.Array, unmatched: pa.Array, rows: int) -> None:
    undone = slip.undo(file_keys)
    twins = pc.index_in(slip.undo(unmatched), undone)
    missed = len(twins) - twins.null_count
    # A file that has many such pairs of its own, as short codes do, means them to be different keys.
    if not missed or len(pc.unique(undone)) < (1 - _NEGLIGIBLE) * len(undone):
        return
    first = int(np.asarray(twins.is_valid()).argmax())
    in_data, in_file = shown(unmatched[first]), shown(file_keys[twins[first].as_py()])
    finding = (
        f'{missed:,} of {rows:,} rows that were looked at have no match for "{key}" in {file_name} only because of '
        f'{slip.cause}: the data has "{in_data}" and the file "{in_file}"'
    )
    if missed >= _NEGLIGIBLE * rows:
        raise InputError(f"{finding}. {slip.fix} {_OTHERWISE}")
    notices.warn(f"{finding}. {slip.fix}")


def _comparable(keys: pa.Array) -> pa.Array:
    """Return keys as text without the spaces around it. Binary keys that aren't UTF-8 are shown with escapes."""
    text = as_text(keys.flatten() if is_list(keys.type) else keys)
    try:
        text = text.cast(pa.large_string())
    except pa.ArrowInvalid:
        text = pa.array([each.decode(errors="backslashreplace") for each in text.to_pylist()], pa.large_string())
    return pc.utf8_trim_whitespace(text)
