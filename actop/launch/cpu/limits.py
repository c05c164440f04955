"""How many threads actop may use: the least of all that the user and the system have said."""

import functools
import multiprocessing
import numbers
import os
import sys
import threading

from numba.core import config

from actop.launch.cpu import pools, workers
from actop.launch.cpu.driver import gate
from actop.launch.system import system


def is_bound() -> bool:
    """Tells whether OpenMP pins the calling thread to one core, while its workers run elsewhere."""
    if binding := os.environ.get("OMP_PROC_BIND"):
        return binding.strip().lower() != "false"
    return "OMP_PLACES" in os.environ or "GOMP_CPU_AFFINITY" in os.environ


@functools.cache
def _fixed_limits() -> dict[str, int]:
    limits = {"the cores": workers.MOST_THREADS}
    # numba's default is the affinity at its import, which may have changed since.
    is_default = config.NUMBA_NUM_THREADS == config.NUMBA_DEFAULT_NUM_THREADS
    if "NUMBA_NUM_THREADS" in os.environ or not is_default:
        limits["NUMBA_NUM_THREADS"] = config.NUMBA_NUM_THREADS
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits["OMP_NUM_THREADS"] = int(outermost)
    return limits | system.core_limits()


def _cores(thread: int = 0) -> int:
    """Counts a thread's cores by its affinity, or those of OpenMP's team if that has pinned it."""
    of_pools = pools.sizes().values() if is_bound() else ()
    return max([system.affinity(thread) or sys.maxsize, *of_pools])


class _ThisThread(threading.local):
    limit = sys.maxsize


class Limits:
    def __init__(self) -> None:
        self.chosen: dict[str, int] = {}  # for the whole process
        self.this_thread = _ThisThread()
        self._has_pinned_thread = False  # and only then does each launch ask for its affinity

    def choose(self, reason: str, threads: int) -> None:
        self.chosen[reason] = threads
        self.refresh()

    def choose_for_this_thread(self, threads: int) -> None:
        self.this_thread.limit, gate.own_limit = threads, self.of_this_thread

    def of_this_thread(self) -> int:
        return min(self.this_thread.limit, _cores() if self._has_pinned_thread else sys.maxsize)

    def all(self) -> dict[str, int]:
        """Gives the limits on the whole process, by their reasons."""
        limits = {**_fixed_limits(), **self.chosen.copy(), "CPU affinity": _cores(os.getpid())}
        # This is how a DataLoader says that its workers share the cores.
        of_torch = getattr(sys.modules.get("torch"), "get_num_threads", None)
        if of_torch and (pools.is_forked or multiprocessing.parent_process()):
            limits["torch.set_num_threads"] = of_torch()
        return limits

    def refresh(self) -> int:
        gate.limit = threads = min(self.all().values())
        if _cores() < threads:
            self._has_pinned_thread, gate.own_limit = True, self.of_this_thread
        return threads


limits = Limits()
gate.refresh = limits.refresh


def set_num_threads(threads: int) -> None:
    """Sets an upper limit on CPU threads. Each call uses as many within it as pay off."""
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral):
        raise TypeError(f"threads must be an integer, not {type(threads).__name__}")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    limits.choose("actop.set_num_threads", int(threads))


def get_num_threads() -> int:
    """The most CPU threads that a call may use. numba's and torch's own limits may lower it."""
    return min(limits.refresh(), limits.of_this_thread())
