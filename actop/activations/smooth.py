"""Activations made of exponentials and their kin.

Several clip x before multiplying it by a gate: the gate has long been 0 or 1 by then, and the clip
keeps an infinity from making a NaN.
"""

import math

from actop.activations.catalogue import builtin
from actop.activations.core import tanh
from actop.functor.expression import Value, where
from actop.functor.functions import (
    LARGEST,
    clip,
    cos,
    exact_gelu,
    exact_gelu_slope,
    exp,
    expit,
    expm1,
    fitted,
    fma,
    fold,
    log1p,
    quotient,
    sin,
)
from actop.functor.functor import Rule

_FAR = 1000.0  # exp(-_FAR) is zero in every type
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_QUICK_GELU_RATE = 1.702
GELU_FORMS = Rule(
    'approximate "none" or "tanh"', lambda approximate: approximate in ("none", "tanh")
)


@builtin(
    from_output_needs=Rule(
        "alpha >= 0 for its output to decide its slope, so use backward", lambda alpha: alpha >= 0
    )
)
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """x if x > 0, else alpha * (exp(x) - 1). The slope at 0 is alpha."""
    return where(x > 0, x, alpha * expm1(clip(x, high=0)))


@elu.derivative
def _elu_slope(x: Value, *, alpha: float) -> Value:
    return where(x > 0, 1, where((alpha == 0) & (x <= 0), 0, alpha * exp(clip(x, high=0))))


@elu.derivative_from_output
def _elu_slope_from_output(y: Value, *, alpha: float) -> Value:
    return where(y > 0, 1, where((alpha == 0) & (y <= 0), 0, y + alpha))


@builtin(needs=Rule("a finite alpha != 0", lambda alpha: 0 < abs(alpha) < math.inf))
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    """x if x > 0, else alpha * (exp(x / alpha) - 1)."""
    ratio = x * (1 / alpha)  # a large alpha flushes it to zero, where the result is x
    return where((x > 0) | (abs(ratio) < 2.0**-100), x, alpha * expm1(ratio))


@celu.derivative
def _celu_slope(x: Value, *, alpha: float) -> Value:
    return where(x > 0, 1, exp(x * (1 / alpha)))


@celu.derivative_from_output
def _celu_slope_from_output(y: Value, *, alpha: float) -> Value:
    return where(y > 0, 1, (y + alpha) * (1 / alpha))


@builtin()
def selu(x: Value) -> Value:
    """1.0507 * elu(x, alpha=1.6733), which normalises itself. The slope at 0 is the left one."""
    return where(x > 0, _SELU_SCALE * x, _SELU_SCALE * _SELU_ALPHA * expm1(clip(x, high=0)))


@selu.derivative_from_output
def _selu_slope_from_output(y: Value) -> Value:
    return where(y > 0, _SELU_SCALE, y + _SELU_SCALE * _SELU_ALPHA)


def _gated(x: Value, logit: Value) -> Value:
    """x * sigmoid(logit), for a logit with the sign of x."""
    return clip(x, low=-_FAR) * expit(logit)


def _gated_slope(x: Value, logit: Value, growth: Value) -> Value:
    """The slope of `_gated`, where `growth` is x times the slope of the logit."""
    e = exp(fold(logit))
    return quotient(where(x < 0, e * (growth + 1 + e), fma(growth, e, e + 1)), fma(e, e + 2, 1))


def _gelu_logit(x: Value) -> Value:
    return x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)


@builtin(needs=GELU_FORMS)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    """x * Φ(x), with Φ the normal distribution, or with "tanh" its usual approximation."""
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and that does not cancel in the left tail.
        return _gated(x, _gelu_logit(x))
    return exact_gelu(x)


@gelu.derivative
def _gelu_slope(x: Value, *, approximate: str) -> Value:
    if approximate == "none":
        return exact_gelu_slope(x)
    x = clip(x, -_FAR, _FAR)
    return _gated_slope(x, _gelu_logit(x), x * fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR))


@builtin(configured=("gelu_new", "gelu_pytorch_tanh"))
def gelu_new(x: Value) -> Value:
    """gelu(x, approximate="tanh")."""
    return gelu(x, approximate="tanh")


@builtin()
def quick_gelu(x: Value) -> Value:
    """x * sigmoid(1.702 * x)."""
    return _gated(x, _QUICK_GELU_RATE * x)


@quick_gelu.derivative
def _quick_gelu_slope(x: Value) -> Value:
    logit = _QUICK_GELU_RATE * clip(x, -_FAR, _FAR)
    return _gated_slope(x, logit, logit)


@builtin(configured=("swish",))
def silu(x: Value) -> Value:
    """x * sigmoid(x), also known as swish."""
    return _gated(x, x)


@silu.derivative
def _silu_slope(x: Value) -> Value:
    return _gated_slope(x, x, clip(x, -_FAR, _FAR))


@builtin()
def mish(x: Value) -> Value:
    """x * tanh(softplus(x))."""
    # tanh(log(1 + e)) = (e² + 2e) / (e² + 2e + 2), which is 1 long before x reaches 20. Written
    # as min(e, 1) less a small share of it, the roundings of the quotient hardly count.
    e = exp(clip(x, high=20))
    whole, share = clip(e, high=1), quotient(clip(fma(e, e, e), high=2), fma(e, e + 2, 2))
    return clip(x, low=-_FAR) * fma(-whole, share, whole)


@mish.derivative
def _mish_slope(x: Value) -> Value:
    x = clip(x, -_FAR, 21)
    e = exp(x)
    cubic = fma(fma(e, e + 4, fma(x, 4, 6)), e, fma(x, 4, 4))
    return quotient(e * cubic, fma(e, e + 2, 2) ** 2)


@builtin()
def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)), which is -softplus(-x)."""
    return where(x < 0, x, 0) - log1p(exp(fold(x)))


@log_sigmoid.derivative
def _log_sigmoid_slope(x: Value) -> Value:
    return expit(-x)


@log_sigmoid.derivative_from_output
def _log_sigmoid_slope_from_output(y: Value) -> Value:
    return -expm1(y)


@builtin()
def softsign(x: Value) -> Value:
    """x / (1 + |x|)."""
    x = clip(x, -(2.0**100), 2.0**100)
    return x / (1 + abs(x))


@softsign.derivative
def _softsign_slope(x: Value) -> Value:
    return (1 / (1 + abs(x))) ** 2


@builtin()
def tanhshrink(x: Value) -> Value:
    """x - tanh(x)."""
    # Near zero the difference would be all rounding error.
    return where(abs(x) < 1, x * x * x * fitted("tanhshrink", x * x), x - tanh(x))


@tanhshrink.derivative
def _tanhshrink_slope(x: Value) -> Value:
    return tanh(x) ** 2


def _snake_parts(x: Value, alpha: Value) -> tuple[Value, Value, Value]:
    """(x, alpha * x, 1 / alpha), all kept finite; the last is 0 where alpha is."""
    x = clip(x, -LARGEST, LARGEST)
    return x, clip(alpha * x, -LARGEST, LARGEST), where(abs(alpha) * LARGEST < 1, 0, 1 / alpha)


@builtin()
def snake(x: Value, alpha: Value) -> Value:
    """x + sin²(alpha * x) / alpha, and x where alpha is 0."""
    _, angle, inverse = _snake_parts(x, alpha)
    return fma(sin(angle) * inverse, sin(angle), x)


@snake.derivative
def _snake_slopes(x: Value, alpha: Value) -> tuple[Value, Value]:
    x, angle, inverse = _snake_parts(x, alpha)
    ratio = where(abs(angle) >= 2.0**-30, sin(angle) * inverse, x)  # sin(angle) / alpha
    # 1 + sin(2 * angle) would cancel where the slope touches zero.
    return (sin(angle) + cos(angle)) ** 2, 2 * (ratio * fma(x, cos(angle), -0.5 * ratio))
