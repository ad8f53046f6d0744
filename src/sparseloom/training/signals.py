"""Ctrl-C and SIGTERM, put off until the step in hand is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from sparseloom.errors import ShardError


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the signals received so far. After the block, Ctrl-C raises KeyboardInterrupt and SIGTERM SystemExit.

    A second Ctrl-C doesn't wait.
    """
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    except ShardError:  # The signal may have reached the shards too, and it still means stop, not recover.
        if not received:
            raise
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
