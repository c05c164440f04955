"""Short forms on the GPU's approximate instructions, good to 14 bits.

They serve only the catalogue's operators of one float input, in float16 and bfloat16, where the
result keeps 11 bits at most and every input can be checked.
"""

import math

from actop.functor.expression import Value, node, where
from actop.functor.functions import fma

_LOG2E = 1 / math.log(2)
_SERIES_LIMIT = 2.0**-6  # below this the instructions' absolute error would show


def _instruction(name: str, x: Value) -> Value:
    return node("approximate", x, payload=name)


def divide(a: Value, b: Value) -> Value:
    return a * _instruction("rcp", b)


def exp(x: Value) -> Value:
    return _instruction("ex2", x * _LOG2E)


def expm1(x: Value) -> Value:
    return where(abs(x) < _SERIES_LIMIT, fma(x * 0.5, x, x), exp(x) - 1)


def log1p(x: Value) -> Value:
    far = _instruction("lg2", x + 1) * math.log(2)
    return where(abs(x) < _SERIES_LIMIT / 2, fma(x * -0.5, x, x), far)


def tanh(x: Value) -> Value:
    far = fma(_instruction("rcp", _instruction("ex2", x * (2 * _LOG2E)) + 1), -2, 1)
    return where(abs(x) < _SERIES_LIMIT, x, far)


def expit(x: Value) -> Value:
    return _instruction("rcp", exp(-x) + 1)


def gaussian(a: Value) -> Value:
    """exp(-a^2 / 2)."""
    return _instruction("ex2", a * a * (-0.5 * _LOG2E))
