"""Corrects the tuner by what launches actually take, in generated code.

Measurements say what threads can gain on a quiet machine with a core for each. Two things undo
that: threads that turn out to share a core or a cache, and other processes. Without a GIL,
racing updates can spoil a timing, which the next one replaces.
"""

import ctypes
from ctypes import c_int64

from actop.codegen.builder import Code, Int
from actop.launch.native.python import Fields, share

_BLOCK = 4  # calls timed together; the first of them pays for moving the data or waking a worker
_LEAST_WAIT = 8  # blocks between trials
_TRIAL_SHARE = 64  # trials cost at most one part in this many
_NEVER = 2**62

_ALLOWANCE = 500_000  # nanoseconds that waking the workers may lose
_MOST_CREDIT = 10_000_000
_MOST_REST = 8  # nanoseconds of serial running for each one lost


class Contest(ctypes.Structure):
    """The nanoseconds that one launch last took on one thread, and in parallel.

    The quicker way is used, and now and then the other gets a trial. Until `predict` is called the
    launch is always parallel, which lets the tuner time it.
    """

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("work", "serial", "parallel", "is_parallel"),
            *("calls", "quickest", "blocks_to_trial", "pool"),
        )
    )

    def __init__(self) -> None:
        super().__init__(work=_NEVER)
        self.decide(is_parallel=True)

    def predict(self, serial: float, parallel: float) -> None:
        """Starts the contest from the tuner's two estimates, in seconds."""
        self.work = self.serial = round(serial * 1e9)
        self.parallel, self.is_parallel = round(parallel * 1e9), parallel < serial
        self.calls, self.quickest = 0, _NEVER
        self.blocks_to_trial = 1 if max(serial, parallel) < 2 * min(serial, parallel) else 64

    def decide(self, *, is_parallel: bool) -> None:
        """Settles on one way, with no more trials."""
        self.serial, self.parallel = (_NEVER, 0) if is_parallel else (0, _NEVER)
        self.is_parallel, self.blocks_to_trial = is_parallel, _NEVER


def note_pool(code: Code, contest: Fields, pool: Int) -> None:
    """A time on one pool says nothing of another, so after a change the next block is parallel."""
    with code.when(pool != contest["pool"], likely=False):
        contest["pool"] = pool
        with code.when(contest["blocks_to_trial"] < _NEVER // 2):  # not decided for good
            contest["is_parallel"], contest["calls"], contest["quickest"] = 1, 0, _NEVER
            contest["blocks_to_trial"] = _LEAST_WAIT
        _account(code)["resting_until"] = 0


def note_time(code: Code, contest: Fields, nanoseconds: Int) -> None:
    contest["quickest"] = contest["quickest"].min(nanoseconds).max(1)
    contest["calls"] += 1
    with code.when(contest["calls"] >= _BLOCK):
        was_parallel, quickest = contest["is_parallel"] != 0, contest["quickest"]
        parallel_led = code.flag(contest["parallel"] < contest["serial"])
        serial = contest["serial"] = code.choose(was_parallel, contest["serial"], quickest)
        parallel = contest["parallel"] = code.choose(was_parallel, quickest, contest["parallel"])
        contest["calls"], contest["quickest"] = 0, _NEVER
        contest["blocks_to_trial"] -= 1
        contest["is_parallel"] = code.flag(parallel < serial)
        with code.when(contest["is_parallel"] != parallel_led):  # the loser may only have stalled
            contest["blocks_to_trial"] = contest["blocks_to_trial"].min(_LEAST_WAIT)
        with code.when(contest["blocks_to_trial"] <= 0):
            quicker, slower = serial.min(parallel).max(1), serial.max(parallel)
            contest["blocks_to_trial"] = (slower - quicker) * _TRIAL_SHARE // quicker + _LEAST_WAIT
            contest["is_parallel"] = code.flag(parallel >= serial)


class _Account(ctypes.Structure):
    """What all parallel launches have gained lately.

    On a busy machine a launch waits milliseconds for a worker that is not running. Once such losses
    use up the credit, launches stay serial for `rest` times the loss. A quiet machine also stalls
    now and then, and there a long rest would cost more than the stall. So `rest` starts at 1, and
    doubles with each loss until the credit is full again. A launch much longer than the loss goes
    ahead, since it gains even if that happens again.
    """

    _fields_ = tuple((name, c_int64) for name in ("credit", "loss", "rest", "resting_until"))


share("actop_account", _Account(credit=_ALLOWANCE, rest=1))


def _account(code: Code) -> Fields:
    return Fields(code, _Account, code.symbol("actop_account"))


def is_resting(code: Code, contest: Fields, now: Int) -> Int:
    account = _account(code)
    return (now < account["resting_until"]) & (contest["work"] < account["loss"] * 2)


def note_gain(code: Code, contest: Fields, now: Int, nanoseconds: Int) -> None:
    account = _account(code)
    with code.when(contest["work"] != _NEVER):
        credit = account["credit"] = (account["credit"] + nanoseconds).min(_MOST_CREDIT)
        with code.when(credit == _MOST_CREDIT):
            account["rest"] = 1
        with code.when(credit < 0, likely=False):
            account["credit"], account["loss"] = _ALLOWANCE, credit * -1
            account["resting_until"] = now + account["loss"] * account["rest"]
            account["rest"] = (account["rest"] * 2).min(_MOST_REST)
