"""Kernels that several threads run together, handing work over in machine code.

A step is half a dozen kernels of a few hundred microseconds each. Handing each to a Python thread costs about as much
as it saves, in waking that thread and in passing the GIL back and forth. So helpers wait in `serve`, without the GIL,
and the thread that calls a kernel posts it on a board: a function, its arguments and a number of pieces.

Each thread begins with its own range of the pieces, and only then takes what others have left. So one table tends to
stay with one thread from kernel to kernel, and its data in that core's cache.
"""

import ctypes
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from sparseloom.arrays import Ints
from sparseloom.kernels import memory
from sparseloom.kernels.calls import addresses, call
from sparseloom.kernels.jit import Native, inline, kernel

_LINE = 16  # Words between those that different threads write.
_OPEN, _POSTED, _THREADS, _PIECES, _FUNCTION, _ARGUMENTS, _YIELD = range(7)
_INSIDE, _SEATS = _LINE, 2 * _LINE
_NEXT, _AWAKE = 0, _LINE // 2
_PATIENCE = 10_000
"""Times that an idle helper offers its core to others, in a few milliseconds, before it leaves. That outlasts the gaps
within a step: in a virtual machine, a thread that has slept is often woken on its leader's core."""


def new_board(seats: int) -> Ints:
    board = memory.empty(_SEATS + _LINE * seats, np.int64)
    board[:] = 0
    give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value
    return board


def awake_flags(board: Ints) -> Ints:
    """Return a view with a flag for each seat. Whoever sets one must have a thread `serve` there, which clears it."""
    return board[_SEATS + _AWAKE :: _LINE]


def _word(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _atomic_read(_: Any, board: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, values), "seq_cst", 8)

    return types.int64(board, types.int64), generate


def _atomic_add(_: Any, board: Any, at: Any, amount: Any) -> Any:
    """Returns what was there before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _word(context, builder, signature, values), values[2], "seq_cst")

    return types.int64(board, types.int64, types.int64), generate


_read: Native = intrinsic(_atomic_read)
_add: Native = intrinsic(_atomic_add)


@inline
def _give_way(board: Ints) -> None:
    call(board[_YIELD], 0, 0, 0)  # In the C calling conventions, a function can ignore arguments.


@inline
def _work(board: Ints, seat: int) -> None:
    threads, pieces = board[_THREADS], board[_PIECES]
    for turn in range(threads):
        owner = (seat + turn) % threads
        while True:
            piece = _add(board, _SEATS + _LINE * owner + _NEXT, 1)
            if piece >= pieces * (owner + 1) // threads:
                break
            call(board[_FUNCTION], board[_ARGUMENTS], piece, seat)


@kernel
def serve(board: Ints, seat: int) -> None:
    """Help with whatever is posted, until nothing has been for a while."""
    idle = last = 0
    while idle < _PATIENCE:
        idle += 1
        if _read(board, _OPEN) in (0, last):
            _give_way(board)
            continue
        _add(board, _INSIDE, 1)
        last = _read(board, _OPEN)  # Again, now that the leader can't leave.
        if last and seat < board[_THREADS]:
            _work(board, seat)
            idle = 0
        _add(board, _INSIDE, -1)
    board[_SEATS + _LINE * seat + _AWAKE] = 0


@inline
def _lead(board: Ints, threads: int, pieces: int, function: int, arguments: int) -> None:
    """No piece outlives this call, and none waits for a helper that is slow to come."""
    if threads == 1:
        for piece in range(pieces):
            call(function, arguments, piece, 0)
        return
    board[_THREADS], board[_PIECES], board[_FUNCTION], board[_ARGUMENTS] = threads, pieces, function, arguments
    for seat in range(threads):
        board[_SEATS + _LINE * seat + _NEXT] = pieces * seat // threads
    board[_POSTED] += 1
    _add(board, _OPEN, board[_POSTED])
    _work(board, 0)
    _add(board, _OPEN, -board[_POSTED])
    while _read(board, _INSIDE):
        _give_way(board)


_body: Native = None


def _launch(board: Ints, threads: int, pieces: int, *arguments: Any) -> None:
    function, address = addresses(_body, arguments)
    _lead(board, threads, pieces, function, address)


def parallel(body: Callable[..., None]) -> Callable[..., None]:
    """Compile `body(piece, seat, *arguments)` as a kernel for `threads.parallel_for`. A seat is a thread's number."""
    # A copy of `_launch` with its own globals, since Numba can't cache a closure over a compiled function.
    launch = FunctionType(_launch.__code__, {**globals(), "_body": inline(body)})
    launch.__qualname__ = f"{body.__module__.rpartition('.')[2]}_{body.__name__}"
    return kernel(launch, source=body.__code__.co_filename)
