"""A joined column, where the data to be scored has values of its own. Those are the newer ones, and they win."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.cells.arrow_text import as_large_text, as_lists, as_text, is_text, list_lengths
from sparseloom.data.cells.ids import SEPARATOR, items_of
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.cells.spellings import is_among
from sparseloom.data.formats.arrow_types import is_list


class Overlay(NamedTuple):
    """Lays the values that were sent for one joined column over the stored ones.

    The prices [null, 5.0] over the stored [2.0, 3.0] give [2.0, 5.0].
    """

    name: str
    rules: CellRules = DEFAULT_RULES
    separator: str | None = None
    """None unless the column holds lists."""
    is_numeric: bool = False

    def apply(self, sent: pa.Array, stored: pa.Array) -> pa.Array:
        """Return the cells that were sent, and the stored ones where those are blank."""
        is_given = self.is_given(sent)
        if is_given.all():
            return sent
        if not is_given.any():
            return stored

        indices = np.arange(len(sent))
        return self.concatenate([sent, stored]).take(np.where(is_given, indices, len(sent) + indices))

    def concatenate(self, parts: Sequence[pa.Array]) -> pa.Array:
        """Return some of the column's cells as one array. Different types meet as text, which means the same."""
        types = {part.type for part in parts} - {pa.null()}
        if len(types) <= 1:
            shared_type = types.pop() if types else pa.null()
            filled = [part if part.type == shared_type else pa.nulls(len(part), shared_type) for part in parts]
            return pa.concat_arrays([pa.nulls(0, shared_type), *filled])
        convert = self._as_lists_of_text if any(map(is_list, types)) else as_large_text
        return pa.concat_arrays([convert(part) for part in parts])

    def is_given(self, cells: pa.Array) -> Array:
        """Mark the cells that aren't blank."""
        if is_list(cells.type):
            return list_lengths(cells) > 0
        if not is_text(cells.type):
            return ~np.asarray(cells.is_null(nan_is_null=True))
        missing = self.rules.missing_numbers if self.is_numeric else self.rules.missing_ids
        empty_list = self.rules.brackets if self.separator else ""
        text = as_text(cells)
        return (np.asarray(pc.binary_length(text)) > 0) & ~is_among(text, ("", "nan", empty_list, *missing))

    def _as_lists_of_text(self, cells: pa.Array) -> pa.Array:
        if self.separator is None and not is_list(cells.type):
            lengths = np.ones(len(cells), np.int64)
            items = cells
        else:
            lengths, items = items_of(cells, self.separator or SEPARATOR, self.rules)
        if pa.types.is_struct(items.type) and items.type.num_fields == 2:
            ids, weights = items.flatten()
            colon = pa.scalar(":", pa.large_string())
            items = pc.binary_join_element_wise(as_large_text(ids), as_large_text(weights), colon)
        return as_lists(lengths, as_large_text(items))
