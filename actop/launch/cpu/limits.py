"""How many threads actop may use: the least of all that the user and the system have said."""

import functools
import multiprocessing
import numbers
import os
import sys
import threading
import time

from numba.core import config

from actop.launch.cpu import pools, workers
from actop.launch.cpu.driver import RECHECK, gate
from actop.launch.system import system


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
    """Counts the cores that a thread's launches may use."""
    return len(workers.cores) or system.affinity(thread) or sys.maxsize


class _ThisThread(threading.local):
    limit = cores = sys.maxsize
    recheck_at = 0


class Limits:
    def __init__(self) -> None:
        self.chosen: dict[str, int] = {}  # for the whole process
        self.this_thread = _ThisThread()

    def choose(self, reason: str, threads: int) -> None:
        self.chosen[reason] = threads
        self.refresh()

    def choose_for_this_thread(self, threads: int) -> None:
        self.this_thread.limit, gate.own_limit = threads, self.of_this_thread

    def of_this_thread(self) -> int:
        own = self.this_thread
        if (now := time.perf_counter_ns()) > own.recheck_at:
            own.cores, own.recheck_at = _cores(), now + RECHECK
        return min(own.limit, own.cores)

    def all(self) -> dict[str, int]:
        """Gives the limits on the whole process, by their reasons."""
        limits = {**_fixed_limits(), **self.chosen.copy(), "CPU affinity": _cores(os.getpid())}
        # This is how a DataLoader says that its workers share the cores.
        is_child = pools.is_forked or multiprocessing.parent_process()
        if is_child and (torch := pools.torchs_extension()):
            limits["torch.set_num_threads"] = torch.get_num_threads()
        return limits

    def refresh(self) -> int:
        workers.cores, self.this_thread.recheck_at = pools.bound_cores(), 0
        gate.limit = threads = min(self.all().values())
        if threading.active_count() > 1:  # each of which has an affinity of its own
            gate.own_limit = self.of_this_thread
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
