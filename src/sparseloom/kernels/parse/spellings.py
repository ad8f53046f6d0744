"""A quick look through a column's bytes for text that has more than one spelling."""

from sparseloom.arrays import Array
from sparseloom.kernels.jit import kernel, u64
from sparseloom.kernels.parse.lexing import COLON, COMMA, MINUS, SPACE

NOT_ASCII = 1
TIME_OF_DAY = 2
NEGATIVE_EXPONENT = 4
THOUSANDS_MARK = 8

_CAPITAL_E = ord("E")
_APOSTROPHE = ord("'")


@kernel
def find_spellings(data: Array) -> int:
    """Return a bit for each of these that the bytes hold: one beyond ASCII, `:mm:`, `E-` and a thousands mark.

    No loop has a branch, so each runs on vectors.
    """
    not_ascii = False
    thousands_mark = False
    for i in range(len(data)):
        byte = data[u64(i)]
        not_ascii |= byte >= 128
        thousands_mark |= (byte == COMMA) | (byte == _APOSTROPHE) | (byte == SPACE)

    time_of_day = False
    for i in range(len(data) - 3):
        time_of_day |= (data[u64(i)] == COLON) & (data[u64(i + 3)] == COLON)

    negative_exponent = False
    for i in range(len(data) - 1):
        negative_exponent |= (data[u64(i)] == _CAPITAL_E) & (data[u64(i + 1)] == MINUS)

    return (
        NOT_ASCII * not_ascii
        + TIME_OF_DAY * time_of_day
        + NEGATIVE_EXPONENT * negative_exponent
        + THOUSANDS_MARK * thousands_mark
    )
