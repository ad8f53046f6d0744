"""The one thread pool. Threads decide who does which piece of work, never what the result is."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from sparseloom.kernels import crew
from sparseloom.kernels.jit import Ints

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST = 256
_GRAIN = 4096  # Ids a thread, below which sharing them out costs more than it saves.


class _Local(threading.local):
    limit = 0
    closed: threading.Event | None = None


_local = _Local()


def _new_pool() -> None:
    global _pool, _board, _leading, _reading
    _pool = ThreadPoolExecutor(MOST, "sparseloom")  # It starts a thread only when none is idle.
    _board, _leading, _reading = crew.new_board(MOST), threading.Lock(), set()


_pool: ThreadPoolExecutor
_board: Ints
_leading: threading.Lock
_reading: set[object]
"""Those of `ahead`'s threads that have a core."""
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def count() -> int:
    """How many threads the caller may use: its `limit`, else OMP_NUM_THREADS, else the cores that it may run on."""
    if _local.limit:
        return _local.limit
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(asked) if asked.isdecimal() and int(asked) else cores, MOST)


class limit:
    """Use this many threads in the block; None leaves the number as it is."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        self._before = _local.limit
        _local.limit = min(self._threads, MOST) if self._threads else self._before

    def __exit__(self, *_: object) -> None:
        _local.limit = self._before


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`[function(item) for item in items]`, each call on one thread. The error raised is the first item's to fail."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    turns, closed = iter(range(len(items))), _local.closed

    def work() -> None:
        _local.closed = closed
        with limit(1):
            for turn in turns:
                try:
                    results[turn] = function(items[turn])
                except Exception as error:
                    errors[turn] = error
                    return

    helpers = [_pool.submit(work) for _ in range(min(count(), len(items)) - 1)]
    try:
        work()
    finally:
        # Also on Ctrl-C: no kernel may outlive the call that owns its memory.
        wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]
    return results


def worth(work: int) -> int:
    """How many threads to put on this many ids."""
    return 1 if work < 2 * _GRAIN else max(1, min(count() - len(_reading), work // _GRAIN))


def split(kernel: Callable[..., None], threads: int, pieces: int, *arguments: Any) -> None:
    """Run every piece of a `crew.parallel` kernel, on at most this many threads."""
    threads = min(threads, pieces)
    if threads <= 1 or _leading.locked():
        kernel(_board, 1, pieces, *arguments)
        return
    with _leading:
        for seat in range(1, threads):
            if crew.needs_helper(_board, seat):
                _pool.submit(crew.serve, _board, seat)
        kernel(_board, threads, pieces, *arguments)


def ahead(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """The same items and errors, of which another thread keeps up to `depth` ready, if the caller may use two.

    The first item is made with all the caller's threads, since the caller can only wait for it.
    """
    if (threads := count()) == 1:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed, source = threading.Semaphore(depth), threading.Event(), iter(items)

    def produce() -> None:
        _local.closed, _local.limit, took = closed, threads, 0.0
        try:
            while True:
                if not room.acquire(timeout=took):  # A reader that works half the time or more keeps its core.
                    _reading.discard(closed)
                    room.acquire()
                if closed.is_set():
                    return
                _reading.add(closed)
                started = time.perf_counter()
                ready.put((next(source), None))
                _local.limit, took = 1, time.perf_counter() - started
        except BaseException as error:
            ready.put((None, error))
        finally:
            _reading.discard(closed)

    # A daemon, since Python waits for other threads before it closes a generator that was left unfinished.
    producer = threading.Thread(target=produce, name="sparseloom-ahead", daemon=True)
    producer.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        producer.join()


def while_wanted(parts: Iterable[Item]) -> Iterator[Item]:
    """For a large item of `ahead`: its thread gives up between these parts once it has been closed."""
    for part in parts:
        if _local.closed and _local.closed.is_set():
            raise CancelledError
        yield part
