"""Conditions: comparisons, tests, and ways to combine them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from actop.functor.expression import Value, ValueLike, apply, number, truth_of
from actop.functor.functions import copysign
from actop.functor.records import composite, record


def is_boolean(value: Any) -> bool:
    return value.is_condition if isinstance(value, Value) else isinstance(value, bool)


def _is_zero_or_one(value: Any) -> bool:
    """Whether a value is a choice of 0 or 1, such as `np.where(condition, 1, 0)`."""
    if not isinstance(value, Value) or value.op != "where":
        return False
    return all(v.is_constant(0) or v.is_constant(1) or _is_zero_or_one(v) for v in value.args[1:])


def _either_alone(a: Value, b: Value) -> Value:
    return (a | b) & ~(a & b)


def _logical(connect: Callable[..., Value], *operands: Any) -> Value:
    return connect(*map(truth_of, operands))


def _bitwise(connect: Callable[..., Value], *operands: Any) -> Value:
    if not all(is_boolean(value) or _is_zero_or_one(value) for value in operands):
        hint = "write ** for a power" if connect is _either_alone else "put each in brackets"
        raise TypeError(f"&, | and ^ combine comparisons, as in (x > 0) & (x < 1): {hint}")
    result = _logical(connect, *operands)
    return result if all(map(is_boolean, operands)) else number(result)


record("less", numpy="less", torch="lt less")
record("less_equal", numpy="less_equal", torch="le less_equal")
record("equal", numpy="equal", torch="eq")
record("not_equal", numpy="not_equal", torch="ne not_equal")
record("greater", numpy="greater", torch="gt greater", call=lambda a, b: apply("less", b, a))
record(
    "greater_equal",
    numpy="greater_equal",
    torch="ge greater_equal",
    call=lambda a, b: apply("less_equal", b, a),
)

for _name, _connect in (("and", operator.and_), ("or", operator.or_), ("xor", _either_alone)):
    _plain, _strict = f"logical_{_name}", f"bitwise_{_name}"
    record(_name, numpy=_plain, torch=_plain, call=partial(_logical, _connect))
    record(_strict, numpy=_strict, torch=_strict, call=partial(_bitwise, _connect))
record("not", numpy="logical_not", torch="logical_not", call=lambda x: ~truth_of(x))


@composite(numpy="invert", torch="bitwise_not")
def _invert(x: Value) -> Value:
    if not x.is_condition:  # NumPy's ~1 is -2
        raise TypeError("~ inverts a comparison, not a number; put it in brackets: ~(x > 0)")
    return ~x


for _name, _test in {
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "signbit": lambda x: copysign(1, x) < 0,
}.items():
    record(_name, numpy=_name, torch=_name, call=_test)


@composite(numpy="isclose", torch="isclose")
def _isclose(
    a: ValueLike, b: ValueLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    a, b = number(a), number(b)
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf)
    return is_near | (a == b) | ((a != a) & (b != b) & equal_nan)
