"""The one thread pool. Threads decide who does which piece of work, never what the result is."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST = 256
_GRAIN = 8192  # Ids a thread, below which waking it costs more than it saves.

_local = threading.local()


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MOST, "sparseloom")  # It starts a thread only when none is idle.


_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def count() -> int:
    """How many threads the caller may use: its `limit`, else OMP_NUM_THREADS, else the cores that it may run on."""
    if limited := getattr(_local, "limit", 0):
        return int(limited)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(asked) if asked.isdecimal() and int(asked) else cores, MOST)


@contextmanager
def limit(threads: int | None) -> Iterator[None]:
    """Use this many threads in the block; None leaves the number as it is."""
    before = getattr(_local, "limit", 0)
    _local.limit = min(threads, MOST) if threads else before
    try:
        yield
    finally:
        _local.limit = before


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`[function(item) for item in items]`, each call on one thread. The error raised is the first item's to fail."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    turns = iter(range(len(items)))

    def work() -> None:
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


def split(kernel: Callable[..., Any], work: int, *arguments: Any) -> None:
    """Run `kernel(*arguments, part, parts)` for every part, with as many parts as `work` ids are worth."""
    parts = min(count(), work // _GRAIN) if work >= 2 * _GRAIN else 1
    if parts == 1:
        kernel(*arguments, 0, 1)
    else:
        each(lambda part: kernel(*arguments, part, parts), range(parts))
