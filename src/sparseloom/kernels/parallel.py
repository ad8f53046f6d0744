"""The one thread pool. Threads decide who does which piece of work, never what the result is.

It is built on threads, locks and queues that are written in C. `concurrent.futures` and `threading.Thread` wait in
Python, where an interrupt can leave a lock held for good, and an executor refuses work once the main thread has ended.
"""

import _thread
import contextvars
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from sparseloom.errors import SparseloomError
from sparseloom.kernels import cores, work_queue

Item = TypeVar("Item")
Result = TypeVar("Result")
_Inbox: TypeAlias = SimpleQueue[Callable[[], None]]

MOST = 256
_GRAIN = 4096  # Ids a thread, below which sharing them out costs more than it saves.


class _Local(threading.local):
    limit = 0
    closed: threading.Event | None = None


class _Pool:
    """Helper threads, which start when they are first needed. No caller ever depends on getting one."""

    def __init__(self) -> None:
        self.board = work_queue.new_board(MOST)
        self.awake = work_queue.awake_flags(self.board)
        self.leading = threading.Lock()
        """Held by the thread whose kernel is on the board."""
        self.reading: set[object] = set()
        """Those of `ahead`'s threads that have a core."""
        self._idle: list[_Inbox] = []
        self._size = 0

    def take_helper(self) -> _Inbox | None:
        """Return the inbox of a thread that will run one task, or None if no thread is to be had."""
        with suppress(IndexError):
            return self._idle.pop()
        if self._size >= MOST:
            return None
        inbox: _Inbox = SimpleQueue()
        try:
            _thread.start_new_thread(self._run_tasks, (inbox,))
        except RuntimeError:  # The system allows no more threads, or Python is shutting down.
            return None
        self._size += 1
        return inbox

    def _run_tasks(self, inbox: _Inbox) -> None:
        while True:
            inbox.get()()
            self._idle.append(inbox)


def _replace_pool() -> None:
    """A forked child has none of its parent's helpers, and the board may be in the middle of a kernel."""
    global _pool
    _pool = _Pool()


_local = _Local()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pool)


def count() -> int:
    """Return how many threads the caller may use: its `limit`, else OMP_NUM_THREADS, else the available cores."""
    if _local.limit:
        return _local.limit
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked) if asked.isdecimal() and int(asked) else cores.available(), MOST)


class limit:
    """Use this many threads in the block; None leaves the number as it is."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        self._before = _local.limit
        _local.limit = min(self._threads, MOST) if self._threads else self._before

    def __exit__(self, *_: object) -> None:
        _local.limit = self._before


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, each call on one thread.

    The error raised is that of the first item to fail. After an error or an interrupt no further call begins, and
    those under way are waited for, as no kernel may outlive the caller that owns its memory.
    """
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    turns = deque(range(len(items)))
    busy_locks = [threading.Lock() for _ in range(min(count(), len(items)) - 1)]
    closed = _local.closed

    def work(caught: type[BaseException]) -> None:
        before = _local.limit
        try:
            _local.limit = 1
            while True:
                try:
                    turn = turns.popleft()
                except IndexError:
                    return
                try:
                    results[turn] = function(items[turn])
                except caught as error:
                    errors[turn] = error
                    turns.clear()
        finally:
            _local.limit = before

    def assist(busy: threading.Lock) -> None:
        _local.closed = closed
        with busy:
            work(BaseException)

    def wait_for_helpers() -> None:
        for busy in busy_locks:
            with busy:  # A helper that comes after this finds no turn left.
                pass

    try:
        for busy in busy_locks:
            if helper := _pool.take_helper():
                helper.put(partial(contextvars.copy_context().run, assist, busy))
        work(Exception)
        wait_for_helpers()
    except BaseException:
        turns.clear()
        wait_for_helpers()
        raise
    if errors:
        raise errors[min(errors)]
    return results


def threads_for(work: int) -> int:
    """Return how many threads to put on this many ids."""
    return 1 if work < 2 * _GRAIN else max(1, min(count() - len(_pool.reading), work // _GRAIN))


def parallel_for(kernel: Callable[..., None], threads: int, pieces: int, *arguments: Any) -> None:
    """Run every piece of a `crew.parallel` kernel, on at most this many threads."""
    pool = _pool
    threads = min(threads, pieces, MOST)
    if threads <= 1 or pool.leading.locked():
        kernel(pool.board, 1, pieces, *arguments)
        return
    with pool.leading:
        for seat in range(1, threads):
            if not pool.awake[seat] and (helper := pool.take_helper()):
                serve = partial(work_queue.serve, pool.board, seat)
                pool.awake[seat] = 1
                helper.put(serve)
        kernel(pool.board, threads, pieces, *arguments)


def prefetch(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Yield the same items and errors, of which another thread keeps up to `depth` ready, if the caller may use two.

    The first item is made with all the caller's threads, since the caller can only wait for it.
    """
    pool = _pool
    source = iter(items)
    threads = count()
    if threads == 1 or not (helper := pool.take_helper()):
        yield from source
        return
    closed = threading.Event()
    busy = threading.RLock()  # The garbage collector may close this generator on the helper itself.
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()  # A token for each item that may be made.
    for _ in range(depth):
        room.put(None)

    def produce() -> None:
        _local.closed = closed
        _local.limit = threads
        took = 0.0
        busy.acquire()
        try:
            while True:
                try:
                    room.get(timeout=took)  # A reader that works half the time or more keeps its core.
                except Empty:
                    pool.reading.discard(closed)
                    room.get()
                if closed.is_set():
                    return
                pool.reading.add(closed)
                started = time.perf_counter()
                ready.put((next(source), None))
                took = time.perf_counter() - started
                _local.limit = 1
        except BaseException as error:
            ready.put((None, error))
        finally:
            pool.reading.discard(closed)
            busy.release()

    try:
        helper.put(partial(contextvars.copy_context().run, produce))
        while pool is _pool:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            room.put(None)
            yield item
        raise SparseloomError("This process was forked while its input was being read. Open the input again.")
    finally:
        closed.set()
        room.put(None)
        if pool is _pool and not sys.is_finalizing():  # Otherwise the helper no longer runs.
            with busy:
                pass


def while_wanted(parts: Iterable[Item]) -> Iterator[Item]:
    """Yield the parts of a large item of `ahead`, whose thread gives up between them once it has been closed."""
    for part in parts:
        if _local.closed and _local.closed.is_set():
            raise CancelledError
        yield part
