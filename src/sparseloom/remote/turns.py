"""How one client's threads take turns with its shards, and how a change is kept whole through Ctrl-C."""

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from sparseloom.remote import forks

Result = TypeVar("Result")


class _Errand:
    """Work that the main thread has handed over.

    It uses only locks and queues that are written in C. Those written in Python can be interrupted half-way.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work
        self.context = contextvars.copy_context()
        self.interrupted = False
        self.running = threading.Lock()
        self.outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        _errand_in_hand.errand = self
        with self.running:
            try:
                self.outcome.put((None if self.interrupted else self.context.run(self.work), None))
            except BaseException as error:
                self.outcome.put((None, error))
        del _errand_in_hand.errand


_errand_in_hand = threading.local()


def interruption() -> Callable[[], bool]:
    """Return a test, for any thread, of whether Ctrl-C has come since this thread's present work was asked for."""
    errand = getattr(_errand_in_hand, "errand", None)
    return lambda: errand is not None and errand.interrupted


class Turns:
    """Reads run together and a change runs alone, so no thread sees a change that only some shards have had.

    Python raises KeyboardInterrupt only in the main thread, so that thread's work is done by a stand-in.
    """

    def __init__(self) -> None:
        self._entry = threading.RLock()
        self._readers = 0
        self._reader_left = threading.Condition()
        self._errands: queue.SimpleQueue[_Errand | None] = queue.SimpleQueue()
        threading.Thread(target=_run_errands, args=(self._errands,), name="sparseloom-stand-in", daemon=True).start()
        weakref.finalize(self, self._errands.put, None).atexit = False

    def read(self, work: Callable[[], Result]) -> Result:
        """Run work that changes nothing. Ctrl-C doesn't wait for it."""
        return self._out_of_reach(partial(self._together, work), finish=False)

    def change(self, work: Callable[[], Result]) -> Result:
        """Run work that may make further reads and changes. Once it has begun, Ctrl-C waits for it to end."""
        return self._out_of_reach(partial(self._alone, work), finish=True)

    def change_later(self, work: Callable[[], object]) -> None:
        """Run work after all that is in hand, without waiting for it."""
        self._errands.put(_Errand(partial(self._alone, work)))

    def _together(self, work: Callable[[], Result]) -> Result:
        with self._entry, self._reader_left:
            self._readers += 1
        try:
            return work()
        finally:
            with self._reader_left:
                self._readers -= 1
                self._reader_left.notify_all()

    def _alone(self, work: Callable[[], Result]) -> Result:
        with self._entry:
            with self._reader_left:
                self._reader_left.wait_for(lambda: self._readers == 0)
            return work()

    def _out_of_reach(self, work: Callable[[], Result], *, finish: bool) -> Result:
        forks.check()
        if threading.current_thread() is not threading.main_thread():
            return work()
        errand = _Errand(work)
        try:
            self._errands.put(errand)
            result, error = errand.outcome.get()
        except BaseException:
            errand.interrupted = True
            if finish:
                with errand.running:
                    pass
            raise
        if error is not None:
            raise error
        return cast(Result, result)


def _run_errands(errands: queue.SimpleQueue[_Errand | None]) -> None:
    while errand := errands.get():
        errand.run()
        del errand  # It refers to the client, whose end is what ends this thread.
