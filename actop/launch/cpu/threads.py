"""What a threaded launch asks of Python: how many shares, and whether the limits have changed."""

import ctypes
import math
import threading
import warnings

import numba

from actop.launch.backend import Run
from actop.launch.cpu import driver, tuning
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.pool import pool
from actop.launch.kernel import Kernel

WORKQUEUE_NOTE = (
    "numba's workqueue threading layer cannot be shared between Python threads, so actop uses one "
    "core per call while several are running; install tbb or an OpenMP runtime to lift this"
)

_HOPELESS = 1.1  # predicted to take this many times the serial time, threads are never tried
_NEGLIGIBLE = 0.02  # with an overhead below this share of the work, serial is never tried
_said: set[str] = set()


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _workqueue_is_free() -> bool:
    """Two threads in that layer at once abort the process, even if only one of them is actop's."""
    if threading.active_count() > 1:
        _say_once(WORKQUEUE_NOTE)
    return threading.active_count() == 1


class _Shares(dict[int, int]):
    """For each thread limit, how many threads get work. Filled in as limits are met."""

    def __init__(self, kernel: Kernel, work: float) -> None:
        super().__init__({1: 1})
        self._kernel, self._work, self.contest = kernel, work, Contest()

    def __missing__(self, threads: int) -> int:
        try:
            layer = pool()
        except (ValueError, RuntimeError) as error:
            _say_once(f"actop uses one core, because numba's threads did not start: {error}")
            return self.setdefault(threads, 1)
        if layer == "workqueue":
            driver.gate.permit = _workqueue_is_free
            if not _workqueue_is_free():
                return 1
        if self._work == math.inf:
            return self.setdefault(threads, threads)
        if (allowed := numba.get_num_threads()) < threads:  # a full team cannot be measured now
            return self[allowed]
        shares, seconds = tuning.overhead(self._kernel, threads).best(self._work, threads)
        self.contest.predict(serial=self._work, parallel=seconds)
        if seconds - self._work / shares < _NEGLIGIBLE * self._work:
            self.contest.decide(is_parallel=True)
        elif seconds > _HOPELESS * self._work:
            self.contest.decide(is_parallel=False)
        return self.setdefault(threads, shares)


def threaded(kernel: Kernel, record: bytes, work: float) -> Run:
    """A launch of `work` seconds on one thread, which goes parallel when that pays.

    With `work` infinite, for benchmarks, every thread gets a share whatever comes of it.
    """
    shares = _Shares(kernel, work)
    return driver.threaded.bind((record, shares.__getitem__, ctypes.addressof(shares.contest)))
