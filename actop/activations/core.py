"""relu, sigmoid, tanh and softplus."""

import math

from actop.activations.catalogue import builtin
from actop.functor.expression import Value, apply, where
from actop.functor.functions import exp, expit, expm1, fma, fold, log1p, unless_nan
from actop.functor.functor import Rule


@builtin(saves_output=True)
def relu(x: Value) -> Value:
    """max(x, 0). The slope at 0 is 0."""
    return where(x <= 0, 0, x)


@relu.derivative
@relu.derivative_from_output
def _relu_slope(x: Value) -> Value:
    return where(x <= 0, 0, unless_nan(x, 1))


@builtin(saves_output=True)
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return expit(x)


@sigmoid.derivative_from_output
def _sigmoid_slope(y: Value) -> Value:
    return y * (1 - y)


@builtin(saves_output=True)
def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    return apply("tanh", x)


@tanh.derivative_from_output
def _tanh_slope(y: Value) -> Value:
    return fma(-y, y, 1)


@builtin(needs=Rule("a finite beta > 0", lambda beta: 0 < beta < math.inf), alias="softrelu")
def softplus(x: Value, *, beta: float = 1.0) -> Value:
    """log(1 + exp(beta * x)) / beta: a relu with its corner rounded off."""
    # Taking relu(x) out keeps the exponent at or below zero, so nothing overflows. This
    # spelling of relu drops a NaN, which spares the CPU settling which of two NaNs wins.
    return fma(log1p(exp(fold(beta * x))), 1 / beta, where(x > 0, x, 0))


@softplus.derivative
def _softplus_slope(x: Value, *, beta: float) -> Value:
    return expit(beta * x)


@softplus.derivative_from_output
def _softplus_slope_from_output(y: Value, *, beta: float) -> Value:
    return -expm1(-beta * y)
