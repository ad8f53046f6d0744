"""A few thousand cells of one column, as text, so that a guess is the same whatever format they came in."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Ints
from sparseloom.data.bad_rows import BadCell, without_bad_cells
from sparseloom.data.cells.arrow_text import as_large_text, is_text, matches
from sparseloom.data.cells.ids import items_of
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.cells.spellings import is_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk

_MAX_BYTES = 2 << 20
_MAX_ITEMS = 1 << 17
_CELLS_SPLIT_AT_ONCE = 512


class Lists(NamedTuple):
    """A sample's cells as lists, without their blank items.

    The three cells `a|b`, `` and `a` give:

        lengths       [2, 0, 1]
        items         [a, b, a]
        list_indices  [0, 0, 2]
        positions     [0, 1, 0]
        codes         [0, 1, 0]
    """

    lengths: Ints
    items: pa.Array
    lengths_with_blanks: Ints
    """In a vector, a blank item still has a position."""

    @property
    def list_indices(self) -> Ints:
        """The index of each item's list."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def positions(self) -> Ints:
        """Each item's position in its list."""
        starts = np.cumsum(self.lengths) - self.lengths
        return np.arange(len(self.items)) - np.repeat(starts, self.lengths)

    @property
    def codes(self) -> Ints:
        """A number for each item, which is the same for equal ones."""
        return np.asarray(self.items.dictionary_encode().indices, np.int64)

    @property
    def distinct_lengths(self) -> Ints:
        """The distinct lengths of the lists that aren't empty, in ascending order."""
        return np.unique(self.lengths[self.lengths > 0])

    @property
    def count_with_several(self) -> int:
        """The number of lists with more than one item."""
        return int(np.count_nonzero(self.lengths > 1))

    def with_several_items(self) -> "Lists":
        """Return only the lists with more than one item."""
        has_several = self.lengths > 1
        items = self.items.filter(np.repeat(has_several, self.lengths))
        return Lists(self.lengths[has_several], items, self.lengths_with_blanks[has_several])


class ColumnSample:
    """One column's cells in some examples. Of very long cells, only the first few megabytes are looked at."""

    def __init__(self, parts: Sequence[pa.Array]) -> None:
        self.parts = parts
        self.has_stored_lists = any(is_list(part.type) for part in parts)
        self.has_text = any(is_text(part.type) for part in parts)

    @classmethod
    def of(cls, chunks: Iterable[Chunk], name: str) -> "ColumnSample":
        """Return the sample that these chunks give of one column."""
        return cls([chunk.batch[name] for chunk in chunks])

    @cached_property
    def cells(self) -> pa.Array:
        """The cells that are neither blank nor stored as lists."""
        texts = []
        for part in self.parts:
            if not is_list(part.type):
                with suppress(BadCell):  # A type without a text is reported where the column is first encoded.
                    texts.append(_trimmed(part))
        text = _concatenate(texts)
        text = text.filter(pc.not_equal(text, ""))
        return text[: _count_to_reach(pc.binary_length(text), _MAX_BYTES)]

    def lists(self, separator: str, rules: CellRules) -> Lists:
        """Return the first cells as lists, up to a limit on their items."""
        split = partial(items_of, separator=separator, rules=rules)
        lengths = [np.zeros(0, np.int64)]
        items = []
        room = _MAX_ITEMS
        for part in self._slices():
            if room <= 0:
                break
            with suppress(BadCell):
                part_lengths, part_items = without_bad_cells(split, part)
                part_lengths = part_lengths[: _count_to_reach(part_lengths, room)]
                items.append(_trimmed(part_items[: part_lengths.sum()]))
                lengths.append(part_lengths)
                room -= len(items[-1])

        all_lengths = np.concatenate(lengths)
        with_blanks = Lists(all_lengths, _concatenate(items), all_lengths)
        is_filled = np.asarray(pc.not_equal(with_blanks.items, ""))
        filled_lengths = np.bincount(with_blanks.list_indices[is_filled], minlength=len(all_lengths))
        return Lists(filled_lengths, with_blanks.items.filter(is_filled), all_lengths)

    def _slices(self) -> Iterator[pa.Array]:
        for part in self.parts:
            for start in range(0, len(part), _CELLS_SPLIT_AT_ONCE):
                yield part.slice(start, _CELLS_SPLIT_AT_ONCE)


def share(text: pa.Array, pattern: str) -> float:
    """Return the share of the cells that match, which is 0 if there are none."""
    return int(np.count_nonzero(matches(text, pattern))) / max(len(text), 1)


def without_words(text: pa.Array, words: tuple[str, ...]) -> pa.Array:
    """Return the cells that are none of these lower-case words, in any case."""
    return text.filter(~is_among(text, words))


def commonest(text: pa.Array, count: int) -> list[str]:
    """Return the most frequent cells, and of equally frequent ones the first."""
    tally = pc.value_counts(text.cast(pa.large_binary()))
    order = np.argsort(-np.asarray(tally.field("counts")), kind="stable")[:count]
    return [cell.decode(errors="replace") for cell in tally.field("values").take(order).to_pylist()]


def count_distinct(text: pa.Array) -> int:
    """Return the number of different cells."""
    return len(pc.unique(text))


def quoted(words: Iterable[str]) -> str:
    """Return words as a message lists them: "kg", "lb"."""
    return ", ".join(f'"{word[:40]}"' for word in words)


def _count_to_reach(sizes: Ints | pa.Array, total: int) -> int:
    """Return how many of the first sizes it takes to add up to the total."""
    return int(np.searchsorted(np.cumsum(sizes), total)) + 1


def _trimmed(array: pa.Array) -> pa.Array:
    return pc.ascii_trim_whitespace(as_large_text(array))


def _concatenate(texts: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.large_string()), *texts])
