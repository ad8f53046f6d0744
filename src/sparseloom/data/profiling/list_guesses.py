"""Whether a sample's text is lists, what joins their items, and what pads them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ints
from sparseloom.data.cells import numbers
from sparseloom.data.cells.lists import NESTED, is_printed
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.profiling.sample import ColumnSample, Lists, commonest, count_distinct, matches, share

SEPARATORS = ("|", "\x02", "^", ";", ",", " ")
"""In the order in which they are tried. Hive joins an array's items with Ctrl-B."""
PAIR = r"^[^:]+:-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
WHOLE_NUMBER = r"^-?(\d+(\.0+)?|[1-9]\d{0,2}([, '\x{a0}\x{202f}]\d{3})+)$"

_NUMBER = r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$"
_LONGER_THAN_A_KEY = 6
"""Fewer whole numbers in every cell may be a compound key or a telephone number."""
_RARE_IN_PROSE = ("|", "\x02", "^")
_USUAL_PADDING = r"(?i)^(0|-1|[<\[]?pad[>\]]?)$"


def find_brackets(cells: pa.Array) -> str | None:
    """Return the brackets around nearly every cell, if the cells are printed lists."""
    for brackets in ("[]", "()", "{}"):
        printed = is_printed(cells, brackets)
        if not printed.any() or printed.mean() < 0.9 or share(cells, NESTED):
            continue
        # A single value in brackets, such as a GUID in braces, is no list.
        if brackets == "[]" or (share(cells, ",") and not share(cells, ":|->")):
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
    long_lists = int(np.count_nonzero(lists.lengths > 1))
    if long_lists < 2 or share(lists.items, r"""[\[\]{}"]|://|(\S+\s+){4}""") > 0.1:
        return False
    if share(lists.items, PAIR) > 0.8 and share(lists.items, r"^\d\d:\d\d$") < 0.5:
        return True

    recurs = _share_in_any_place(lists) >= 0.1
    if separator in ", " and _are_numbers(sample.cells, rules):
        widths = pc.binary_length(lists.items)
        has_one_width = count_distinct(widths) == 1 and widths[0].as_py() >= 3
        return recurs and has_one_width and not share(lists.items, "^0")
    if recurs:
        return True
    if 20 * long_lists < np.count_nonzero(lists.lengths):
        return False
    if share(lists.items, _NUMBER) > 0.99:
        has_fractions = separator != " " and share(lists.items, r"\.") > 0.5
        if has_fractions or lists.sizes[-1] >= _LONGER_THAN_A_KEY:
            return True
    if separator in _RARE_IN_PROSE:
        return len(lists.sizes) > 1
    # Ids from a large catalogue seldom recur in a sample.
    return len(lists.sizes) > 2 and share(lists.items, r"^[\w.-]*\d[\w.-]*$") > 0.99


def _are_numbers(cells: pa.Array, rules: CellRules) -> bool:
    styles = numbers.to_numbers(cells, rules=rules).styles
    return styles is None or bool(np.mean(styles != numbers.TEXT) >= 0.9)


def _share_in_any_place(lists: Lists) -> float:
    """Return the share of the items after a list's first that also begin some list. A country never does."""
    codes = _codes(lists)
    is_first = lists.positions == 0
    later, first = codes[~is_first], codes[is_first]
    # Padding may be most of the items, and rare items most of the distinct ones.
    return float(max(np.isin(later, first).mean(), np.isin(np.unique(later), first).mean()))


def _codes(lists: Lists) -> Ints:
    return np.asarray(lists.items.dictionary_encode().indices, np.int64)


def find_padding(lists: Lists) -> str | None:
    """Return the id that stands in runs at one end of the lists, and hardly anywhere else."""
    if not len(lists.items) or lists.sizes[-1] < 3:
        return None
    has_one_length = len(lists.sizes) == 1
    is_usual = matches(lists.items, _USUAL_PADDING) | matches(lists.items, r"^(0|-1)\.0+$")
    candidates = commonest(lists.items.filter(is_usual), 2)
    if has_one_length:
        candidates += commonest(lists.items, 1)
    for candidate in candidates:
        is_candidate = np.asarray(pc.equal(lists.items, candidate))
        if count_distinct(lists.items.filter(~is_candidate)) < 2:
            continue
        # Sorted lists begin with their zeros too, so padding in front needs the evidence of one length.
        if _pads(lists, is_candidate, at_end=True) or (has_one_length and _pads(lists, is_candidate, at_end=False)):
            return candidate
    return None


def _pads(lists: Lists, is_candidate: Array, at_end: bool) -> bool:
    owners = lists.owners
    from_edge = lists.lengths[owners] - 1 - lists.positions if at_end else lists.positions
    runs = lists.lengths.copy()
    np.minimum.at(runs, owners[~is_candidate], from_edge[~is_candidate])
    elsewhere = int(is_candidate.sum() - runs.sum())
    long_runs = int(np.count_nonzero(runs > 1))
    if not long_runs:
        return False
    is_common = 20 * long_runs >= np.count_nonzero(lists.lengths)
    return bool(not elsewhere or (is_common and 10 * elsewhere <= runs.sum()))
