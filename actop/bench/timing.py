"""Timing that holds up on a noisy machine."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

_LONG = 0.2  # seconds


def _nothing() -> None:
    pass


def seconds_per_call(
    call: Callable[[], object], duration: float, wait: Callable[[], object] = _nothing
) -> float:
    """A call's mean seconds over a batch of about `duration`, which a warm-up sizes.

    `wait` synchronises a device; it runs before each reading of the clock.
    """

    def batch(count: int) -> float:
        wait()
        start = perf_counter()
        for _ in range(count):
            call()
        wait()
        return (perf_counter() - start) / count

    count = 1
    while (each := batch(count)) * count < duration / 4:
        count *= 2
    # So long a call needs no warm-up, and a second would double the wait.
    return each if each > _LONG else batch(max(1, round(duration / each)))


def first_and_later(
    call: Callable[..., object], out: Any, check: Callable[[Any], None], later_calls: int = 3
) -> tuple[float, float]:
    """The seconds of the first `call(out=out)`, and the median of later ones. Each is checked."""
    times = []
    for _ in range(1 + later_calls):
        out.fill(math.nan)
        start = perf_counter()
        call(out=out)
        times.append(perf_counter() - start)
        check(out)
    return times[0], statistics.median(times[1:])


def race(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    duration: float = 0.01,
    wait: Callable[[], object] = _nothing,
) -> dict[str, float]:
    """The typical seconds of each call. They take turns, so that drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds_per_call(call, duration, wait))
    return typical(times)


def typical(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Medians over rounds, each scaled to the usual pace of a round.

    A shared machine flips between speeds, and plain medians could come from different ones.
    """
    paces = [statistics.geometric_mean(turn) for turn in zip(*times.values(), strict=True)]
    usual = statistics.median(paces)
    return {
        name: usual * statistics.median(t / pace for t, pace in zip(series, paces, strict=True))
        for name, series in times.items()
    }
