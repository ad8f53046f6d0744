"""A lock that any number of readers hold at once, or one writer."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _State:
    def __init__(self) -> None:
        self.turn = threading.Lock()
        """A writer holds this from when it begins to wait, so that a stream of readers can't keep it out."""
        self.changed = threading.Condition()
        self.readers: set[object] = set()


class SharedLock:
    """It can't be nested. A forked process starts with it free."""

    def __init__(self) -> None:
        self._by_process: dict[int, _State] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        state = self._state()
        reader = object()
        try:
            with state.turn, state.changed:
                state.readers.add(reader)
            yield
        finally:
            with state.changed:
                state.readers.discard(reader)
                state.changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        state = self._state()
        with state.turn:
            with state.changed:
                state.changed.wait_for(lambda: not state.readers)
            yield

    def _state(self) -> _State:
        return self._by_process.get(os.getpid()) or self._by_process.setdefault(os.getpid(), _State())
