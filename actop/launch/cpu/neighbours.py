"""Moves launches on NumPy arrays to numba's pool while its threads are the busy ones.

After a `prange` loop or one of torch's operations, OpenMP's threads go on spinning, and do not
yield their cores. Launches then do best to use those threads. Beside any other busy threads, such
as OpenBLAS's, they would be the ones in the way. Who is busy shows in the threads' CPU clocks.
"""

import ctypes
import threading
import time
from typing import NamedTuple

from actop.launch import interrupts
from actop.launch.cpu import pools, tuning, workers
from actop.launch.cpu.clock import NEVER
from actop.launch.cpu.driver import gate
from actop.launch.cpu.limits import is_bound, limits
from actop.launch.cpu.team import NUMBAS_POOL, OWN_POOL

_INTERVAL = 0.02  # seconds between looks: several ticks of the clocks of running threads
_SPIN = 0.03  # seconds until numba's pool is surely asleep
_RETRY = 0.5  # seconds between probes of numba's pool, until its threads have all answered
_BUSY = 0.25  # the share of the other cores that makes threads busy


class _Reading(NamedTuple):
    wall: float
    process: float
    threads: dict[int, float]  # by clock


def _own_clock() -> int:
    return time.pthread_getcpuclockid(threading.get_ident())


class _Chooser:
    def __init__(self) -> None:
        self._numbas: set[int] = set()  # the clocks of its threads
        self._last: _Reading | None = None
        self._probe_at = 0.0
        self._lock = threading.Lock()

    def look(self) -> bool:
        """Reconsiders the pool once `gate.choose_at` has passed, and tells whether it could."""
        self._wait(_INTERVAL)
        if not pools.is_shared() or self._threads() < 2 or not self._lock.acquire(blocking=False):
            return False
        try:
            last, self._last = self._last, self._read()
            if last is not None:
                self._decide(last, self._last)
        finally:
            self._lock.release()
        return True

    def _threads(self) -> int:
        return min(gate.limit, limits.this_thread.limit, pools.numbas_limit())

    def _wait(self, seconds: float) -> None:
        gate.choose_at = time.perf_counter_ns() + round(seconds * 1e9)

    def _read(self) -> _Reading:
        threads = {}
        for clock in (
            _own_clock(),
            *map(time.pthread_getcpuclockid, workers.idents),
            *self._numbas,
        ):
            try:
                threads[clock] = time.clock_gettime(clock)
            except OSError:  # the thread has ended
                self._numbas.discard(clock)
        return _Reading(time.perf_counter(), time.process_time(), threads)

    def _decide(self, before: _Reading, after: _Reading) -> None:
        known = before.threads.keys() & after.threads.keys()
        used = {clock: after.threads[clock] - before.threads[clock] for clock in known}
        enough = _BUSY * (self._threads() - 1) * (after.wall - before.wall)
        are_others_busy = after.process - before.process - sum(used.values()) > enough
        is_numbas_busy = sum(used[clock] for clock in known & self._numbas) > enough
        may_be_numbas = are_others_busy and len(self._numbas) < self._threads() - 1
        pool = NUMBAS_POOL if is_numbas_busy and not are_others_busy else OWN_POOL
        if may_be_numbas and after.wall > self._probe_at:
            self._probe_at = after.wall + _RETRY
            self._probe()
        elif pool == gate.chosen_pool:
            return
        gate.chosen_pool, self._last = pool, None
        self._wait(_SPIN)

    def _probe(self) -> None:
        """Learns the clocks of numba's threads, by running on each."""
        clocks, threads = set(), self._threads()

        def note(*_: int) -> None:
            if threading.get_ident() not in workers.idents:  # which stand in after a stall
                clocks.add(_own_clock())
            time.sleep(0.001)  # so that the next task goes to another thread

        callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(note)
        function = ctypes.cast(callback, ctypes.c_void_p).value or 0
        with interrupts.postponed():  # a callback would swallow it
            tuning.forced(function, threads, threads, NUMBAS_POOL)(b"", threads)
        self._numbas |= clocks - {_own_clock()}


def watch() -> None:
    """Starts choosing pools, unless threads have no CPU clocks, as on macOS and Windows."""
    gate.choose_pool = _Chooser().look
    if is_bound():  # actop's own threads would inherit the caller's one core
        gate.chosen_pool, gate.choose_at = NUMBAS_POOL, NEVER
    elif not hasattr(time, "pthread_getcpuclockid"):
        gate.choose_at = NEVER
