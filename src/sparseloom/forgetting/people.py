"""Who is to be forgotten, and where each of them has been found."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import BadCell, shown
from sparseloom.data.cells.arrow_text import as_large_text, lower_case
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.rules import CellRules
from sparseloom.errors import InputError
from sparseloom.retrieval.item_sets import NO_ITEM, places_in

_QUOTED = re.compile(r'(?="([^"\n]+)")')
_BETWEEN_ITEMS = re.compile(r"[\s,;|^\[\]']+")
_BYTES_COMPARED = 40
"""A message cuts a long cell short."""


class Targets(NamedTuple):
    """The ids to erase from one place, and whose each is."""

    ids: Ids  # Ascending. Two spellings of a name give its id twice.
    owners: Ints  # Like `ids`: indices of the people's names.

    @classmethod
    def union(cls, parts: Iterable["Targets"]) -> Self:
        """Return the targets of all the parts, which needn't be in order themselves."""
        parts = list(parts)
        ids = np.concatenate([np.zeros(0, np.uint64), *(part.ids for part in parts)])
        owners = np.concatenate([np.zeros(0, np.int64), *(part.owners for part in parts)])
        order = np.argsort(ids)
        return cls(ids[order], owners[order])


class People:
    """The values of a column that are to be erased, as the user wrote them.

    Args:
        names: The values. They may repeat.
        origin: What messages call the list, such as its file.
        doubt: The error to give if none of them is found, where the list may have been misread.
    """

    def __init__(self, names: pa.Array, origin: str, doubt: str | None = None) -> None:
        self.names = pc.unique(names)
        self.doubt = doubt
        self._origin = origin
        self._targets: dict[CellRules, Targets] = {}
        self._found: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(self.names), bool))

    def targets(self, rules: CellRules) -> Targets:
        """Return their ids in a column that has these rules. A name that the column takes for a blank has none."""
        if rules not in self._targets:
            try:
                bags = to_id(self.names, rules)
            except BadCell as error:
                fault = error.fault.split(". ")[0]
                name = shown(self.names[error.position])
                raise InputError(f'{self._origin} has the id "{name}", {fault}. Nothing was erased.') from None
            self._targets[rules] = Targets.union([Targets(bags.ids, np.flatnonzero(bags.lengths))])
        return self._targets[rules]

    def find(self, place: str, targets: Targets, ids: Ids) -> Array:
        """Mark those of some stored ids that are among the targets, and note whose they are."""
        is_target = np.asarray(places_in(targets.ids, ids) != NO_ITEM)
        if is_target.any():
            self._found[place][targets.owners[np.isin(targets.ids, ids[is_target])]] = True
        return is_target

    def are_quoted_in(self, text: str) -> bool:
        """Return whether some messages have any of them in double quotes: in any case, and alone or in a list."""
        cells = _QUOTED.findall(text)
        items = [item for cell in cells for item in _BETWEEN_ITEMS.split(cell)]
        quoted = pa.array([*cells, *items], pa.large_string())
        return bool(pc.any(pc.is_in(_beginnings(quoted), _beginnings(as_large_text(self.names)))).as_py())

    @property
    def places(self) -> dict[str, int]:
        """How many of them have been found in each place."""
        return {place: int(is_found.sum()) for place, is_found in self._found.items()}

    @property
    def not_found(self) -> pa.Array:
        """The names that have been found nowhere."""
        is_found = np.zeros(len(self.names), bool)
        for is_found_there in self._found.values():
            is_found |= is_found_there
        return self.names.filter(~is_found)


def _beginnings(texts: pa.Array) -> pa.Array:
    """Return the texts' first bytes, in lower case. As bytes, since a name needn't be UTF-8."""
    return pc.binary_slice(lower_case(texts).view(pa.large_binary()), 0, _BYTES_COMPARED)
