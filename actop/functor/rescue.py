"""Keeps a derived slope right when one of the chain rule's products flushes or overflows.

The slope of log(1 / (1 + exp(-x))) at -48 is 1e21 * 1e-42 * 1e21, and float32 has no 1e-42. No
order of the factors suits every formula. So a slope is computed plainly, beside a bound on what
flushing can have cost it. The rare element where that cost shows, or whose slope is not finite, is
computed again with an unbounded exponent.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from actop.functor.axis import REDUCTIONS, is_reduction
from actop.functor.elementary import unbounded
from actop.functor.elementary.unbounded import Unbounded
from actop.functor.expression import (
    FALSE,
    Value,
    ValueLike,
    input_at,
    node,
    rewrite,
    substitute,
    walk,
    where,
)
from actop.functor.functions import copysign, fma
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.functor.records import RECORDS

_NEGLIGIBLE = 512  # times the smallest normal number is below 1e-35, which a slope may lose
_CHAIN_RULE = {"times": "multiply", "over": "divide"}  # and the ordinary operation that each is
_PRODUCTS, _QUOTIENTS = ("times", "multiply"), ("over", "divide", "quotient")
_TAILS = {name: record.tail for name, record in RECORDS.items() if record.tail}
_LINEAR_AT_ZERO = [name for name, record in RECORDS.items() if record.is_linear_at_zero]
_ARITHMETIC: dict[str, Callable[..., Unbounded]] = {
    **dict.fromkeys(_PRODUCTS, unbounded.multiply),
    **dict.fromkeys(_QUOTIENTS, unbounded.divide),
    **dict.fromkeys(_LINEAR_AT_ZERO, lambda p, x: x),
    **{name: getattr(unbounded, name) for name in ("add", "subtract", "negative", "sqrt")},
}


class _Chain(NamedTuple):
    """A slope's nodes down to the factors that cannot have flushed, arguments first."""

    nodes: list[Value]
    derived: set[Value]  # made by the chain rule; the others are the formula's own values


def with_rescues(program: Program, precision: Precision) -> Program:
    """The program in ordinary operations, with each slope that is at risk under a "rarely" node.

    Such a node has the arguments (needed, usual, *leaves). Its value is `usual`, or where `needed`
    holds, what the program in its payload makes of the leaves.
    """
    rescued = rewrite(
        program.outputs, lambda old, args: _rescued(precision, *args) if old.op == "slope" else None
    )
    return Program(program.inputs, program.parameters, _ordinary(rescued))


def _ordinary(roots: Sequence[Value]) -> tuple[Value, ...]:
    return rewrite(
        roots, lambda old, args: node(_CHAIN_RULE[old.op], *args) if old.op in _CHAIN_RULE else None
    )


def _rescued(p: Precision, slope: Value, live: Value) -> Value:
    """Where `live` is false the slope is thrown away, and is often NaN."""
    nodes = walk([slope], is_leaf=is_reduction)
    chain, needed = _chain(nodes), FALSE
    if slope not in chain.derived:  # one written by hand is evaluated as written
        return slope
    loss = _loss(nodes, chain)
    if isinstance(loss, Value) or loss > _NEGLIGIBLE:
        unnoticed = fma(abs(slope), 2.0**-p.fraction_bits / p.smallest_normal, _NEGLIGIBLE)
        needed |= ~(unnoticed > loss)  # the bound itself may be infinite, or 0 * inf
    if _may_be_wrongly_infinite(chain):
        needed |= ~(abs(slope) < math.inf)
    if needed is FALSE:
        return slope
    leaves = [value for value in nodes if value.op in ("input", "parameter", "count", *REDUCTIONS)]
    moved = {leaf: input_at(index) for index, leaf in enumerate(leaves)}
    careful = _ordinary(substitute([unbounded.rounded(p, _unbounded(p, chain))], moved))
    return node("rarely", needed & live, slope, *leaves, payload=Program(len(leaves), 0, careful))


def _chain(nodes: list[Value]) -> _Chain:
    """`nodes` end with the slope."""
    derived: set[Value] = set()
    flushing: set[Value] = set()
    for value in nodes:
        joins = value.op in ("add", "where", "negative")
        if value.op in _CHAIN_RULE or (joins and not derived.isdisjoint(value.args)):
            derived.add(value)
        elif _may_flush(value, inherits=not flushing.isdisjoint(value.args)):
            flushing.add(value)
    chain, reached = [], {nodes[-1]}
    for value in reversed(nodes):
        if value in reached and (value in derived or value in flushing):
            chain.append(value)
            reached.update(() if value.op in _TAILS else value.args)
    return _Chain(chain[::-1], derived)


def _may_flush(value: Value, *, inherits: bool) -> bool:
    """Whether one of the formula's values may be zero by flushing, here or in an argument."""
    constants = [abs(arg.payload) for arg in value.args if arg.op == "constant"]
    if value.op in ("add", "subtract"):
        return inherits and not any(constants)
    if value.op == "multiply":  # 0.5 * x flushes only where x is negligible
        return inherits or not any(size * _NEGLIGIBLE >= 1 for size in constants)
    return value.op in ("divide", "power", *_TAILS) or (inherits and value.op in _ARITHMETIC)


def _may_be_wrongly_infinite(chain: _Chain) -> bool:
    """Whether it divides by what may flush, or goes on to shrink what may overflow."""
    members = set(chain.nodes)
    overflows: set[Value] = set()
    for value in chain.nodes:
        inherits = not overflows.isdisjoint(value.args)
        grows = any(arg.op == "constant" and abs(arg.payload) >= 1 for arg in value.args)
        if value.op == "over" and (inherits or value.args[1] in members):
            return True
        if value.op == "times" and inherits and not grows:
            return True
        if inherits or value.op in (*_CHAIN_RULE, "power"):
            overflows.add(value)
    return False


def _loss(nodes: list[Value], chain: _Chain) -> ValueLike:
    """A bound on the slope's error from flushing, in units of the smallest normal number.

    Each product may lose one unit, and scales what its factors have lost. The bound is a plain
    number where the formula's shape limits all those factors.
    """
    known = ranges(nodes)
    losses: dict[Value, ValueLike] = {}

    def plus_scaled(total: ValueLike, factor: Value, by: Value) -> ValueLike:
        low, high = known[by]
        if factor not in losses:
            return total
        size = max(-low, high) if max(-low, high) < math.inf else by if low >= 0 else abs(by)
        if isinstance(size, Value) or isinstance(losses[factor], Value):
            return fma(losses[factor], size, total)
        return losses[factor] * size + total

    terms: list[ValueLike]
    for value in chain.nodes:
        first, last = value.args[0], value.args[-1]
        if value.op in _TAILS:
            terms = [1]
        elif value.op in _PRODUCTS:
            terms = [plus_scaled(plus_scaled(1, first, last), last, first)]
        elif value.op in _QUOTIENTS:
            least = 0.5 if value.op == "quotient" else known[last].low
            terms = [
                1,
                losses[first] / (least if least > 0 else abs(last)) if first in losses else 0,
            ]
        elif value.op in ("sqrt", "power"):  # a root of a flushed number need not be small at all
            is_root = first in losses and not (last.op == "constant" and last.payload >= 1)
            terms = [where(first == 0, math.inf, 1) if is_root else 1]
        else:
            terms = [losses.get(arg, 0) for arg in value.args]
        if value.op == "where" and any(isinstance(term, Value) for term in terms):
            losses[value] = where(first, *terms[1:])
        else:
            losses[value] = reduce(add, [t for t in terms if isinstance(t, Value) or t] or [0])
    return losses[nodes[-1]]


def _unbounded(p: Precision, chain: _Chain) -> Unbounded:
    known: dict[Value, Unbounded] = {}

    def of(value: Value) -> Unbounded:
        return known.get(value) or unbounded.of(p, value)

    for value in chain.nodes:
        first, last = value.args[0], value.args[-1]
        is_lost = abs(value) < p.smallest_normal
        if value.op == "where":
            result = unbounded.choose(first, *map(of, value.args[1:]))
        elif value.op in _TAILS:
            result = _TAILS[value.op](p, first)
        elif value.op == "power":
            size = unbounded.power_of_size(p, of(first), last)
            result = size._replace(fraction=copysign(size.fraction, value))
            is_lost |= abs(value) == math.inf
        else:
            result = _ARITHMETIC[value.op](p, *map(of, value.args))
        if value.op in (*_TAILS, *_LINEAR_AT_ZERO, "power"):  # those forms serve only what was lost
            result = unbounded.choose(is_lost, result, unbounded.of(p, value))
        known[value] = result
    return known[chain.nodes[-1]]
