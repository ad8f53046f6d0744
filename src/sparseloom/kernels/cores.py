"""How many cores this process can keep busy."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def available() -> int:
    """Return the number of cores that the process may run on, or its CPU quota rounded up if that is less."""
    return math.ceil(min(_allowed_cores(), cpu_quota()))


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
        if not controllers:  # Only cgroup v1 names them.
            hierarchy = mount
        elif "cpu" in controllers.split(","):
            hierarchy = mount / "cpu"
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            quota = min(quota, _group_quota(hierarchy / level))
    return quota


def _group_quota(group: Path) -> float:
    """Return one group's quota in cores, or infinity. For no quota, cgroup v2 writes "max" and v1 writes -1."""
    with suppress(OSError, ValueError):
        quota, period = (group / "cpu.max").read_text().split()
        if int(quota) > 0:
            return int(quota) / int(period)
    with suppress(OSError, ValueError):
        quota = (group / "cpu.cfs_quota_us").read_text()
        period = (group / "cpu.cfs_period_us").read_text()
        if int(quota) > 0:
            return int(quota) / int(period)
    return math.inf
