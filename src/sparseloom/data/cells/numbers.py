"""An Arrow column as numbers, however they are written, or as a label's words."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats
from sparseloom.data.bad_rows import BadCell, raise_if_any
from sparseloom.data.cells.arrow_text import (
    as_text,
    buffers,
    list_lengths,
    lower_case,
    matches,
    stored_numbers,
    validity,
)
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator
from sparseloom.kernels.parse import encode

LARGEST_NUMBER = encode.LARGEST_NUMBER
GAP = r"[ \x{a0}\x{202f}]*"
"""What may stand between a number and its unit."""
THOUSANDS_MARK = r"[ '\x{2019}\x{a0}\x{202f}]"
"""Those that can't be taken for a decimal mark."""

# The styles in which a cell may be written.
PLAIN = 0  # 1234.5, or a missing value
TEXT = 1  # No number
GROUPED = 2  # 1,234.5, or as in India, 1,23,456
DECIMAL_COMMA = 3  # 1234,5
UNCLEAR = 4  # 1,234

_STYLES_WITH_COMMAS = {
    GROUPED: r"^[+-]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?$",
    DECIMAL_COMMA: rf"^[+-]?(\d+|[1-9]\d{{0,2}}((\.|{THOUSANDS_MARK})\d{{3}})+),\d+(e[+-]?\d+)?$",
    UNCLEAR: r"^[+-]?[1-9]\d{0,2},\d{3}$",
}
"""Where several patterns match, the last holds."""
_FLOAT32_ID = pa.float32().id
_TRUTHS = {r"^(true|yes|t|y)\.?$": "1", r"^(false|no|f|n)\.?$": "0"}
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_SPACED_THOUSANDS = rf"^[+-]?[1-9]\d{{0,2}}({THOUSANDS_MARK}\d{{3}})+(\.\d+)?$"
_NEGATIVES = {r"^([^\d()]*)\(([^()]*\d[^()]*)\)([^\d()]*)$": r"-\1\2\3", r"^(.*\d)-$": r"-\1"}
"""As in accounts: (12.50), $(12.50) and 12.50-."""
_TYPESET = r"^[-+.,\d]*[\x{2212}\x{ff0b}-\x{ff19}][-+.,\d\x{ff0b}-\x{ff19}]*$"
"""A number with full-width digits or a true minus sign."""


class Numbers(NamedTuple):
    """Cells as numbers. `2.5`, `1,5` and `cheap` give [2.5, 1.5, NaN] in the styles [PLAIN, DECIMAL_COMMA, TEXT]."""

    values: NDArray[np.float64]
    """NaN where the cell is missing or text. An UNCLEAR comma is read as the decimal separator."""
    styles: NDArray[np.uint8] | None
    """How each cell is written. None stands for all PLAIN."""


def numbers(
    cells: pa.Array,
    if_text: str = "not a number. Fix the row",
    *,
    advice: str = "",
    truths: bool = False,
    decimal_separator: DecimalSeparator | None = None,
    rules: CellRules = DEFAULT_RULES,
) -> Floats:
    """Read a column that must hold numbers, with NaN for the missing, and raise a `BadCell` for any other cell.

    Args:
        cells: Numbers, text such as `12.5`, `12,5` or `n/a`, or lists of one value.
        if_text: The `BadCell`'s fault for a cell that is no number.
        advice: Its advice.
        truths: Whether true and yes count as 1, and false and no as 0. So do their first letters.
        decimal_separator: Says what `1,234` is. By default the other cells must.
        rules: The column's unit and its words for a missing value.
    """
    if cells.type.id == _FLOAT32_ID and not cells.null_count and not numbers_among(rules.missing_numbers):
        values, styles = stored_numbers(cells), None
    else:
        values, styles = to_numbers(cells, truths=truths, rules=rules)
    if styles is not None:
        raise_if_any(styles == TEXT, if_text, advice)
        is_unclear = styles == UNCLEAR
        if is_unclear.any() and (decimal_separator or _decimal_separator_of(styles)) == ".":
            values[is_unclear] = np.round(1000 * values[is_unclear])

    is_too_large = np.abs(values) > LARGEST_NUMBER
    raise_if_any(is_too_large, f"but numbers must be finite and at most {LARGEST_NUMBER:g}. Fix the row")
    return values.astype(np.float32)


def _decimal_separator_of(styles: Array) -> DecimalSeparator:
    separator = implied_decimal_separator(
        has_decimal_commas=bool((styles == DECIMAL_COMMA).any()),
        has_thousands_commas=bool((styles == GROUPED).any()),
    )
    if separator is None:
        fault = "whose comma may mark decimals or thousands. Pass --decimal , for decimals, or else --decimal '.'"
        raise BadCell(styles == UNCLEAR, fault, may_be_skipped=False)
    return separator


def implied_decimal_separator(has_decimal_commas: bool, has_thousands_commas: bool) -> DecimalSeparator | None:
    """Return the separator that some numbers' commas imply, or None if they have neither kind or both."""
    if has_decimal_commas == has_thousands_commas:
        return None
    return "," if has_decimal_commas else "."


def to_numbers(cells: pa.Array, *, truths: bool = False, rules: CellRules = DEFAULT_RULES) -> Numbers:
    """Read the cells that are numbers, and mark the others. The arguments are those of `numbers`."""
    values, styles = _read(single_values(cells), truths, rules)
    sentinels = numbers_among(rules.missing_numbers)
    if sentinels:
        with np.errstate(over="ignore"):  # In float32, a stored value and its text compare equal.
            is_missing = np.isin(values.astype(np.float32), np.array(list(sentinels.values()), np.float32))
        values = np.where(is_missing, np.nan, values)
    return Numbers(values, styles)


def _read(cells: pa.Array, truths: bool, rules: CellRules) -> Numbers:
    """Read with the kernel, give what it leaves to Arrow, and parse only the distinct cells that Arrow refuses."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        stored = stored_numbers(cells).astype(np.float64, copy=False)
        return Numbers(np.where(validity(cells), stored, np.nan) if cells.null_count else stored, None)
    if truths and pa.types.is_boolean(cells.type):
        return Numbers(np.asarray(cells.cast(pa.uint8()), np.float64), None)

    text = as_text(cells)
    content, offsets = buffers(text)
    values = np.empty(len(text))
    is_unread = np.zeros(len(text), bool)
    if not encode.text_to_numbers(content, offsets, values, is_unread):
        return Numbers(values, None)

    styles = np.zeros(len(text), np.uint8)
    unread = text.filter(is_unread)
    try:
        unread[:16].cast(pa.float64())  # Arrow fails slowly, making a message for every cell.
        values[is_unread] = unread.cast(pa.float64())
    except pa.ArrowInvalid:
        distinct = unread.dictionary_encode()
        distinct_values, distinct_styles = _parse(distinct.dictionary, truths, rules)
        values[is_unread] = distinct_values[distinct.indices]
        styles[is_unread] = distinct_styles[distinct.indices]
    return Numbers(values, styles)


def _parse(text: pa.Array, truths: bool, rules: CellRules) -> tuple[Array, Array]:
    """Return the values and styles of cells that must be rewritten before Arrow can read them."""
    words = lower_case(text)
    missing_words = pa.array(rules.missing_numbers, words.type)
    is_missing = pc.is_in(words, missing_words)
    words = with_minus_first(words)
    if rules.units:
        words = _without_unit(words, rules.units)
        is_missing = pc.or_(is_missing, pc.is_in(words, missing_words))  # A spreadsheet's "$ -"
    words = without_thousands_marks(_in_ascii_digits(words), _SPACED_THOUSANDS)
    if truths:
        for pattern, digit in _TRUTHS.items():
            words = pc.replace_substring_regex(words, pattern, digit)
    words, styles = _without_commas(words)

    is_number = pc.match_substring_regex(words, _NUMBER)
    styles[~np.asarray(pc.or_(is_number, is_missing))] = TEXT
    plain = pc.ascii_ltrim(pc.if_else(is_number, words, None), "+")
    return np.asarray(plain.cast(pa.float64())), styles


def with_minus_first(words: pa.Array) -> pa.Array:
    """Return the text with each negative amount written as `-12.50`."""
    if not pc.match_substring_regex(words, r"\)|-$").true_count:
        return words
    for pattern, replacement in _NEGATIVES.items():
        words = pc.replace_substring_regex(words, pattern, replacement)
    return words


def _without_unit(words: pa.Array, spellings: tuple[str, ...]) -> pa.Array:
    longest_first = sorted(spellings, key=len, reverse=True)  # Or "rs" would leave the point of "rs.".
    unit = "|".join(map(re.escape, longest_first))
    return pc.replace_substring_regex(words, rf"^([+-]?)(?:{unit}){GAP}|{GAP}(?:{unit})$", r"\1")


def _in_ascii_digits(words: pa.Array) -> pa.Array:
    is_typeset = pc.match_substring_regex(words, _TYPESET)
    if not is_typeset.true_count:
        return words
    normalized = (unicodedata.normalize("NFKC", word) for word in words.filter(is_typeset).to_pylist())
    plain = pa.array([word.replace("\N{MINUS SIGN}", "-") for word in normalized], words.type)
    return pc.replace_with_mask(words, is_typeset, plain)


def _without_commas(words: pa.Array) -> tuple[pa.Array, Array]:
    """Return the numbers with a decimal point and no thousands marks, and the style that each was in."""
    styles = np.zeros(len(words), np.uint8)
    if not pc.any(pc.match_substring(words, ",")).as_py():
        return words, styles
    for style, pattern in _STYLES_WITH_COMMAS.items():
        styles[matches(words, pattern)] = style

    with_point = pc.replace_substring(pc.replace_substring_regex(words, r"[^-+,e\d]", ""), ",", ".")
    words = pc.if_else((styles == DECIMAL_COMMA) | (styles == UNCLEAR), with_point, words)
    words = pc.if_else(styles == GROUPED, pc.replace_substring(words, ",", ""), words)
    return words, styles


def without_thousands_marks(text: pa.Array, pattern: str) -> pa.Array:
    """Return the text with nothing but sign, digits and point in the cells that match."""
    is_grouped = pc.match_substring_regex(text, pattern)
    if not is_grouped.true_count:
        return text
    ungrouped = pc.replace_substring_regex(text.filter(is_grouped), r"[^-+.\d]", "")
    return pc.replace_with_mask(text, is_grouped, ungrouped)


def single_values(cells: pa.Array) -> pa.Array:
    """Return a list of one value as that value, and an empty one as a null."""
    if not is_list(cells.type):
        return cells
    lengths = list_lengths(cells)
    raise_if_any(lengths > 1, "a list, where one value is needed. Fix the row", advice="name the column in --ignore")
    return cells.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))


def to_words(cells: pa.Array) -> tuple[list[str], Array]:
    """Return the `word` of each distinct cell, and the index among those of each cell."""
    distinct = as_text(single_values(cells)).cast(pa.large_binary()).dictionary_encode()
    words = [word(cell.decode(errors="replace")) for cell in distinct.dictionary.to_pylist()]
    return words, np.asarray(distinct.indices)


def word(text: str) -> str:
    """Return a label's value without its case, a full stop, or the zeros after a whole number's point."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text.strip().removesuffix(".").casefold())
