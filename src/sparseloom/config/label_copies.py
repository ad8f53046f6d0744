"""Columns that give a label away by being the label again. A model would learn that, and nothing else."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.base import LABEL_NAMES
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.profiling.column_names import plain_name

# With so many examples, and so many of a second value, a column has less than 1 chance in 10^7 to match by luck.
_FEWEST_EXAMPLES = 100
_FEWEST_OF_A_SECOND_VALUE = 5
_FLAGS = {"0", "1", "-1", "true", "false", "yes", "no", "y", "n", "t", "f"}
_REPEAT_SUFFIX = re.compile(r"(_x|_y|_right|\.\d+)$")
"""What pandas and Polars add to a name that occurs twice, in a join or in a header."""


def has_a_labels_name(name: str, labels: Sequence[str]) -> bool:
    """Return whether a column has a usual name for a label, or repeats a label's own, as `click_y` does `click`."""
    name = plain_name(name)
    return name in LABEL_NAMES or _REPEAT_SUFFIX.sub("", name) in map(plain_name, labels)


def find_copies(head: IndexedDataset, names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return those of the columns that say just what a label says, in the data's first examples.

    One that tells the label without fail, but in words of its own, may be a cause of it. That draws a warning.
    """
    if not labels or len(head) < _FEWEST_EXAMPLES:
        return []
    chunks = list(head.take(np.arange(len(head)), [*labels, *names]))
    label_texts = {label: _text_of(chunks, label) for label in labels}
    copies = []
    for name in names:
        text = _text_of(chunks, name)
        matches = [label for label in labels if _maps_one_to_one(text, label_texts[label])]
        if any(_is_written_as_a_label(text, label_texts[label]) for label in matches):
            copies.append(name)
        elif matches:
            notices.warn(
                f'"{name}" tells "{matches[0]}" without fail. If it is known only afterwards, name it in --ignore.'
            )
    return copies


def _is_written_as_a_label(column: pa.Array, label: pa.Array) -> bool:
    """Return whether a column holds the label's own values, or a flag such as 0 and 1, or `click` and `view`."""
    if column.equals(label) or np.array_equal(to_numbers(column).values, to_numbers(label).values):
        return True
    words = {(word or "").strip().lower().removesuffix(".0") for word in column.unique().to_pylist()}
    return len(words) == 2 and (words <= _FLAGS or bool(words & {"", *LABEL_NAMES}))


def _text_of(chunks: Sequence[Chunk], name: str) -> pa.Array | None:
    """Return a column's cells as text, which is the same in any format. None for lists and the like."""
    try:
        return pa.concat_arrays([as_large_text(chunk.batch[name]) for chunk in chunks])
    except BadCell:
        return None


def _maps_one_to_one(column: pa.Array | None, label: pa.Array | None) -> bool:
    if column is None or label is None:
        return False
    label_codes = _codes(label)
    counts = np.sort(np.bincount(label_codes))
    if len(label) - counts[-1] < _FEWEST_OF_A_SECOND_VALUE:
        return False

    if not np.array_equal(_codes(column), label_codes):
        return False
    if counts[-2] >= _FEWEST_OF_A_SECOND_VALUE:
        return True
    # Where the label's values hardly repeat, any key maps to them one to one. Only the same numbers are a copy.
    return np.array_equal(to_numbers(column).values, to_numbers(label).values, equal_nan=True)


def _codes(text: pa.Array) -> Array:
    """Number the distinct cells in order of first occurrence. Columns that map one to one get the same numbers."""
    return np.asarray(text.dictionary_encode().indices)
