"""The float types: two that arithmetic is done in, and two halves that are only stored."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from actop.functor.coefficients import COEFFICIENTS
from actop.functor.expression import (
    ON_TENSORS,
    Value,
    ValueLike,
    decided,
    node,
    number,
    truth_of,
    where,
)
from actop.functor.functions import fma


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int
    fraction_bits: int
    bias: int
    # These tell one node's lowering what `underflow` has found out.
    reads_subnormals: bool = field(default=False, repr=False)
    gives_subnormals: bool = field(default=False, repr=False)

    @property
    def headroom(self) -> int:
        """The octaves by which an exponential is built too large, to reach the subnormal range."""
        return self.fraction_bits + 3 if self.gives_subnormals else 0

    @property
    def largest(self) -> float:
        return (2 - self.epsilon) * 2.0**self.bias

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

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
HALF = Precision("float16", bits=16, fraction_bits=10, bias=15)
BRAIN = Precision("bfloat16", bits=16, fraction_bits=7, bias=127)
FORMATS = {each.name: each for each in (SINGLE, DOUBLE, HALF, BRAIN)}


def by_dtype(choice: Callable[[Precision], ValueLike]) -> Value:
    """A node whose value is `choice(p)`, for the type p that a call's inputs promote to."""
    first, *others = FORMATS.values()
    result = usual = number(choice(first))
    for each in others:
        if (own := number(choice(each))) is not usual:
            result = where(node("dtype_is", payload=each.name), own, result)
    return result


def for_dtype(roots: Iterable[Value], dtype: str, *, on_tensors: bool = False) -> tuple[Value, ...]:
    """The graph for one kind of call, with every `by_dtype` and `ON_TENSORS` decided."""
    truths = {node("dtype_is", payload=name): truth_of(name == dtype) for name in FORMATS}
    return decided(roots, {**truths, ON_TENSORS: truth_of(on_tensors)})
