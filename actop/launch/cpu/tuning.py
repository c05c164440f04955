"""How many threads a call should use, from two measurements that are remembered per machine.

Work that takes `w` on one thread takes `fixed + k * per_thread + w / k` on k of them.
"""

import ctypes
import math
import os
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I64, Code
from actop.launch import cache, jit
from actop.launch.cpu import driver, pools
from actop.launch.cpu.clock import nanoseconds
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.status import DONE
from actop.launch.cpu.team import OWN_POOL
from actop.launch.plan import Launch
from actop.launch.system import system

LEAST_OVERHEAD = 0.75e-6
"""No parallel launch is cheaper, so less work than twice this need not even start the pool."""

_BUDGET = 0.02  # seconds for one measurement
_ROUNDS = 200
_SAMPLE_TASK = 10_000  # nanoseconds: so long that the caller leaves each worker its share
# A launch that takes longer than this shows a busy machine, and not what launches cost.
_MOST_IF_SPINNING, _MOST_PER_THREAD, _MOST_IF_SLEEPING = 8e-6, 0.5e-6, 500e-6


class Overhead(NamedTuple):
    fixed: float
    per_thread: float

    def best(self, work: float, threads: int) -> tuple[int, float]:
        """Gives the shares and seconds of the quickest parallel launch of `work` seconds."""
        shares = min(threads, max(2, round(math.sqrt(work / self.per_thread))))
        return shares, self.fixed + shares * self.per_thread + work / shares

    def break_even(self, threads: int) -> float:
        """Finds the least work, to a hundredth, that is quicker in parallel."""
        work = LEAST_OVERHEAD
        while self.best(work, threads)[1] >= work:
            work *= 1.01
        return work


_TYPICAL = Overhead(3e-6, 0.2e-6)  # until it can be measured. `feedback` corrects a wrong guess.

_remembered: dict[object, tuple[float, ...]] = {}
_trusts_disk = True


def remembered(key: object, measure: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
    """Gives times that are measured once per machine. An empty result is not stored."""
    with jit.lock:
        if key not in _remembered:
            name = jit.digest(key, os.cpu_count())
            if _trusts_disk and (stored := cache.load(name)):
                values = tuple(value for (value,) in struct.iter_unpack("d", stored))
            elif values := measure():
                cache.store(name, struct.pack(f"{len(values)}d", *values))
            _remembered[key] = values
        return _remembered[key]


def measure_afresh() -> None:
    """From now on, this process replaces what the machine remembers."""
    global _trusts_disk
    _remembered.clear()
    _trusts_disk = False


def seconds(call: Callable[[], object]) -> float:
    """Times a call many times, and gives the lower quartile, since noise only ever adds."""
    times: list[float] = []
    deadline = time.perf_counter() + _BUDGET
    while len(times) < _ROUNDS and (len(times) < 2 or time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 4]


def settle(patience: float = 2.0) -> None:
    """Waits for this process's idle threads to stop spinning, which would slow the next timing."""
    nap = max(0.005, 2 * system.cpu_clock_tick)
    for _ in range(round(patience / nap)):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def forced(function: int, threads: int, shares: int, pool: int) -> Launch:
    """Makes a launch that asks no tuner, with this many shares on this many threads."""
    contest = Contest()
    shares_for = partial(lambda _contest, _threads: shares, contest)  # which keeps it alive
    address = ctypes.addressof(contest)
    return driver.threaded.bind(
        driver.Threaded(function, 1, shares_for, address, threads.__int__, pool)
    )


def _build_sample(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=3)
    _, first, last = code.arguments
    end = nanoseconds(code) + (last - first) * _SAMPLE_TASK
    with code.loop_while(lambda: nanoseconds(code) < end):
        pass
    code.give(DONE)


def overhead(threads: int, pool: int = OWN_POOL) -> Overhead:
    """Measures the time that going parallel adds to a launch.

    Too high a figure is never corrected, since it keeps calls from trying threads at all.
    """
    pool, waiting = pool if pool in pools.find() else OWN_POOL, []
    if pool != OWN_POOL:
        waiting = [os.environ.get(name) for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")]
    most = _MOST_IF_SLEEPING if any(waiting) else _MOST_IF_SPINNING + threads * _MOST_PER_THREAD

    def measure() -> tuple[float, ...]:
        settle(patience=0.25)  # a product just before leaves OpenBLAS's threads spinning
        task = jit.function("sample", _build_sample)
        alone = seconds(partial(driver.serial.bind(task), b"", 1))
        every, two = (
            seconds(partial(forced(task, threads, n, pool), b"", n)) for n in (threads, 2)
        )
        if max(every, two) - alone > most:
            return ()
        per_thread = max((every - two) / max(threads - 2, 1), 1e-9) if threads > 2 else 1e-9
        return max(two - alone - 2 * per_thread, LEAST_OVERHEAD), per_thread

    measured = remembered(("overhead", pool, threads, *waiting), measure)
    return Overhead(*measured) if measured else _TYPICAL
