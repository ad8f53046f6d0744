"""What the command does because the process is its own, and a library mustn't: signals, and a quick start and end."""

import atexit
import gc
import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any

from sparseloom.repro.frameworks import when_loaded


def take_over() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    atexit.register(gc.freeze)  # Or Python spends a fifth of a second collecting what the imports made.
    when_loaded("pyarrow", "no pandas", _without_pandas)


def _stop(number: int, frame: FrameType | None) -> None:
    # An exception in the middle of importing a compiled package may be swallowed, or may crash it.
    if any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame)):
        os._exit(128 + number)
    sys.exit(128 + number)


def _without_pandas(pyarrow: Any) -> None:
    """Arrow imports pandas, if it is installed, only to ask whether a value is a Series. It looks for it once."""
    if "pandas" not in sys.modules:
        sys.meta_path.insert(0, hidden := _NoPandas())
        try:
            pyarrow.array([])
        finally:
            sys.meta_path.remove(hidden)
        # A model of the user's may import it after all. A conversion makes Arrow look again.
        when_loaded("pandas", "for Arrow", lambda _: pyarrow.array([]).to_pandas())


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)
