"""How many threads a call should use, from two measurements that are remembered per machine.

Work that takes `w` on one thread takes `fixed + k * per_thread + w / k` on k of them.
"""

import ctypes
import functools
import math
import os
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from actop.launch import cache, jit, job
from actop.launch.cpu import driver
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.loops import FLAT_TILE, address
from actop.launch.cpu.pool import pool
from actop.launch.cpu.sums import MAX_COLUMN_TILE
from actop.launch.job import Grid, Tiling
from actop.launch.kernel import Access, Kernel
from actop.launch.layout import Axis
from actop.launch.native.record import record

LEAST_OVERHEAD = 1e-6
"""No parallel launch is cheaper, so less work than twice this need not even start the pool."""

_SAMPLE = 16384  # elements: past the first cache, like the sizes near the switch
_BUDGET = 0.02  # seconds for one measurement
_ROUNDS = 200
_MOST_OVERHEAD = 500e-6  # more than this is the machine being busy, and not worth remembering


class Overhead(NamedTuple):
    fixed: float
    per_thread: float

    def best(self, work: float, threads: int) -> tuple[int, float]:
        """(shares, seconds) of the quickest parallel launch of this many seconds of work."""
        shares = min(threads, max(2, round(math.sqrt(work / self.per_thread))))
        return shares, self.fixed + shares * self.per_thread + work / shares

    def break_even(self, threads: int) -> float:
        """The least work, to a hundredth, that is quicker in parallel."""
        work = LEAST_OVERHEAD
        while self.best(work, threads)[1] >= work:
            work *= 1.01
        return work


class _Memory:
    def __init__(self) -> None:
        self.values: dict[object, tuple[float, ...]] = {}
        self.trusts_disk = True

    def recall(self, key: object, measure: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
        with jit.lock:
            if key not in self.values:
                name = jit.digest(key, os.cpu_count())
                if self.trusts_disk and (stored := cache.load(name)):
                    values = tuple(value for (value,) in struct.iter_unpack("d", stored))
                elif max(values := measure()) < _MOST_OVERHEAD:
                    cache.store(name, struct.pack(f"{len(values)}d", *values))
                self.values[key] = tuple(min(value, _MOST_OVERHEAD) for value in values)
            return self.values[key]


_memory = _Memory()


def measure_afresh() -> None:
    """From now on, this process replaces what the machine remembers."""
    _memory.values.clear()
    _memory.trusts_disk = False


def _seconds(call: Callable[[], object]) -> float:
    """The lower quartile of many calls: noise only ever adds."""
    times: list[float] = []
    deadline = time.perf_counter() + _BUDGET
    while len(times) < _ROUNDS and (len(times) < 2 or time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 4]


class _Trial:
    """A kernel's job on one row of made-up data."""

    def __init__(self, kernel: Kernel, columns: int) -> None:
        strides = (0 if o.access is Access.CONSTANT else o.itemsize for o in kernel.operands)
        tiling = Tiling(FLAT_TILE if kernel.is_flat else MAX_COLUMN_TILE)
        words = job.pack(kernel, Grid(Axis(columns, tuple(strides))), tiling)
        self.record = record([address(kernel), 1], words)
        self.parameters = (1.0,) * kernel.program.parameters
        # These bytes are an ordinary number in each of the four types.
        self.operands = tuple(
            np.full(columns * o.itemsize, 0x3F, np.uint8) for o in kernel.operands
        )

    def serial(self) -> float:
        run = driver.serial.bind(self.record)
        return _seconds(functools.partial(run, self.parameters, self.operands, 0, None))

    def parallel(self, threads: int, shares: int) -> float:
        contest = Contest()
        run = driver.threaded.bind((self.record, lambda _: shares, ctypes.addressof(contest)))
        return _seconds(functools.partial(run, self.parameters, self.operands, 0, threads.__int__))


def cost(kernel: Kernel) -> float:
    """Seconds per element on one thread."""

    def measure() -> tuple[float]:
        whole, bare = (_Trial(kernel, columns).serial() for columns in (_SAMPLE, FLAT_TILE))
        return (max(whole - bare, whole / 2) / _SAMPLE,)

    return _memory.recall(("cost", kernel.key), measure)[0]


def overhead(kernel: Kernel, threads: int) -> Overhead:
    """What going parallel adds to a launch. Any kernel serves to measure it."""

    def measure() -> tuple[float, float]:
        tile = FLAT_TILE if kernel.is_flat else MAX_COLUMN_TILE
        trial, alone = _Trial(kernel, tile * threads), _Trial(kernel, tile).serial()
        every = trial.parallel(threads, threads)
        two = _Trial(kernel, tile * 2).parallel(threads, 2)
        per_thread = max((every - two) / max(threads - 2, 1), 1e-9) if threads > 2 else 1e-9
        return max(two - alone - 2 * per_thread, LEAST_OVERHEAD), per_thread

    waiting = [os.environ.get(name) for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")]
    return Overhead(*_memory.recall(("overhead", pool(), threads, *waiting), measure))
