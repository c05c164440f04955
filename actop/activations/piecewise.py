"""Activations made of straight or quadratic pieces. Slopes at kinks are PyTorch's."""

from actop.activations.catalogue import builtin
from actop.activations.core import relu
from actop.functor.expression import Value, where
from actop.functor.functions import LARGEST, clip, copysign, fma, unless_nan
from actop.functor.functor import Rule

_LAMBD = Rule("lambd >= 0", lambda lambd: lambd >= 0)


def _flat_where(flat: Value, x: Value, slope: Value | float = 1) -> Value:
    """0 on the flat part, `slope` elsewhere, and NaN for a NaN x, which fails every comparison."""
    return where(flat, 0, unless_nan(x, slope))


def _scaled(factor: Value | float, x: Value) -> Value:
    """factor * x, but 0 * inf is 0: the limit of a flat piece."""
    return factor * where(factor == 0, clip(x, -LARGEST, LARGEST), x)


@builtin()
def relu6(x: Value) -> Value:
    """min(max(x, 0), 6). The slope at 0 and 6 is 0."""
    return clip(x, 0, 6)


@relu6.derivative
@relu6.derivative_from_output
def _relu6_slope(x: Value) -> Value:
    return _flat_where((x <= 0) | (x >= 6), x)


@builtin(
    from_output_needs=Rule(
        "negative_slope >= 0 for its output to decide its slope, so use backward",
        lambda negative_slope: negative_slope >= 0,
    )
)
def leaky_relu(x: Value, *, negative_slope: float = 0.01) -> Value:
    """x if x > 0, else negative_slope * x. The slope at 0 is negative_slope."""
    return where(x > 0, x, _scaled(negative_slope, x))


@leaky_relu.derivative
@leaky_relu.derivative_from_output
def _leaky_relu_slope(x: Value, *, negative_slope: float) -> Value:
    return _flat_where((x <= 0) & (negative_slope == 0), x, where(x > 0, 1, negative_slope))


@builtin()
def prelu(x: Value, weight: Value) -> Value:
    """x if x > 0, else weight * x, broadcast as in NumPy. The slope at 0 is the weight."""
    return where(x > 0, x, _scaled(weight, x))


@prelu.derivative
def _prelu_slopes(x: Value, weight: Value) -> tuple[Value, Value]:
    return unless_nan(x, where(x > 0, 1, weight)), where(x > 0, 0, x)


@builtin(configured=("relu2",))
def squared_relu(x: Value) -> Value:
    """max(x, 0)²."""
    return relu(x) ** 2


@squared_relu.derivative
def _squared_relu_slope(x: Value) -> Value:
    return where(x <= 0, 0, x + x)


@builtin(needs=Rule("min_val <= max_val", lambda min_val, max_val: min_val <= max_val))
def hardtanh(x: Value, *, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """x clipped to [min_val, max_val]. The slope at either end is 0."""
    return clip(x, min_val, max_val)


@hardtanh.derivative
@hardtanh.derivative_from_output
def _hardtanh_slope(x: Value, *, min_val: float, max_val: float) -> Value:
    return _flat_where((x <= min_val) | (x >= max_val), x)


@builtin()
def hardsigmoid(x: Value) -> Value:
    """relu6(x + 3) / 6. The slope at -3 and 3 is 0."""
    return clip(x + 3, 0, 6) * (1 / 6)


@hardsigmoid.derivative
def _hardsigmoid_slope(x: Value) -> Value:
    return _flat_where(abs(x) >= 3, x, 1 / 6)


@hardsigmoid.derivative_from_output
def _hardsigmoid_slope_from_output(y: Value) -> Value:
    return _flat_where((y <= 0) | (y >= 1), y, 1 / 6)


@builtin()
def hardswish(x: Value) -> Value:
    """x * hardsigmoid(x). The slope is 0 at -3 and 1 at 3."""
    return clip(x, low=-3) * hardsigmoid(x)


@hardswish.derivative
def _hardswish_slope(x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, 1, fma(x, 2, 3) * (1 / 6)))


@builtin(needs=_LAMBD)
def hardshrink(x: Value, *, lambd: float = 0.5) -> Value:
    """x if |x| > lambd, else 0. The slope at ±lambd is 0."""
    return where(abs(x) <= lambd, 0, x)


@builtin(needs=_LAMBD)
def softshrink(x: Value, *, lambd: float = 0.5) -> Value:
    """x moved towards 0 by lambd, and 0 if |x| <= lambd. The slope at ±lambd is 0."""
    return where(abs(x) <= lambd, 0, x - copysign(lambd, x))


@hardshrink.derivative
@softshrink.derivative
def _shrink_slope(x: Value, *, lambd: float) -> Value:
    return _flat_where(abs(x) <= lambd, x)


@builtin()
def threshold(x: Value, *, threshold: float, value: float) -> Value:
    """x if x > threshold, else value. The slope at the threshold is 0."""
    return where(x <= threshold, value, x)


@threshold.derivative
def _threshold_slope(x: Value, *, threshold: float) -> Value:
    return _flat_where(x <= threshold, x)
