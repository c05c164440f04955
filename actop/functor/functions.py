"""The vocabulary of actop's own formulas: NumPy's names with types, and a few NumPy lacks."""

import math
from collections.abc import Iterable

from actop.functor.expression import Value, ValueLike, apply, node, number, rewrite, where


def exp(x: ValueLike) -> Value:
    return apply("exp", x)


def rough_exp(x: ValueLike) -> Value:
    """exp(x) for an x <= 0, within 3 + |x| / 20 ULP, which saves float32 two instructions."""
    return apply("rough_exp", x)


def expm1(x: ValueLike) -> Value:
    return apply("expm1", x)


def log(x: ValueLike) -> Value:
    return apply("log", x)


def log1p(x: ValueLike) -> Value:
    return apply("log1p", x)


def sqrt(x: ValueLike) -> Value:
    return apply("sqrt", x)


def trunc(x: ValueLike) -> Value:
    return apply("trunc", x)


def sin(x: ValueLike) -> Value:
    return apply("sin", x)


def cos(x: ValueLike) -> Value:
    return apply("cos", x)


def expit(x: ValueLike) -> Value:
    return apply("expit", x)


def sign(x: ValueLike) -> Value:
    return apply("sign", x)


def rint(x: ValueLike) -> Value:
    return apply("rint", x)


def copysign(x: ValueLike, source: ValueLike) -> Value:
    return apply("copysign", x, source)


def clip(x: ValueLike, low: ValueLike = -math.inf, high: ValueLike = math.inf) -> Value:
    return apply("clip", x, low, high)


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    """a * b + c, rounded once. Nothing else is ever fused, so bits never depend on a compiler."""
    return apply("fma", a, b, c)


def quotient(a: ValueLike, b: ValueLike) -> Value:
    """a / b for a finite `a` and 1/2 <= b < 2^125, where a GPU can divide without a branch."""
    return apply("quotient", a, b)


def times(a: ValueLike, b: ValueLike) -> Value:
    """a * b in a slope. `rescue` steps in if the product leaves the range of its type."""
    return apply("times", a, b)


def over(a: ValueLike, b: ValueLike) -> Value:
    """a / b in a slope. `rescue` steps in if the quotient leaves the range of its type."""
    return apply("over", a, b)


def ordinary(roots: Iterable[Value]) -> tuple[Value, ...]:
    """The graph with every `times` and `over` as the operation that it computes."""
    names = {"times": "multiply", "over": "divide"}
    return rewrite(roots, lambda old, args: node(names[old.op], *args) if old.op in names else None)


def fold(x: ValueLike) -> Value:
    """-|x|, taken as -x at zero.

    A smooth function written as `where(x < 0, ...)` of `fold(x)` keeps all its derivatives at
    zero, where `abs` with its slope of 0 would lose them.
    """
    return apply("fold", x)


def detach(x: ValueLike) -> Value:
    return apply("detach", x)


def nonpositive(x: ValueLike) -> Value:
    """x, with the promise that it is not above zero, which a cheaper exp can use."""
    return apply("nonpositive", x)


def log_total(total: Value, others: Value, ones: Value) -> Value:
    """log(total), where `total` is `others` plus a whole number, and has lost their digits."""
    return apply("log_total", total, others, ones)


def unusual(condition: Value) -> Value:
    """Marks a row's condition as one that seldom holds, and could always hold without harm."""
    return node("unusual", condition)


def normal_pdf(x: ValueLike) -> Value:
    return apply("normal_pdf", x)


def exact_gelu(x: ValueLike) -> Value:
    """x times the normal distribution function. A product of the two would miss 4 ULP."""
    return apply("gelu", x)


def exact_gelu_slope(x: ValueLike) -> Value:
    return apply("gelu_slope", x)


def fitted(name: str, x: ValueLike) -> Value:
    """The polynomial of this name in `coefficients`, at the precision of the computation."""
    return node("fitted", number(x), payload=name)


def series(coefficients: Iterable[float], x: ValueLike) -> Value:
    """A power series for |x| <= 1, the constant term first. Each precision takes what it needs."""
    return node("series", number(x), payload=tuple(map(float, coefficients)))


def unless_nan(x: Value, result: ValueLike) -> Value:
    """`result`, or NaN where `x` is: a comparison alone would swallow it."""
    return where(x != x, x, result)


def without_nan(value: Value, condition: Value) -> Value:
    """`value`, or zero if it is NaN where the condition holds."""
    return where(value != value, where(condition, 0, math.nan), value)


def expit_slope(x: Value) -> Value:
    # y * (1 - y) would be all rounding error once y is near 1.
    e = exp(fold(x))
    return quotient(e, fma(e, e + 2, 1))


LARGEST = node("largest")
"""The largest finite number of the computation's type."""
