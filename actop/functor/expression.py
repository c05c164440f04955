"""Expression graphs: their nodes, the arithmetic that builds them, and walks over them."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from actop.functor.locks import fork_safe

ValueLike: TypeAlias = "Value | float"

MAX_OPERATIONS = 2000
_CONDITIONS = frozenset(
    {"less", "less_equal", "equal", "not_equal", "and", "or", "not", "truth"}
    | {"dtype_is", "on_tensors", "unusual", "is_picked"}
)
_traced: ContextVar[set[Value] | None] = ContextVar("traced", default=None)

_interned: WeakValueDictionary[tuple[object, ...], Value] = WeakValueDictionary()
# Two threads must not each make the same node: a derivative would take them for two variables.
_interning = fork_safe(threading.RLock())


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Value, ValueLike], Value]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Value:
    """A node of an expression graph: a number or a condition, for one element of an array.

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
    __array_ufunc__ = None  # or an array on the left would become an array of nodes
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", reflected=True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", reflected=True)
    __pow__, __rpow__ = _arithmetic("power"), _arithmetic("power", reflected=True)
    __lt__, __gt__ = _arithmetic("less"), _arithmetic("less", reflected=True)
    __le__, __ge__ = _arithmetic("less_equal"), _arithmetic("less_equal", reflected=True)

    def __eq__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __and__(self, other: Value | bool) -> Value:
        return _connect("and", self, truth_of(other), neutral=TRUE)

    def __or__(self, other: Value | bool) -> Value:
        return _connect("or", self, truth_of(other), neutral=FALSE)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        if self.op == "truth":
            return FALSE if self is TRUE else TRUE
        return self.args[0] if self.op == "not" else node("not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("not known until the kernel runs: use where")

    def __repr__(self) -> str:
        return f"<node: {self.op}>"


def node(op: str, *args: Value, payload: Any = None) -> Value:
    """The one node with this operation, arguments and payload."""
    # The text of a float tells -0.0 from 0.0, and makes NaN equal to itself.
    key = (op, payload.hex() if op == "constant" else payload, *map(id, args))
    with _interning:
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
ON_TENSORS = node("on_tensors")
"""Whether a call's arrays are PyTorch's. Like their dtype, this is known before lowering."""


def as_scalar(value: Any) -> Any:
    """An array or tensor without axes as a Python number, unless it is being trained."""
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar and not getattr(value, "requires_grad", False) else value


def number(value: object) -> Value:
    """`value` as a numeric node. A condition counts as 0 or 1."""
    if isinstance(value, Value):
        return where(value, 1, 0) if value.is_condition else value
    if isinstance(value := as_scalar(value), numbers.Real):
        return node("constant", payload=float(value))
    if hasattr(value, "shape"):
        raise TypeError("an activation cannot capture an array: pass it as a positional input")
    raise TypeError(f"an activation computes with real numbers, not {type(value).__name__}")


def apply(op: str, *operands: ValueLike) -> Value:
    """A numeric operation, leaving out a multiplication or division by one."""
    args = tuple(map(number, operands))
    if op in ("multiply", "times", "divide", "over", "power") and args[1].is_constant(1):
        return args[0]
    if op in ("multiply", "times") and args[0].is_constant(1):
        return args[1]
    if op == "negative" and args[0].op == "constant":
        return number(-args[0].payload)
    return node(op, *args)


def truth_of(value: ValueLike) -> Value:
    """`value` as a condition. A number holds unless it is zero."""
    if not isinstance(value, Value):
        return TRUE if number(value).payload else FALSE
    return value if value.is_condition else value != 0


def where(condition: ValueLike, then: ValueLike, otherwise: ValueLike) -> Value:
    condition = truth_of(condition)
    if condition.op == "truth":
        return number(then if condition is TRUE else otherwise)
    a, b = number(then), number(otherwise)
    return a if a is b else node("where", condition, a, b)


def _connect(op: str, a: Value, b: Value, neutral: Value) -> Value:
    if a is neutral or a is b:
        return b
    if b is neutral:
        return a
    return ~neutral if "truth" in (a.op, b.op) else node(op, a, b)


def input_at(index: int) -> Value:
    return node("input", payload=index)


def parameter_at(index: int) -> Value:
    return node("parameter", payload=index)


def walk(roots: Iterable[Value], is_leaf: Callable[[Value], bool] | None = None) -> list[Value]:
    """Every node under `roots`, once each, arguments first. A deep graph needs no deep stack."""
    done: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        args = () if is_leaf and is_leaf(stack[-1]) else stack[-1].args
        if waiting := [arg for arg in args if arg not in done]:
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


def decided(roots: Iterable[Value], truths: dict[Value, Value]) -> tuple[Value, ...]:
    """The graph with some conditions known, and without the operations that then do nothing."""

    def decide(old: Value, args: tuple[Value, ...]) -> Value | None:
        if old in truths:
            return truths[old]
        if old.op == "not":
            return ~args[0]
        if old.op == "multiply":
            return apply(old.op, *args)
        if old.op == "subtract" and args[1] is number(0) is not old.args[1]:
            return args[0]
        return where(*args) if old.op == "where" else None

    return rewrite(roots, decide)


Listing: TypeAlias = tuple[list[tuple[str, Any, list[int]]], list[int]]
"""Each node's (operation, payload, places of its arguments), and the places of the roots."""


def to_listing(roots: Iterable[Value]) -> Listing:
    roots = tuple(roots)
    place = {value: index for index, value in enumerate(walk(roots))}
    lines = [(value.op, value.payload, [place[arg] for arg in value.args]) for value in place]
    return lines, [place[root] for root in roots]


def from_listing(listing: Listing) -> tuple[Value, ...]:
    lines, roots = listing
    values: list[Value] = []
    for op, payload, args in lines:
        values.append(node(op, *(values[place] for place in args), payload=payload))
    return tuple(values[place] for place in roots)
