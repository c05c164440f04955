"""Softmax and the norms: formulas that reduce along an axis."""

import math

from actop.activations.catalogue import builtin, written_out
from actop.functor.elementary.reductions import centred, row_mean, row_sum, row_supremum
from actop.functor.expression import Value, ValueLike, apply, where
from actop.functor.functions import (
    LARGEST,
    clip,
    detach,
    exp,
    fma,
    log_total,
    nonpositive,
    rough_exp,
    sqrt,
    unusual,
)
from actop.functor.functor import Rule
from actop.functor.precision import SINGLE, by_dtype
from actop.functor.signature import Axes

_EPS = Rule("eps >= 0", lambda eps, axis: eps >= 0)


def below_top(x: Value, axis: Axes) -> Value:
    """x less its row's largest, so that exp cannot overflow. No result depends on the shift."""
    return nonpositive(x - detach(row_supremum(x, axis)))


def _log_sum_exp(gap: Value, axis: Axes, keepdims: bool = True) -> Value:
    """log(sum(exp(gap))), for a row whose largest is 0.

    That term's 1 would round away the digits of the others, so they are also summed without it.
    """
    terms = exp(gap), where(gap == 0, 0, rough_exp(gap)), gap == 0
    return log_total(*(row_sum(term, axis, keepdims) for term in terms))


@builtin(saves_output=True)
def softmax(x: Value, *, axis: Axes = -1) -> Value:
    """exp(x) / sum(exp(x))."""
    e = exp(below_top(x, axis))
    # The clip changes nothing, but shows that neither flushing nor the slope needs care.
    return e * (1 / clip(row_sum(e, axis), 1, 2.0**48))


@written_out(softmax, "gradients")
def _softmax_gradient(gradient: Value, x: Value, *, axis: Axes) -> Value:
    """softmax's gradient, without a derived one's check for 0 * inf, which cannot arise."""
    e = exp(below_top(x, axis))
    inverse = 1 / row_sum(e, axis)
    return e * inverse * (gradient - row_sum(gradient * e, axis) * inverse)


@written_out(softmax, "from_output")
def _softmax_from_output(gradient: Value, y: Value, *, axis: Axes) -> Value:
    return y * (gradient - row_sum(gradient * y, axis))


@builtin(saves_output=True)
def log_softmax(x: Value, *, axis: Axes = -1) -> Value:
    """x - logsumexp(x)."""
    x = below_top(x, axis)
    return x - _log_sum_exp(x, axis)


@written_out(log_softmax, "gradients")
def _log_softmax_gradient(gradient: Value, x: Value, *, axis: Axes) -> Value:
    e = exp(below_top(x, axis))
    return fma(e, -row_sum(gradient, axis) / row_sum(e, axis), gradient)


@written_out(log_softmax, "from_output")
def _log_softmax_from_output(gradient: Value, y: Value, *, axis: Axes) -> Value:
    return fma(exp(y), -row_sum(gradient, axis), gradient)


@builtin()
def logsumexp(x: Value, *, axis: Axes = -1, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), with one value for each row."""
    top = detach(row_supremum(x, axis, keepdims))
    return where(abs(top) == math.inf, top, top + _log_sum_exp(below_top(x, axis), axis, keepdims))


def _mean_square(x: Value, axis: Axes) -> Value:
    return row_mean(x * x, axis)


def _is_far_from_one(mean_square: Value) -> Value:
    """Whether squares may have left the type's range, or a derivative's cube of a root would."""
    limit = by_dtype(lambda each: 2.0 ** (max(each.bias, SINGLE.bias) // 2 - 3))
    return unusual(~((mean_square < limit) & (mean_square * limit > 1)))


def _scale(is_needed: Value, size: Value, eps: float) -> Value:
    """A power of two that takes the larger of a row's size and the root of eps near to 1."""
    size = clip(apply("maximum", size, sqrt(eps)), 4 / LARGEST, LARGEST / 8)
    return where(is_needed, detach(apply("exp2", -apply("exponent", size))), 1)


def _rms_parts(x: Value, eps: float, axis: Axes) -> tuple[Value, Value, Value]:
    """(x scaled, 1 / its root mean square, the scale)."""
    scale = _scale(_is_far_from_one(_mean_square(x, axis) + eps), row_supremum(abs(x), axis), eps)
    x *= scale
    return x, 1 / sqrt(_mean_square(x, axis) + eps * scale * scale), scale


def _layer_parts(x: Value, eps: float, axis: Axes) -> tuple[Value, Value, Value]:
    """(x centred and scaled, 1 / its root mean square, the scale)."""
    is_far = _is_far_from_one(_mean_square(centred(x, axis), axis) + eps)
    top, depth = row_supremum(x, axis), row_supremum(-x, axis)
    # A constant row has only eps under its root, which scaling by its size could flush.
    level = where(is_far, where(top == -depth, detach(top), 0), 0)
    scale = _scale(is_far, where(top == -depth, 0, apply("maximum", top, depth)), eps)
    x = centred((x - level) * scale, axis)
    return x, 1 / sqrt(_mean_square(x, axis) + eps * scale * scale), scale


@builtin(needs=_EPS)
def rms_norm(x: Value, weight: ValueLike = 1.0, *, eps: float = 1e-6, axis: Axes = -1) -> Value:
    """x / sqrt(mean(x²) + eps) * weight."""
    x, inverse, _ = _rms_parts(x, eps, axis)
    return x * inverse * weight


@written_out(rms_norm, "gradients")
def _rms_norm_gradients(
    gradient: Value, x: Value, weight: Value, *, eps: float, axis: Axes
) -> tuple[Value, ...]:
    """rms_norm's gradients, without the derived ones' check for 0 * inf, which cannot arise."""
    (x, inverse, scale), weighted = _rms_parts(x, eps, axis), gradient * weight
    stretch = row_mean(weighted * x, axis) * inverse * inverse
    return fma(x, -stretch, weighted) * inverse * scale, gradient * (x * inverse)


@builtin(needs=_EPS)
def layer_norm(
    x: Value, weight: ValueLike = 1.0, bias: ValueLike = 0.0, *, eps: float = 1e-5, axis: Axes = -1
) -> Value:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    x, inverse, _ = _layer_parts(x, eps, axis)
    return fma(x * inverse, weight, bias)


@written_out(layer_norm, "gradients")
def _layer_norm_gradients(
    gradient: Value, x: Value, weight: Value, bias: Value, *, eps: float, axis: Axes
) -> tuple[Value, ...]:
    """layer_norm's gradients, without the derived ones' pass that adds up a zero term."""
    (x, inverse, scale), weighted = _layer_parts(x, eps, axis), gradient * weight
    stretch = row_mean(weighted * x, axis) * inverse * inverse
    return (
        fma(x, -stretch, weighted - row_mean(weighted, axis)) * inverse * scale,
        gradient * (x * inverse),
        gradient,
    )
