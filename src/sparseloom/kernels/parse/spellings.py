"""A quick look through a column's bytes for text that has more than one spelling."""

from sparseloom.arrays import Array
from sparseloom.kernels.jit import kernel, u64

NOT_ASCII, TIME_OF_DAY, NEGATIVE_EXPONENT, THOUSANDS_MARK = 1, 2, 4, 8

_COLON, _CAPITAL_E, _MINUS, _COMMA, _APOSTROPHE, _SPACE = b":E-,' "


@kernel
def find_spellings(data: Array) -> int:
    """Return a bit for each of these that the bytes hold: one beyond ASCII, `:mm:`, `E-` and a thousands mark.

    No loop has a branch, so each runs on vectors.
    """
    not_ascii = time_of_day = negative_exponent = thousands_mark = False
    for i in range(len(data)):
        byte = data[u64(i)]
        not_ascii |= byte >= 128
        thousands_mark |= (byte == _COMMA) | (byte == _APOSTROPHE) | (byte == _SPACE)
    for i in range(len(data) - 3):
        time_of_day |= (data[u64(i)] == _COLON) & (data[u64(i + 3)] == _COLON)
    for i in range(len(data) - 1):
        negative_exponent |= (data[u64(i)] == _CAPITAL_E) & (data[u64(i + 1)] == _MINUS)
    kinds = NOT_ASCII * not_ascii + TIME_OF_DAY * time_of_day
    return kinds + NEGATIVE_EXPONENT * negative_exponent + THOUSANDS_MARK * thousands_mark
