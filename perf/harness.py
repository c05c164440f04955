"""What the benchmarks share: how hard to measure, and how to record a figure beside its target."""

import contextlib
import ctypes
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

import actop
from actop.bench.timing import race
from perf.runner.records import Figure


def _rounded(number):
    return None if number is None or math.isnan(number) else float(f"{number:.5g}")


@dataclass(frozen=True)
class Run:
    """One benchmark's run. A figure's name is its key in results files, and so in the manual."""

    report: Callable[[str, Figure], None]
    device: str = "cpu"
    quick: bool = False  # small sizes and one round: shows only that the benchmarks work
    peers: bool = True  # without them their times are NaN, and figures keep only actop's own
    _names: set[str] = field(default_factory=set)

    def size(self, full, small):
        return small if self.quick else full

    def race(self, calls, rounds=7, duration=0.02, *, ours=("actop",)):
        """The typical seconds of each call. Those not named in `ours` are peers."""
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        timed = {name: call for name, call in calls.items() if self.peers or name in ours}
        times = race(timed, self.size(rounds, 1), self.size(duration, 0.001), wait)
        return dict.fromkeys(calls, math.nan) | times

    def record(self, name, value, better, target=None, *, actop=None, peer=None, **rest):
        """Reports a `Figure`, and returns it. Nothing is reported if it has no number at all."""
        assert name not in self._names, f"two figures are named {name}"
        self._names.add(name)
        figure = Figure(_rounded(value), better, target, _rounded(actop), _rounded(peer), **rest)
        if figure.value is not None or figure.actop is not None:
            self.report(name, figure)
        return figure

    def timed(self, name, value, better, target, times, ours, theirs=None, **rest):
        """Records a value that comes from `times[ours]`, and from `times[theirs]` if given."""
        own, peer = times[ours] * 1e6, times[theirs] * 1e6 if theirs else None
        rest |= {"actop": own, "peer": peer, "unit": "us", "against": theirs}
        return self.record(name, value, better, target, **rest)

    def speedup(self, name, times, theirs, *, ours="actop", least=None, scale=1, **rest):
        """Records their time over ours, multiplied by `scale`."""
        value = scale * times[theirs] / times[ours]
        return self.timed(name, value, "higher", least, times, ours, theirs, **rest)

    def slowdown(self, name, times, theirs, *, ours="actop", most=None, scale=1, **rest):
        """Records our time over theirs, multiplied by `scale`."""
        value = scale * times[ours] / times[theirs]
        return self.timed(name, value, "lower", most, times, ours, theirs, **rest)

    def microseconds(self, name, seconds):
        return self.timed(name, seconds * 1e6, "lower", None, {"actop": seconds}, "actop")

    def seconds(self, name, seconds, most=None, **rest):
        return self.timed(name, seconds, "lower", most, {"actop": seconds}, "actop", **rest)

    def memory(self, name, ours, theirs=None, *, against=None, most=None):
        """Records our bytes over theirs, or else in MB."""
        amounts = {"actop": ours, "peer": theirs, "unit": "bytes", "against": against}
        return self.record(name, ours / (theirs or 2**20), "lower", most, **amounts)

    def summarise(self, name, figures, *, mean=None, worst=None):
        """Records the geometric mean and the range of these figures. The keywords are targets."""
        values = [figure.value for figure in figures]
        if not values or None in values:
            return
        better = figures[0].better
        summary = (
            {"geometric mean": (statistics.geometric_mean(values), mean)} if min(values) else {}
        )
        summary["lowest"] = min(values), worst if better == "higher" else None
        summary["highest"] = max(values), worst if better == "lower" else None
        for what, (value, target) in summary.items():
            self.record(f"{name}: {what}", value, better, target, derived=True)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


@contextlib.contextmanager
def one_thread():
    threads = actop.get_num_threads()
    actop.set_num_threads(1)
    try:
        yield
    finally:
        actop.set_num_threads(threads)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest value: a peer's own errors are not ours to report."""
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    actual, expected = (torch.as_tensor(t).detach().float() for t in (actual, expected))
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def peak_bytes(call):
    """Linux's own count, which unlike tracemalloc's has the kernels' scratch too."""

    def status(name):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def peak_gpu_bytes(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def training_step(function, dy, *inputs):
    """Forward and backward through autograd."""

    def step():
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, dy)

    return step
