"""What a user's formula runs on. It means what a NumPy value would, or raises TypeError."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from actop.functor.expression import Value, apply, number, truth_of, where


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError(f"an activation cannot use {what}")

    return refuse


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[..., Element]:
    def operate(*operands: Any) -> Element:
        is_python = all(map(_is_python, operands))
        return _call(ufunc, operands[::-1] if reflected else operands, is_python=is_python)

    return operate


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[..., Element], Callable[..., Element]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


class Element:
    """One element of an array, or a float parameter, whose value is not yet known.

    `is_python` marks a parameter, and what Python's operators make of parameters and numbers.
    Python's booleans add as integers, and NumPy's as booleans.
    """

    __slots__ = ("_is_python", "_value")

    def __init__(self, value: Value, *, is_python: bool = False) -> None:
        self._value, self._is_python = value, is_python

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance(parameter, float)` take the branch that it takes for a float."""
        if not self._is_python:
            return Element
        return bool if self._value.is_condition else float

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __pow__, __rpow__ = _both_ways(np.power)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __lt__, __gt__ = _both_ways(np.less)
    __le__, __ge__ = _both_ways(np.less_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __pos__, __neg__ = _operator(np.positive), _operator(np.negative)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    __bool__ = _refusal(
        "`if`, `and`, `or`, `min` or `max` on an element or a float parameter: "
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
    )
    __hash__ = _refusal(
        "an element or a float parameter in a set, or as a key: "
        "write np.where((p == a) | (p == b), ...), or make it an int or string parameter"
    )
    __float__ = __int__ = __index__ = _refusal(
        "float(), int() or the math module on an element: write np.exp for math.exp, and so on"
    )
    __array__ = _refusal("np.array or np.asarray: it sees one element at a time")
    __getitem__ = __iter__ = __len__ = _refusal("indexing or len(): it sees one element at a time")
    __mod__ = __rmod__ = _refusal("% (remainder): write x - y * np.floor(x / y)")
    __floordiv__ = __rfloordiv__ = _refusal("// (floor_divide): write np.floor(x / y)")
    __xor__ = __rxor__ = _refusal("^ (bitwise_xor): write ** for a power")
    __matmul__ = __rmatmul__ = _refusal("@ (matmul): it sees one element at a time")
    __round__ = _refusal("round(): write np.rint")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise TypeError(f"an activation cannot use .{name}: it sees one element at a time")
        raise AttributeError(f"an element in an activation has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Element:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in _UFUNCS:
            _refuse_function(name)
        if kwargs:
            raise TypeError(f"an activation cannot pass {next(iter(kwargs))}= to {name}")
        return _call(ufunc, args, is_python=False)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Element:
        if function is np.where and len(args) == 3:
            return _chosen(where(*map(unwrap, args)), among=args[1:])
        if function is not np.clip:
            _refuse_function(function.__name__)
        return _clip(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<element: {self._value.op}>"


def unwrap(value: Any) -> Any:
    """The node of an element, and anything else as it is."""
    return value._value if type(value) is Element else value


def _is_python(value: object) -> bool:
    return value._is_python if type(value) is Element else type(value) in (float, int, bool)


def _is_boolean(value: Any) -> bool:
    if type(value) in (Element, Value):
        return bool(unwrap(value).is_condition)
    return isinstance(value, bool | np.bool_ | np.ndarray) and np.result_type(value).kind == "b"


def _call(ufunc: np.ufunc, operands: tuple[Any, ...], *, is_python: bool) -> Element:
    result = _UFUNCS[ufunc.__name__](*map(unwrap, operands))
    # Such as +, which is then "or", and np.maximum.
    keeps_booleans = not is_python and "?" * ufunc.nin + "->?" in ufunc.types
    if keeps_booleans and all(map(_is_boolean, operands)):
        result = truth_of(result)
    return Element(result, is_python=is_python)


def _chosen(result: Value, among: Any) -> Element:
    """A choice among booleans is a boolean."""
    is_boolean = all(_is_boolean(value) for value in among if value is not None)
    return Element(truth_of(result) if is_boolean else result)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Element:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TypeError(f"an activation cannot pass {next(iter(named))}= to clip")
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return _chosen(apply("clip", *map(unwrap, (a, *bounds))), among=(a, low, high))


def _is_zero_or_one(value: Any) -> bool:
    """Whether it is a number such as `np.where(condition, 1, 0)`."""
    if not isinstance(value, Value) or value.op != "where":
        return False
    return all(v.is_constant(0) or v.is_constant(1) or _is_zero_or_one(v) for v in value.args[1:])


def _bitwise(connect: Callable[[Value, Value], Value], *operands: Any) -> Value:
    if not all(_is_boolean(value) or _is_zero_or_one(value) for value in operands):
        raise TypeError("&, | and ~ combine comparisons; put each in brackets: (x > 0) & (x < 1)")
    result = connect(*map(truth_of, operands))
    return result if all(map(_is_boolean, operands)) else number(result)


def _invert(value: Value) -> Value:
    if not value.is_condition:  # NumPy's ~1 is -2
        raise TypeError("~ inverts a comparison, not a number; put it in brackets: ~(x > 0)")
    return ~value


def _refuse_function(name: str) -> NoReturn:
    raise TypeError(
        f"an activation cannot use {name}. It may use arithmetic, comparisons, actop's operators "
        f"and {', '.join(_FUNCTIONS)}, abs, square, clip, where"
    )


_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "power", "tanh", "sin", "cos", "sign", "copysign"),
    *("floor", "ceil", "rint", "maximum", "minimum", "logaddexp", "erf", "erfc", "expit"),
)
_OPERATORS = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute"),
    *("less", "less_equal", "equal", "not_equal"),
)
_UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: partial(apply, name) for name in (*_FUNCTIONS, *_OPERATORS)},
    "positive": number,
    "square": lambda a: a * a,
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "bitwise_and": partial(_bitwise, operator.and_),
    "bitwise_or": partial(_bitwise, operator.or_),
    "invert": _invert,
}
