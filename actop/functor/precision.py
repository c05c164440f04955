"""The two types that arithmetic is done in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from actop.functor.coefficients import COEFFICIENTS
from actop.functor.expression import Value, number
from actop.functor.functions import fma


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int
    fraction_bits: int
    bias: int

    @property
    def largest(self) -> float:
        return float(np.finfo(self.name).max)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a modest number to an integer, left in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits

    def holds(self, value: float) -> bool:
        """Whether a number and its reciprocal survive rounding to this type."""
        size = abs(value)
        return size in (0, math.inf) or self.smallest_normal <= size <= 1 / self.smallest_normal

    def round(self, value: float) -> float:
        with np.errstate(over="ignore"):
            return float(np.array(value).astype(self.name))

    def pattern(self, value: float) -> int:
        """The bits of `value`, as an integer."""
        return int(np.array(value, self.name).view(f"uint{self.bits}"))

    def pieces(self, exact: Fraction, count: int) -> list[float]:
        """Numbers of this type, each the rounding error of those before, that add up to `exact`."""
        pieces = []
        for _ in range(count):
            pieces.append(self.round(float(exact)))
            exact -= Fraction(pieces[-1])
        return pieces

    def coefficients(self, name: str) -> tuple[float, ...]:
        return COEFFICIENTS[name][self.name]

    def polynomial(self, name: str, x: Value) -> Value:
        return horner(self.coefficients(name), x)


def horner(coefficients: Sequence[float], x: Value) -> Value:
    """The polynomial with these coefficients, the constant one first."""
    *lower, highest = coefficients
    result = number(highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


SINGLE = Precision("float32", bits=32, fraction_bits=23, bias=127)
DOUBLE = Precision("float64", bits=64, fraction_bits=52, bias=1023)
