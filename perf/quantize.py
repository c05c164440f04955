"""NNCF's benchmark: 8 bits at two sizes, against the formula composed from PyTorch operators."""

import itertools
import math
import statistics
from collections import defaultdict
from time import perf_counter

import torch

import actop
from perf.harness import assert_close, training_step

SIZES = ((2, 96, 112, 112), (128, 96, 112, 112))


class Composed(torch.autograd.Function):
    """Quantizes to the levels low..high, over [start, start + width]."""

    @staticmethod
    def forward(ctx, x, start, width, low, high):
        rate = (high - low) / width
        y = (
            x.clamp(start, start + width)
            .sub_(start)
            .mul_(rate)
            .sub_((-start * rate).round())
            .round_()
            .div_(rate)
        )
        ctx.save_for_backward(x, y, start, width)
        ctx.share_below = low / high
        return y

    @staticmethod
    def backward(ctx, dy):
        x, y, start, width = ctx.saved_tensors
        below, above = x < start, x > start + width
        outside = below | above
        slope = (y - x).div_(width).masked_fill_(below, ctx.share_below).masked_fill_(above, 1)
        dstart = (dy * outside).sum_to_size(start.shape) if ctx.needs_input_grad[1] else None
        return dy * ~outside, dstart, slope.mul_(dy).sum_to_size(width.shape), None, None


def composed_symmetric(x, scale):
    start = scale.detach() * -128 / 127
    return Composed.apply(x, start, scale - start, -128, 127)


def learnable(x, step, zero, low, high):
    if step.numel() == 1:
        return torch._fake_quantize_learnable_per_tensor_affine(x, step, zero, low, high)
    return torch._fake_quantize_learnable_per_channel_affine(x, step, zero, 1, low, high)


def contenders(mode, x, channels):
    """(function, inputs) for each. Zero is a level already, so no range needs tuning."""

    def leaf(values, shape=(1, channels, 1, 1)):
        return values.reshape(shape).clone().requires_grad_()

    step = torch.randint(8, 24, (channels,), device=x.device) / 1024
    if mode == "symmetric":
        ours, ranges = actop.fake_quantize_symmetric, [leaf(step * 127)]
        zero, levels, composed = step * 0, (-128, 127), composed_symmetric
    else:
        ours, ranges = actop.fake_quantize_asymmetric, [leaf(step * -100), leaf(step * 255)]
        zero, levels = step * 0 + 100, (0, 255)

        def composed(x, start, width):
            return Composed.apply(x, start, width, *levels)

    return {
        "actop": (ours, [x, *ranges]),
        "composed": (composed, [x, *ranges]),
        "learnable": (
            lambda *inputs: learnable(*inputs, *levels),
            [x, leaf(step, -1), leaf(zero, -1)],
        ),
    }


def synchronised(function, inputs, dy, rounds):
    """Median seconds of the forward and of the backward, waiting for the device after each."""

    def clock():
        if dy.is_cuda:
            torch.cuda.synchronize()
        return perf_counter()

    laps = []
    for _ in range(rounds):
        start, y, middle = clock(), function(*inputs), clock()
        torch.autograd.grad(y, inputs, dy)
        laps.append((middle - start, clock() - middle))
    return [statistics.median(lap) for lap in zip(*laps, strict=True)]


def _race(run, each, dy, is_slow):
    """(the seconds of a step in a loop, those of each half when it is synchronised)"""
    steps = {name: training_step(function, dy, *xs) for name, (function, xs) in each.items()}
    assert_close(steps["actop"](), steps["composed"](), 1e-3)
    laps = dict.fromkeys(each, (math.nan, math.nan))
    for name in each if run.peers else ["actop"]:
        laps[name] = synchronised(*each[name], dy, 1 if is_slow else 15)
    # On the CPU nothing is asynchronous, so one slow lap serves as both timings.
    totals = {name: sum(pair) for name, pair in laps.items()}
    return totals if is_slow else run.race(steps, rounds=5), laps


def quantize(run):
    """Fake quantization, forward and backward: a whole loop's wall time, and each synchronised."""
    for shape in run.size(SIZES, [(2, 96, 4, 4)]):
        # Odd multiples of 2^-13 miss every tie and both ends, where the two may round apart.
        x = torch.randn(shape, device=run.device).mul_(2**12).floor_().add_(0.5).div_(2**12)
        x.requires_grad_()
        dy, figures = torch.rand(shape, device=run.device), defaultdict(list)
        is_slow = run.quick or (run.device == "cpu" and shape == SIZES[1])
        for mode, channels in itertools.product(("symmetric", "asymmetric"), (1, 96)):
            what = f"batch {shape[0]}, {mode}, {channels} ranges"
            times, laps = _race(run, contenders(mode, x, channels), dy, is_slow)
            for rival, least in (("composed", 4), ("learnable", 1.2)):
                figures[rival].append(run.speedup(f"{what}, {rival}", times, rival, least=least))
                for place, half in enumerate(("forward", "backward")):
                    halves = {name: pair[place] for name, pair in laps.items()}
                    run.speedup(f"{what}, {rival}, {half}", halves, rival, derived=True)
            if run.device == "cuda" and (run.quick or shape == SIZES[1]):
                times |= run.race({"copy": x.detach().clone}, ours=["copy"])
                share = run.speedup(
                    f"{what}, copy", times, "copy", least=0.8, scale=2.5, derived=True
                )
                figures["copy"].append(share)
        for rival, found in figures.items():
            run.summarise(f"batch {shape[0]}, {rival}", found)
