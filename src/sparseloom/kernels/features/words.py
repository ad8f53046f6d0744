"""The words of a text, and the pairs of neighbouring words."""

from sparseloom.arrays import Array, Ids, Indices
from sparseloom.kernels.features.crosses import pair_id
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.table.hashing import xxh64

# What a character is to a word.
LETTER = 0
GAP = 1
WHOLE_WORD = 2


@inline
def _character_at(content: Array, at: int) -> tuple[int, int]:
    """Return the code point that begins at a byte of valid UTF-8, and its number of bytes."""
    first = i64(content[u64(at)])
    if first < 0x80:
        return first, 1
    size = 2 + i64(first >= 0xE0) + i64(first >= 0xF0)
    code_point = first & (0x7F >> size)
    for following in range(at + 1, at + size):
        code_point = (code_point << 6) | (i64(content[u64(following)]) & 0x3F)
    return code_point, size


@kernel
def word_ids(content: Array, offsets: Array, kinds: Array, lengths: Indices, ids: Ids) -> int:
    """Write each text's bag, and return the number of ids in all. `a b c` gives those of a, b, a b, c and b c.

    content, offsets:  valid UTF-8. Text i is `content[offsets[i] : offsets[i + 1]]`.
    kinds:             [code points]: LETTER, GAP or WHOLE_WORD.
    lengths:           [texts], written.
    ids:               written. If it is empty, they are only counted.
    """
    count = 0
    for text in range(len(lengths)):
        first_id = count
        previous = u64(0)
        at = i64(offsets[text])
        stop = i64(offsets[text + 1])
        while at < stop:
            start = at
            code_point, size = _character_at(content, at)
            kind = kinds[u64(code_point)]
            at += size
            if kind == GAP:
                continue
            while kind == LETTER and at < stop:
                code_point, size = _character_at(content, at)
                if kinds[u64(code_point)] != LETTER:
                    break
                at += size

            has_pair = count > first_id
            if len(ids):
                word = xxh64(content, start, at)
                ids[count] = word
                if has_pair:
                    ids[count + 1] = pair_id(previous, word)
                previous = word
            count += 1 + i64(has_pair)
        lengths[text] = count - first_id
    return count
