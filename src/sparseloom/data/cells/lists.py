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
from sparseloom.data.cells.arrow_text import as_large_text, as_text, matches
from sparseloom.data.cells.spellings import may_start_with

NUMBERS = r"(?:[-+.eE\d\s,]|nan|inf)*"
"""The inside of a list of numbers, which NumPy parts by spaces alone."""
ITEM = r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\)?|np\.\w+\(([^,()]*)\)|([^,\s][^,]*)"""
"""An item in quotes, a NumPy scalar such as np.int64(4), or bare text up to a comma. Each has its group."""
NULLS = ("None", "null", "NULL")
"""The bare items that stand for a blank."""
NESTED = r"""^\s*\S\s*([\[{]|\((['"]|-?\d+,)|('[^']*'|"[^"]*"):)"""
"""The start of a printed list of lists, tuples or objects, or of a dictionary."""

CUT_SHORT = r"""[\d.'",]\s+\.\.\.[\s,]+[-\d'"]"""
_ITEM = re.compile(ITEM, re.DOTALL | re.ASCII)
_LIST_TYPE = pa.large_list(pa.large_binary())
_WHITESPACE = " \t\r\n"


def split_text(text: pa.Array, separator: str, brackets: str, max_items: int) -> pa.Array:
    """Return each cell's items as a list of text. `a|b` and `['a', 'b']` both give [a, b].

    Args:
        text: The cells.
        separator: What joins the items of a cell that isn't in brackets.
        brackets: The pair around a printed list, or nothing.
        max_items: A cell with more items still has more, but perhaps not all.
    """
    printed = is_printed(as_text(text), brackets)
    if not printed.any():
        return pc.split_pattern(text, separator, max_splits=max_items)

    text = as_large_text(text)
    raise_if_any(printed & matches(text, NESTED), "a list of lists or pairs. Write each item as an id, or as id:weight")
    raise_if_any(printed & matches(text, CUT_SHORT), "a list that was cut short when it was printed. Save it in full")

    # Arrow can split joined items and printed numbers. Only printed words need Python.
    has_only_numbers = matches(text, rf"^\s*.{NUMBERS}.\s*$")
    joined = np.flatnonzero(~printed)
    of_numbers = np.flatnonzero(printed & has_only_numbers)
    of_words = np.flatnonzero(printed & ~has_only_numbers)
    parts = [
        pc.split_pattern(text.take(joined), separator, max_splits=max_items),
        _split_printed_numbers(text.take(of_numbers), brackets, max_items),
        _split_printed_words(text.take(of_words), max_items),
    ]
    original_order = np.argsort(np.concatenate([joined, of_numbers, of_words]))
    return pa.concat_arrays([part.cast(_LIST_TYPE) for part in parts]).take(original_order)


def plain_number_lists(text: pa.Array, brackets: str) -> pa.Array | None:
    """Return the lists of a column whose cells are all blank or such as `[0.1, -2e-3]`, and None for any other.

    That is how embeddings are written, and without regular expressions it is several times quicker than `split_text`.
    """
    if not brackets:
        return None
    text = as_large_text(text).view(pa.large_binary())
    text = pc.if_else(pc.equal(pc.binary_length(text), 0), None, text)
    is_enclosed = pc.and_(pc.starts_with(text, brackets[0]), pc.ends_with(text, brackets[1]))
    if is_enclosed.false_count:
        return None
    lists = pc.split_pattern(pc.binary_slice(text, 1, -1), ",")
    items = pc.ascii_ltrim(lists.values.view(pa.large_string()), " ")
    try:
        items[:16].cast(pa.float64())  # Arrow fails slowly, making a message for every cell.
        return pa.ListArray.from_arrays(lists.offsets, items.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def is_printed(text: pa.Array, brackets: str) -> Array:
    """Mark the cells that are enclosed in this pair of brackets."""
    if not brackets:
        return np.zeros(len(text), bool)
    mask = may_start_with(text, (brackets,))
    if mask.any():
        opening, closing = map(re.escape, brackets)
        mask[mask] = matches(text.filter(mask), rf"(?s)^\s*{opening}.*{closing}\s*$")
    return mask


def _split_printed_numbers(text: pa.Array, brackets: str, max_items: int) -> pa.Array:
    for separator in (",", brackets[1], ". "):  # NumPy prints the float 4 as "4.".
        text = pc.replace_substring(text, separator, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim(text, _WHITESPACE + brackets), max_splits=max_items)


def _split_printed_words(text: pa.Array, max_items: int) -> pa.Array:
    cells = text.view(pa.large_binary()).to_pylist()
    return pa.array([_printed_items(cell, max_items) for cell in cells], _LIST_TYPE)


def _printed_items(cell: bytes, max_items: int) -> list[bytes]:
    inside = cell.decode(errors="replace").strip(_WHITESPACE)[1:-1]
    items = []
    for match in _ITEM.finditer(inside):
        quoted, scalar, bare = match.groups("")
        if quoted:
            item = _unquote(quoted)
        elif bare.rstrip() in NULLS:
            item = ""
        else:
            item = scalar or bare
        items.append(item.encode(errors="replace"))
        if len(items) > max_items:
            break
    return items


def _unquote(quoted: str) -> str:
    """Return the text inside quotes, with its escapes read as JSON's or else as Python's."""
    if "\\" in quoted:
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return str(read(quoted))
    return quoted[1:-1]
