"""The catalogue from its definitions, sharing nothing with actop.

Each formula takes a library `m` first: `Float64` runs it on torch tensors, on any device, and
`Exact` on mpmath numbers. A slope is the derivative worked out by hand; the tests compare those
with numerical differentiation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import mpmath
import torch

FAR = 2000  # every exponential has reached its limit by here


class Float64:
    exp, expm1, log1p, tanh, erfc = torch.exp, torch.expm1, torch.log1p, torch.tanh, torch.erfc
    sin, cos, clip, sqrt, pi, number = torch.sin, torch.cos, torch.clamp, math.sqrt, math.pi, float

    @staticmethod
    def where(condition, a, b):
        a = torch.as_tensor(a, dtype=torch.float64, device=condition.device)
        return torch.where(condition, a, b)


class Exact:
    exp, expm1, log1p, tanh, erfc = mpmath.exp, mpmath.expm1, mpmath.log1p, mpmath.tanh, mpmath.erfc
    sin, cos, sqrt, pi, number = mpmath.sin, mpmath.cos, mpmath.sqrt, mpmath.pi, mpmath.mpf

    @staticmethod
    def where(condition, a, b):
        return mpmath.mpf(a if condition else b)

    @staticmethod
    def clip(x, low, high):
        return mpmath.mpf(min(max(x, low), high))


def near(m, x):
    return m.clip(x, -FAR, FAR)


def sigmoid(m, x):
    return 1 / (1 + m.exp(-near(m, x)))


def sigmoid_slope(m, x):
    return sigmoid(m, x) * sigmoid(m, -x)


def softplus(m, x, beta=1.0):
    return m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(near(m, beta * x)))) / beta


def gate(m, x, factor):
    """x * factor, where the factor vanishes on the far left."""
    return m.clip(x, -FAR, math.inf) * factor


def elu(m, x, alpha=1.0):
    return m.where(x > 0, x, alpha * m.expm1(near(m, x)))


def elu_slope(m, x, alpha=1.0):
    return m.where(x > 0, 1, alpha * m.exp(near(m, x)))


def selu_constants(m):
    return m.number("1.0507009873554804934193349852946"), m.number(
        "1.6732632423543772848170429916717"
    )


def normal_cdf(m, x):
    return m.erfc(-near(m, x) / m.sqrt(2)) / 2


def gelu_logit(m, x, cubic_weight=1):
    x = m.clip(x, -50, 50)
    return 2 * m.sqrt(2 / m.pi) * (x + cubic_weight * m.number("0.044715") * x**3)


def gelu(m, x, approximate="none"):
    return gate(m, x, sigmoid(m, gelu_logit(m, x)) if approximate == "tanh" else normal_cdf(m, x))


def gelu_slope(m, x, approximate="none"):
    x = near(m, x)
    if approximate == "tanh":
        logit = gelu_logit(m, x)
        return sigmoid(m, logit) + gelu_logit(m, x, cubic_weight=3) * sigmoid_slope(m, logit)
    return normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi)


def silu(m, x):
    return gate(m, x, sigmoid(m, x))


def silu_slope(m, x):
    return sigmoid(m, x) + near(m, x) * sigmoid_slope(m, x)


def mish_slope(m, x):
    soft = softplus(m, x)
    return m.tanh(soft) + near(m, x) * 4 * sigmoid_slope(m, 2 * soft) * sigmoid(m, x)


def tanhshrink(m, x):
    """Lambert's continued fraction gives tanh(x) = x / (1 + c), and then nothing cancels."""
    square, c = m.clip(x, -1, 1) ** 2, 0
    for odd in range(27, 1, -2):
        c = square / (odd + c)
    return m.where(abs(x) < 1, x * c / (1 + c), x - m.tanh(x))


def softsign(m, x):
    x = m.clip(x, -1e30, 1e30)
    return x / (1 + abs(x))


def relu(m, x):
    return m.where(x > 0, x, 0)


def step(m, x):
    return m.where(x > 0, 1, 0)


def between(m, x, low, high):
    return m.where((x > low) & (x < high), 1, 0)


def leaky_slope(m, x, negative_slope=0.01):
    return m.where(x > 0, 1, negative_slope)


def shrink_slope(m, x, lambd=0.5):
    return m.where(abs(x) > lambd, 1, 0)


def hardtanh_slope(m, x, min_val=-1.0, max_val=1.0):
    return between(m, x, min_val, max_val)


def snake_slopes(m, x, alpha):
    sine = m.sin(alpha * x)
    return 2 * m.sin(alpha * x + m.pi / 4) ** 2, x * m.sin(2 * alpha * x) / alpha - (
        sine / alpha
    ) ** 2


@dataclass(frozen=True)
class Reference:
    value: Callable
    slope: Callable  # a tuple of slopes for several inputs
    from_output: Callable | None = None
    inputs: int = 1
    required: dict = field(default_factory=dict)  # parameters that have no default
    others: tuple[dict, ...] = ()  # further parameters worth checking


def gated(value, slope, others=()):
    return Reference(
        lambda m, g, up, **p: value(m, g, **p) * up,
        lambda m, g, up, **p: (slope(m, g, **p) * up, value(m, g, **p)),
        inputs=2,
        others=others,
    )


TANH_FORM = ({"approximate": "tanh"},)
REFERENCES = {
    "relu": Reference(relu, step, step),
    "sigmoid": Reference(sigmoid, sigmoid_slope, lambda m, y: y * (1 - y)),
    "tanh": Reference(
        lambda m, x: m.tanh(x),
        lambda m, x: 4 * sigmoid_slope(m, 2 * x),
        lambda m, y: (1 - y) * (1 + y),
    ),
    "softplus": Reference(
        softplus,
        lambda m, x, beta=1.0: sigmoid(m, beta * x),
        lambda m, y, beta=1.0: -m.expm1(-near(m, beta * y)),
        others=({"beta": 0.3}, {"beta": 7.0}),
    ),
    "relu6": Reference(
        lambda m, x: m.clip(x, 0, 6),
        lambda m, x: between(m, x, 0, 6),
        lambda m, y: between(m, y, 0, 6),
    ),
    "leaky_relu": Reference(
        lambda m, x, negative_slope=0.01: m.where(x > 0, x, negative_slope * x),
        leaky_slope,
        leaky_slope,
        others=({"negative_slope": 0.2},),
    ),
    "prelu": Reference(
        lambda m, x, weight: m.where(x > 0, x, weight * x),
        lambda m, x, weight: (m.where(x > 0, 1, weight), m.where(x > 0, 0, x)),
        inputs=2,
    ),
    "squared_relu": Reference(lambda m, x: relu(m, x) ** 2, lambda m, x: 2 * relu(m, x)),
    "hardtanh": Reference(
        lambda m, x, min_val=-1.0, max_val=1.0: m.clip(x, min_val, max_val),
        hardtanh_slope,
        hardtanh_slope,
        others=({"min_val": -2.5, "max_val": 0.25},),
    ),
    "hardsigmoid": Reference(
        lambda m, x: m.clip(x + 3, 0, 6) / 6,
        lambda m, x: between(m, x, -3, 3) / 6,
        lambda m, y: between(m, y, 0, 1) / 6,
    ),
    "hardswish": Reference(
        lambda m, x: gate(m, x, m.clip(x + 3, 0, 6) / 6),
        lambda m, x: m.where(x <= -3, 0, m.where(x < 3, (2 * x + 3) / 6, 1)),
    ),
    "hardshrink": Reference(
        lambda m, x, lambd=0.5: m.where(abs(x) > lambd, x, 0),
        shrink_slope,
        others=({"lambd": 2.0},),
    ),
    "softshrink": Reference(
        lambda m, x, lambd=0.5: x - m.clip(x, -lambd, lambd), shrink_slope, others=({"lambd": 2.0},)
    ),
    "threshold": Reference(
        lambda m, x, threshold, value: m.where(x > threshold, x, value),
        lambda m, x, threshold, value: step(m, x - threshold),
        required={"threshold": 0.75, "value": -2.0},
    ),
    "elu": Reference(
        elu,
        elu_slope,
        lambda m, y, alpha=1.0: m.where(y > 0, 1, y + alpha),
        others=({"alpha": 0.5},),
    ),
    "celu": Reference(
        lambda m, x, alpha=1.0: m.where(x > 0, x, alpha * m.expm1(near(m, x / alpha))),
        lambda m, x, alpha=1.0: m.where(x > 0, 1, m.exp(near(m, x / alpha))),
        lambda m, y, alpha=1.0: m.where(y > 0, 1, y / alpha + 1),
        others=({"alpha": 0.75}, {"alpha": -1.5}),
    ),
    "selu": Reference(
        lambda m, x: selu_constants(m)[0] * elu(m, x, selu_constants(m)[1]),
        lambda m, x: selu_constants(m)[0] * elu_slope(m, x, selu_constants(m)[1]),
        lambda m, y: m.where(y > 0, selu_constants(m)[0], y + math.prod(selu_constants(m))),
    ),
    "gelu": Reference(gelu, gelu_slope, others=TANH_FORM),
    "quick_gelu": Reference(
        lambda m, x: gate(m, x, sigmoid(m, m.number("1.702") * x)),
        lambda m, x: silu_slope(m, m.number("1.702") * x),
    ),
    "silu": Reference(silu, silu_slope),
    "mish": Reference(lambda m, x: gate(m, x, m.tanh(softplus(m, x))), mish_slope),
    "log_sigmoid": Reference(
        lambda m, x: -softplus(m, -x),
        lambda m, x: sigmoid(m, -x),
        lambda m, y: -m.expm1(near(m, y)),
    ),
    "softsign": Reference(softsign, lambda m, x: 1 / (1 + abs(x)) ** 2),
    "tanhshrink": Reference(tanhshrink, lambda m, x: m.tanh(x) ** 2),
    "snake": Reference(
        lambda m, x, alpha: x + m.sin(alpha * x) ** 2 / alpha, snake_slopes, inputs=2
    ),
    "glu": gated(sigmoid, sigmoid_slope),
    "reglu": gated(relu, step),
    "geglu": gated(gelu, gelu_slope, TANH_FORM),
    "swiglu": gated(silu, silu_slope),
}
