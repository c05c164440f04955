"""Softmax and the norms: formulas that reduce along an axis."""

import math

from actop.activations.catalogue import builtin, written_out
from actop.functor.elementary.reductions import centred, row_mean, row_sum, row_supremum
from actop.functor.expression import Value, ValueLike, where
from actop.functor.functions import clip, detach, exp, fma, log_total, nonpositive, sqrt
from actop.functor.functor import Rule

_EPS = Rule("eps >= 0", lambda eps, axis: eps >= 0)


def _below_top(x: Value, axis: int) -> Value:
    """x less its row's largest, so that exp cannot overflow. No result depends on the shift."""
    return nonpositive(x - detach(row_supremum(x, axis)))


def _log_sum_exp(gap: Value, axis: int, keepdims: bool = True) -> Value:
    """log(sum(exp(gap))), for a row whose largest is 0.

    That term's 1 would round away the digits of the others, so they are also summed without it.
    """
    e = exp(gap)
    return log_total(row_sum(e, axis, keepdims), row_sum(where(gap < 0, e, 0), axis, keepdims))


@builtin(saves_output=True)
def softmax(x: Value, *, axis: int = -1) -> Value:
    """exp(x) / sum(exp(x))."""
    e = exp(_below_top(x, axis))
    return e * (1 / clip(row_sum(e, axis), low=1))  # as it is, so a flushed `e` stays negligible


@written_out(softmax, "from_output")
def _softmax_from_output(gradient: Value, y: Value, *, axis: int) -> Value:
    return y * (gradient - row_sum(gradient * y, axis))


@builtin(saves_output=True)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    """x - logsumexp(x)."""
    x = _below_top(x, axis)
    return x - _log_sum_exp(x, axis)


@written_out(log_softmax, "from_output")
def _log_softmax_from_output(gradient: Value, y: Value, *, axis: int) -> Value:
    return fma(exp(y), -row_sum(gradient, axis), gradient)


@builtin()
def logsumexp(x: Value, *, axis: int = -1, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), with one value for each row."""
    top = detach(row_supremum(x, axis, keepdims))
    return where(abs(top) == math.inf, top, top + _log_sum_exp(_below_top(x, axis), axis, keepdims))


def _inverse_rms(x: Value, eps: float, axis: int) -> Value:
    return 1 / sqrt(row_mean(x * x, axis) + eps)


@builtin(needs=_EPS)
def rms_norm(x: Value, weight: ValueLike = 1.0, *, eps: float = 1e-6, axis: int = -1) -> Value:
    """x / sqrt(mean(x²) + eps) * weight."""
    return x * _inverse_rms(x, eps, axis) * weight


@builtin(needs=_EPS)
def layer_norm(
    x: Value, weight: ValueLike = 1.0, bias: ValueLike = 0.0, *, eps: float = 1e-5, axis: int = -1
) -> Value:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    x = centred(x, axis)
    return fma(x * _inverse_rms(x, eps, axis), weight, bias)


@written_out(layer_norm, "gradients")
def _layer_norm_gradients(
    gradient: Value, x: Value, weight: Value, bias: Value, *, eps: float, axis: int
) -> tuple[Value, ...]:
    """The derived ones take a pass more, to add up a term that is zero."""
    x, weighted = centred(x, axis), gradient * weight
    scale = _inverse_rms(x, eps, axis)
    stretch = row_mean(weighted * x, axis) * scale * scale
    return (
        fma(x, -stretch, weighted - row_mean(weighted, axis)) * scale,
        gradient * (x * scale),
        gradient,
    )
