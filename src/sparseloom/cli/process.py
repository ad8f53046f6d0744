"""What the command does because the process is its own, and a library mustn't: signals, and a quick start and end."""

import atexit
import gc
import os
import signal
import sys
import traceback
from types import FrameType

from sparseloom.engines import startup


def take_over() -> None:
    """Set the process up for the command: it exits on a signal, and neither starts nor ends with needless work."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    atexit.register(gc.freeze)  # Or Python spends a fifth of a second collecting what the imports made.
    startup.speed_up_imports()


def _stop(number: int, frame: FrameType | None) -> None:
    exit_code = 128 + number
    if _is_importing(frame):
        # An exception in the middle of importing a compiled package may be swallowed, or may crash it.
        os._exit(exit_code)
    sys.exit(exit_code)


def _is_importing(frame: FrameType | None) -> bool:
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return any(caller.f_code.co_filename.startswith("<frozen importlib") for caller in callers)
