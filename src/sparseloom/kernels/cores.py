"""How many cores this process can keep busy."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def available() -> int:
    """Return the number of cores that the process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


@cache
def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the tightest quota, in cores, of this process's control groups and those above them; or infinity.

    The standard library ignores quotas, and joblib reads only the top group's, which misses systemd's and YARN's.
    """
    try:
        lines = membership.read_text(errors="replace").splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        hierarchy = mount / "cpu" if controllers else mount
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            quota = min(quota, _group_quota(hierarchy / level))
    return quota


def _group_quota(group: Path) -> float:
    """Read a quota and its period as cgroup v2 or v1 states them. They write "max" and -1 for no quota."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf
