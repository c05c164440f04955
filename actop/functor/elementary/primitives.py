"""Operations that exist only in lowered graphs, and error-free sums and products."""

from actop.functor.expression import Value, ValueLike, apply, node
from actop.functor.functions import fma


def at_least(x: Value, bound: ValueLike) -> Value:
    """max(x, bound) for a bound that is not NaN, in one instruction. A NaN `x` stays NaN."""
    return apply("at_least", x, bound)


def at_most(x: Value, bound: ValueLike) -> Value:
    return apply("at_most", x, bound)


def vanishing_quotient(a: Value, b: Value) -> Value:
    """`quotient` for an `a` near 1 and any larger `b`. From 2^126 to infinity it may give 0."""
    return apply("vanishing_quotient", a, b)


def bitwise(x: Value, operation: str, integer: int) -> Value:
    """An integer operation of LLVM's (shl, lshr, add, and_, or_) on the bits of `x`."""
    return node("bitwise", x, payload=(operation, integer))


def exact_product(a: ValueLike, b: ValueLike) -> tuple[Value, Value]:
    """(a * b rounded, what the rounding lost)."""
    rounded = apply("multiply", a, b)
    return rounded, fma(a, b, -rounded)


def exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """(the rounded sum, what the rounding lost), if `large` is zero or the larger in size."""
    rounded = large + small
    return rounded, (large - rounded) + small
