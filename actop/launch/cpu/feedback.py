"""Corrects the tuner by what launches actually take, in generated code.

Measurements say what threads can gain on a quiet machine with a core for each. Two things undo
that: threads that turn out to share a core or a cache, and other processes. Without a GIL,
racing updates can spoil a timing, which the next one replaces.
"""

import ctypes
from ctypes import c_int64

from actop.codegen.builder import Code, Int
from actop.launch.cpu.clock import NEVER
from actop.launch.native.python import Fields, share

# The least calls and nanoseconds that are timed together. The first call pays for moving the data,
# and a worker that it wakes may miss many short ones.
_BLOCK, _BLOCK_TIME = 4, 300_000
_LEAST_WAIT = 8  # blocks between trials
_TRIAL_SHARE = 64  # trials cost at most one part in this many

_ALLOWANCE = 500_000  # nanoseconds that waking the workers may lose
_MOST_CREDIT = 10_000_000
_MOST_REST = 8  # nanoseconds of rest for each one lost


class Contest(ctypes.Structure):
    """The nanoseconds that one launch last took on one thread, and in parallel.

    The quicker way is used, and now and then the other gets a trial. Until `predict` is called the
    launch is always parallel, which lets the tuner time it.
    """

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("work", "serial", "parallel", "is_parallel"),
            *("calls", "spent", "quickest", "blocks_to_trial", "pool"),
        )
    )

    def __init__(self) -> None:
        super().__init__(work=NEVER)
        self.decide(is_parallel=True)

    def predict(self, serial: float, parallel: float) -> None:
        """Starts the contest from the tuner's two estimates, in seconds."""
        self.work = self.serial = round(serial * 1e9)
        self.parallel, self.is_parallel = round(parallel * 1e9), parallel < serial
        self.calls, self.spent, self.quickest = 0, 0, NEVER
        self.blocks_to_trial = 1 if max(serial, parallel) < 2 * min(serial, parallel) else 64

    def decide(self, *, is_parallel: bool) -> None:
        """Settles on one way, with no more trials."""
        self.serial, self.parallel = (NEVER, 0) if is_parallel else (0, NEVER)
        self.is_parallel, self.blocks_to_trial = is_parallel, NEVER


def note_pool(code: Code, contest: Fields, pool: Int) -> None:
    """A time on one pool says nothing of another, so after a change the next block is parallel."""
    with code.when(pool != contest["pool"], likely=False):
        contest["pool"] = pool
        with code.when(contest["blocks_to_trial"] < NEVER // 2):  # not decided for good
            contest["is_parallel"], contest["blocks_to_trial"] = 1, _LEAST_WAIT
            _start_block(contest)


def _start_block(contest: Fields) -> None:
    contest["calls"], contest["spent"], contest["quickest"] = 0, 0, NEVER


def note_time(code: Code, contest: Fields, nanoseconds: Int) -> None:
    contest["quickest"] = contest["quickest"].min(nanoseconds).max(1)
    contest["calls"] += 1
    contest["spent"] += nanoseconds
    with code.when((contest["calls"] >= _BLOCK) & (contest["spent"] >= _BLOCK_TIME)):
        was_parallel, quickest = contest["is_parallel"] != 0, contest["quickest"]
        parallel_led = code.flag(contest["parallel"] < contest["serial"])
        serial = contest["serial"] = code.choose(was_parallel, contest["serial"], quickest)
        parallel = contest["parallel"] = code.choose(was_parallel, quickest, contest["parallel"])
        _start_block(contest)
        contest["blocks_to_trial"] -= 1
        contest["is_parallel"] = code.flag(parallel < serial)
        with code.when(contest["is_parallel"] != parallel_led):  # the loser may only have stalled
            contest["blocks_to_trial"] = contest["blocks_to_trial"].min(_LEAST_WAIT)
        with code.when(contest["blocks_to_trial"] <= 0):
            quicker, slower = serial.min(parallel).max(1), serial.max(parallel)
            contest["blocks_to_trial"] = (slower - quicker) * _TRIAL_SHARE // quicker + _LEAST_WAIT
            contest["is_parallel"] = code.flag(parallel >= serial)


class _Account(ctypes.Structure):
    """What launches on numba's or torch's pool have gained lately.

    On a busy machine such a launch waits milliseconds for a worker that is not running. Once those
    losses use up the credit, the pool rests for `rest` times the loss, and launches take actop's
    own, which does not wait. `rest` starts at 1, since a quiet machine also stalls now and then,
    and doubles with each loss until the credit is full again.
    """

    _fields_ = tuple((name, c_int64) for name in ("credit", "rest", "resting_until"))


share("actop_account", _Account(credit=_ALLOWANCE, rest=1))


def _account(code: Code) -> Fields:
    return Fields(code, _Account, code.symbol("actop_account"))


def is_resting(code: Code, now: Int) -> Int:
    return now < _account(code)["resting_until"]


def note_gain(code: Code, contest: Fields, now: Int, nanoseconds: Int) -> None:
    account = _account(code)
    with code.when(contest["work"] != NEVER):
        credit = account["credit"] = (account["credit"] + nanoseconds).min(_MOST_CREDIT)
        with code.when(credit == _MOST_CREDIT):
            account["rest"] = 1
        with code.when(credit < 0, likely=False):
            account["credit"], account["resting_until"] = _ALLOWANCE, now - credit * account["rest"]
            account["rest"] = (account["rest"] * 2).min(_MOST_REST)
