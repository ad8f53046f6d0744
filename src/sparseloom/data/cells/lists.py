"""Text cells to lists: items joined by a separator, or a list as pandas, NumPy, Spark or JSON prints one."""

import ast
import json
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import raise_if_any
from sparseloom.data.cells.numbers import as_text
from sparseloom.data.cells.spellings import may_start_with

_LISTS = pa.large_list(pa.large_binary())
_SPACE = " \t\r\n"

NUMBERS = r"(?:[-+.eE\d\s,]|nan|inf)*"
"""The inside of a list of numbers, which NumPy parts by spaces alone."""
ITEM = r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\)?|np\.\w+\(([^,()]*)\)|([^,\s][^,]*)"""
"""An item in quotes, a NumPy scalar such as np.int64(4), or bare text up to a comma."""
NULLS = ("None", "null", "NULL")
NESTED = r"""^\s*\S\s*([\[{]|\((['"]|-?\d+,)|('[^']*'|"[^"]*"):)"""
_CUT_SHORT = r"""[\d.'",]\s+\.\.\.[\s,]+[-\d'"]"""
_ITEM = re.compile(ITEM, re.DOTALL | re.ASCII)


def split_text(text: pa.Array, separator: str, brackets: str, most_items: int) -> pa.Array:
    """Return each cell's items as text. A cell with more than `most_items` still has more, but perhaps not all."""
    printed = is_printed(as_text(text), brackets)
    if not printed.any():
        return pc.split_pattern(text, separator, max_splits=most_items)

    text = as_text(text).cast(pa.large_binary()).view(pa.large_string())
    raise_if_any(
        printed & _matches(text, NESTED), "a list of lists or pairs. Write each item as an id, or as id:weight"
    )
    raise_if_any(printed & _matches(text, _CUT_SHORT), "a list that was cut short when it was printed. Save it in full")
    numeric = printed & _matches(text, rf"^\s*.{NUMBERS}.\s*$")
    groups = [np.flatnonzero(marks) for marks in (~printed, numeric, printed & ~numeric)]
    lists = [
        pc.split_pattern(text.take(groups[0]), separator, max_splits=most_items),
        _split_numbers(text.take(groups[1]), brackets, most_items),
        pa.array(
            [_items(cell, most_items) for cell in text.take(groups[2]).view(pa.large_binary()).to_pylist()], _LISTS
        ),
    ]
    return pa.concat_arrays([part.cast(_LISTS) for part in lists]).take(np.argsort(np.concatenate(groups)))


def is_printed(text: pa.Array, brackets: str) -> Array:
    """Mark the cells that are enclosed in this pair of brackets."""
    if not brackets:
        return np.zeros(len(text), bool)
    marks = may_start_with(text, (brackets,))
    if marks.any():
        opening, closing = map(re.escape, brackets)
        marks[marks] = _matches(text.filter(marks), rf"(?s)^\s*{opening}.*{closing}\s*$")
    return marks


def _matches(text: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _split_numbers(text: pa.Array, brackets: str, most_items: int) -> pa.Array:
    spaced = pc.replace_substring(pc.replace_substring(text, ",", " "), brackets[1], " ")
    spaced = pc.replace_substring(spaced, ". ", " ")  # NumPy prints the float 4 as "4.".
    return pc.ascii_split_whitespace(pc.ascii_trim(spaced, _SPACE + brackets), max_splits=most_items)


def _items(cell: bytes, most_items: int) -> list[bytes]:
    inside = cell.decode(errors="replace").strip(_SPACE)[1:-1]
    items = []
    for match in _ITEM.finditer(inside):
        quoted, scalar, bare = match.groups("")
        item = _unquoted(quoted) if quoted else scalar or ("" if bare.rstrip() in NULLS else bare)
        items.append(item.encode(errors="replace"))
        if len(items) > most_items:
            break
    return items


def _unquoted(quoted: str) -> str:
    if "\\" in quoted:
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return str(read(quoted))
    return quoted[1:-1]
