"""What the same-bits promise holds equal besides the data and the settings: package versions and the processor."""

import hashlib
import platform
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sparseloom.kernels import jit
from sparseloom.version import __version__

_PACKAGES = ("numpy", "numba", "pyarrow", "torch")
_CPUINFO_KEYS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")  # x86's, then Arm's.


def describe() -> dict[str, str]:
    """Return the versions of the packages that this process has loaded, its processor, and what code it runs on it."""
    description = {"sparseloom": __version__}
    for name in _PACKAGES:
        if name in sys.modules:
            description[name] = str(sys.modules[name].__version__)
    description["processor"] = _processor()
    description["numba target"] = _numba_target()
    if "torch" in description:  # ATEN_CPU_CAPABILITY chooses among PyTorch's kernels, whose bits differ.
        description["torch target"] = sys.modules["torch"].backends.cpu.get_cpu_capability()
    return description


def changes(before: Mapping[str, str]) -> list[str]:
    """Return how this process differs from an earlier description, in phrases such as "numpy 2.0.1 is now 2.1.0"."""
    return [
        f"{name} {before[name]} is now {value}"
        for name, value in describe().items()
        if name in before and before[name] != value
    ]


def _numba_target() -> str:
    """Name the target with a digest of its features, of which there are over a hundred."""
    name, features = jit.target()
    if not features:
        return name
    digest = hashlib.sha256(features.encode()).hexdigest()
    return f"{name} with features {digest[:8]}"


@cache
def _processor() -> str:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}".strip()

    cpuinfo = {}
    for line in first_core.splitlines():
        key, _, value = line.partition(":")
        cpuinfo[key.strip()] = value.strip()
    details = [cpuinfo[key] for key in _CPUINFO_KEYS if key in cpuinfo]
    return " / ".join([platform.machine(), *details])
