"""A graph in the few operations that reach ONNX Runtime intact, and that it computes well.

The exporter writes log1p(x) as log(1 + x), erfc(x) as 1 - erf(x), and so on, which loses their
tails. So only the operations that are listed here are left to it. Any other takes its form below,
or else its record's `plain` form, or else its lowering.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from actop.functor.coefficients import ERFC_CENTRE
from actop.functor.elementary.gamma import DIGAMMA_ZERO
from actop.functor.elementary.quantiles import erfinv_by, ndtri_by
from actop.functor.elementary.trigonometric import PI
from actop.functor.expression import Value, apply, node, number, rewrite, walk, where
from actop.functor.functions import (
    clip,
    cos,
    exp,
    log,
    log1p,
    rint,
    sign,
    sin,
    sqrt,
)
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.functor.records import RECORDS, arguments
from actop.interop.spelling import folded

_KEPT = (
    *("input", "parameter", "constant", "truth", "count", "position"),
    *("sum", "mean", "mean_error", "amax"),
    *("less", "less_equal", "equal", "not_equal", "and", "or", "not", "where"),
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "sign", "fmod"),
    *("maximum", "minimum", "floor", "ceil", "rint", "sqrt", "power"),
    *("exp", "log", "tanh", "sin", "cos"),
)
# ONNX Runtime has no kernels for these in float64, and only one of torch's two exporters has the
# hyperbolic functions.
_KEPT_IN_SINGLE = ("tan", "arcsin", "arccos", "arctan", "erf")
_EXTREMES = ("maximum", "minimum")
_LN2, _ROOT_HALF = math.log(2), math.sqrt(0.5)


def _is_negative(x: Value) -> Value:
    """ONNX cannot read a sign bit, but a reciprocal shows that of a zero."""
    return (x < 0) | (1 / x < 0)


def _clip(_: Precision, x: Value, low: Value, high: Value) -> Value:
    """A Clip without one of its bounds would take the largest finite number for it."""
    x = x if low.is_constant(-math.inf) else apply("maximum", x, low)
    return x if high.is_constant(math.inf) else apply("minimum", x, high)


def _log1p(_: Precision, x: Value) -> Value:
    """The quotient makes up for what rounding the sum lost."""
    total = x + 1
    return where((total == 1) | (x == math.inf), x, log(total) * (x / (total - 1)))


def _log_to_base(base: float, x: Value) -> Value:
    """A power of the base gives a whole number."""
    y = log(x) * (1 / math.log(base))
    return where(base ** rint(y) == x, rint(y), y)


def _bitwise(p: Precision, x: Value, operation: tuple[str, int]) -> Value:
    """Spells the one bit mask that is needed: it leaves the power of two at or below |x|."""
    if operation != ("and_", p.pattern(math.inf)):
        raise NotImplementedError
    near = 2 ** clip(rint(log(abs(x)) * (1 / _LN2)), high=p.bias)
    return where(abs(x) < near, near * 0.5, near)


def _ldexp(p: Precision, x: Value, n: Value) -> Value:
    """Scales by 2^n in three steps, since 2^n itself may be out of range."""
    n = clip(n, -2.5 * p.bias, 2.5 * p.bias)
    third = rint(n / 3)
    return x * 2**third * 2**third * 2 ** (n - third * 2)


def _cbrt(_: Precision, x: Value) -> Value:
    """A Newton step makes up for the rounding of 1 / 3."""
    root = abs(x) ** (1 / 3) * sign(x)
    return where((x == 0) | (abs(x) == math.inf), x, root + (x / (root * root) - root) / 3)


def _wraps(a: Value, b: Value) -> Value:
    return apply("fmod", a, b) * sign(b) < 0


def _floor_divide(_: Precision, a: Value, b: Value) -> Value:
    return where(b == 0, a / b, rint((a - apply("fmod", a, b)) / b) - _wraps(a, b))


def _gap(a: Value, b: Value) -> Value:
    return where(a == b, 0, -abs(a - b))  # two infinities have no difference


def _logit(_: Precision, x: Value) -> Value:
    return where((x < 0.25) | (x > 0.75), log(x / (1 - x)), log1p((x * 2 - 1) / (1 - x)))


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little further than exp."""
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root


def _cosh(_: Precision, x: Value) -> Value:
    return _half_exp(x) + 0.25 / _half_exp(x)


def _log1p_or_far(p: Precision, size: Value, near: Value) -> Value:
    """log1p(near), which tends to log(2 * size). That takes over before a square overflows."""
    return where(size > 1 / p.epsilon, log(size) + _LN2, log1p(near))


def _arcsinh(p: Precision, x: Value) -> Value:
    return _log1p_or_far(p, abs(x), abs(x) + x * x / (1 + sqrt(x * x + 1))) * sign(x)


def _arccosh(p: Precision, x: Value) -> Value:
    return _log1p_or_far(p, x, (x - 1) + sqrt(x - 1) * sqrt(x + 1))


def _erfcx_of_size(p: Precision, x: Value) -> Value:
    a = clip(abs(x), high=p.largest)
    return (p.polynomial("erfc", (a - ERFC_CENTRE) / (a + ERFC_CENTRE)) + 1) * 0.5 / (abs(x) + 0.5)


def _erfc_of_size(p: Precision, x: Value) -> Value:
    return _erfcx_of_size(p, x) * exp(-(x * x))


def _erf(p: Precision, x: Value) -> Value:
    return where(
        abs(x) < 1, p.polynomial("erf", x * x) * x + x, (1 - _erfc_of_size(p, x)) * sign(x)
    )


def _log_ndtr(p: Precision, x: Value) -> Value:
    left = log(_erfcx_of_size(p, x * _ROOT_HALF) * 0.5) - x * 0.5 * x
    return where(x < 0, left, log1p(_erfc_of_size(p, x * _ROOT_HALF) * -0.5))


def _gammaln(p: Precision, x: Value) -> Value:
    """The pieces of its lowering, around ONNX's own logarithm."""
    a = abs(x)
    z = where(a < 0.5, x, a - 1)
    first = p.polynomial("gammaln_first", z) * z - where(a < 0.5, log(a), 0)
    second = p.polynomial("gammaln_second", a - 2.5) * (a - 2)
    far = (a - 0.5) * (log(a) - 1) + p.polynomial("stirling", 1 / a)
    right = where(a < 1.5, first, where(a < 3.5, second, far))
    z = abs(a - rint(a))
    left = where(z == 0, math.inf, -log(a * sin(z * math.pi) / math.pi) - right)
    return where(a == math.inf, x, where(x <= -0.5, left, right))


def _digamma(p: Precision, x: Value) -> Value:
    """The pieces of its lowering, with digamma(x) = digamma(1 - x) - pi cot(pi x) on the left."""
    a = where(x < 0, 1 - x, x)
    z = where(a < 1, a - 0.5, a - 1.5)
    high, low = p.pieces(DIGAMMA_ZERO - Fraction(3, 2), 2)
    near = p.polynomial("digamma", z) * ((z - high) - low) - where(a < 1, 1 / a, 0)
    far = log(a) + (p.polynomial("digamma_far", 1 / a) / a - 0.5) / a
    pole = where(x == rint(x), math.nan, math.pi / apply("tan", (x - rint(x)) * math.pi))
    return where(a < 2, near, far) - where(x < 0, pole, 0)


_FORMS: dict[str, Callable[..., Value]] = {
    "clip": _clip,
    "at_least": lambda p, x, bound: apply("maximum", x, bound),
    "at_most": lambda p, x, bound: apply("minimum", x, bound),
    "bitwise": _bitwise,
    "copysign": lambda p, x, source: abs(x) * where(_is_negative(source), -1, 1),
    "trunc": lambda p, x: where(x >= 0, apply("floor", x), apply("ceil", x)),
    "remainder": lambda p, a, b: apply("fmod", a, b) + where(_wraps(a, b), b, 0),
    "floor_divide": _floor_divide,
    "ldexp": _ldexp,
    "cbrt": _cbrt,
    "exp2": lambda p, x: 2**x,
    "expm1": lambda p, x: clip(apply("tanh", x * 0.5) * (exp(x) + 1), low=-1),
    "expit": lambda p, x: where(x < 0, exp(-abs(x)), 1) / (exp(-abs(x)) + 1),
    "log1p": _log1p,
    "log2": lambda p, x: _log_to_base(2, x),
    "log10": lambda p, x: _log_to_base(10, x),
    "logaddexp": lambda p, a, b: apply("maximum", a, b) + log1p(exp(_gap(a, b))),
    "logaddexp2": lambda p, a, b: apply("maximum", a, b) + log1p(2 ** _gap(a, b)) / _LN2,
    "logit": _logit,
    "xlogy": lambda p, x, y: where((x == 0) & (y == y), 0, x * log(y)),
    "xlog1py": lambda p, x, y: where((x == 0) & (y == y), 0, x * log1p(y)),
    "tan": lambda p, x: sin(x) / cos(x),
    "sinh": lambda p, x: apply("tanh", x) * _cosh(p, x),
    "cosh": _cosh,
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda p, x: log1p(abs(x) * 2 / (1 - abs(x))) * 0.5 * sign(x),
    "erf": _erf,
    "erfc": lambda p, x: where(x < 0, 2 - _erfc_of_size(p, x), _erfc_of_size(p, x)),
    "erfcx": lambda p, x: where(x < 0, exp(x * x) * 2 - _erfcx_of_size(p, x), _erfcx_of_size(p, x)),
    "log_ndtr": _log_ndtr,
    "erfinv": lambda p, x: erfinv_by(p, log, x),
    "ndtri": lambda p, x: ndtri_by(p, log, x),
    "gammaln": _gammaln,
    "digamma": _digamma,
}


def _near_a_zero(y: Value, x: Value, offset: float) -> Value:
    """y, which is sin(x + offset * pi), from the exact distance to its nearest zero.

    In float64, ONNX Runtime gives 0 for sin(pi). Each piece of pi has exact multiples up to 2^26.
    """
    count, rest, r = rint(x / math.pi + offset), PI, x
    for bits in (24, 50, 76, 129):
        piece = Fraction(round(rest * 2**bits), 2**bits)
        rest, r = rest - piece, r - (count - offset) * float(piece)
    return where(abs(x) < 2.0**26, sin(r) * (1 - 2 * abs(apply("fmod", count, 2))), y)


def _mended(p: Precision, old: Value, args: tuple[Value, ...]) -> Value | None:
    """Corrects the operations that ONNX has, but gets wrong at a few inputs."""
    if old.op == "amax":  # ReduceMax passes over a NaN
        return node("amax", *args) + node("sum", where(args[0] == args[0], 0, math.nan))
    if old.op in _EXTREMES and (args[1].op == "constant" or args[0].op in _EXTREMES):
        # onnxscript merges a chain of these whose constants come second, and breaks the model if
        # two such chains start from one value.
        return node(old.op, *args[::-1])
    if old.op == "add" and any(arg is number(0) for arg in args):  # which turns -0 into 0
        return where(args[0] == args[1], 0, args[0] + args[1])
    if old.op == "power" and args[1].is_constant(0.5):  # as in NumPy, -inf gives NaN
        return sqrt(args[0])
    if old.op in ("sin", "cos") and p is DOUBLE:
        return _near_a_zero(node(old.op, *args), args[0], 0.5 if old.op == "cos" else 0)
    return None


def in_onnx(
    roots: Sequence[Value], p: Precision, is_whole: Callable[[Value], bool]
) -> tuple[Value, ...]:
    """Rewrites a graph in operations that may be left to the exporter.

    `is_whole` names the calls that stay calls. Raises NotImplementedError if there is no such form.
    """

    def is_kept(value: Value) -> bool:
        return value.op in _KEPT or (p is SINGLE and value.op in _KEPT_IN_SINGLE) or is_whole(value)

    def replace(old: Value, args: tuple[Value, ...]) -> Value | None:
        if (known := folded(old, args)) is not None or is_kept(old):
            return known
        operands, record = arguments(args, old.payload), RECORDS.get(old.op)
        if old.op in _FORMS:
            return _FORMS[old.op](p, *operands)
        if record and record.plain:
            return record.plain(*operands)
        if record and record.lowering:
            return record.lowering(p, *operands)
        raise NotImplementedError

    roots = rewrite(roots, replace)
    while not all(map(is_kept, walk(roots))):
        roots = rewrite(roots, replace)
    return rewrite(roots, lambda old, args: _mended(p, old, args))
