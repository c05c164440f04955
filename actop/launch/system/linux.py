"""Linux, which answers in /proc and /sys."""

import ctypes
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from actop.launch.system.posix import System

_FORKED_WITHOUT_EXEC = 0x40
_SOFT_PAUSE = 1  # which keeps OpenMP's settings
_FLAGS_FIELD = 6  # in /proc/self/stat, counted from after the command's name


class Linux(System):
    def last_cache_bytes(self) -> int | None:
        try:
            paths = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
            return max(int(path.read_text().strip().removesuffix("K")) * 1024 for path in paths)
        except (OSError, ValueError):
            return None

    def core_limits(self) -> dict[str, int]:
        quota = cgroup_quota()
        return {"the cgroup's quota": max(1, int(quota))} if quota < math.inf else {}

    def affinity(self, thread: int = 0) -> int:
        return len(os.sched_getaffinity(thread))

    @contextmanager
    def running_on(self, cores: set[int]) -> Iterator[None]:
        with ExitStack() as undo:
            if cores:
                undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, cores)
            yield

    def openmp_cores(self, library: ctypes.CDLL) -> set[int]:
        is_bound = hasattr(library, "omp_get_num_places") and library.omp_get_proc_bind()
        cores: set[int] = set()
        for place in range(library.omp_get_num_places() if is_bound else 0):
            own = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, own)
            cores.update(own)
        return cores

    def end_openmp_team(self, library: ctypes.CDLL) -> None:
        """GNU's OpenMP would wait in the child for the team's threads. It makes a new one."""
        if pause := getattr(library, "omp_pause_resource_all", None):  # TBB has no need of it
            pause(_SOFT_PAUSE)

    def was_forked(self) -> bool:
        try:
            fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
            return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
        except (OSError, ValueError, IndexError):
            return False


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
