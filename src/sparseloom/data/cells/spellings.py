"""One spelling for each value, before text is hashed to ids."""

import unicodedata
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparseloom.data.cells.arrow_text import all_bytes, as_text, buffers, is_text, lower_case
from sparseloom.data.cells.numbers import without_thousands_marks
from sparseloom.data.cells.rules import CellRules
from sparseloom.kernels.parse import spellings

TIMESTAMP = (
    r"^\s*(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0*|(\.\d*[1-9])0*)?"
    r"(?:Z| UTC|[+-]00(?::?00)?|([+-]\d\d):?(\d\d))?\s*$"
)
"""Its groups are the date, the time, a fraction without trailing zeros, and an offset other than UTC's."""
MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
"""pandas stores a date as such a timestamp, and writes it to a CSV as a date."""
DECIMAL_ZERO = r"^\s*0E-\d+\s*$"
"""Arrow, Python and Spark all write a zero with many decimal places so."""
THOUSANDS = r"^\s*-?[1-9]\d{0,2}([, ']\d{3})+\s*$"
"""A whole number with its thousands marked."""


def respelled(cells: pa.Array, rules: CellRules) -> pa.Array:
    """Return the cells as the text that is hashed. A model that doesn't `normalize` hashed a UUID's raw bytes."""
    if not rules.normalize and cells.type == pa.uuid():
        cells = cells.storage.cast(pa.large_binary())
    text = as_text(cells)
    if rules.normalize:
        text = _normalized(text, rules)
    return _map_distinct(fold, text) if rules.fold else text


def fold(word: str) -> str:
    """Return what `Paris`, `paris`, `Paris.` and the same in full-width letters have in common."""
    folded = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
    return folded.rstrip(" .,;:!?") or folded


def _normalized(text: pa.Array, rules: CellRules) -> pa.Array:
    """Rewrite only what a quick pass over the bytes has found, which in most columns is nothing."""
    content = all_bytes(text)
    kinds = spellings.find_spellings(content)
    if kinds & spellings.TIME_OF_DAY:
        text = pc.replace_substring_regex(text, TIMESTAMP, r"\1 \2\3\4\5")
        text = pc.replace_substring_regex(text, MIDNIGHT, r"\1")
    if kinds & spellings.NEGATIVE_EXPONENT:
        text = pc.replace_substring_regex(text, DECIMAL_ZERO, "0")
    if kinds & spellings.NOT_ASCII:
        # Every part of a text in NFC is in NFC too, so one check clears the whole column.
        all_text = _decode(content.tobytes())
        if _normalize_unicode(all_text) != all_text:
            text = _map_distinct(_normalize_unicode, text)
    if rules.whole_numbers and kinds & (spellings.THOUSANDS_MARK | spellings.NOT_ASCII):
        text = without_thousands_marks(text, THOUSANDS)
    return text


def _normalize_unicode(text: str) -> str:
    spaced = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{NARROW NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", spaced)


def _map_distinct(function: Callable[[str], str], text: pa.Array) -> pa.Array:
    """Apply a Python function to the cells, but only once to each distinct one."""
    distinct = text.cast(pa.large_binary()).dictionary_encode()
    results = [function(_decode(cell)).encode(errors="surrogateescape") for cell in distinct.dictionary.to_pylist()]
    return pa.array(results, pa.large_binary()).take(distinct.indices)


def _decode(cell: bytes) -> str:
    """Decode so that bytes which aren't UTF-8, as in a binary key, come back unchanged."""
    return cell.decode(errors="surrogateescape")


def has_only_digits(cells: pa.Array) -> bool:
    """Return whether a column is text of nothing but digits, which has no word or other spelling to look for."""
    if not is_text(cells.type):
        return False
    content = all_bytes(cells)
    return bool(content.min(initial=ord("0")) >= ord("0") and content.max(initial=ord("9")) <= ord("9"))


def is_among(text: pa.Array, words: tuple[str, ...]) -> NDArray[np.bool_]:
    """Mark the cells that are one of these lower-case words, in any case."""
    mask = may_start_with(text, words)
    if mask.any():
        mask[mask] = pc.is_in(lower_case(text.filter(mask)), pa.array(words, pa.large_string()))
    return mask


def may_start_with(text: pa.Array, words: tuple[str, ...]) -> NDArray[np.bool_]:
    """Mark the cells whose first byte is a word's, or a space. That clears most columns at little cost."""
    content, offsets = buffers(text)
    if not len(content):
        return np.zeros(len(text), bool)
    return _first_bytes(words).take(content.take(offsets[:-1], mode="clip"))


@cache
def _first_bytes(words: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return a table of the 256 bytes, which marks those that such a cell may begin with."""
    letters = b"".join(word.encode()[:1] for word in words)
    table = np.zeros(256, bool)
    table[list(letters + letters.upper() + b" \t\r")] = True
    return table
