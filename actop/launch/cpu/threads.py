"""Makes the launch of a C function on the CPU: on one thread, or on as many as pay off."""

import ctypes
import math
from collections.abc import Callable

from actop.launch.cpu import driver, neighbours, pools, tuning
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.limits import get_num_threads
from actop.launch.plan import Launch

_HOPELESS = 1.1  # predicted to take this many times the serial time, threads are never tried
_NEGLIGIBLE = 0.02  # with an overhead below this share of the work, serial is never tried
_CHUNK = 100e-6  # seconds of work that a thread takes at a time
_MOST_CHUNKS = 64  # more would put several threads on each fresh huge page

neighbours.watch()


class _Shares(dict[int, int]):
    """A table from a thread limit to the number of threads that get work, filled in on demand."""

    def __init__(self, seconds: float, pool: int) -> None:
        super().__init__({1: 1})
        self._seconds, self._pool, self.contest = seconds, pool, Contest()

    def __missing__(self, threads: int) -> int:
        for limit in (pools.numbas_limit, get_num_threads):
            if (allowed := limit()) < threads:  # a full team cannot be measured now
                return self[allowed]
        if self._seconds == math.inf:
            return self.setdefault(threads, threads)
        shares, parallel = tuning.overhead(threads, self._pool).best(self._seconds, threads)
        self.contest.predict(serial=self._seconds, parallel=parallel)
        if parallel - self._seconds / shares < _NEGLIGIBLE * self._seconds:
            self.contest.decide(is_parallel=True)
        elif parallel > _HOPELESS * self._seconds:
            self.contest.decide(is_parallel=False)
        return self.setdefault(threads, shares)


def launcher(
    function: int,
    seconds: float,
    limit: Callable[[], int] | None,
    pool: int,
    *,
    always: bool = False,
) -> Launch:
    """Makes the launch of a kernel's function, which takes `seconds` on one thread.

    `limit` and `pool` are those of `driver.Threaded`. With `always`, for benchmarks, every thread
    gets a share even if that is slower.
    """
    if seconds <= 2 * tuning.LEAST_OVERHEAD and not always:
        return driver.serial.bind(function)
    chunks = min(int(seconds / _CHUNK), _MOST_CHUNKS)
    shares = _Shares(math.inf if always else seconds, pool)
    contest = ctypes.addressof(shares.contest)
    return driver.threaded.bind(
        driver.Threaded(function, chunks, shares.__getitem__, contest, limit, pool)
    )
