"""Derivatives of expressions, as expressions.

Slopes travel forward from an input, so `where` picks between finished slopes and the branch not
taken cannot leak a NaN. Products keep track of flat pieces, so that 0 * inf never arises on one.

The chain rule's own products and quotients are the operations "times" and "over". They compute as
the ordinary ones do, but `rescue` steps in where one of them leaves the range of its type.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from actop.functor import functions as f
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

ZERO, ONE = number(0), number(1)
_FLAT_SEARCH_DEPTH = 6
_PRODUCTS, _QUOTIENTS = ("multiply", "times"), ("divide", "over")


def _times(a: ValueLike, b: ValueLike) -> Value:
    return apply("times", a, b)


def _over(a: ValueLike, b: ValueLike) -> Value:
    return apply("over", a, b)


def _larger(a: Value, b: Value) -> Value:
    return where(a < b, 0, where(a == b, 0.5, 1))


def _power(y: Value, x: Value, p: Value) -> tuple[ValueLike, ValueLike]:
    if p.op == "constant":
        return (_times(p, x ** (p.payload - 1)) if p.payload else 0), 0
    # Each special case covers only where its product would be 0 * inf. A flat piece has no
    # derivatives, so one over all of p == 0 would lose the mixed one, which is 1 / x there.
    has_reciprocal = abs(x) * f.LARGEST >= 4
    for_x = where((p == 0) & ~has_reciprocal, 0, _times(p, x ** (p - 1)))
    vanishes = ((x == 0) & (p >= 0)) | ((x == math.inf) & (p < 0))
    return for_x, where(vanishes, 0, _times(y, f.log(x)))


def _clip(_: Value, x: Value, low: Value, high: Value) -> tuple[ValueLike, ...]:
    below, above = x < low, x > high
    return where(below | above, 0, 1), below & (low <= high), above | (low > high)


def _logaddexp(_: Value, a: Value, b: Value) -> tuple[ValueLike, ...]:
    gap = where((a == b) & (abs(a) == math.inf), 0, a - b)
    return f.expit(gap), f.expit(-gap)


def _bell(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * f.exp(-(x * x))


# The partial derivatives of each operation, from its result and its arguments.
_PARTIALS: dict[str, Callable[..., Sequence[ValueLike]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    **dict.fromkeys(_PRODUCTS, lambda y, a, b: (b, a)),
    **dict.fromkeys((*_QUOTIENTS, "quotient"), lambda y, a, b: (_over(1, b), _over(-y, b))),
    "fma": lambda y, a, b, c: (b, a, 1),
    "negative": lambda y, x: (-1,),
    "absolute": lambda y, x: (where(x == 0, 0, f.sign(x)),),
    "fold": lambda y, x: (where(x < 0, 1, -1),),
    "copysign": lambda y, x, s: (f.sign(x) * f.copysign(1, s), 0),
    "sign": lambda y, x: (0,),
    "floor": lambda y, x: (0,),
    "ceil": lambda y, x: (0,),
    "rint": lambda y, x: (0,),
    "maximum": lambda y, a, b: (_larger(a, b), _larger(b, a)),
    "minimum": lambda y, a, b: (_larger(b, a), _larger(a, b)),
    "clip": _clip,
    "sqrt": lambda y, x: (_over(0.5, y),),
    "power": _power,
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (f.exp(x),),
    "log": lambda y, x: (_over(1, x),),
    "log1p": lambda y, x: (_over(1, 1 + x),),
    "logaddexp": _logaddexp,
    "expit": lambda y, x: (f.expit_slope(x),),
    "tanh": lambda y, x: (4 * f.expit_slope(x + x),),
    "sin": lambda y, x: (f.cos(x),),
    "cos": lambda y, x: (-f.sin(x),),
    "erf": lambda y, x: (_bell(x),),
    "erfc": lambda y, x: (-_bell(x),),
    "gelu_slope": lambda y, x: (2 * f.normal_pdf(x) - x * (x * f.normal_pdf(x)),),
    "normal_pdf": lambda y, x: (-x * y,),
}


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


def _product(a: ValueLike, b: ValueLike) -> Value:
    """a * b for the chain rule: zero on a flat piece of either, whatever the other is there."""
    (live_a, a), (live_b, b) = _split_flat(number(a)), _split_flat(number(b))
    return where(live_a & live_b, _times(a, b), 0)


def gradient(dy: Value, finished: Value) -> Value:
    """dy times a finished slope, which is marked as one for `rescue`, with where it is not flat."""
    live, rest = _split_flat(finished)
    marked = node("slope", rest, live) if rest.args else rest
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


def slope(y: Value, x: Value) -> Value:
    """dy/dx, for a leaf `x`."""
    slopes = {x: ONE}
    for value in _differentiable_nodes(y):
        # The first argument of a call is its body, which an operator's own derivative replaces.
        args = value.args[1:] if value.op == "call" else value.args
        if value.is_condition or not any(arg in slopes for arg in args):
            continue
        if value.op == "where":
            result = where(args[0], slopes.get(args[1], ZERO), slopes.get(args[2], ZERO))
        else:
            moving = [index for index, arg in enumerate(args) if arg in slopes]
            partials = _partials(value, moving)
            result = total(
                _product(p, slopes[args[i]]) for i, p in zip(moving, partials, strict=True)
            )
        if not result.is_constant(0):
            slopes[value] = result
    return slopes.get(y, ZERO)


def _differentiable_nodes(y: Value) -> list[Value]:
    """The nodes whose slopes make up that of `y`: not those that only a call's body uses."""
    order, needed = walk([y]), {y}
    for value in reversed(order):
        if value in needed and not value.is_condition:
            needed.update(value.args[1:] if value.op == "call" else value.args)
    return [value for value in order if value in needed]


def _partials(value: Value, indices: list[int]) -> list[ValueLike]:
    if value.op == "call":
        return [value.payload.partial(index, value.args[1:]) for index in indices]
    partials = _PARTIALS[value.op](value, *value.args)
    return [partials[index] for index in indices]
