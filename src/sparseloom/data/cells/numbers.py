"""An Arrow column as text, as numbers however they are written, or as a label's words."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats
from sparseloom.data.bad_rows import BadCell, raise_if_any
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator
from sparseloom.kernels.parse import encode

LARGEST_NUMBER = 1e19
"""Beyond this, a square overflows float32."""

PLAIN, TEXT, GROUPED, DECIMAL_COMMA, UNCLEAR = range(5)
_STYLES = {
    GROUPED: r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$",
    DECIMAL_COMMA: r"^[+-]?(\d+|[1-9]\d{0,2}([. '\x{a0}\x{202f}]\d{3})+),\d+(e[+-]?\d+)?$",
    UNCLEAR: r"^[+-]?[1-9]\d{0,2},\d{3}$",
}
_TRUTHS = {r"^(true|yes)\.?$": "1", r"^(false|no)\.?$": "0"}
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_SPACED = r"^[+-]?[1-9]\d{0,2}([ '\x{a0}\x{202f}]\d{3})+(\.\d+)?$"
_TYPESET = r"^[-+.,\d]*[\x{2212}\x{ff0b}-\x{ff19}][-+.,\d\x{ff0b}-\x{ff19}]*$"
"""A number with full-width digits or a true minus sign."""
GAP = r"[ \x{a0}\x{202f}]?"
"""What may stand between a number and its unit."""


class Numbers(NamedTuple):
    values: NDArray[np.float64]
    """NaN where the cell is missing or text. An UNCLEAR comma is read as the decimal mark."""
    styles: NDArray[np.uint8] | None
    """How each is written. None if all are PLAIN."""


def numbers(
    array: pa.Array,
    if_text: str = "not a number. Fix the row",
    *,
    advice: str = "",
    truths: bool = False,
    decimal_separator: DecimalSeparator | None = None,
    rules: CellRules = DEFAULT_RULES,
) -> Floats:
    """Read a column that must hold numbers, with NaN for the missing. `if_text` and `advice` are a `BadCell`'s."""
    values, styles = to_numbers(array, truths=truths, rules=rules)
    if styles is not None:
        raise_if_any(styles == TEXT, if_text, advice)
        if (unclear := styles == UNCLEAR).any():
            decimal_separator = decimal_separator or implied_decimal_separator(
                bool((styles == DECIMAL_COMMA).any()), bool((styles == GROUPED).any())
            )
            if decimal_separator is None:
                fault = "whose comma may mark decimals or thousands. Pass --decimal , for decimals, or else --decimal "
                raise BadCell(unclear, fault + "'.'", may_be_skipped=False)
            if decimal_separator == ".":
                values[unclear] = np.round(1000 * values[unclear])
    raise_if_any(
        np.abs(values) > LARGEST_NUMBER, f"but numbers must be finite and at most {LARGEST_NUMBER:g}. Fix the row"
    )
    return values.astype(np.float32)


def implied_decimal_separator(has_decimal_commas: bool, has_thousands_commas: bool) -> DecimalSeparator | None:
    return None if has_decimal_commas == has_thousands_commas else "," if has_decimal_commas else "."


def to_numbers(array: pa.Array, *, truths: bool = False, rules: CellRules = DEFAULT_RULES) -> Numbers:
    """Read the cells that are numbers. With `truths`, true and yes count as 1, and false and no as 0."""
    values, styles = _read(_single(array), truths, rules)
    if sentinels := numbers_among(rules.missing_numbers):
        with np.errstate(over="ignore"):  # In float32, a stored value and its text compare equal.
            missing = np.isin(values.astype(np.float32), np.array([*sentinels.values()], np.float32))
        values = np.where(missing, np.nan, values)
    return Numbers(values, styles)


def _read(array: pa.Array, truths: bool, rules: CellRules) -> Numbers:
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or (truths and pa.types.is_boolean(kind)):
        return Numbers(np.asarray(array.cast(pa.float64(), safe=False)), None)
    array = as_text(array)
    values, unread = np.empty(len(array)), np.empty(len(array), bool)
    if not encode.text_to_numbers(*buffers(array), values, unread):
        return Numbers(values, None)
    styles, others = np.zeros(len(array), np.uint8), array.filter(unread)
    try:
        others[:16].cast(pa.float64())  # Arrow fails slowly, making a message for every cell.
        values[unread] = others.cast(pa.float64())
    except pa.ArrowInvalid:
        distinct = others.dictionary_encode()
        distinct_values, distinct_styles = _parse(distinct.dictionary, truths, rules)
        values[unread] = distinct_values[distinct.indices]
        styles[unread] = distinct_styles[distinct.indices]
    return Numbers(values, styles)


def _parse(array: pa.Array, truths: bool, rules: CellRules) -> tuple[Array, Array]:
    words = lower_case(array)
    missing = pc.is_in(words, pa.array(rules.missing_numbers, words.type))
    if rules.units:
        longest_first = sorted(rules.units, key=len, reverse=True)  # Or "rs" would leave the point of "rs.".
        unit = "|".join(map(re.escape, longest_first))
        words = pc.replace_substring_regex(words, rf"^([+-]?)(?:{unit}){GAP}|{GAP}(?:{unit})$", r"\1")
    words = without_thousands_marks(_in_ascii_digits(words), _SPACED)
    for pattern, digit in _TRUTHS.items() if truths else ():
        words = pc.replace_substring_regex(words, pattern, digit)
    styles = np.zeros(len(words), np.uint8)
    if pc.any(pc.match_substring(words, ",")).as_py():
        for style, pattern in _STYLES.items():
            styles[np.asarray(pc.match_substring_regex(words, pattern))] = style
        pointed = pc.replace_substring(pc.replace_substring_regex(words, r"[^-+,e\d]", ""), ",", ".")
        words = pc.if_else(styles >= DECIMAL_COMMA, pointed, words)
        words = pc.if_else(styles == GROUPED, pc.replace_substring(words, ",", ""), words)
    numeric = pc.match_substring_regex(words, _NUMBER)
    styles[~np.asarray(pc.or_(numeric, missing))] = TEXT
    return np.asarray(pc.ascii_ltrim(pc.if_else(numeric, words, None), "+").cast(pa.float64())), styles


def _in_ascii_digits(words: pa.Array) -> pa.Array:
    typeset = pc.match_substring_regex(words, _TYPESET)
    if not typeset.true_count:
        return words
    normalized = (unicodedata.normalize("NFKC", word) for word in words.filter(typeset).to_pylist())
    plain = pa.array([word.replace("\N{MINUS SIGN}", "-") for word in normalized], words.type)
    return pc.replace_with_mask(words, typeset, plain)


def without_thousands_marks(text: pa.Array, pattern: str) -> pa.Array:
    """Return the text with nothing but sign, digits and point in the cells that match."""
    grouped = pc.match_substring_regex(text, pattern)
    if not grouped.true_count:
        return text
    return pc.replace_with_mask(text, grouped, pc.replace_substring_regex(text.filter(grouped), r"[^-+.\d]", ""))


def _single(array: pa.Array) -> pa.Array:
    """A list of one value is that value."""
    if not is_list(array.type):
        return array
    lengths = np.asarray(pc.list_value_length(array).fill_null(0))
    raise_if_any(lengths > 1, "a list, where one value is needed. Fix the row", "name the column in --ignore")
    return array.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))


def to_words(array: pa.Array) -> tuple[list[str], Array]:
    """The `word` of each distinct cell, and which of them each cell has."""
    distinct = as_text(_single(array)).cast(pa.large_binary()).dictionary_encode()
    return [word(each.decode(errors="replace")) for each in distinct.dictionary.to_pylist()], np.asarray(
        distinct.indices
    )


def word(text: str) -> str:
    """A label's value without its case, a full stop, or the zeros after a whole number's point."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text.strip().removesuffix(".").casefold())


def lower_case(text: pa.Array) -> pa.Array:
    """Return the cells in ASCII lower case and without spaces around them, as words are compared."""
    return pc.ascii_lower(pc.ascii_trim_whitespace(text.cast(pa.large_binary()).view(pa.large_string())))


def is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXT_TYPES


_TEXT_TYPES = {each.id for each in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())}
_LARGE_TYPES = {pa.large_string().id, pa.large_binary().id}


def as_text(array: pa.Array) -> pa.Array:
    """Text without nulls."""
    if not is_text(kind := array.type):
        if kind == pa.uuid():
            return _uuids_as_text(array)
        try:
            array = array.cast(pa.string())
        except pa.ArrowException:
            advice = "name it in --ignore"
            if pa.types.is_struct(kind):
                advice = "name it in --weighted if these are ids and weights, or else in --ignore"
            fault = f"of the type {kind}, which can't be used so. Store the column as numbers or text"
            raise BadCell(np.ones(len(array), bool), fault, may_be_skipped=False, advice=advice) from None
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):  # The unit that it is stored in must not show.
            array = pc.replace_substring_regex(array, r"(?:\.0+|(\.\d*[1-9])0+)(\D.*)?$", r"\1\2")
    return array.fill_null("") if array.null_count else array


def as_large_text(array: pa.Array) -> pa.Array:
    """Return `as_text` in one type for every column. Bytes that aren't UTF-8 pass unchecked."""
    return as_text(array).cast(pa.large_binary()).view(pa.large_string())


def _uuids_as_text(array: pa.Array) -> pa.Array:
    storage = array.storage
    raw = (storage.buffers()[1] or b"")[16 * storage.offset : 16 * (storage.offset + len(storage))]
    digits = np.frombuffer(bytes(raw).hex().encode(), np.uint8).reshape(-1, 32)
    letters = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    text = pa.Array.from_buffers(pa.binary(36), len(array), [None, pa.py_buffer(letters.tobytes())])
    return pc.if_else(array.is_valid(), text.cast(pa.large_binary()).view(pa.large_string()), "")


def buffers(text: pa.Array) -> tuple[Array, Array]:
    """The bytes and the offsets of a text array. Both are always read-only, or each kernel would be compiled again."""
    _, offsets, data = text.buffers()
    kind = np.int64 if text.type.id in _LARGE_TYPES else np.int32
    bounds = np.frombuffer(offsets, kind)[text.offset : text.offset + len(text) + 1] if len(text) else np.zeros(1, kind)
    content = np.frombuffer(data or b"", np.uint8)
    content.flags.writeable = bounds.flags.writeable = False
    return content, bounds
