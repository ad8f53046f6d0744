"""What the same-bits promise holds equal besides rows and settings: package versions and the processor type."""

import hashlib
import platform
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sparseloom.kernels import jit
from sparseloom.version import __version__

_PACKAGES = ("numpy", "numba", "pyarrow", "torch")


def describe() -> dict[str, str]:
    """Return the versions of the packages that this process has loaded, its processor, and what code it runs on it."""
    loaded = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    description = {"sparseloom": __version__, **loaded, "processor": _processor(), "numba target": _numba_target()}
    if "torch" in loaded:  # ATEN_CPU_CAPABILITY chooses among PyTorch's kernels, whose bits differ.
        description["torch target"] = sys.modules["torch"].backends.cpu.get_cpu_capability()
    return description


def changes(before: Mapping[str, str]) -> list[str]:
    """How this process differs from an earlier description."""
    now = describe()
    return [f"{name} {before[name]} is now {now[name]}" for name in now if before.get(name, now[name]) != now[name]]


def _numba_target() -> str:
    """Name the target with a digest of its features, of which there are over a hundred."""
    name, features = jit.target()
    return f"{name} with features {hashlib.sha256(features.encode()).hexdigest()[:8]}" if features else name


@cache
def _processor() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}".strip()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return " / ".join([platform.machine(), *(facts[key] for key in keys if key in facts)])
