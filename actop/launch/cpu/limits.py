"""How many threads actop may use: the least of all that the user and the system have said."""

import functools
import itertools
import math
import numbers
import os
import sys
import threading
from pathlib import Path

from numba.core import config

from actop.launch.cpu.driver import gate

_FORKED_WITHOUT_EXEC = 0x40
_FLAGS_FIELD = 6  # in /proc/self/stat, counted from after the command's name
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def _was_forked() -> bool:
    """Tells whether this process began as a fork, perhaps before actop was imported."""
    try:
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return False


def is_bound() -> bool:
    """Tells whether OpenMP pins the calling thread to one core, while its workers run elsewhere."""
    return any(name in os.environ for name in _BINDING)


def cgroup_quota(
    groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> float:
    """Gives the CPU quota, in processors, of this process's cgroup and those above it."""
    quota = math.inf
    try:
        memberships = [line.split(":", 2) for line in groups.read_text().splitlines()]
    except OSError:
        return quota
    for _, controllers, path in memberships:
        if not controllers:
            folders, names = [mount], ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1, whose folder may list them in any order
            folders = [folder for folder in mount.glob("*") if "cpu" in folder.name.split(",")]
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder, group in itertools.product(folders, (own, *own.parents)):
            try:
                texts = ((folder / group / name).read_text() for name in names)
                allowed, period = map(int, " ".join(texts).split())
            except (OSError, ValueError):  # no such file, or "max"
                continue
            if allowed > 0:
                quota = min(quota, allowed / period)
    return quota


@functools.cache
def _fixed_limits() -> dict[str, int]:
    limits = {"numba's pool (NUMBA_NUM_THREADS)": config.NUMBA_NUM_THREADS}
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits["OMP_NUM_THREADS"] = int(outermost)
    if (quota := cgroup_quota()) < math.inf:
        limits["the cgroup's quota"] = max(1, int(quota))
    return limits


class _ThisThread(threading.local):
    limit = sys.maxsize


class Limits:
    def __init__(self) -> None:
        self.chosen: dict[str, int] = {}  # for the whole process
        self.this_thread = _ThisThread()
        self._own_limit = functools.partial(getattr, self.this_thread, "limit")
        self.is_forked = _was_forked()

    def note_fork(self) -> None:
        self.is_forked = True

    def choose(self, reason: str, threads: int) -> None:
        self.chosen[reason] = threads
        self.refresh()

    def choose_for_this_thread(self, threads: int) -> None:
        self.this_thread.limit, gate.own_limit = threads, self._own_limit

    def all(self) -> dict[str, int]:
        """Gives the limits on the whole process, by their reasons."""
        limits = {**_fixed_limits(), **self.chosen.copy()}
        if hasattr(os, "sched_getaffinity") and (self.is_forked or not is_bound()):
            limits["CPU affinity"] = len(os.sched_getaffinity(0))
        # This is how a DataLoader says that its workers share the cores.
        if self.is_forked and (
            of_torch := getattr(sys.modules.get("torch"), "get_num_threads", None)
        ):
            limits["torch.set_num_threads"] = of_torch()
        return limits

    def refresh(self) -> int:
        gate.limit = threads = min(self.all().values())
        return threads


limits = Limits()
gate.refresh = limits.refresh
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limits.note_fork)


def set_num_threads(threads: int) -> None:
    """Sets an upper limit on CPU threads. Each call uses as many within it as pay off."""
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral):
        raise TypeError(f"threads must be an integer, not {type(threads).__name__}")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    limits.choose("actop.set_num_threads", int(threads))


def get_num_threads() -> int:
    """The most CPU threads that a call may use. numba's and torch's own limits may lower it."""
    return min(limits.refresh(), limits.this_thread.limit)
