"""What the system says about memory and cores: how much this process uses, and how much it may."""

import contextlib
import functools
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_USABLE = 0.9  # The rest is for the system, and for what a worker takes between two checks.
_LEAST_SHARE = 512 << 20  # Python and NumPy need a part of this before there is any tensor.


def resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # The peak is all that is known here.
    return int(os.pread(_statm(os.getpid()), 128, 0).split()[1]) * mmap.PAGESIZE


@functools.cache
def _statm(pid: int) -> int:
    """It stays open, because opening it costs several times as much as reading it."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_shared_bytes() -> int:
    """The part of `resident_bytes` that is shared memory."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().partition(b"RssShmem:")[2].split()[0]) << 10
    return 0


def share_of_memory(workers_on_host: int, workers_in_cgroup: int) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    cgroup, _ = min(_cgroup_limits(), default=(machine, 0))
    share = min(machine // workers_on_host, cgroup // workers_in_cgroup)
    return int(_USABLE * min(max(share, _LEAST_SHARE), machine, cgroup))


def cgroup_name() -> str:
    """The same for all processes that share this one's tightest memory limit."""
    return f"{min(_cgroup_limits(), default=(0, 0))[1]:x}_"


def usable_cores() -> int:
    """Those that this process may run on, or fewer under a quota of processor time."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group, old in _cgroups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if old else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The memory limit and the inode of each cgroup that has one."""
    for group, old in _cgroups("memory"):
        for name in ("memory.limit_in_bytes",) if old else ("memory.max", "memory.high"):
            with contextlib.suppress(OSError, ValueError):
                yield int((group / name).read_text()), group.stat().st_ino


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each cgroup around this process, and whether it is of the first version of cgroups."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # A container sees its own cgroup as the root, whatever the path says.
            for each in (own, *own.parents):
                yield Path("/sys/fs/cgroup", controllers, each), bool(controllers)
