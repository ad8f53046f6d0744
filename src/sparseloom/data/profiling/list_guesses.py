"""Whether a sample's text is lists, and what encloses or joins their items."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Ints
from sparseloom.data.cells import numbers
from sparseloom.data.cells.arrow_text import matches
from sparseloom.data.cells.lists import NESTED, is_printed
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.profiling.sample import ColumnSample, Lists, count_distinct, share

SEPARATORS = ("|", "\x02", "^", ";", ",", " ")
"""The separators of items, in the order in which they are tried. Hive joins an array's items with Ctrl-B."""
PAIR = r"^[^:]+:-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
"""An id with its weight, such as red:0.5."""

_NUMBER = r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$"
_NO_ITEM = r"""[\[\]{}"]|://|(\S+\s+){4}"""
"""A piece of JSON, an address or a sentence."""
_SIGN_OF_A_PRINTED_LIST = r"""[,'"\d]|^\[\s*\]$"""
_NEGATIVE_AMOUNT = r"^\(\p{Sc}?\d{1,3}(,\d{3})*\.\d\d\)$"
"""Accounts write -1234.5 as (1,234.50)."""
_LONGER_THAN_A_KEY = 6
"""Fewer whole numbers in every cell may be a compound key or a telephone number."""
_RARE_IN_PROSE = ("|", "\x02", "^")
_ENOUGH_FRACTIONS = 50
"""One decimal fraction in ten begins with 0, so among this many some would."""


def find_brackets(cells: pa.Array) -> str | None:
    """Return the brackets around nearly every cell, if the cells are printed lists.

    A single value in brackets, such as `[deleted]` or a GUID in braces, is no list.
    """
    for brackets in ("[]", "()", "{}"):
        printed = is_printed(cells, brackets)
        if not printed.any() or printed.mean() < 0.9 or share(cells, NESTED):
            continue
        if brackets == "[]" and share(cells, _SIGN_OF_A_PRINTED_LIST):
            return brackets
        if brackets == "()" and share(cells, _NEGATIVE_AMOUNT) > 0.9:
            continue
        if share(cells, ",") and not share(cells, ":|->"):
            return brackets
    return None


def separators_in(cells: pa.Array, candidates: tuple[str, ...] = SEPARATORS) -> list[str]:
    """Return the candidates that any cell has."""
    if not matches(cells, "|".join(map(re.escape, candidates))).any():
        return []
    return [separator for separator in candidates if pc.any(pc.match_substring(cells, separator)).as_py()]


def looks_like_lists(sample: ColumnSample, separator: str, rules: CellRules) -> bool:
    """Tell lists from other text with this separator in it, such as `Lyon, France`, `1,250` or a sentence."""
    lists = sample.lists(separator, rules)
    if lists.count_with_several < 2 or share(lists.items, _NO_ITEM) > 0.1:
        return False
    are_times_of_day = share(lists.items, r"^\d\d:\d\d$") >= 0.5
    if share(lists.items, PAIR) > 0.8 and not are_times_of_day:
        return True

    if separator in (",", " ") and _are_numbers(sample.cells, rules):
        return _are_ids_that_read_as_a_number(lists)
    if separator == "," and share(lists.items, r"\d") < 0.5:
        return _are_words_in_lists(lists, is_prose=share(sample.cells, ", ") > share(sample.cells, ",[^ ]"))
    return _share_in_any_place(lists) >= 0.1 or _have_the_shape_of_lists(lists, separator)


def _are_numbers(cells: pa.Array, rules: CellRules) -> bool:
    styles = numbers.to_numbers(cells, rules=rules).styles
    return styles is None or bool(np.mean(styles != numbers.TEXT) >= 0.9)


def _are_ids_that_read_as_a_number(lists: Lists) -> bool:
    """Tell `104,250` and `1004077,1085488`, which are two ids each, from thousands and from decimal commas."""
    widths = np.asarray(pc.binary_length(lists.items))
    if share(lists.items, r"^0\d") or share(lists.items, r"^\d+$") < 0.99:
        return False
    has_one_width = widths.min() == widths.max()
    if has_one_width and (widths[0] >= 5 or (widths[0] >= 3 and _share_in_any_place(lists) >= 0.1)):
        return True
    if lists.count_with_several < _ENOUGH_FRACTIONS:
        return False
    if np.mean(widths >= 4) > 0.9:
        return True

    # Decimals are written to a fixed width or without trailing zeros, so 8,2 and 8,20 aren't both numbers.
    is_later = lists.positions > 0
    later_items = lists.items.filter(is_later)
    fits_no_format = np.ptp(widths[is_later]) > 0 and share(later_items, r"\d0$") > 0
    codes = lists.codes
    are_alike = min(_share_among(codes[is_later], codes[~is_later]), _share_among(codes[~is_later], codes[is_later]))
    return bool(fits_no_format and count_distinct(later_items) >= 10 and are_alike >= 0.8)


def _are_words_in_lists(lists: Lists, is_prose: bool) -> bool:
    """Tell tags from the names of places and people. `is_prose` says that a space follows the commas."""
    # `France` may stand alone, but it never stands before another word.
    with_several = lists.with_several_items()
    if not is_prose:
        return _share_in_any_place(with_several) >= 0.1

    codes = with_several.codes
    is_later = with_several.positions > 0
    pairs = set(zip(np.roll(codes, 1)[is_later].tolist(), codes[is_later].tolist(), strict=True))
    has_both_orders = any(first != second and (second, first) in pairs for first, second in pairs)
    if np.mean(with_several.lengths == 2) > 0.95:  # A few surnames are first names too, but most aren't.
        return has_both_orders and _share_among(codes[is_later], codes[~is_later]) >= 0.75

    # In `Austin, Texas, USA`, each word settles the next.
    is_hierarchy = not has_both_orders and len(pairs) <= 1.2 * len({first for first, _ in pairs})
    return not is_hierarchy and _share_in_any_place(with_several) >= 0.1


def _have_the_shape_of_lists(lists: Lists, separator: str) -> bool:
    """Go by lengths and digits, since ids from a large catalogue seldom recur in a sample."""
    if 20 * lists.count_with_several < np.count_nonzero(lists.lengths):
        return False
    lengths = lists.distinct_lengths
    if share(lists.items, _NUMBER) > 0.99:
        has_fractions = separator != " " and share(lists.items, r"\.") > 0.5
        if has_fractions or lengths[-1] >= _LONGER_THAN_A_KEY:
            return True
    if separator in _RARE_IN_PROSE:
        return len(lengths) > 1
    return len(lengths) > 2 and share(lists.items, r"^[\w.-]*\d[\w.-]*$") > 0.99


def _share_in_any_place(lists: Lists) -> float:
    """Return the share of the items after a list's first that also begin some list."""
    codes = lists.codes
    is_first = lists.positions == 0
    later = codes[~is_first]
    # Padding may be most of the items, and rare items most of the distinct ones.
    return max(_share_among(later, codes[is_first]), _share_among(np.unique(later), codes[is_first]))


def _share_among(codes: Ints, others: Ints) -> float:
    return float(np.isin(codes, others).mean())
