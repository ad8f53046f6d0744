"""What the same-bits promise holds equal besides rows and settings: package versions and the processor type."""

import platform
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sparseloom.version import __version__

_PACKAGES = ("numpy", "numba", "pyarrow", "torch")


def describe() -> dict[str, str]:
    """The versions of the packages that this process has loaded, and its processor."""
    loaded = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    return {"sparseloom": __version__, **loaded, "processor": _processor()}


def changes(before: Mapping[str, str]) -> list[str]:
    """How this process differs from an earlier description."""
    now = describe()
    return [f"{name} {before[name]} is now {now[name]}" for name in now if before.get(name, now[name]) != now[name]]


@cache
def _processor() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}".strip()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return " / ".join([platform.machine(), *(facts[key] for key in keys if key in facts)])
