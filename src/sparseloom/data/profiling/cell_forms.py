"""How a column's cells are written, as far as a sample shows: as lists, with a unit, or with words for blanks."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.lists import CUT_SHORT
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.cells.spellings import has_only_digits, is_among
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DateOrder, Role
from sparseloom.data.profiling import list_guesses
from sparseloom.data.profiling.list_guesses import PAIR, SEPARATORS
from sparseloom.data.profiling.padding import find_padding
from sparseloom.data.profiling.sample import ColumnSample, Lists, commonest, quoted, share, without_words
from sparseloom.data.profiling.time_forms import find_dates
from sparseloom.data.profiling.units import find_unit
from sparseloom.errors import InputError

_LIST_ROLES = ("multi", "weighted", "sequence")
_SMALLEST_EMBEDDING = 16
"""A shorter list is usually some measurements, each of which does better with buckets of its own."""
_WHOLE_NUMBER = r"^-?(\d+(\.0+)?|[1-9]\d{0,2}([, '\x{a0}\x{202f}]\d{3})+)$"


@dataclass(frozen=True)
class Form:
    """How one column is written: what the settings say of it, or that together with what a sample shows."""

    name: str
    role: Role | None = None
    """None leaves it to the counts over all examples."""
    separator: str | None = None
    rules: CellRules = DEFAULT_RULES
    guesses_padding: bool = True
    date_order: DateOrder | None = None
    dates: TimeColumn | None = None
    """How the cells are read, if they are declared numeric and are dates."""
    vector_size: int = 0
    notes: tuple[str, ...] = ()
    """What the user is to be told of the guesses."""

    def with_rules(self, **changes: Any) -> "Form":
        """Return the form with these fields of its rules changed."""
        return replace(self, rules=self.rules.model_copy(update=changes))

    def with_note(self, text: str) -> "Form":
        """Return the form with one more note."""
        return replace(self, notes=(*self.notes, text))


def guess_form(declared: Form, sample: ColumnSample) -> Form:
    """Fill in what the settings leave open, and raise an InputError for a column that would be misread either way.

    For `Form("tags")`, cells such as `4;8;2` give the role "multi", the separator ";" and a note that says so.
    """
    if declared.role == "text":
        return declared
    if declared.role == "position":
        return _with_null_words(declared, sample.cells)
    if declared.role == "vector":
        return _as_vector(declared, sample)
    if declared.role == "numeric":
        dates = declared.dates or dates_in(declared, sample)
        if dates is not None:
            return replace(declared, dates=dates)
    form = declared
    may_be_text = sample.has_text and not has_only_digits(sample.cells)
    may_be_lists = may_be_text or sample.has_stored_lists or form.role in _LIST_ROLES
    if form.role != "categorical" and may_be_lists:
        cells = sample.cells[:0]
        if may_be_text:
            cells = without_words(sample.cells, form.rules.missing_numbers)
        list_form = _as_lists(form, sample, cells)
        if list_form is not None:
            return _guess_items(list_form, sample)
        if form.role in (None, "numeric"):
            form = _with_unit(form, cells)

    if form.role == "numeric":
        return form
    return _with_null_words(form, sample.cells)


def dates_in(form: Form, sample: ColumnSample) -> TimeColumn | None:
    """Return how to read a column's dates, if that is what it holds."""
    if all(pa.types.is_integer(part.type) or pa.types.is_floating(part.type) for part in sample.parts):
        return None
    return find_dates(form.name, sample.cells, form.rules, form.date_order)


def _as_vector(declared: Form, sample: ColumnSample) -> Form:
    """Return the form of a column of --vector, which is written as a numeric column's lists are."""
    form = guess_form(replace(declared, role="numeric"), sample)
    if not form.vector_size and share(sample.cells, CUT_SHORT):
        raise InputError(
            f'The vectors in "{declared.name}" were cut short when they were printed, as NumPy does with long arrays. '
            "Save them in full: as Parquet, or as lists, with tolist()."
        )
    if not form.vector_size:
        holds = f"has cells such as {quoted(commonest(sample.cells, 1))}" if len(sample.cells) else "has none"
        raise InputError(
            f'--vector needs lists of two or more numbers, such as [0.1, 0.2], and "{declared.name}" {holds}. Name a '
            "column of single numbers in --numeric."
        )
    return replace(form, role="vector")


def _as_lists(form: Form, sample: ColumnSample, cells: pa.Array) -> Form | None:
    """Return the form with its brackets or separator, or None if the cells aren't lists."""
    brackets = list_guesses.find_brackets(cells)
    if brackets is not None:
        return form.with_rules(brackets=brackets)
    if form.role in _LIST_ROLES:
        return replace(form, separator=form.separator or _separator_of_declared_lists(form, sample, cells))
    if sample.has_stored_lists:
        return form

    candidates = (form.separator, *SEPARATORS) if form.separator else SEPARATORS
    for separator in list_guesses.separators_in(cells, candidates):
        if not list_guesses.looks_like_lists(sample, separator, form.rules):
            continue
        # Words with spaces between them may just as well be a name or a title.
        is_clear = separator != " " or separator == form.separator or share(cells, r"^[-\d.:\s]+$") > 0.99
        has_dates = share(cells, r"^\d+[-/]\d+[-/]\d+") > 0
        if is_clear and not has_dates:
            return replace(form, separator=separator)
    return None


def _separator_of_declared_lists(form: Form, sample: ColumnSample, cells: pa.Array) -> str | None:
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
    if form.role in (None, "numeric", "weighted"):
        numeric_form = _as_numbers(form, lists)
        if numeric_form is not None:
            return numeric_form

    if form.role is None:
        form = _with_role_of_lists(form, sample, lists)
    if form.role == "weighted":
        ids = pc.replace_substring_regex(lists.items, ":[^:]*$", "")
        return _with_null_words(form, ids)

    pad = find_padding(lists) if form.guesses_padding else None
    if pad is not None:
        note = f'The lists in "{form.name}" are padded with "{pad}", which is dropped. To keep it, pass --pad none.'
        form = form.with_rules(pad=pad).with_note(note)
    return _with_null_words(form, lists.items)


def _with_role_of_lists(form: Form, sample: ColumnSample, lists: Lists) -> Form:
    has_weights = share(lists.items, PAIR) > 0.8 and share(lists.items, r":-?\d*\.\d+$") > 0
    form = replace(form, role="weighted" if has_weights else "multi")
    if sample.has_stored_lists:
        return form

    items = "weighted ids" if has_weights else "ids"
    if form.separator and share(sample.cells, r"^\W") < 0.9:  # Printed lists begin with a bracket.
        items += f' joined by "{form.separator}"'
    return form.with_note(
        f'"{form.name}" is read as lists of {items}. To keep each cell whole, name it in --categorical.'
    )


def _as_numbers(form: Form, lists: Lists) -> Form | None:
    """Return the form of a column whose lists hold quantities, or None if they hold ids."""
    # A single word for a missing value stands for a whole list.
    is_known = ~is_among(lists.items, form.rules.missing_numbers)
    lengths = lists.lengths_with_blanks[np.unique(lists.list_indices[is_known])]
    usual_length = int(np.bincount(lengths, minlength=1).argmax())
    has_one_length = 100 * np.count_nonzero(lengths != usual_length) <= len(lengths)

    values = to_numbers(lists.items, rules=form.rules).values
    values = values[~np.isnan(values)]
    are_numbers = len(values) >= 0.99 * np.count_nonzero(is_known)
    has_fractions = 100 * np.count_nonzero(values != np.floor(values)) > len(values)
    are_flags = form.role is None and has_one_length and usual_length > 2 and np.isin(values, (0, 1)).all()
    are_quantities = are_numbers and (has_fractions or are_flags)
    if form.role != "numeric" and not are_quantities:
        return None

    if form.role == "weighted":
        raise InputError(
            f'"{form.name}" holds lists of fractions, with no ids for them to weigh. Take it out of --weighted, and '
            "it is read as numbers."
        )
    if not has_one_length:
        raise InputError(
            f'"{form.name}" holds lists of {lengths.min():,} to {lengths.max():,} numbers, and only lists of one '
            "length can be read as numbers. Give them one length, or name the column in --ignore, or if they are ids "
            "in --multi."
        )
    if usual_length <= 1:
        return replace(form, role="numeric")
    if form.role is None:
        note = f'"{form.name}" is read as {usual_length:,} numbers a row. If they are ids, name it in --multi.'
        form = form.with_note(note)
    is_embedding = form.role is None and has_fractions and usual_length >= _SMALLEST_EMBEDDING
    return replace(form, role="vector" if is_embedding else "numeric", vector_size=usual_length)


def _with_null_words(form: Form, ids: pa.Array) -> Form:
    """Make NULL and NA blanks among whole numbers. Among words they may be meant, as NA is for Namibia."""
    null_words = tuple(word for word in form.rules.missing_numbers if word)
    whole_number_form = form.with_rules(missing_ids=null_words, whole_numbers=True)
    if has_only_digits(ids):
        return whole_number_form

    is_null = is_among(ids, null_words)
    others = ids.filter(~is_null)
    if len(others) and share(others, _WHOLE_NUMBER) < 0.99:
        return form

    undeclared_nulls = without_words(ids.filter(is_null), ("nan", *form.rules.missing_ids))
    if len(undeclared_nulls) and len(others) and not share(others, r"\."):
        words = quoted(commonest(undeclared_nulls, 3))
        return whole_number_form.with_note(f'Among the whole numbers of "{form.name}", {words} is read as blank.')
    return whole_number_form


def _with_unit(form: Form, cells: pa.Array) -> Form:
    """Make the column numeric if its cells are quantities in one unit."""
    spellings = find_unit(form.name, cells, is_declared_numeric=form.role == "numeric")
    if not spellings:
        return form
    note = f'"{form.name}" is read as numbers in "{spellings[0]}". To read it as ids, name it in --categorical.'
    return replace(form, role="numeric").with_rules(units=spellings).with_note(note)
