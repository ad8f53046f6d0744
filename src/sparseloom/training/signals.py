"""Ctrl-C and SIGTERM, put off until the step in hand is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from sparseloom.errors import ShardError


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Put off Ctrl-C and SIGTERM, and yield the list of those received so far.

    After the block, Ctrl-C raises KeyboardInterrupt and SIGTERM SystemExit. A second Ctrl-C doesn't wait.
    """
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier_handlers[number] = signal.signal(number, handle)
    try:
        yield received
    except ShardError:  # The signal may have reached the shards too, and it still means stop, not recover.
        if not received:
            raise
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    if not received:
        return
    if received[0] == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + received[0])  # What a shell reports for a process that the signal has killed.
