"""The one thread pool. Threads decide who does which task, never what the result is.

`parallel_for` shares a compiled kernel among threads, `parallel_map` shares calls of a Python function, and `prefetch`
runs an iterator ahead of its consumer. `limit` sets how many threads they may use.

Kernels get the cores that prefetching leaves, from moment to moment. A prefetcher that begins an item dismisses one of
their workers, and one that must wait takes a worker's place. So no core idles, and no two threads compete for one.

The pool is built on threads, locks and queues that are written in C. `concurrent.futures` and `threading.Thread` wait
in Python, where an interrupt can leave a lock held for good, and an executor refuses work once the main thread has
ended.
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
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from sparseloom.errors import SparseloomError
from sparseloom.kernels import cores, work_queue

Item = TypeVar("Item")
Result = TypeVar("Result")
_Inbox: TypeAlias = SimpleQueue[Callable[[], None]]

MAX_THREADS = 256
_GRAIN = 4096  # Ids a thread, below which sharing them out costs more than it saves.
_BUSY_SHARE = 0.25  # A prefetcher that computes for less of an item's time is waiting for its input, and needs no core.


class _ThreadState(threading.local):
    limit = 0
    """How many threads this one may use, or 0 for the default."""
    closed: threading.Event | None = None
    """On a thread that works for a `prefetch`, the event that says that its items are no longer wanted."""


class _Pool:
    """Worker threads, which start when they are first needed. No caller ever depends on getting one."""

    def __init__(self) -> None:
        self.work_queue = work_queue.new_queue(MAX_THREADS)
        self.dismissed = work_queue.dismissed_flags(self.work_queue)
        self.seats = [threading.Lock() for _ in range(MAX_THREADS)]
        """For each thread id, the lock that its worker holds. The leader, thread 0, needs none."""
        self.leader_lock = threading.Lock()
        """Held by the thread whose kernel is on the work queue."""
        self.num_shared_kernels = 0
        self.busy_prefetchers: set[object] = set()
        """The prefetchers that are using a core, which kernels then leave to them."""
        self._idle: list[_Inbox] = []
        self._num_workers = 0

    def take_worker(self) -> _Inbox | None:
        """Return the inbox of a thread that will make one call, or None if no thread is to be had."""
        with suppress(IndexError):
            return self._idle.pop()
        if self._num_workers >= MAX_THREADS:
            return None
        inbox: _Inbox = SimpleQueue()
        try:
            _thread.start_new_thread(self._run_worker, (inbox,))
        except RuntimeError:  # The system allows no more threads, or Python is shutting down.
            return None
        self._num_workers += 1
        return inbox

    def take_seat(self, thread_id: int) -> bool:
        """Return whether a thread id was free. If so, some thread must now `serve` under it."""
        is_free = self.seats[thread_id].acquire(blocking=False)
        if is_free:
            self.dismissed[thread_id] = 0
        return is_free

    def serve(self, thread_id: int) -> None:
        """Help with kernels for as long as that is of use, and then give up the seat."""
        try:
            work_queue.serve(self.work_queue, thread_id)
        finally:
            self.seats[thread_id].release()

    def _run_worker(self, inbox: _Inbox) -> None:
        while True:
            inbox.get()()  # Unnamed, so that an idle worker keeps nothing of its last call alive.
            self._idle.append(inbox)


def _replace_pool() -> None:
    """Give a forked child a new pool. It has none of its parent's workers, and the queue may be amid a kernel."""
    global _pool
    _pool = _Pool()


_this_thread = _ThreadState()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pool)


def count() -> int:
    """Return how many threads the caller may use: its `limit`, else OMP_NUM_THREADS, else the available cores."""
    if _this_thread.limit:
        return _this_thread.limit
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    return min(cores.available(), MAX_THREADS)


class limit:
    """Use this many threads in a `with` block. None leaves the number as it is."""

    def __init__(self, num_threads: int | None) -> None:
        self._num_threads = num_threads

    def __enter__(self) -> None:
        self._previous = _this_thread.limit
        if self._num_threads:
            _this_thread.limit = min(self._num_threads, MAX_THREADS)

    def __exit__(self, *_: object) -> None:
        _this_thread.limit = self._previous


def threads_for(num_ids: int) -> int:
    """Return how many threads to put on this many ids."""
    if num_ids < 2 * _GRAIN:
        return 1
    return min(count(), num_ids // _GRAIN)


def parallel_for(kernel: Callable[..., None], num_threads: int, num_tasks: int, *arguments: Any) -> None:
    """Run the tasks 0 to `num_tasks - 1` of a `work_queue.parallel_kernel`, on at most `num_threads` threads.

    The caller is thread 0. It runs every task itself if another thread's kernel is on the work queue.
    """
    pool = _pool
    num_threads = min(num_threads, num_tasks, MAX_THREADS)
    if num_threads <= 1 or pool.leader_lock.locked():
        kernel(pool.work_queue, 1, num_tasks, *arguments)
        return
    with pool.leader_lock:
        pool.num_shared_kernels += 1
        for thread_id in range(1, _without_prefetchers(pool, num_threads)):
            if pool.take_seat(thread_id):
                _wake_worker(pool, thread_id)
        kernel(pool.work_queue, num_threads, num_tasks, *arguments)


def _without_prefetchers(pool: _Pool, num_threads: int) -> int:
    """Return how many of a kernel's threads would have a core now."""
    num_busy = len(pool.busy_prefetchers)
    return min(num_threads, count() - num_busy) if num_busy else num_threads


def _wake_worker(pool: _Pool, thread_id: int) -> None:
    worker = pool.take_worker()
    if worker is None:
        pool.seats[thread_id].release()
    else:
        worker.put(partial(pool.serve, thread_id))


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, each call on one thread.

    The error raised is that of the first item to fail. After an error or an interrupt no further call begins, and
    those under way are waited for, as no kernel may outlive the caller that owns its memory.
    """
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    pending = deque(range(len(items)))
    num_workers = min(count(), len(items)) - 1
    busy_locks = [threading.Lock() for _ in range(num_workers)]
    closed = _this_thread.closed

    def run_pending(catch: type[BaseException]) -> None:
        previous_limit = _this_thread.limit
        try:
            _this_thread.limit = 1
            while True:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                try:
                    results[index] = function(items[index])
                except catch as error:
                    errors[index] = error
                    pending.clear()
        finally:
            _this_thread.limit = previous_limit

    def run_on_worker(busy: threading.Lock) -> None:
        _this_thread.closed = closed
        with busy:
            run_pending(catch=BaseException)

    def wait_for_workers() -> None:
        for busy in busy_locks:
            with busy:  # A worker that comes after this finds nothing pending.
                pass

    try:
        for busy in busy_locks:
            worker = _pool.take_worker()
            if worker is not None:
                worker.put(partial(contextvars.copy_context().run, run_on_worker, busy))
        run_pending(catch=Exception)
        wait_for_workers()
    except BaseException:
        pending.clear()
        wait_for_workers()
        raise
    if errors:
        raise errors[min(errors)]
    return results


class _Prefetcher(Generic[Item]):
    """What a `prefetch` shares with the worker that makes its items."""

    def __init__(self, pool: _Pool, source: Iterator[Item], depth: int, num_threads: int) -> None:
        self._pool = pool
        self._num_threads = num_threads
        self._seat: int | None = None
        self._needs_core = True
        self._kernels_seen = pool.num_shared_kernels
        self._source = source
        self.closed = threading.Event()
        self.busy = threading.RLock()  # The garbage collector may close the generator on the worker itself.
        self.ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        """Each item with None, and at the end None with an error, which may be StopIteration."""
        self._permits: SimpleQueue[None] = SimpleQueue()
        """A token for each item that may be made."""
        for _ in range(depth):
            self._permits.put(None)

    def permit(self) -> None:
        """Let the worker make another item, or notice that it has been closed."""
        self._permits.put(None)
        seat = self._seat
        if seat is not None:
            self._pool.dismissed[seat] = 1

    def produce(self) -> None:
        """Make items until the source ends or fails, or the consumer closes."""
        _this_thread.closed = self.closed
        _this_thread.limit = self._num_threads
        self.busy.acquire()
        try:
            self._permits.get()
            while not self.closed.is_set():
                self._make_item()
                _this_thread.limit = 1
                self._wait_for_permit()
        except BaseException as error:
            self.ready.put((None, error))
        finally:
            self._pool.busy_prefetchers.discard(self)
            self.busy.release()

    def _make_item(self) -> None:
        pool = self._pool
        if not self._needs_core:
            pool.busy_prefetchers.discard(self)
        elif _this_thread.limit == 1:
            pool.busy_prefetchers.add(self)
            pool.dismissed[max(self._num_threads - len(pool.busy_prefetchers), 1) : self._num_threads] = 1
        started = time.perf_counter()
        computed_before = time.thread_time()
        self.ready.put((next(self._source), None))
        self._needs_core = time.thread_time() - computed_before >= _BUSY_SHARE * (time.perf_counter() - started)

    def _wait_for_permit(self) -> None:
        pool = self._pool
        if self._permits.empty():
            pool.busy_prefetchers.discard(self)
            thread_id = self._num_threads - len(pool.busy_prefetchers) - 1
            is_help_wanted = pool.num_shared_kernels > self._kernels_seen  # Or it would spin for nothing.
            self._kernels_seen = pool.num_shared_kernels
            if is_help_wanted and thread_id > 0 and pool.take_seat(thread_id):
                self._seat = thread_id
                if not self._permits.empty():  # It came too soon to dismiss this thread.
                    pool.dismissed[thread_id] = 1
                pool.serve(thread_id)
                self._seat = None
        self._permits.get()


class Pace:
    """Lets the consumer of a `prefetch` choose the moment at which the item that it has taken is replaced.

    That is best where the consumer can't use all the cores itself. A prefetcher with nothing ready isn't held back.
    """

    def __init__(self) -> None:
        self._held: _Prefetcher[Any] | None = None

    def hold(self, prefetcher: _Prefetcher[Any]) -> None:
        self._held = prefetcher

    def release(self) -> None:
        """Let the next item be made. Asking for an item does so too."""
        held = self._held
        self._held = None
        if held is not None:
            held.permit()


def prefetch(items: Iterable[Item], depth: int, pace: Pace | None = None) -> Generator[Item, None, None]:
    """Yield the same items and errors, of which another thread keeps up to `depth` ready, if the caller may use two.

    The first item is made with all the caller's threads, since the caller can only wait for it.
    """
    pool = _pool
    source = iter(items)
    num_threads = count()
    worker = pool.take_worker() if num_threads > 1 else None
    if worker is None:
        yield from source
        return

    prefetcher = _Prefetcher(pool, source, depth, num_threads)
    try:
        worker.put(partial(contextvars.copy_context().run, prefetcher.produce))
        while pool is _pool:
            item, error = prefetcher.ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            if pace is None or prefetcher.ready.empty():
                prefetcher.permit()
                yield item
            else:
                pace.hold(prefetcher)
                yield item
                pace.release()
        raise SparseloomError("This process was forked while its input was being read. Open the input again.")
    finally:
        prefetcher.closed.set()
        prefetcher.permit()
        if pool is _pool and not sys.is_finalizing():  # Otherwise the worker no longer runs.
            with prefetcher.busy:
                pass


def while_wanted(parts: Iterable[Item]) -> Iterator[Item]:
    """Yield the parts of a large item of `prefetch`, whose thread gives up between them once it has been closed."""
    for part in parts:
        if _this_thread.closed and _this_thread.closed.is_set():
            raise CancelledError
        yield part
