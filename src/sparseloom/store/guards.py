"""What keeps a change whole against other threads, a fork and Ctrl-C.

Python raises KeyboardInterrupt in the main thread, between any two calls. So most changes run `uninterrupted`, on
another thread. A push is too frequent to pay for that. It first does all that may fail, and then runs to `completion`.
"""

import _thread
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from itertools import starmap
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from sparseloom.kernels import parallel
from sparseloom.store.handoff import Handoff

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SECONDS_FOR_A_LOCK = 0.05

_locks: set["weakref.ref[Lock]"] = set()


class _Local(threading.local):
    is_helper = False
    held_for_fork: tuple["Lock", ...] = ()


_local = _Local()


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a fork waits for, so that the child finds it free and what it guards whole.

    A copy of it is a new lock.
    """

    def __init__(self) -> None:
        _locks.add(weakref.ref(self, _locks.discard))

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


class _HasLock(Protocol):
    @property
    def lock(self) -> Lock: ...


Owner = TypeVar("Owner", bound=_HasLock)


def locked(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Have a method hold its object's `lock`."""

    @functools.wraps(method)
    def with_lock(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self.lock:
            return method(self, *args, **kwargs)

    return with_lock


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have a function run on a helper thread, so that Ctrl-C takes effect before it begins or after it ends.

    A second Ctrl-C stops the waiting, and the function goes on behind the caller.
    """

    @functools.wraps(function)
    def on_helper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A signal handler may have been called in the middle of a push. A helper would wait for that push for ever.
        if _local.is_helper or _holds_a_lock():
            return function(*args, **kwargs)
        return _run_on_helper(functools.partial(function, *args, **kwargs))

    return on_helper


def _run_on_helper(work: Callable[[], Result]) -> Result:
    handoff = Handoff(work)
    num_threads = parallel.count()

    def run() -> None:
        _local.is_helper = True
        with parallel.limit(num_threads):
            handoff.run()

    return handoff.submit_and_wait(lambda: _thread.start_new_thread(run, ()))


def completion(change: Callable[[], None]) -> None:
    """Make a change that does no harm when it is repeated. If it is interrupted, finish it and then raise."""
    try:
        change()
    except BaseException:
        while True:
            try:
                change()
            except KeyboardInterrupt:
                continue
            break
        raise


class KernelCall:
    """A call of `parallel.parallel_for` that takes effect once, however often it is run."""

    def __init__(self, kernel: Callable[..., None], num_threads: int, num_tasks: int, *arguments: Any) -> None:
        self._kernel = kernel
        self._arguments = (num_threads, num_tasks, *arguments)
        self._returned: list[None] = []

    def run(self) -> None:
        if not self._returned:
            parallel.parallel_for(self._launch, *self._arguments)

    def _launch(self, *arguments: Any) -> None:
        # `extend` calls the kernel and records its return with no Python code between, where an interrupt could come.
        self._returned.extend(starmap(self._kernel, [arguments]))


def _live_locks() -> list[Lock]:
    locks = [reference() for reference in _locks.copy()]
    return [lock for lock in locks if lock is not None]


def _holds_a_lock() -> bool:
    return any(map(Lock._is_owned, _live_locks()))  # type: ignore[attr-defined]


def _hold_all_locks() -> None:
    """Take every lock. A thread that has one may need another before it lets go, so give all back if one is busy."""
    while not _try_to_hold_all_locks():
        _release_all_locks()
        time.sleep(_SECONDS_FOR_A_LOCK / 10)


def _try_to_hold_all_locks() -> bool:
    for lock in _live_locks():
        if not lock.acquire(timeout=_SECONDS_FOR_A_LOCK):
            return False
        _local.held_for_fork += (lock,)
    return True


def _release_all_locks() -> None:
    held = _local.held_for_fork
    _local.held_for_fork = ()
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    # Python runs later handlers first, so this one comes before those for the locks that a push may yet need.
    os.register_at_fork(before=_hold_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks)
