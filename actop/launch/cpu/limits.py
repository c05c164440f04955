"""How many threads actop may use: the least of all that the user and the system have said."""

import functools
import numbers
import os
import sys
import threading

from numba.core import config

from actop.launch.cpu.driver import gate
from actop.launch.system import system

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def is_bound() -> bool:
    """Tells whether OpenMP pins the calling thread to one core, while its workers run elsewhere."""
    return any(name in os.environ for name in _BINDING)


@functools.cache
def _fixed_limits() -> dict[str, int]:
    limits = {"numba's pool (NUMBA_NUM_THREADS)": config.NUMBA_NUM_THREADS}
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits["OMP_NUM_THREADS"] = int(outermost)
    return limits | system.core_limits()


class _ThisThread(threading.local):
    limit = sys.maxsize


class Limits:
    def __init__(self) -> None:
        self.chosen: dict[str, int] = {}  # for the whole process
        self.this_thread = _ThisThread()
        self._own_limit = functools.partial(getattr, self.this_thread, "limit")
        self.is_forked = system.was_forked()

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
        if (self.is_forked or not is_bound()) and (cores := system.affinity()):
            limits["CPU affinity"] = cores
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
