"""Operations that exist only in lowered graphs, and error-free sums and products."""

from collections.abc import Callable
from fractions import Fraction

from actop.functor.expression import FALSE, Value, ValueLike, apply, input_at, node, where
from actop.functor.functions import copysign, fma
from actop.functor.precision import Precision
from actop.functor.program import Program

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


def at_least(x: Value, bound: ValueLike) -> Value:
    """max(x, bound) for a bound that is not NaN, in one instruction. A NaN `x` stays NaN."""
    return apply("at_least", x, bound)


def at_most(x: Value, bound: ValueLike) -> Value:
    return apply("at_most", x, bound)


def vanishing_quotient(a: Value, b: Value) -> Value:
    """`quotient` for an `a` from 2^-64 to 2, and any larger `b`. From 2^126 on it may give 0."""
    return apply("vanishing_quotient", a, b)


def bitwise(x: Value, operation: str, integer: int) -> Value:
    """An integer operation of LLVM's (shl, lshr, add, and_, or_) on the bits of `x`."""
    return node("bitwise", x, payload=(operation, integer))


def power_of_two(p: Precision, n: Value) -> Value:
    """2^n for a whole n, or the nearest normal number: multiplying by it never makes 0 * inf."""
    n = at_most(at_least(n, 1 - p.bias), p.bias)
    return bitwise(n + (p.rounder + p.bias), "shl", p.fraction_bits)


def normalised(p: Precision, x: Value, is_tiny: Value | None = None) -> tuple[Value, Value]:
    """(x scaled up if it is subnormal, the offset that `exponent_of` needs), for an x >= 0."""
    if is_tiny is None:
        is_tiny = x < p.smallest_normal if p.reads_subnormals else FALSE
    offset = 1 / p.epsilon + p.bias
    return x * where(is_tiny, 1 / p.epsilon, 1), where(is_tiny, offset + p.fraction_bits, offset)


def exponent_of(p: Precision, x: Value, offset: Value) -> Value:
    """The exponent of a `normalised` x. Or-ing it into 2^fraction_bits spares a conversion."""
    return bitwise(bitwise(x, "lshr", p.fraction_bits), "or_", p.pattern(1 / p.epsilon)) - offset


def is_nothing(p: Precision, x: Value) -> Value:
    """Whether `x` is negative, or counts as zero."""
    return x <= 0 if p.reads_subnormals else x < p.smallest_normal


def without_headroom(p: Precision, x: Value) -> Value:
    return x * 2.0**-p.headroom


def mostly(is_rare: Value, usual: Value, general: Callable[..., Value], *args: Value) -> Value:
    """`general(*args)`, which `usual` equals unless `is_rare`. Scalar CPU code skips `usual`."""
    inputs = map(input_at, range(len(args)))
    return node("mostly", is_rare, usual, *args, payload=Program(len(args), 0, (general(*inputs),)))


def with_parity(p: Precision, x: Value, shifted: Value) -> Value:
    """x, negated if `shifted` is `p.rounder` plus an odd number."""
    return x * copysign(1, bitwise(shifted, "shl", p.bits - 1))


def exact_product(a: ValueLike, b: ValueLike) -> tuple[Value, Value]:
    """(a * b rounded, what the rounding lost)."""
    rounded = apply("multiply", a, b)
    return rounded, fma(a, b, -rounded)


def exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """(the rounded sum, what the rounding lost), if `large` is zero or the larger in size."""
    rounded = large + small
    return rounded, (large - rounded) + small
