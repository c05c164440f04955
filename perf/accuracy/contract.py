"""The accuracy contract as code: the bounds, and how an error is counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mpmath
import torch

import actop
from perf.accuracy.reference import REFERENCES, Exact, Float64

CORE = ("relu", "sigmoid", "tanh", "softplus")
ILL_CONDITIONED = ("quick_gelu", "tanhshrink")
ELEMENTARY_BOUND = 4
INPUT_ULP = 4  # ULP by which an input may be off, under a mixed bound


class Bound(NamedTuple):
    ulp: float
    is_mixed: bool = False


@dataclass(frozen=True)
class Case:
    """One result of one method of an operator; for a gradient, with dy = 1."""

    name: str
    method: str
    parameters: dict
    output: int = 0

    def __str__(self):
        given = {
            k: v for k, v in self.parameters.items() if k not in REFERENCES[self.name].required
        }
        title = self.name + "".join(f" {key}={value}" for key, value in given.items())
        return f"{title} {self.method}" + (f" {self.output}" if self.output else "")

    @property
    def inputs(self):
        return REFERENCES[self.name].inputs

    def bound(self, dtype):
        if dtype.itemsize == 2:
            return Bound(1)
        usual = self.parameters == REFERENCES[self.name].required and self.inputs == 1
        if self.method != "forward" or not usual or self.name in ILL_CONDITIONED:
            return Bound(8, is_mixed=True)
        return Bound(3 if self.name in CORE else 4)

    def actual(self, *xs, out=None):
        call = getattr(actop.get(self.name), self.method)
        arrays = xs if self.method == "forward" else (xs[0].new_ones(()).expand_as(xs[0]), *xs)
        return self._pick(call(*arrays, out=out, **self.parameters))

    def exact(self, m, *xs):
        field = {"forward": "value", "backward": "slope"}.get(self.method, "from_output")
        return self._pick(getattr(REFERENCES[self.name], field)(m, *xs, **self.parameters))

    def operands(self, x):
        return [x]

    def judge(self, xs):
        """A subnormal gate has few digits, and is then multiplied by about its exponent."""
        is_gated = self.name.endswith("glu") and xs[0].itemsize > 2
        tiny = torch.finfo(xs[0].dtype).tiny
        least = xs[0].double().new_tensor(tiny * -math.log2(tiny) / 4) if is_gated else None
        return Judge(self.exact, xs, is_mixed=self.bound(xs[0].dtype).is_mixed, least_size=least)

    def _pick(self, results):
        return results[self.output] if isinstance(results, tuple) else results


def cases(name):
    reference = REFERENCES[name]
    for parameters in (reference.required, *reference.others):
        yield Case(name, "forward", parameters)
        yield from (Case(name, "backward", parameters, i) for i in range(reference.inputs))
        if reference.from_output:
            yield Case(name, "backward_from_output", parameters)


def bit_patterns(dtype, start, stop, step=1, device="cpu"):
    """The floats whose bits, read as unsigned integers, are this range."""
    integers = torch.arange(start, stop, step, device=device)
    return integers.to(torch.int16 if dtype.itemsize == 2 else torch.int32).view(dtype)


def float64_sample(count, seed=0):
    """Where activations bend, where their tails fade, near zero, and all over the exponents."""
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand(5, count // 5, dtype=torch.float64, generator=generator) * 2 - 1
    exponents = torch.rand(2, count // 5, dtype=torch.float64, generator=generator)
    scales = [3, 40, 750, 2 ** (-60 * exponents[0]), 2 ** (2046 * exponents[1] - 1023)]
    special = torch.tensor([0.0, math.inf, -math.inf, math.nan], dtype=torch.float64)
    return torch.cat([*(row * scale for row, scale in zip(uniform, scales, strict=True)), special])


def spacing(x, dtype):
    """One unit in the last place of `dtype`, at the float64 values `x`."""
    info = torch.finfo(dtype)
    size = x.abs().clamp(info.tiny, info.max)
    return (size.view(torch.int64) & (0x7FF << 52)).view(torch.float64) * info.eps


def _in_float64(exact: Callable, xs):
    return exact(Float64, *xs), 0.0


def _in_mpmath(exact: Callable, xs, *, knows_nan):
    """The exact values as the nearest float64 and what that leaves over."""
    heads, tails = [], []
    with mpmath.workdps(40):
        for point in zip(*(x.tolist() for x in xs), strict=True):
            is_nan = not knows_nan and any(map(math.isnan, point))
            value = mpmath.nan if is_nan else exact(Exact, *map(mpmath.mpf, point))
            heads.append(float(value))
            tails.append(float(value - heads[-1]) if math.isfinite(heads[-1]) else 0.0)
    return tuple(
        torch.tensor(part, dtype=torch.float64, device=xs[0].device) for part in (heads, tails)
    )


class Judge:
    """Counts errors, in ULP beyond what the contract excuses, of results for the inputs `xs`."""

    def __init__(self, exact: Callable, xs, *, is_mixed=False, least_size=None, knows_nan=False):
        """A result below `least_size` is judged by the ULP of that.

        A NaN must give NaN, unless `exact` `knows_nan`: a library has nan ** 0 = 1.
        """
        self.dtype = dtype = xs[0].dtype
        in_mpmath = partial(_in_mpmath, knows_nan=knows_nan)
        evaluate = partial(in_mpmath if dtype == torch.float64 else _in_float64, exact)
        xs = [x.double() for x in xs]
        self.head, self.tail = evaluate(xs)
        if not knows_nan:
            self.head = torch.where(xs[0].isnan(), math.nan, self.head)
        self.excused, self.least_size = 0.0, least_size
        for index, x in enumerate(xs if is_mixed else ()):
            step = INPUT_ULP * spacing(x, dtype)
            moved = (evaluate([*xs[:index], x + s, *xs[index + 1 :]])[0] for s in (step, -step))
            changes = [(value - self.head).abs().nan_to_num(0, 0) for value in moved]
            self.excused = self.excused + torch.maximum(*changes)
        # A subnormal input may count as zero, except in float16.
        self.flushed = (
            (xs[0].abs() < torch.finfo(dtype).tiny) & (xs[0] != 0) & (dtype != torch.float16)
        )
        # In torch, since mpmath has no signed zero.
        self.at_zero = exact(Float64, xs[0][self.flushed] * 0, *(x[self.flushed] for x in xs[1:]))

    def __call__(self, actual):
        actual = actual.double()
        errors = self._errors(actual, self.head, self.tail, self.excused, self.least_size)
        as_zero = self._errors(actual[self.flushed], self.at_zero, 0.0, 0.0)
        errors[self.flushed] = torch.minimum(errors[self.flushed], as_zero)
        return errors

    def _errors(self, actual, head, tail, excused, least_size=None):
        info = torch.finfo(self.dtype)
        # An overflow counts as the first number past the largest.
        beyond = min(2.0 ** (math.frexp(info.max)[1] - 1) * 2, torch.finfo(torch.float64).max)
        gap = ((actual.clamp(-beyond, beyond) - head.clamp(-beyond, beyond)) - tail).abs()
        unit = spacing(head if least_size is None else head.abs().fmax(least_size), self.dtype)
        errors = ((gap - excused).clamp(min=0) / unit).nan_to_num(math.inf, math.inf)
        negligible = head.abs() < (1e-303 if self.dtype == torch.float64 else 1e-35)
        return torch.where(
            (negligible & (actual == 0)) | (head.isnan() & actual.isnan()), 0, errors
        )


def worst(case, *xs):
    """(the largest error of actop, the first input where it occurs)."""
    error, place = case.judge(xs)(case.actual(*xs)).max(0)
    return error.item(), xs[0][place].item()
