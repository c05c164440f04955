"""The vocabulary of actop's own formulas: NumPy's names with types, and a few NumPy lacks."""

import math

from actop.functor.expression import Operand, Value, apply, node, number, where


def exp(x: Operand) -> Value:
    return apply("exp", x)


def expm1(x: Operand) -> Value:
    return apply("expm1", x)


def log(x: Operand) -> Value:
    return apply("log", x)


def log1p(x: Operand) -> Value:
    return apply("log1p", x)


def sin(x: Operand) -> Value:
    return apply("sin", x)


def cos(x: Operand) -> Value:
    return apply("cos", x)


def expit(x: Operand) -> Value:
    return apply("expit", x)


def sign(x: Operand) -> Value:
    return apply("sign", x)


def rint(x: Operand) -> Value:
    return apply("rint", x)


def copysign(x: Operand, source: Operand) -> Value:
    return apply("copysign", x, source)


def clip(x: Operand, low: Operand = -math.inf, high: Operand = math.inf) -> Value:
    return apply("clip", x, low, high)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once. Nothing else is ever fused, so bits never depend on a compiler."""
    return apply("fma", a, b, c)


def quotient(a: Operand, b: Operand) -> Value:
    """a / b for a finite `a` and 1/2 <= b < 2^125, where a GPU can divide without a branch."""
    return apply("quotient", a, b)


def fold(x: Operand) -> Value:
    """-|x|, taken as -x at zero.

    A smooth function written as `where(x < 0, ...)` of `fold(x)` keeps all its derivatives at
    zero, where `abs` with its slope of 0 would lose them.
    """
    return apply("fold", x)


def normal_pdf(x: Operand) -> Value:
    return apply("normal_pdf", x)


def exact_gelu(x: Operand) -> Value:
    """x times the normal distribution function. In two pieces it would miss 4 ULP."""
    return apply("gelu", x)


def exact_gelu_slope(x: Operand) -> Value:
    return apply("gelu_slope", x)


def fitted(name: str, x: Operand) -> Value:
    """The polynomial of this name in `coefficients`, at the precision of the computation."""
    return node("fitted", number(x), payload=name)


def unless_nan(x: Value, result: Operand) -> Value:
    """`result`, or NaN where `x` is: a comparison alone would swallow it."""
    return where(x != x, x, result)


def expit_slope(x: Value) -> Value:
    # y * (1 - y) would be all rounding error once y is near 1.
    e = exp(fold(x))
    return quotient(e, fma(e, e + 2, 1))


LARGEST = node("largest")
"""The largest finite number of the computation's type."""
