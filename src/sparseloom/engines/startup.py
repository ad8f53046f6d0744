"""A quick start for a process that is Sparseloom's own: the command, a worker or a shard."""

import gc
import sys
from typing import Any

from sparseloom.repro.frameworks import when_loaded

_LARGE_IMPORTS = (
    "numba",
    "torch",
    "sparseloom.config.command",
    "sparseloom.api",
    "sparseloom.training.setup",
    "sparseloom.engines.worker",
)


def speed_up_imports() -> None:
    """Make the large packages cheaper to import. It changes the whole process, so the library never calls it."""
    when_loaded("pyarrow", "no pandas", _without_pandas)
    for module in _LARGE_IMPORTS:  # What they make stays for good, so the collector needn't ever walk it.
        when_loaded(module, "freeze", lambda _: gc.freeze())


def _without_pandas(pyarrow: Any) -> None:
    """Have Arrow believe that pandas isn't installed.

    Arrow would import it only to ask whether a value is a Series, and it looks for it just once.
    """
    if "pandas" in sys.modules:
        return
    finder = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)
    # A model of the user's may import it after all. A conversion makes Arrow look again.
    when_loaded("pandas", "for Arrow", lambda _: pyarrow.array([]).to_pandas())


class _NoPandas:
    """An import finder that fails for pandas, and leaves all else to the next finder."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)
