"""Moves launches on NumPy arrays to torch's pool or numba's, while its threads are the busy ones.

After a `prange` loop or one of torch's operations, OpenMP's threads go on spinning, and do not
yield their cores. Launches then do best to use those threads. Beside any other busy threads, such
as OpenBLAS's, they would be the ones in the way. Who is busy shows in the threads' CPU clocks.
"""

import ctypes
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from actop.launch import interrupts
from actop.launch.cpu import pools, tuning, workers
from actop.launch.cpu.clock import NEVER
from actop.launch.cpu.driver import gate
from actop.launch.cpu.limits import limits
from actop.launch.cpu.team import OWN_POOL

_INTERVAL = 0.02  # seconds between looks: several ticks of the clocks of running threads
_SPIN = 0.03  # seconds until a borrowed pool is surely asleep
_RETRY = 0.5  # seconds between probes of a pool, until its threads have all answered
_BUSY = 0.25  # the share of the other cores that makes threads busy


class _Reading(NamedTuple):
    wall: float
    process: float
    threads: dict[int, float]  # by clock


def _own_clock() -> int:
    return time.pthread_getcpuclockid(threading.get_ident())


class _Chooser:
    def __init__(self) -> None:
        self._clocks: dict[int, set[int]] = defaultdict(set)  # of each pool's threads
        self._last: _Reading | None = None
        self._probe_at = 0.0
        self._lock = threading.Lock()

    def look(self) -> bool:
        """Reconsiders the pool once `gate.choose_at` has passed, and tells whether it could."""
        self._wait(_INTERVAL)
        threads = min(gate.limit, limits.of_this_thread(), pools.numbas_limit())
        if not pools.find() or threads < 2 or not self._lock.acquire(blocking=False):
            return False
        try:
            last, self._last = self._last, self._read()
            if last is not None:
                self._decide(last, self._last, threads)
        finally:
            self._lock.release()
        return True

    def _wait(self, seconds: float) -> None:
        gate.choose_at = time.perf_counter_ns() + round(seconds * 1e9)

    def _read(self) -> _Reading:
        threads, own = {}, map(time.pthread_getcpuclockid, workers.idents)
        for clock in {_own_clock(), *own}.union(*self._clocks.values()):
            try:
                threads[clock] = time.clock_gettime(clock)
            except OSError:  # the thread has ended
                for clocks in self._clocks.values():
                    clocks.discard(clock)
        return _Reading(time.perf_counter(), time.process_time(), threads)

    def _decide(self, before: _Reading, after: _Reading, threads: int) -> None:
        known = before.threads.keys() & after.threads.keys()
        used = {clock: after.threads[clock] - before.threads[clock] for clock in known}
        enough = _BUSY * (threads - 1) * (after.wall - before.wall)
        are_others_busy = after.process - before.process - sum(used.values()) > enough
        busy = (p for p, own in self._clocks.items() if sum(used[c] for c in known & own) > enough)
        pool = OWN_POOL if are_others_busy else next(busy, OWN_POOL)
        has_probed = are_others_busy and after.wall > self._probe_at and self._meet(threads)
        if has_probed or pool != gate.chosen_pool:
            gate.chosen_pool, self._last = pool, None
            self._wait(_SPIN)

    def _meet(self, most: int) -> bool:
        """Probes each pool that has threads still unknown, and tells whether there was one."""
        self._probe_at = time.perf_counter() + _RETRY
        sizes = {pool: pools.size(pool) for pool in pools.find()}
        unmet = [pool for pool, size in sizes.items() if len(self._clocks[pool]) + 1 < size <= most]
        for pool in unmet:
            self._clocks[pool] |= _probe(pool, sizes[pool])
        return bool(unmet)


def _probe(pool: int, threads: int) -> set[int]:
    """Learns the clocks of a pool's threads, by running on each."""
    clocks = set()

    def note(*_: int) -> None:
        if threading.get_ident() not in workers.idents:  # which stand in after a stall
            clocks.add(_own_clock())
        time.sleep(0.001)  # so that the next task goes to another thread

    callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(note)
    function = ctypes.cast(callback, ctypes.c_void_p).value or 0
    with interrupts.postponed():  # a callback would swallow it
        tuning.forced(function, threads, threads, pool)(b"", threads)
    return clocks - {_own_clock()}


def watch() -> None:
    """Starts choosing pools, unless threads have no CPU clocks, as on macOS and Windows."""
    gate.choose_pool = _Chooser().look
    if not hasattr(time, "pthread_getcpuclockid"):
        gate.choose_at = NEVER
