"""The symbolic value that a formula runs on, and the graph that the run leaves behind."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

Operand: TypeAlias = "Value | float"

MAX_OPERATIONS = 2000
_CONDITIONS = frozenset({"less", "less_equal", "equal", "not_equal", "and", "or", "not", "truth"})
_interned: WeakValueDictionary[tuple[object, ...], Value] = WeakValueDictionary()
_traced: ContextVar[set[Value] | None] = ContextVar("traced", default=None)


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError(f"an activation cannot use {what}")

    return refuse


class Value:
    """One element of an array, not yet known: a node of an expression graph.

    Nodes are interned, so a repeated subexpression is one object and identity is equality.
    `==` builds a comparison, as it does on an array; use `is` to compare nodes.
    """

    __slots__ = ("__weakref__", "args", "op", "payload")

    def __init__(self, op: str, args: tuple[Value, ...], payload: Any) -> None:
        self.op, self.args, self.payload = op, args, payload

    @property
    def is_condition(self) -> bool:
        return self.op in _CONDITIONS

    def is_constant(self, number: float) -> bool:
        return self.op == "constant" and self.payload == number

    __hash__ = object.__hash__
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", reflected=True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", reflected=True)
    __pow__, __rpow__ = _arithmetic("power"), _arithmetic("power", reflected=True)
    __lt__, __gt__ = _arithmetic("less"), _arithmetic("less", reflected=True)
    __le__, __ge__ = _arithmetic("less_equal"), _arithmetic("less_equal", reflected=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __and__(self, other: Value | bool) -> Value:
        return _connect("and", self, other, neutral=TRUE)

    def __or__(self, other: Value | bool) -> Value:
        return _connect("or", self, other, neutral=FALSE)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        if _condition(self).op == "truth":
            return FALSE if self is TRUE else TRUE
        return self.args[0] if self.op == "not" else node("not", self)

    __bool__ = _refusal(
        "`if`, `and`, `or`, `min` or `max` on an element or a float parameter: "
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum"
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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Value:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in _UFUNCS:
            _refuse_function(name)
        if kwargs:
            raise TypeError(f"an activation cannot pass {next(iter(kwargs))}= to {name}")
        return _UFUNCS[name](*args)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Value:
        if function is np.where and len(args) == 3:
            return where(*args)
        if function is not np.clip:
            _refuse_function(function.__name__)
        return _numpy_clip(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<element: {self.op}>"


def node(op: str, *args: Value, payload: Any = None) -> Value:
    """The one node with this operation, arguments and payload."""
    # The text of a float tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, payload.hex() if op == "constant" else payload, *map(id, args))
    value = _interned.get(key)
    if value is None:
        value = _interned[key] = Value(op, args, payload)
    if args and (traced := _traced.get()) is not None:
        traced.add(value)
        if len(traced) > MAX_OPERATIONS:
            raise ValueError(f"an activation may have at most {MAX_OPERATIONS} operations")
    return value


@contextmanager
def size_limit(*, applies: bool = True) -> Iterator[None]:
    """Stops a formula as soon as it has built too many distinct operations."""
    token = _traced.set(set() if applies else None)
    try:
        yield
    finally:
        _traced.reset(token)


TRUE, FALSE = node("truth", payload=True), node("truth", payload=False)


def number(value: object) -> Value:
    """`value` as a numeric node. A condition counts as 0 or 1."""
    if isinstance(value, Value):
        return where(value, 1, 0) if value.is_condition else value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real | np.bool_):
        return node("constant", payload=float(value))
    if hasattr(value, "shape"):
        raise TypeError("an activation cannot capture an array: pass it as a positional input")
    raise TypeError(f"an activation computes with real numbers, not {type(value).__name__}")


def apply(op: str, *operands: Operand) -> Value:
    """A numeric operation, leaving out a multiplication or division by one."""
    args = tuple(map(number, operands))
    if op in ("multiply", "divide", "power") and args[1].is_constant(1):
        return args[0]
    if op == "multiply" and args[0].is_constant(1):
        return args[1]
    if op == "negative" and args[0].op == "constant":
        return number(-args[0].payload)
    return node(op, *args)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    if not isinstance(condition, Value):
        condition = TRUE if number(condition).payload else FALSE
    elif not condition.is_condition:
        condition = condition != 0
    if condition.op == "truth":
        return number(then if condition is TRUE else otherwise)
    a, b = number(then), number(otherwise)
    return a if a is b else node("where", condition, a, b)


def _condition(value: object) -> Value:
    if isinstance(value, bool | np.bool_):
        return TRUE if value else FALSE
    if isinstance(value, Value) and value.is_condition:
        return value
    if isinstance(value, Value) and value.op == "where":  # np.where between two conditions
        choice, a, b = value.args
        if _is_flag(a) and _is_flag(b):
            return (choice & (a != 0)) | (~choice & (b != 0))
    raise TypeError("&, | and ~ combine comparisons; put each in brackets: (x > 0) & (x < 1)")


def _is_flag(value: Value) -> bool:
    if value.op == "where":
        return value.args[1].is_constant(1) and value.args[2].is_constant(0)
    return value.is_constant(0) or value.is_constant(1)


def _connect(op: str, left: object, right: object, neutral: Value) -> Value:
    a, b = _condition(left), _condition(right)
    if a is neutral or a is b:
        return b
    if b is neutral:
        return a
    return ~neutral if "truth" in (a.op, b.op) else node(op, a, b)


def _numpy_clip(
    a: Operand, a_min: Operand | None = None, a_max: Operand | None = None, **named: Any
) -> Value:
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise TypeError(f"an activation cannot pass {next(iter(named))}= to clip")
    return apply("clip", a, -math.inf if low is None else low, math.inf if high is None else high)


def _refuse_function(name: str) -> NoReturn:
    raise TypeError(
        f"an activation cannot use {name}. It may use arithmetic, comparisons, actop's operators "
        f"and {', '.join(_FUNCTIONS)}, abs, square, clip, where"
    )


def _applying(op: str) -> Callable[..., Value]:
    return lambda *operands: apply(op, *operands)


_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "power", "tanh", "sin", "cos", "sign", "copysign"),
    *("floor", "ceil", "rint", "maximum", "minimum", "logaddexp", "erf", "erfc", "expit"),
)
# A NumPy scalar on the left of an operator arrives as a ufunc too.
_OPERATORS = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute"),
    *("less", "less_equal", "equal", "not_equal"),
)
_UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: _applying(name) for name in (*_FUNCTIONS, *_OPERATORS)},
    "positive": number,
    "square": lambda a: a * a,
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "bitwise_and": lambda a, b: _condition(a) & b,
    "bitwise_or": lambda a, b: _condition(a) | b,
    "invert": lambda a: ~a,
}


def input_at(index: int) -> Value:
    return node("input", payload=index)


def parameter_at(index: int) -> Value:
    return node("parameter", payload=index)


def walk(roots: Iterable[Value]) -> list[Value]:
    """Every node under `roots`, once each, arguments first. A deep graph needs no deep stack."""
    done: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def rewrite(
    roots: Iterable[Value], replace: Callable[[Value, tuple[Value, ...]], Value | None]
) -> tuple[Value, ...]:
    """Rebuilds a graph from the leaves up. `replace` gets each node and its new arguments."""
    roots = tuple(roots)
    new: dict[Value, Value] = {}
    for old in walk(roots):
        args = tuple(new[arg] for arg in old.args)
        replacement = replace(old, args)
        new[old] = node(old.op, *args, payload=old.payload) if replacement is None else replacement
    return tuple(new[root] for root in roots)


def substitute(roots: Iterable[Value], mapping: dict[Value, Value]) -> tuple[Value, ...]:
    return rewrite(roots, lambda old, _: mapping.get(old))
