"""A few thousand cells of one column, as text, so that a guess is the same whatever format they came in."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparseloom.arrays import Ints
from sparseloom.data.bad_rows import BadCell, without_bad_cells
from sparseloom.data.cells.ids import items_of
from sparseloom.data.cells.numbers import as_text, is_text
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.cells.spellings import is_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk

_MOST_BYTES = 2 << 20
_MOST_ITEMS = 1 << 17
_ROWS_AT_ONCE = 512


class Lists(NamedTuple):
    """Lists without their blank items. The cells `a|b`, `` and `c` give the lengths [2, 0, 1] and the items a, b, c."""

    lengths: Ints
    items: pa.Array

    @property
    def owners(self) -> Ints:
        """The number of each item's list."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def positions(self) -> Ints:
        """Each item's place in its list."""
        return np.arange(len(self.items)) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)

    @property
    def sizes(self) -> Ints:
        """The distinct lengths of the lists that aren't empty, in ascending order."""
        return np.unique(self.lengths[self.lengths > 0])


class ColumnSample:
    """One column's cells in some rows. Of very long cells, only the first few megabytes are looked at."""

    def __init__(self, parts: Sequence[pa.Array]) -> None:
        self.parts = parts
        self.has_stored_lists = any(is_list(part.type) for part in parts)
        self.has_text = any(is_text(part.type) for part in parts)

    @classmethod
    def of(cls, chunks: Iterable[Chunk], name: str) -> "ColumnSample":
        return cls([chunk.batch[name] for chunk in chunks])

    @cached_property
    def cells(self) -> pa.Array:
        """The cells that are neither blank nor stored as lists."""
        texts = []
        for part in self.parts:
            with suppress(BadCell):  # A type without a text is reported where the column is first encoded.
                texts += [] if is_list(part.type) else [_trimmed(part)]
        text = _concatenate(texts)
        text = text.filter(pc.not_equal(text, ""))
        return text[: np.searchsorted(np.cumsum(pc.binary_length(text)), _MOST_BYTES) + 1]

    def lists(self, separator: str, rules: CellRules) -> Lists:
        """Return the first cells as lists, up to a limit on their items."""
        lengths, items = [np.zeros(0, np.int64)], []
        room = _MOST_ITEMS
        for part in self._slices():
            if room <= 0:
                break
            with suppress(BadCell):
                part_lengths, part_items = without_bad_cells(partial(items_of, separator=separator, rules=rules), part)
                part_lengths = part_lengths[: np.searchsorted(np.cumsum(part_lengths), room) + 1]
                items.append(_trimmed(part_items[: part_lengths.sum()]))
                lengths.append(part_lengths)
                room -= len(items[-1])
        lists = Lists(np.concatenate(lengths), _concatenate(items))
        filled = np.asarray(pc.not_equal(lists.items, ""))
        return Lists(np.bincount(lists.owners[filled], minlength=len(lists.lengths)), lists.items.filter(filled))

    def _slices(self) -> Iterator[pa.Array]:
        for part in self.parts:
            for start in range(0, len(part), _ROWS_AT_ONCE):
                yield part.slice(start, _ROWS_AT_ONCE)


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern))


def share(text: pa.Array, pattern: str) -> float:
    """Return the share of the cells that match, which is 0 if there are none."""
    return int(np.count_nonzero(matches(text, pattern))) / max(len(text), 1)


def without_words(text: pa.Array, words: tuple[str, ...]) -> pa.Array:
    return text.filter(~is_among(text, words))


def commonest(text: pa.Array, count: int) -> list[str]:
    """Return the most frequent cells, and of equally frequent ones the first."""
    tally = pc.value_counts(text.cast(pa.large_binary()))
    order = np.argsort(-np.asarray(tally.field("counts")), kind="stable")[:count]
    return [cell.decode(errors="replace") for cell in tally.field("values").take(order).to_pylist()]


def count_distinct(text: pa.Array) -> int:
    return len(pc.unique(text))


def quoted(words: Iterable[str]) -> str:
    return ", ".join(f'"{word[:40]}"' for word in words)


def _trimmed(array: pa.Array) -> pa.Array:
    return pc.ascii_trim_whitespace(as_text(array).cast(pa.large_binary()).view(pa.large_string()))


def _concatenate(texts: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.large_string()), *texts])
