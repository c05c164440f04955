"""NNCF's benchmark: 8 bits at two sizes, against the formula composed from PyTorch operators."""

import itertools
import statistics
from time import perf_counter

import torch

import actop
from perf.harness import assert_close, show, show_ratio, training_step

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


def quantize(run):
    """Fake quantization, forward and backward: a whole loop's wall time, and each synchronised."""
    for device, shape in itertools.product(run.devices, run.size(SIZES, [(2, 96, 4, 4)])):
        # Odd multiples of 2^-13 miss every tie and both ends, where the two may round apart.
        x = torch.randn(shape, device=device).mul_(2**12).floor_().add_(0.5).div_(2**12)
        x.requires_grad_()
        dy = torch.rand(shape, device=device)
        is_slow = run.quick or (device == "cpu" and shape == SIZES[1])
        for mode, channels in itertools.product(("symmetric", "asymmetric"), (1, 96)):
            what = f"{mode[:4]}, {channels} ranges, batch {shape[0]}, {device}"
            each = contenders(mode, x, channels)
            steps = {
                name: training_step(function, dy, *inputs)
                for name, (function, inputs) in each.items()
            }
            assert_close(steps["actop"](), steps["composed"](), 1e-3)
            laps = {
                name: synchronised(*pair, dy, 1 if is_slow else 15) for name, pair in each.items()
            }
            # On the CPU nothing is asynchronous, so one slow lap serves as both timings.
            totals = {name: sum(pair) for name, pair in laps.items()}
            times = totals if is_slow else run.race(steps, device, rounds=5)
            for rival, least in (("composed", 4), ("learnable", 1.2)):
                show_ratio(f"{what}: {rival}", times, rival, least=least)
            print(
                "  synchronised us:",
                *(f"{n} {a * 1e6:.0f}+{b * 1e6:.0f}" for n, (a, b) in laps.items()),
            )
            if device == "cuda" and shape == SIZES[1]:
                copy = run.race({"copy": x.detach().clone}, device)["copy"]
                show(f"{what}: over a copy", 2.5 * copy / times["actop"], least=0.8)
