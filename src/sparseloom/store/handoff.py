"""Work that runs on another thread, where Ctrl-C can't reach it.

Python raises KeyboardInterrupt only in the main thread, between any two calls. Work on another thread therefore either
never begins or runs to its end. A local store and a client of shards both keep their changes whole in this way.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from sparseloom import notices

Result = TypeVar("Result")

_SECONDS_BEFORE_A_NOTE = 1.0


class Handoff(Generic[Result]):
    """One piece of work, which a helper thread runs while the caller waits for it.

        handoff = Handoff(work)
        result = handoff.submit_and_wait(lambda: queue_of_helper.put(handoff))  # The helper calls handoff.run().

    It uses only locks and queues that are written in C. An interrupt can leave an Event or a Future locked for good.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self.interrupted = False
        """Whether the caller has had Ctrl-C. Work that hasn't begun by then never does."""
        # Lists that are emptied, since the helper may outlive the call by a moment and must keep nothing alive.
        self._work = [work]
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._context = contextvars.copy_context()
        self._running = threading.Lock()
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        """Do the work, in the caller's context. This is for the helper thread."""
        with self._running:
            try:
                if not self.interrupted:
                    self._results.append(self._context.run(self._work.pop()))
            except BaseException as error:
                self._errors.append(error)
        self._finished.put(None)

    def submit_and_wait(self, submit: Callable[[], object], *, finish: bool = True) -> Result:
        """Return the work's result, or raise its error.

        Args:
            submit: Has a helper thread call `run`. It is called here so that no interrupt can come before the waiting.
            finish: Whether Ctrl-C waits for work that has begun. A second Ctrl-C stops the waiting, and the work then
                goes on behind the caller.
        """
        try:
            submit()
            self._finished.get()
        except BaseException:
            self.interrupted = True
            if finish:
                self._wait_while_running()
            raise
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _wait_while_running(self) -> None:
        if not self._running.acquire(timeout=_SECONDS_BEFORE_A_NOTE):
            notices.note("Waiting for the store to finish. Press Ctrl-C again to stop waiting.")
            self._running.acquire()
        self._running.release()
