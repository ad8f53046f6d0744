"""Whether a column's cells are quantities with a unit, such as `12.50 kg`, or codes that look so, such as `12 B`.

Refusing ordinary codes is worse than missing a rare unit, so a column that is in doubt stays ids.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.cells.arrow_text import lower_case, matches
from sparseloom.data.cells.numbers import GAP, THOUSANDS_MARK, to_numbers, with_minus_first
from sparseloom.data.profiling.column_names import names_a_version
from sparseloom.data.profiling.sample import commonest, count_distinct, quoted, share, without_words
from sparseloom.errors import InputError

_AMOUNT = rf"[-+]?(?:\d{{1,3}}(?:{THOUSANDS_MARK}\d{{3}})+(?:[.,]\d+)?|\d[\d.,]*|\.\d+)"
_CURRENCY = (
    r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|jpy|cny|rmb|inr|chf|cad|aud|brl|rub|krw|sek|nok|dkk|pln|czk|mxn|idr"
    r"|(?:rs|kr)\.?|zł|kč|元|円|원"
)
_UNIT_WORD = r"(?:[a-z%$]|[^\x00-\x7f\x{a0}\x{202f}])(?:[a-z/.]|[^\x00-\x7f]){0,11}"
_UNIT_BEFORE = rf"^[-+]?(?P<unit>{_CURRENCY}){GAP}{_AMOUNT}$"
_UNIT_AFTER = rf"^{_AMOUNT}{GAP}(?P<unit>{_UNIT_WORD}(?: {_UNIT_WORD})?[23]?)$"
_MAY_HAVE_UNIT = rf"^{_AMOUNT}[^\d.,]\D*[23]?$|^\D+{_AMOUNT}$"
_UNIT_ALONE = rf"^(?:{_CURRENCY}){GAP}-$|^-{GAP}(?:{_CURRENCY})$"
"""A spreadsheet's format for accounts writes 0 as a dash."""

_MEASURES = (
    r"[kmµ]g|lb|oz|gram|kilo|kilogram|pound|ounce|ton|tonne",
    r"[kcm]m|ft|feet|inch|inche|yd|mile|meter|metre|px|(?:[kcm]?m|ft)[23²³]|sq\.? ?(?:ft|m|km|mi|in)|sqft|acre",
    r"[mc]l|fl\.? ?oz|gal|gallon|liter|litre|cc",
    r"[mnµ]s|sec|second|min|minute|hr|hour|day|week|month|yr|year",
    r"[kmgt]i?b|byte|[kmg]bps|[kmg]?hz|fps|dpi|bpm|rpm|mph|km/h|m/s|mpg|kwh?|mah|hp|k?cal|%|°[cf]?",
    r"view|like|click|play|visit|vote|review|rating|comment|follower|point|star|item|unit|pc|piece|page|word|time",
)
_KNOWN_UNIT = rf"^(?:{_CURRENCY}|{'|'.join(_MEASURES)})s?\.?$"
_ONE_LETTER_UNIT = r"^[gsmhl]$"
"""These are just as often part of a code: the network 4G, the shoe size 10 M."""
_MULTIPLIER = r"^(?:k|m|b|mn|bn|mio|千|万|萬|亿|億)(?:$| )"

_CELLS_MATCHED = 256
_FEW_VALUES = 12
"""So few values, such as the engines 1.6L and 2.0T, lose nothing as ids."""
_MORE_VALUES_THAN_CODES = 100


def find_unit(name: str, cells: pa.Array, is_declared_numeric: bool) -> tuple[str, ...]:
    """Return the spellings of the one unit that the cells are in, the commonest first, or none if they have none.

    The cells `2 lbs` and `1 lb` give ("lbs", "lb"). Quantities in several units raise an InputError.
    """
    if not _may_have_units(cells) or (names_a_version(name) and not is_declared_numeric):
        return ()
    words = with_minus_first(lower_case(cells))
    words = words.filter(~matches(words, _UNIT_ALONE))
    column = _Quantities(words)
    if column.readable_share < 0.8 or 100 * len(column.quantities) <= len(words):
        return ()
    has_few_values = count_distinct(column.quantities) <= _FEW_VALUES

    spellings = commonest(column.units, 8)
    main_unit = tuple(unit for unit in spellings if _singular(unit) == _singular(spellings[0]))
    if 100 * len(without_words(column.units, main_unit)) > len(column.units):
        if is_declared_numeric or (column.has_known_units() and not has_few_values):
            others = [unit for unit in spellings if unit not in main_unit]
            raise _different_units(name, quoted([main_unit[0], *others]))
        return ()

    if _is_missing_from_some(main_unit[0], column, is_declared_numeric):
        if is_declared_numeric or (column.has_known_units() and not has_few_values):
            raise _different_units(name, f'"{main_unit[0]}", and none as in {column.bare_numbers[0]:g}')
        return ()
    if is_declared_numeric:
        return main_unit
    has_words = column.readable_share < 0.99
    if (has_words and has_few_values) or not column.are_measured_in(main_unit[0]):
        return ()
    return main_unit


class _Quantities:
    """A sample's cells in lower case, sorted into those with a unit and bare numbers.

    The cells `2 kg`, `0`, `7` and `n/a` give the quantities ["2 kg"], the units ["kg"] and the bare numbers [7].
    """

    def __init__(self, words: pa.Array) -> None:
        before = pc.extract_regex(words, _UNIT_BEFORE).flatten()[0]
        after = pc.extract_regex(words, _UNIT_AFTER).flatten()[0]
        units = pc.coalesce(before, after)
        self.quantities = words.filter(units.is_valid())
        self.units = units.drop_null()

        values = to_numbers(words).values
        values = values[~np.isnan(values)]
        self.bare_numbers = values[values != 0]  # Zero is the same in any unit.
        self.readable_share = (len(self.quantities) + len(values)) / len(words)
        self.has_fractions = share(self.quantities, r"\d[.,]\d") > 0.1

    def are_measured_in(self, unit: str) -> bool:
        """Return whether numbers that all have this beside them are quantities.

        Whole numbers next to letters are usually names: seat 12A, 5th, 1080p, 75013 Paris, the gene variant rs53576.
        """
        if self.has_fractions:
            return True
        if _is(unit, _ONE_LETTER_UNIT):
            stands_apart = share(self.quantities, r"\d[ \x{a0}\x{202f}]\D") > 0.9
            return stands_apart or count_distinct(self.quantities) > _MORE_VALUES_THAN_CODES
        return _is(unit, _KNOWN_UNIT) and not self._are_prefixed_codes()

    def has_known_units(self) -> bool:
        """Return whether the cells are surely quantities, though their units differ."""
        if self._are_prefixed_codes():
            return False
        is_known = matches(self.units, _KNOWN_UNIT)
        if is_known.any() and np.mean(is_known | matches(self.units, _ONE_LETTER_UNIT)) > 0.5:
            return True
        # Counts such as 950 and 1.2K have fractions only before a multiplier. The versions 1.4 and 1.4b both do.
        bare_are_whole = bool((self.bare_numbers == np.floor(self.bare_numbers)).all())
        return self.has_fractions and bare_are_whole and share(self.units, _MULTIPLIER) > 0.9

    def _are_prefixed_codes(self) -> bool:
        return share(self.quantities, r"^[a-z]+\d+$") > 0.9


def _may_have_units(cells: pa.Array) -> bool:
    """Rule out most columns by their first cells."""
    first_cells = with_minus_first(cells[:_CELLS_MATCHED])
    with_unit = share(first_cells, _MAY_HAVE_UNIT)
    return with_unit > 0 and with_unit + share(first_cells, rf"^{_AMOUNT}$|^\D*-\D*$") >= 0.5


def _is_missing_from_some(unit: str, column: _Quantities, is_declared_numeric: bool) -> bool:
    """Return whether the bare numbers may be in another unit than the rest."""
    if _is(unit, _MULTIPLIER):
        return len(column.bare_numbers) > 0
    if is_declared_numeric or _is(unit, f"^(?:{_CURRENCY})$"):
        return False
    return 100 * len(column.bare_numbers) > len(column.quantities)


def _is(unit: str, pattern: str) -> bool:
    """Match with Arrow, whose syntax the patterns have."""
    return bool(matches(pa.array([unit]), pattern)[0])


def _singular(unit: str) -> str:
    """Return `lb` for `lbs.`, but leave `ms`, which is no plural of `m`."""
    return re.sub(r"(?<=[a-z]{2})s$", "", unit.rstrip("."))


def _different_units(name: str, units: str) -> InputError:
    return InputError(
        f'"{name}" holds numbers in different units: {units}. Convert them to one, or if they are meant as ids, name '
        "the column in --categorical."
    )
