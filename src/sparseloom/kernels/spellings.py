"""A quick look through a column's bytes for text that has more than one spelling."""

from sparseloom.kernels.jit import Array, kernel, u64

NOT_ASCII, TIME_OF_DAY, NEGATIVE_EXPONENT = 1, 2, 4

_COLON, _CAPITAL_E, _MINUS = b":E-"


@kernel
def find_spellings(data: Array) -> int:
    """Return a bit for each of these that the bytes hold: one beyond ASCII, `:mm:` and `E-`.

    No loop has a branch, so each runs on vectors.
    """
    not_ascii = time_of_day = negative_exponent = False
    for i in range(len(data)):
        not_ascii |= data[u64(i)] >= 128
    for i in range(len(data) - 3):
        time_of_day |= (data[u64(i)] == _COLON) & (data[u64(i + 3)] == _COLON)
    for i in range(len(data) - 1):
        negative_exponent |= (data[u64(i)] == _CAPITAL_E) & (data[u64(i + 1)] == _MINUS)
    return NOT_ASCII * not_ascii + TIME_OF_DAY * time_of_day + NEGATIVE_EXPONENT * negative_exponent
