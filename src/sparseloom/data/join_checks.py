"""Whether the data's keys find their rows in a joined file, and if they don't, why."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.data.bad_rows import shown
from sparseloom.data.cells.arrow_text import as_text
from sparseloom.data.cells.ids import to_id
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.joins import Join
from sparseloom.errors import InputError

_NEGLIGIBLE_SHARE = 0.01
"""Real keys have a few strays, such as an ISBN that was typed without its zero."""
_OTHERWISE = "If they are meant to stay unmatched, pass --allow-unmatched."


class _Misspelling(NamedTuple):
    """A way in which two spellings of one key come to differ."""

    normalize: Callable[[pa.Array], pa.Array]
    cause: str
    fix: str


def _without_zeros(keys: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(keys, r"^0*(.+?)(?:\.0+)?$", r"\1")


_MISSPELLINGS = (
    _Misspelling(
        _without_zeros, "leading zeros, which spreadsheets drop", "Save both files again with the key as text."
    ),
    _Misspelling(pc.utf8_lower, "letter case", "To make them one, name the key in --fold."),
)


def check_matches(join: Join, file_name: str, file_keys: pa.Array, data_keys: Iterable[pa.Array]) -> None:
    """Refuse a join that matches none of the data's keys, or misses some only because of their spelling.

    Args:
        join: The join, as it was read from the file.
        file_name: That file's name, for messages.
        file_keys: Its key column, as it is written there.
        data_keys: A sample of the data's key column, in parts.
    """
    num_examples = 0
    num_matched = 0
    unmatched_parts = []
    for keys in data_keys:
        has_match = np.asarray(join.match_keys(keys).is_valid())
        num_examples += len(keys)
        num_matched += int(has_match.sum())
        unmatched_parts.append(_as_trimmed_text(keys.filter(~has_match & _is_given(keys, join))))
    unmatched = pa.concat_arrays(unmatched_parts)

    if len(unmatched):
        distinct_file_keys = pc.unique(_as_trimmed_text(file_keys.filter(_is_given(file_keys, join))))
        for misspelling in _MISSPELLINGS:
            _check_misspelling(
                misspelling,
                where=f'"{join.key}" in {file_name}',
                file_keys=distinct_file_keys,
                unmatched=unmatched,
                num_keys=num_matched + len(unmatched),
            )
    if not num_matched:
        in_data = f'has keys such as "{shown(unmatched[0])}"' if len(unmatched) else "is blank there"
        raise InputError(
            f'No row matches {file_name} on "{join.key}": the data {in_data}, and the file has '
            f'"{shown(file_keys.drop_null()[0])}". Check --join. {_OTHERWISE}'
        )
    if 2 * num_matched < num_examples:
        notices.warn(f'Most rows have no match for "{join.key}" in {file_name}, so the joined columns are blank there.')


def _check_misspelling(
    misspelling: _Misspelling, where: str, file_keys: pa.Array, unmatched: pa.Array, num_keys: int
) -> None:
    normalized = misspelling.normalize(file_keys)
    # A file that has many such pairs of its own, as short codes do, means them to be different keys.
    if len(pc.unique(normalized)) < (1 - _NEGLIGIBLE_SHARE) * len(normalized):
        return
    near_matches = pc.index_in(misspelling.normalize(unmatched), normalized)
    num_missed = len(near_matches) - near_matches.null_count
    if not num_missed:
        return

    first = int(np.asarray(near_matches.is_valid()).argmax())
    in_data = shown(unmatched[first])
    in_file = shown(file_keys[near_matches[first].as_py()])
    message = (
        f"{num_missed:,} of {num_keys:,} rows that were looked at have no match for {where} only because of "
        f'{misspelling.cause}: the data has "{in_data}" and the file "{in_file}". {misspelling.fix}'
    )
    if num_missed >= _NEGLIGIBLE_SHARE * num_keys:
        raise InputError(f"{message} {_OTHERWISE}")
    notices.warn(message)


def _is_given(keys: pa.Array, join: Join) -> Array:
    return to_id(keys, join.rules).lengths > 0


def _as_trimmed_text(keys: pa.Array) -> pa.Array:
    """Return keys as text without the spaces around it. Binary keys that aren't UTF-8 are shown with escapes."""
    text = as_text(keys.flatten() if is_list(keys.type) else keys)
    try:
        text = text.cast(pa.large_string())
    except pa.ArrowInvalid:
        text = pa.array([key.decode(errors="backslashreplace") for key in text.to_pylist()], pa.large_string())
    return pc.utf8_trim_whitespace(text)
