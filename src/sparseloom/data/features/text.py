"""--text: a text as the bag of its words and of its pairs of neighbouring words."""

import sys
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Floats
from sparseloom.data.bad_rows import BadCell, raise_if_any
from sparseloom.data.cells.arrow_text import (
    all_bytes,
    as_large_text,
    as_lists,
    buffers,
    list_items,
    list_lengths,
    lower_case,
)
from sparseloom.data.cells.ids import Bags
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.cells.spellings import is_among
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.kernels.parse.records import LONGEST_LIST

# These ranges of code points, with both ends, are part of the stored format. So no release of Unicode changes a word.
GAPS = (
    (0x0000, 0x002F),  # ASCII but for its letters and digits
    (0x003A, 0x0040),
    (0x005B, 0x0060),
    (0x007B, 0x00BF),
    (0x00D7, 0x00D7),
    (0x00F7, 0x00F7),
    (0x060C, 0x060C),  # Arabic punctuation
    (0x061B, 0x061F),
    (0x06D4, 0x06D4),
    (0x0964, 0x0965),  # The danda
    (0x2000, 0x206F),  # General punctuation
    (0x2E00, 0x2E7F),
    (0x3000, 0x3004),  # Chinese and Japanese punctuation
    (0x3008, 0x303F),
    (0x30FB, 0x30FB),
    (0xFE00, 0xFE6F),  # Variation selectors
    (0xFEFF, 0xFEFF),
    (0xFFFD, 0xFFFD),
)
"""The characters that part words."""
WHOLE_WORDS = (
    (0x0E00, 0x0EFF),  # Thai and Lao
    (0x1000, 0x109F),  # Burmese
    (0x1780, 0x17FF),  # Khmer
    (0x20A0, 0x20CF),  # Currencies
    (0x2190, 0x2BFF),  # Symbols
    (0x2E80, 0x2FDF),  # Chinese and Japanese
    (0x3005, 0x3007),
    (0x3040, 0x30FA),
    (0x30FC, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x1F000, 0x1FAFF),  # Emoji
    (0x20000, 0x3FFFF),  # Rare Chinese characters
)
"""The characters that are each a word, as their scripts have no spaces. The pairs then stand for most true words."""
FOLDS = {"\N{LATIN SMALL LETTER SHARP S}": "ss", "\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}"}
"""Where lower case alone would leave a word unlike its capitals."""


def to_words_and_pairs(cells: pa.Array, rules: CellRules) -> tuple[Bags, Floats]:
    """Return each text's bag. The squares of a bag's weights add up to 1, so a long text counts as a short one does."""
    from sparseloom.kernels.features.words import word_ids

    content, offsets = buffers(folded(cells, rules))
    lengths = np.empty(len(cells), np.uint32)
    num_ids = word_ids(content, offsets, _character_kinds(), lengths, np.empty(0, np.uint64))
    raise_if_any(lengths > LONGEST_LIST, f"which has more than the limit of {LONGEST_LIST // 2:,} words. Shorten it")

    ids = np.empty(num_ids, np.uint64)
    word_ids(content, offsets, _character_kinds(), lengths, ids)
    weights = 1 / np.sqrt(np.maximum(lengths, 1).astype(np.float32))
    return Bags(lengths, ids), np.repeat(weights, lengths)


def count_words_and_pairs(cells: pa.Array, rules: CellRules) -> int:
    """Return the number of ids that `to_words_and_pairs` would give, without making room for them."""
    from sparseloom.kernels.features.words import word_ids

    content, offsets = buffers(folded(cells, rules))
    return word_ids(content, offsets, _character_kinds(), np.empty(len(cells), np.uint32), np.empty(0, np.uint64))


def folded(cells: pa.Array, rules: CellRules) -> pa.Array:
    """Return the cells as valid text in one case and width. A list's items are joined by spaces."""
    if is_list(cells.type):
        lists = as_lists(list_lengths(cells), as_large_text(list_items(cells)))
        cells = pc.binary_join(lists, pa.scalar(" ", pa.large_string()))
    text = as_large_text(cells)
    if rules.missing_ids:
        text = pc.if_else(is_among(text, rules.missing_ids), "", text)
    if all_bytes(text).max(initial=0) < 0x80:
        return lower_case(text)

    _check_is_utf8(text)
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    for letter, replacement in FOLDS.items():
        text = pc.replace_substring(text, letter, replacement)
    return text


def _check_is_utf8(text: pa.Array) -> None:
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        cells = text.view(pa.large_binary()).to_pylist()
        wrong = np.array([cell.decode(errors="ignore").encode() != cell for cell in cells])
        raise BadCell(wrong, "which is not UTF-8. Fix the row") from None


@cache
def _character_kinds() -> Array:
    from sparseloom.kernels.features import words

    kinds = np.full(sys.maxunicode + 1, words.LETTER, np.uint8)
    for kind, ranges in ((words.GAP, GAPS), (words.WHOLE_WORD, WHOLE_WORDS)):
        for first, last in ranges:
            kinds[first : last + 1] = kind
    return kinds
