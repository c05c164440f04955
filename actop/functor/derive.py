"""Derivatives of expressions, as expressions.

Slopes travel forward from an input, so `where` picks between finished slopes and the branch not
taken cannot leak a NaN. Products keep track of flat pieces, so that 0 * inf never arises on one.
That also lets slopes travel back from the result, where many inputs then share most of the work.

The chain rule's own products and quotients are the operations "times" and "over". They compute as
the ordinary ones do, but `rescue` steps in where one of them leaves the range of its type.
"""

from collections.abc import Iterable

from actop.functor.expression import (
    FALSE,
    TRUE,
    Value,
    ValueLike,
    apply,
    node,
    number,
    rewrite,
    walk,
    where,
)
from actop.functor.functions import over, times
from actop.functor.records import RECORDS

ZERO, ONE = number(0), number(1)
_FLAT_SEARCH_DEPTH = 6
_PRODUCTS, _QUOTIENTS = ("multiply", "times"), ("divide", "over")


def _split_flat(value: Value, depth: int = _FLAT_SEARCH_DEPTH) -> tuple[Value, Value]:
    """(live, rest): `value` is `rest` where `live` holds, and zero by construction elsewhere."""
    if value.is_constant(0):
        return FALSE, ZERO
    if depth == 0 or value.op not in ("where", "negative", *_PRODUCTS, *_QUOTIENTS):
        return TRUE, value
    if value.op == "where":
        condition = value.args[0]
        (live_a, a), (live_b, b) = (_split_flat(arg, depth - 1) for arg in value.args[1:])
        if live_a is FALSE:
            return ~condition & live_b, b
        if live_b is FALSE:
            return condition & live_a, a
        return (~condition | live_a) & (condition | live_b), where(condition, a, b)
    live, first = _split_flat(value.args[0], depth - 1)
    if value.op in _PRODUCTS:
        also_live, second = _split_flat(value.args[1], depth - 1)
        return live & also_live, apply(value.op, first, second)
    return live, apply(value.op, first, *value.args[1:])


def product(a: ValueLike, b: ValueLike) -> Value:
    """a * b for the chain rule: zero on a flat piece of either, whatever the other is there."""
    (live_a, a), (live_b, b) = _split_flat(number(a)), _split_flat(number(b))
    return where(live_a & live_b, times(a, b), 0)


def gradient(dy: Value, finished: Value, *variable: Value) -> Value:
    """dy times a finished slope.

    A "slope" node tells `rescue` where the slope is not flat, and the variable of a derived one.
    """
    live, rest = _split_flat(finished)
    marked = node("slope", rest, live, *variable) if rest.args else rest
    return where(live, dy * marked, 0)


def unmarked(roots: Iterable[Value]) -> tuple[Value, ...]:
    """Gradients without the marks that `gradient` left, so that they can be differentiated."""
    return rewrite(roots, lambda old, args: args[0] if old.op == "slope" else None)


def total(terms: Iterable[Value]) -> Value:
    """The sum of the terms, flat where all of them are."""
    result = ZERO
    for term in terms:
        if result.is_constant(0):
            result = term
        elif not term.is_constant(0):
            result = where(_split_flat(result)[0] | _split_flat(term)[0], result + term, 0)
    return result


def slope(y: Value, x: Value, leaves: frozenset[Value] = frozenset()) -> Value:
    """dy/dx, with the nodes in `leaves` taken as independent variables. `x` may be one of them."""
    slopes, (y,) = {x: ONE}, unmarked([y])
    for value in _differentiable_nodes(y, leaves):
        args = _arguments(value)
        if value.is_condition or not any(arg in slopes for arg in args):
            continue
        if value.op == "where":
            result = where(args[0], slopes.get(args[1], ZERO), slopes.get(args[2], ZERO))
        else:
            moving = [index for index, arg in enumerate(args) if arg in slopes]
            partials = _partials(value, moving)
            result = total(
                product(p, slopes[args[i]]) for i, p in zip(moving, partials, strict=True)
            )
        if not result.is_constant(0):
            slopes[value] = result
    return slopes.get(y, ZERO)


def shared_slope(y: Value, x: Value, leaves: frozenset[Value] = frozenset()) -> Value:
    """`slope` in reverse mode. The slopes of one y for several variables share their nodes."""
    (y,), moving = unmarked([y]), {x}
    nodes = [value for value in _differentiable_nodes(y, leaves) if not value.is_condition]
    for value in nodes:
        if not moving.isdisjoint(_arguments(value)):
            moving.add(value)
    terms = {y: [ONE]}
    for value in reversed(nodes):
        if value is x or value not in moving or (own := total(terms.get(value, ()))) is ZERO:
            continue
        args = _arguments(value)
        indices = [index for index, arg in enumerate(args) if arg in moving]
        if value.op == "where":
            shares = [where(args[0], *((own, 0) if i == 1 else (0, own))) for i in indices]
        else:
            shares = [_by_reciprocal(number(each), own) for each in _partials(value, indices)]
        for index, share in zip(indices, shares, strict=True):
            terms.setdefault(args[index], []).append(share)
    return total(terms.get(x, ()))


def _by_reciprocal(partial: Value, other: Value) -> Value:
    """A `product`, in which all the slopes that divide by one value share that division."""
    if partial.is_constant(-1):
        return -other
    if partial.op != "over":
        return product(partial, other)
    return product(partial.args[0], product(over(1, partial.args[1]), other))


def _arguments(value: Value) -> tuple[Value, ...]:
    """The first argument of a call is its body, which an operator's own derivative replaces."""
    return value.args[1:] if value.op == "call" else value.args


def _differentiable_nodes(y: Value, leaves: frozenset[Value]) -> list[Value]:
    """The nodes whose slopes make up that of `y`: not those that only a call's body uses."""
    order, needed = [v for v in walk([y], leaves.__contains__) if v not in leaves], {y}
    for value in reversed(order):
        if value in needed and not value.is_condition:
            needed.update(_arguments(value))
    return [value for value in order if value in needed]


def _partials(value: Value, indices: list[int]) -> list[ValueLike]:
    if value.op == "call":
        return list(unmarked(value.payload.partial(index, value.args[1:]) for index in indices))
    rule = RECORDS[value.op].slope
    assert rule, f"{value.op} has no slope"
    partials = rule(value, *value.args)
    return [partials[index] for index in indices] if isinstance(partials, tuple) else [partials]
