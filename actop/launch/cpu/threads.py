"""Decides, call by call, whether work that is large enough to share may go parallel just now."""

import threading
import warnings
from time import perf_counter
from typing import Any

from actop.launch.backend import Queue
from actop.launch.cpu import driver, tuning
from actop.launch.cpu.limits import limits
from actop.launch.cpu.pool import Pool, pool
from actop.launch.kernel import Kernel

WORKQUEUE_NOTE = (
    "numba's workqueue threading layer cannot be shared between Python threads, so actop uses one "
    "core per call while several are running; install tbb or an OpenMP runtime to lift this"
)

_RECHECK = 0.05  # seconds between looks at the CPU affinity
_ALLOWANCE = 500_000  # nanoseconds that waking the workers may lose
_MOST_CREDIT = 10_000_000
_REST = 8e-9  # seconds of serial running for each nanosecond lost


class _Account:
    """What parallel launches have gained lately.

    On a busy machine a launch waits milliseconds for a worker that is not running. Once such
    losses outweigh the gains, calls run serially for long enough to make the loss small.
    """

    def __init__(self) -> None:
        self.credit = _ALLOWANCE
        self.resting_until = 0.0
        self.recheck_at = 0.0
        self.has_warned = False
        self.in_use = threading.Lock()  # one caller at a time gets the pool

    def rest(self) -> None:
        self.resting_until = perf_counter() - self.credit * _REST
        self.credit = _ALLOWANCE

    def warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)


_account = _Account()


class ThreadedLaunch:
    """A launch of `work` seconds on one thread. With `work` infinite, it uses every thread."""

    def __init__(self, kernel: Kernel, record: bytes, work: float) -> None:
        self._kernel, self._record, self._work = kernel, record, work
        self._serial = driver.serial.bind(record)
        self._parallel: Any = None
        self._choices: dict[int, tuple[Pool, int, int] | None] = {1: None}

    def run(self, parameters: tuple[float, ...], operands: tuple[Any, ...], queue: Queue) -> None:
        account, now = _account, perf_counter()
        if now > account.recheck_at:
            account.recheck_at = now + _RECHECK
            limits.refresh()
        threads = min(limits.threads, queue())
        choice = self._choices[threads] if threads in self._choices else self._choose(threads)
        if choice is None or now < account.resting_until:
            self._serial(parameters, operands, queue)
            return
        workers, team, shares = choice
        if workers.layer == "workqueue" and threading.active_count() > 1:
            account.warn_once(WORKQUEUE_NOTE)
            self._serial(parameters, operands, queue)
        elif account.in_use.acquire(False):
            try:
                gain = self._parallel(parameters, operands, workers.address, team, shares)
            finally:
                account.in_use.release()
            account.credit = min(account.credit + gain, _MOST_CREDIT)
            if account.credit < 0 and self._work < float("inf"):
                account.rest()
        else:
            self._serial(parameters, operands, queue)

    def _choose(self, threads: int) -> tuple[Pool, int, int] | None:
        try:
            workers = pool()
        except (ValueError, RuntimeError) as error:
            _account.warn_once(f"actop uses one core, because numba's threads did not start: {error}")
            self._choices[threads] = None
            return None
        if workers.layer == "workqueue" and threading.active_count() > 1:
            _account.warn_once(WORKQUEUE_NOTE)
            return None
        shares = threads
        if self._work < float("inf"):
            shares = tuning.overhead(self._kernel, threads).shares(self._work, threads)
        self._parallel = driver.parallel.bind(self._record)
        self._choices[threads] = (workers, workers.team(threads), shares) if shares > 1 else None
        return self._choices[threads]
