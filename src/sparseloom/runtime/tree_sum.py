"""The one order in which slices' results are added."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from sparseloom.arrays import Floats
from sparseloom.kernels import parallel
from sparseloom.kernels.embedding import packed_rows

_FLOATS_A_PIECE = 4096

Value = TypeVar("Value", bound=Any)


class TreeSum(Generic[Value]):
    """((0 + 1) + (2 + 3)) + (4 + 5), and so on, holding one partial sum a level. It may add into the values given."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._subtrees: list[Value] = []
        self._count = 0
        for value in values:
            self.add(value)

    def add(self, value: Value) -> None:
        self._subtrees.append(value)
        self._count += 1
        for _ in range((self._count & -self._count).bit_length() - 1):
            right = self._subtrees.pop()
            self._subtrees[-1] += right

    def total(self) -> Value:
        result = self._subtrees[-1]
        for left in reversed(self._subtrees[:-1]):
            result = left + result
        return result


def sum_of_rows(matrix: Floats) -> Floats:
    """The same tree over a contiguous matrix, which is overwritten."""
    pieces = -(-matrix.shape[1] // _FLOATS_A_PIECE)
    parallel.parallel_for(packed_rows.fold, parallel.threads_for(matrix.size // 16), pieces, _FLOATS_A_PIECE, matrix)
    return matrix[0]  # type: ignore[no-any-return]


def subtrees(first: int, stop: int, to_the_end: bool) -> Iterator[range]:
    """The fewest whole subtrees that cover some leaves. If no leaves follow, the last needn't be full."""
    while first < stop:
        size = first & -first or 1 << stop.bit_length()
        while first + size > stop and not to_the_end:
            size //= 2
        yield range(first, min(first + size, stop))
        first += size
