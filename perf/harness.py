"""What the benchmarks share: how hard to measure, and how to print a figure beside its target."""

from dataclasses import dataclass

import torch

from actop.bench.timing import race


@dataclass(frozen=True)
class Run:
    quick: bool = False  # small sizes and one round: shows only that the benchmarks work
    devices: tuple[str, ...] = ("cpu",)

    def size(self, full, small):
        return small if self.quick else full

    def race(self, calls, device="cpu", rounds=7, duration=0.02):
        wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        return race(calls, self.size(rounds, 1), self.size(duration, 0.001), wait)


def show(what, figure, *, least=None, most=None, note=""):
    target = f">= {least}" if least is not None else f"<= {most}" if most is not None else ""
    missed = (least is not None and figure < least) or (most is not None and figure > most)
    print(
        f"{what:<58}{figure:7.2f} {target:8}{'MISSED' if missed else '':7}{note}".rstrip(),
        flush=True,
    )


def show_ratio(what, times, theirs, *, ours="actop", least=None):
    note = f"{times[ours] * 1e6:.1f} against {times[theirs] * 1e6:.1f} us"
    show(what, times[theirs] / times[ours], least=least, note=note)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest value: a peer's own errors are not ours to report."""
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    actual, expected = (torch.as_tensor(t).detach().float() for t in (actual, expected))
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def training_step(function, dy, *inputs):
    """Forward and backward through autograd."""

    def step():
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, dy)

    return step
