"""How a column's cells are written, as far as a sample shows: as lists, with a unit, or with words for blanks."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.numbers import GAP, lower_case, to_numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.cells.spellings import has_only_digits, is_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import Role
from sparseloom.data.profiling import list_guesses
from sparseloom.data.profiling.list_guesses import PAIR, SEPARATORS, WHOLE_NUMBER
from sparseloom.data.profiling.sample import (
    ColumnSample,
    Lists,
    commonest,
    count_distinct,
    quoted,
    share,
    without_words,
)
from sparseloom.errors import InputError

_AMOUNT = r"[-+]?(?:\d[\d.,]*|\.\d+)"
_CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|jpy|cny|rmb|inr|chf|cad|aud|brl|rub|krw"
_UNIT = r"(?:[a-z%$]|[^\x00-\x7f\x{a0}\x{202f}])(?:[a-z/.]|[^\x00-\x7f]){0,11}[23]?"
_UNIT_BEFORE = rf"^[-+]?(?P<unit>{_CURRENCY}){GAP}{_AMOUNT}$"
_UNIT_AFTER = rf"^{_AMOUNT}{GAP}(?P<unit>{_UNIT})$"
_WELL_KNOWN_UNIT = rf"^({_CURRENCY}|[km]g|lbs?|oz|[kcm]m|ml|ms|secs?|mins?|[kmgt]b|px)$"
_LIST_ROLES = ("multi", "weighted", "sequence")
_FIRST_CELLS = 256
_MAY_HAVE_UNIT = r"^[-+]?[\d.,]+[^\d.,]\D*[23]?$|^\D+[\d.,]+$"
_FEW_VALUES = 12
"""So few values, such as the engines 1.6L and 2.0T, lose nothing as ids."""


@dataclass(frozen=True)
class Form:
    """What the settings say of a column, or that together with what a sample shows."""

    name: str
    role: Role | None = None
    """None leaves it to the counts over all rows."""
    separator: str | None = None
    rules: CellRules = DEFAULT_RULES
    guesses_padding: bool = True
    vector_size: int = 0
    notes: tuple[str, ...] = ()
    """What the user is to be told of the guesses."""

    def with_rules(self, **changes: Any) -> "Form":
        return replace(self, rules=self.rules.model_copy(update=changes))

    def noting(self, text: str) -> "Form":
        return replace(self, notes=(*self.notes, text))


def guess_form(declared: Form, sample: ColumnSample) -> Form:
    """Fill in what the settings leave open. Raises an InputError for a column that would be misread either way."""
    form = declared
    may_be_text = sample.has_text and not has_only_digits(sample.cells)
    if form.role != "categorical" and (may_be_text or sample.has_stored_lists or form.role in _LIST_ROLES):
        cells = without_words(sample.cells, form.rules.missing_numbers) if may_be_text else sample.cells[:0]
        if listed := _as_lists(form, sample, cells):
            return _guess_items(listed, sample)
        if form.role in (None, "numeric"):
            form = _with_unit(form, cells)
    return form if form.role == "numeric" else _with_null_words(form, sample.cells)


def _as_lists(form: Form, sample: ColumnSample, cells: pa.Array) -> Form | None:
    """Return the form with its brackets or separator, or None if the cells aren't lists."""
    if brackets := list_guesses.find_brackets(cells):
        return form.with_rules(brackets=brackets)
    if form.role in _LIST_ROLES:
        return form if form.separator else replace(form, separator=_separator_of_lists(form, sample, cells))
    if sample.has_stored_lists:
        return form
    candidates = (form.separator, *SEPARATORS) if form.separator else SEPARATORS
    for separator in list_guesses.separators_in(cells, candidates):
        if list_guesses.looks_like_lists(sample, separator, form.rules):
            # Words with spaces between them may just as well be a name or a title.
            is_clear = separator != " " or separator == form.separator or share(cells, r"^[-\d.:\s]+$") > 0.99
            if is_clear and not share(cells, r"^\d+[-/]\d+[-/]\d+"):
                return replace(form, separator=separator)
    return None


def _separator_of_lists(form: Form, sample: ColumnSample, cells: pa.Array) -> str | None:
    """Return what joins the items of a column that is declared to hold lists."""
    for separator in list_guesses.separators_in(cells):
        if separator == SEPARATOR or list_guesses.looks_like_lists(sample, separator, form.rules):
            return separator
        if form.role != "weighted" and separator != " " and share(cells, re.escape(separator)) > 0.2:
            return separator
    return None


def _guess_items(form: Form, sample: ColumnSample) -> Form:
    """Tell from a column's items whether its lists are vectors, weighted ids or ids."""
    if any(is_list(part.type) and pa.types.is_struct(part.type.value_type) for part in sample.parts):
        return form
    lists = sample.lists(form.separator or SEPARATOR, form.rules)
    if form.role in (None, "numeric", "weighted") and (numeric := _as_numbers(form, lists)):
        return numeric

    if form.role is None:
        has_weights = share(lists.items, PAIR) > 0.8 and share(lists.items, r":-?\d*\.\d+$") > 0
        form = replace(form, role="weighted" if has_weights else "multi")
        if not sample.has_stored_lists:
            joined = f' joined by "{form.separator}"' if form.separator and share(sample.cells, r"^\W") < 0.9 else ""
            form = form.noting(
                f'"{form.name}" is read as lists of {"weighted ids" if has_weights else "ids"}{joined}. To keep each '
                "cell whole, name it in --categorical."
            )
    if form.role == "weighted":
        return _with_null_words(form, pc.replace_substring_regex(lists.items, ":[^:]*$", ""))
    if form.guesses_padding and (pad := list_guesses.find_padding(lists)):
        form = form.with_rules(pad=pad).noting(
            f'The lists in "{form.name}" are padded with "{pad}", which is dropped. To keep it, pass --pad none.'
        )
    return _with_null_words(form, lists.items)


def _as_numbers(form: Form, lists: Lists) -> Form | None:
    """Return the form of a column whose lists hold quantities, or None if they hold ids."""
    values = to_numbers(lists.items, rules=form.rules).values
    values = values[~np.isnan(values)]
    is_numeric = len(values) >= 0.99 * len(without_words(lists.items, form.rules.missing_numbers))
    has_fractions = 100 * np.count_nonzero(values != np.floor(values)) > len(values)
    # A single word for a missing value stands for a whole list.
    lengths = lists.lengths[np.unique(lists.owners[~is_among(lists.items, form.rules.missing_numbers)])]
    size = int(np.bincount(lengths, minlength=1).argmax())
    has_one_length = 100 * np.count_nonzero(lengths != size) <= len(lengths)
    are_flags = form.role is None and has_one_length and size > 2 and np.isin(values, (0, 1)).all()
    if form.role != "numeric" and not (is_numeric and (has_fractions or are_flags)):
        return None

    if form.role == "weighted":
        raise InputError(
            f'"{form.name}" holds lists of fractions, with no ids for them to weigh. Take it out of --weighted, and '
            "it is read as numbers."
        )
    if size <= 1 and has_one_length:
        return replace(form, role="numeric")
    if not has_one_length:
        raise InputError(
            f'"{form.name}" holds lists of {lengths.min():,} to {lengths.max():,} numbers, and only lists of one '
            "length can be read as numbers. Give them one length, or name the column in --ignore, or if they are ids "
            "in --multi."
        )
    vector = replace(form, role="numeric", vector_size=size)
    if form.role is None:
        return vector.noting(f'"{form.name}" is read as {size:,} numbers a row. If they are ids, name it in --multi.')
    return vector


def _with_null_words(form: Form, ids: pa.Array) -> Form:
    """Among whole numbers NULL and NA are blanks. Among words they may be meant, as NA is for Namibia."""
    null_words = tuple(word for word in form.rules.missing_numbers if word)
    whole = form.with_rules(missing_ids=null_words, whole_numbers=True)
    if has_only_digits(ids):
        return whole
    is_null = is_among(ids, null_words)
    others = ids.filter(~is_null)
    if len(others) and share(others, WHOLE_NUMBER) < 0.99:
        return form
    found = without_words(ids.filter(is_null), ("nan", *form.rules.missing_ids))
    if len(found) and len(others) and not share(others, r"\."):
        words = quoted(commonest(found, 3))
        return whole.noting(f'Among the whole numbers of "{form.name}", {words} is read as blank.')
    return whole


def _with_unit(form: Form, cells: pa.Array) -> Form:
    """Make the column numeric if its cells are quantities in one unit, and refuse it if they are in several."""
    first = cells[:_FIRST_CELLS]
    may_have_unit = share(first, _MAY_HAVE_UNIT)
    if not may_have_unit or may_have_unit + share(first, f"^{_AMOUNT}$") < 0.5:
        return form
    words = lower_case(cells)
    before, after = (pc.extract_regex(words, pattern).flatten()[0] for pattern in (_UNIT_BEFORE, _UNIT_AFTER))
    units = pc.coalesce(before, after)
    quantities = words.filter(units.is_valid())
    units = units.drop_null()
    plain_numbers = np.count_nonzero(~np.isnan(to_numbers(words).values))
    if len(quantities) + plain_numbers < 0.8 * len(words) or 100 * len(quantities) <= len(words):
        return form

    # Whole numbers next to letters are usually names: seat 12A, 5th, 1080p, Apt 12.
    has_fractions = share(quantities, r"\d[.,]\d") > 0.1
    stands_apart = share(quantities, r"\p{Sc}|[%°]|\d[ \x{a0}\x{202f}]\D") > 0.9
    if not (has_fractions or stands_apart or share(units, _WELL_KNOWN_UNIT) > 0.9 or form.role == "numeric"):
        return form

    spellings = commonest(units, 8)
    same = [unit for unit in spellings if unit.rstrip("s.") == spellings[0].rstrip("s.") and unit.rstrip("s.")]
    same = same or spellings[:1]
    others = [unit for unit in spellings if unit not in same]
    if 100 * len(without_words(units, tuple(same))) <= len(units):
        has_words = len(quantities) + plain_numbers < 0.99 * len(words)
        if has_words and form.role is None and count_distinct(quantities) <= _FEW_VALUES:
            return form
        note = f'"{form.name}" is read as numbers in "{same[0]}". To read it as ids, name it in --categorical.'
        return replace(form, role="numeric").with_rules(units=tuple(same)).noting(note)
    are_quantities = has_fractions or len(spellings) <= 4
    if form.role == "numeric" or (are_quantities and count_distinct(quantities) > _FEW_VALUES):
        raise InputError(
            f'"{form.name}" holds numbers in different units: {quoted([same[0], *others])}. Convert them to one, or '
            "if they are meant as ids, name the column in --categorical."
        )
    return form
