"""Chooses the pool for NumPy arrays, so as not to fight another one in the process.

After its work, a pool's threads spin for a while on the cores that the next pool needs. In a loop
of `gelu(x @ w)`, numba's pool and OpenBLAS's would slow each other severalfold. So launches move to
the pool that is awake, which shows in its threads' CPU clocks. If the busy threads are of no pool
that actop can use, launches move to one that never spins.
"""

import ctypes
import threading
import time
from typing import NamedTuple

import numba

from actop.launch import interrupts
from actop.launch.cpu import pools, tuning
from actop.launch.cpu.driver import NUMBAS_POOL, gate
from actop.launch.cpu.limits import limits
from actop.launch.cpu.team import is_wide_enough

_INTERVAL = 0.02  # seconds between looks: several ticks of the clocks of running threads
_SPIN, _OPENBLAS_SPIN = 0.03, 0.2  # seconds until a pool that was left is surely asleep
_RETRY = 0.5  # seconds between probes of numba's pool, until one of its threads answers
_BUSY = 0.25  # the share of the other cores that makes a pool busy


class _Reading(NamedTuple):
    wall: float
    process: float
    threads: dict[int, float]  # by clock


def _own_clock() -> int:
    return time.pthread_getcpuclockid(threading.get_ident())


class _Chooser:
    def __init__(self) -> None:
        self._pool_of: dict[int, int] = {}  # by a thread's clock
        self._last: _Reading | None = None
        self._knows_current = False  # whether the last probe found no new threads in that pool
        self._retry_at = 0.0
        self._lock = threading.Lock()

    def look(self) -> bool:
        """Reconsiders the pool once `gate.choose_at` has passed, and tells whether it could."""
        self._wait(_INTERVAL)
        if (
            not gate.layer
            or gate.limit < 2
            or self._threads() < 2
            or not self._lock.acquire(blocking=False)
        ):
            return False
        try:
            last, self._last = self._last, self._read()
            if last is not None:
                self._decide(self._busy_pools(last, self._last))
        finally:
            self._lock.release()
        return True

    def _threads(self) -> int:
        return min(gate.limit, limits.this_thread.limit, numba.get_num_threads())

    def _wait(self, seconds: float) -> None:
        gate.choose_at = time.perf_counter_ns() + round(seconds * 1e9)

    def _read(self) -> _Reading:
        threads = {}
        for clock in (_own_clock(), *self._pool_of):
            try:
                threads[clock] = time.clock_gettime(clock)
            except OSError:  # the thread has ended
                del self._pool_of[clock]
        return _Reading(time.perf_counter(), time.process_time(), threads)

    def _busy_pools(self, before: _Reading, after: _Reading) -> set[int | None]:
        """Finds the pools that used a good share of the cores. None stands for other threads."""
        seconds: dict[int | None, float] = {None: after.process - before.process}
        for clock in before.threads.keys() & after.threads.keys():
            used = after.threads[clock] - before.threads[clock]
            seconds[None] -= used
            if (pool := self._pool_of.get(clock)) is not None:
                seconds[pool] = seconds.get(pool, 0) + used
        enough = _BUSY * (self._threads() - 1) * (after.wall - before.wall)
        return {pool for pool, used in seconds.items() if used > enough}

    def _decide(self, busy: set[int | None]) -> None:
        current, blas = gate.chosen_pool, pools.openblas()
        usable = [blas] if blas and is_wide_enough(blas, self._threads()) else []
        if None not in busy:  # beside other busy threads, numba's pool is no refuge
            usable.append(NUMBAS_POOL)
        if None in busy and not self._knows_current and self._probe(current):
            self._last = None  # they may have been its own threads
        elif awake := [pool for pool in usable if pool != current and pool in busy]:
            self._move(current, awake[0])
        elif None in busy and current != NUMBAS_POOL and self._probe_again():
            self._last = None
        elif None in busy:
            self._knows_current = True
            untried = [pool for pool in usable if pool not in (current, *self._pool_of.values())]
            self._move(current, untried[0] if untried else pools.sleeping())
        elif current not in usable:  # OpenBLAS's stays: where products were, more will follow
            self._move(current, NUMBAS_POOL)

    def _move(self, current: int, pool: int) -> None:
        if pool != current:
            gate.chosen_pool, self._last, self._knows_current = pool, None, False
            self._wait(_OPENBLAS_SPIN if current == pools.openblas() else _SPIN)

    def _probe(self, pool: int) -> bool:
        """Learns the clocks of a pool's threads, by running on each. Tells whether any is new."""
        clocks = set()

        def note(*_: int) -> None:
            clocks.add(_own_clock())
            time.sleep(0.001)  # so that the next task goes to another thread

        callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(note)
        function = ctypes.cast(callback, ctypes.c_void_p).value or 0
        with interrupts.postponed():  # a callback would swallow it
            tuning.forced(function, self._threads(), self._threads(), pool)(b"", self._threads())
        new = clocks - {_own_clock(), *self._pool_of}
        self._pool_of.update(dict.fromkeys(new, pool))
        return bool(new)

    def _probe_again(self) -> bool:
        """Probes numba's pool again, since on a loaded machine TBB's threads can miss a probe."""
        if NUMBAS_POOL in self._pool_of.values() or time.monotonic() < self._retry_at:
            return False
        self._retry_at = time.monotonic() + _RETRY
        return self._probe(NUMBAS_POOL)


def watch() -> None:
    """Starts choosing pools, unless threads have no CPU clocks, as on macOS and Windows."""
    gate.choose_pool = _Chooser().look
    if not hasattr(time, "pthread_getcpuclockid"):
        gate.choose_at = 2**62
