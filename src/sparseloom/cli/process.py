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
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    atexit.register(gc.freeze)  # Or Python spends a fifth of a second collecting what the imports made.
    startup.speed_up_imports()


def _stop(number: int, frame: FrameType | None) -> None:
    # An exception in the middle of importing a compiled package may be swallowed, or may crash it.
    if any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame)):
        os._exit(128 + number)
    sys.exit(128 + number)
