"""Fake quantizers for quantization-aware training, with the formulas and gradients of NNCF."""

from typing import Any, NamedTuple

from actop.activations.catalogue import builtin
from actop.functor.expression import Value, input_at, where
from actop.functor.functions import LARGEST, clip, fma, rint, sign, unless_nan
from actop.functor.functor import Rule
from actop.functor.program import Program
from actop.operator import functor_of

_EPSILON = 1e-16
BITS = Rule("bits from 2 to 16", lambda bits, **_: 2 <= bits <= 16)


class _Grid(NamedTuple):
    """`steps` equal steps from `low` to `high`."""

    low: Value
    high: Value
    steps: int

    def snap(self, x: Value) -> Value:
        rate = self.steps / (self.high - self.low)
        level = rint((clip(x, self.low, self.high) - self.low) * rate - rint(-self.low * rate))
        # level / rate, rounded as a division would be, but with the division out of the loop
        estimate = level * (1 / rate)
        return fma(fma(-estimate, rate, level), 1 / rate, estimate)

    def program(self, inputs: int, first: int) -> tuple[Program, int, int]:
        """The result of `Functor.grid`, with the levels numbered from `first`."""
        width = self.high - self.low
        zero = rint(-self.low * (self.steps / width)) + first
        return Program(inputs, 0, (width / self.steps, zero)), first, first + self.steps

    def slopes(self, x: Value, below: float) -> tuple[Value, Value, Value]:
        """The slopes for x (straight through), for the low end, and for the width."""
        outside = (x < self.low) | (x > self.high)
        inside = (self.snap(x) - x) * (1 / (self.high - self.low))
        return (
            where(outside, 0, unless_nan(x, 1)),
            unless_nan(x, where(outside, 1, 0)),
            where(x < self.low, below, where(x > self.high, 1, inside)),
        )


def _size(value: Value) -> Value:
    """|value|, away from zero and from overflow."""
    return clip(abs(value), high=LARGEST * 2.0**-20) + _EPSILON


def levels(bits: int, signed: bool, narrow_range: bool) -> tuple[int, int]:
    if signed:
        return -(2 ** (bits - 1)) + narrow_range, 2 ** (bits - 1) - 1
    return 0, 2**bits - 1 - narrow_range


def _symmetric_grid(scale: Value, first: int, last: int) -> _Grid:
    high = _size(scale)
    return _Grid(-high if first == -last else high * first / last, high, last - first)


def _asymmetric_grid(input_low: Value, input_range: Value, bits: int) -> _Grid:
    """The range, widened to hold zero and then stretched at one end so that zero is a level."""
    steps, far = 2**bits - 1, LARGEST * 2.0**-20
    low, high = clip(input_low, -far, 0), clip(input_low + _size(input_range), 0, far)
    zero = rint(-low * steps / (high - low))
    lower = where(zero < steps, zero / (zero - steps) * high, low)
    higher = where(zero > 0, (zero - steps) / zero * low, high)
    moves_low = high - lower > higher - low
    return _Grid(where(moves_low, lower, low), where(moves_low, high, higher), steps)


@builtin(needs=BITS)
def fake_quantize_symmetric(
    x: Value, scale: Value, *, bits: int = 8, signed: bool = True, narrow_range: bool = False
) -> Value:
    """x rounded to the nearest of 2^bits levels, which include 0 and end at |scale|."""
    return _symmetric_grid(scale, *levels(bits, signed, narrow_range)).snap(x)


@fake_quantize_symmetric.derivative
def _symmetric_slopes(
    x: Value, scale: Value, *, bits: int, signed: bool, narrow_range: bool
) -> tuple[Value, Value]:
    first, last = levels(bits, signed, narrow_range)
    for_x, _, for_width = _symmetric_grid(scale, first, last).slopes(x, below=first / last)
    return for_x, for_width * sign(scale)


@builtin(needs=BITS)
def fake_quantize_asymmetric(
    x: Value, input_low: Value, input_range: Value, *, bits: int = 8
) -> Value:
    """x rounded to the nearest of 2^bits levels, which include 0 and cover the input range."""
    return _asymmetric_grid(input_low, input_range, bits).snap(x)


@fake_quantize_asymmetric.derivative
def _asymmetric_slopes(
    x: Value, input_low: Value, input_range: Value, *, bits: int
) -> tuple[Value, Value, Value]:
    for_x, for_low, for_width = _asymmetric_grid(input_low, input_range, bits).slopes(x, below=0)
    return for_x, for_low, for_width * sign(input_range)


def _symmetric_levels(*options: Any) -> tuple[Program, int, int]:
    first, last = levels(*options)
    return _symmetric_grid(input_at(0), first, last).program(1, first)


def _asymmetric_levels(bits: int) -> tuple[Program, int, int]:
    return _asymmetric_grid(input_at(0), input_at(1), bits).program(2, first=0)


functor_of(fake_quantize_symmetric).grid = _symmetric_levels
functor_of(fake_quantize_asymmetric).grid = _asymmetric_levels
