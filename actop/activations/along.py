"""Softmax and the norms: formulas that reduce along an axis."""

import math

from actop.activations.catalogue import builtin, from_output
from actop.functor.elementary.reductions import centred, row_max, row_mean, row_sum
from actop.functor.expression import Value, ValueLike, where
from actop.functor.functions import detach, exp, fma, log, nonpositive, sqrt
from actop.functor.functor import Rule

_EPS = Rule("eps >= 0", lambda eps, axis: eps >= 0)


def _below_top(x: Value, axis: int) -> Value:
    """x less its row's largest, so that exp cannot overflow. No result depends on the shift."""
    return nonpositive(x - detach(row_max(x, axis)))


@builtin(saves_output=True)
def softmax(x: Value, *, axis: int = -1) -> Value:
    """exp(x) / sum(exp(x))."""
    e = exp(_below_top(x, axis))
    return e * (1 / row_sum(e, axis))


@from_output(softmax)
def _softmax_from_output(gradient: Value, y: Value, *, axis: int) -> Value:
    return y * (gradient - row_sum(gradient * y, axis))


@builtin(saves_output=True)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """x - logsumexp(x)."""
    x = _below_top(x, axis)
    return x - log(row_sum(exp(x), axis))


@from_output(log_softmax)
def _log_softmax_from_output(gradient: Value, y: Value, *, axis: int) -> Value:
    return fma(exp(y), -row_sum(gradient, axis), gradient)


@builtin()
def logsumexp(x: Value, *, axis: int = -1, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), with one value for each row."""
    top, total = (
        detach(row_max(x, axis, keepdims)),
        row_sum(exp(_below_top(x, axis)), axis, keepdims),
    )
    return where(abs(top) == math.inf, top, top + log(total))


@builtin(needs=_EPS)
def layer_norm(
    x: Value, weight: ValueLike = 1.0, bias: ValueLike = 0.0, *, eps: float = 1e-5, axis: int = -1
) -> Value:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    x = centred(x, axis)
    return fma(x * (1 / sqrt(row_mean(x * x, axis) + eps)), weight, bias)


@builtin(needs=_EPS)
def rms_norm(x: Value, weight: ValueLike = 1.0, *, eps: float = 1e-6, axis: int = -1) -> Value:
    """x / sqrt(mean(x²) + eps) * weight."""
    return x * (1 / sqrt(row_mean(x * x, axis) + eps)) * weight
