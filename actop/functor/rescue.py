"""Keeps a derived slope right when one of the chain rule's products flushes or overflows.

The slope of log(1 / (1 + exp(-x))) at -48 is 1e21 * 1e-42 * 1e21, and float32 has no 1e-42. No
order of the factors suits every formula. So a slope is computed plainly, beside a bound on what
flushing can have cost it. The rare element where that cost shows, or whose slope is not finite, is
computed again: see `careful`.
"""

import math
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from actop.functor.axis import REDUCTIONS
from actop.functor.careful import careful_slope
from actop.functor.expression import FALSE, Value, ValueLike, node, rewrite, substitute, walk, where
from actop.functor.functions import fma, ordinary
from actop.functor.precision import SINGLE, Precision
from actop.functor.program import Program
from actop.functor.ranges import is_for_unusual_rows, ranges
from actop.functor.records import RECORDS, Range
from actop.functor.underflow import NEGLIGIBLE

_HUGE = SINGLE.largest
_CHAIN_RULE = ("times", "over")
_PRODUCTS, _QUOTIENTS = ("times", "multiply"), ("over", "divide", "quotient")
_TAILS = ("exp", "exp2", "expit", "erfc", "ndtr")  # which underflow where their arguments do not
_UNDERFLOWING_ALONG = (  # with an argument
    *(*_PRODUCTS, *_QUOTIENTS, "negative", "sqrt"),
    *(name for name, record in RECORDS.items() if record.is_linear_at_zero),
)
_NEVER_LARGER = (  # than their largest argument, or than 1
    *("where", "negative", "absolute", "fold", "maximum", "minimum", "clip", "call", "detach"),
    *("nonpositive", "widen", "sqrt", "cbrt", "gelu", "arcsinh"),
)


class _Chain(NamedTuple):
    """A slope's nodes down to the factors that cannot have flushed, arguments first."""

    nodes: list[Value]
    derived: set[Value]  # made by the chain rule; the others are the formula's own values


def with_rescues(program: Program, precision: Precision) -> Program:
    """The program in ordinary operations, with each slope that is at risk under a "rarely" node.

    Such a node has the arguments (needed, usual, *leaves). Its value is `usual`, or where `needed`
    holds, what the program in its payload makes of the leaves.
    """

    def rescue(old: Value, args: tuple[Value, ...]) -> Value | None:
        return node("result", _rescued(precision, *args)) if old.op == "slope" else None

    return replace(program, outputs=ordinary(rewrite(program.outputs, rescue)))


def _is_leaf(value: Value) -> bool:
    is_known = value.op in ("input", "parameter", "count", "position", "result", *REDUCTIONS)
    return is_known or is_for_unusual_rows(value)


def _rescued(p: Precision, slope: Value, live: Value, variable: Value | None = None) -> Value:
    """The slope, recomputed where it is at risk. Where `live` is false it is never used."""
    nodes = walk([slope], _is_leaf)
    chain, known, needed = _chain(nodes), ranges(walk([slope])), FALSE
    if slope not in chain.derived:  # a user's own slope is evaluated as written
        return slope
    loss = _loss(chain, known)
    if isinstance(loss, Value) or loss > NEGLIGIBLE:
        unnoticed = fma(abs(slope), 2.0**-p.fraction_bits / p.smallest_normal, NEGLIGIBLE)
        needed |= ~(unnoticed > loss)  # the slope may be NaN, and the bound infinite or 0 * inf
    if _may_be_wrongly_infinite(chain, known):
        needed |= ~(abs(slope) < math.inf)
    if needed is FALSE and _may_be_wrongly_nan(nodes, chain, known):
        needed = slope != slope
    usual, needed = substitute([slope, needed], _with_flushed_tails(nodes, chain))
    if needed is FALSE:
        return usual
    leaves = [value for value in nodes if _is_leaf(value)]
    careful = careful_slope(p, slope, leaves, chain.derived, variable)
    return node("rarely", needed & live, usual, *leaves, payload=careful)


def _with_flushed_tails(nodes: list[Value], chain: _Chain) -> dict[Value, Value]:
    """Maps each node to a copy in which the chain's `_TAILS` may flush, as `_loss` allows for."""
    new = {value: value for value in nodes}
    for value in chain.nodes:
        args = (new[arg] for arg in value.args)
        is_tail = value.op in _TAILS
        new[value] = node("result", value) if is_tail else node(value.op, *args)
    return new


def _chain(nodes: list[Value]) -> _Chain:
    """Finds the `_Chain` of the slope that is the last of `nodes`."""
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
        return inherits or not any(size * NEGLIGIBLE >= 1 for size in constants)
    return value.op in ("divide", "power", *_TAILS) or (
        inherits and value.op in _UNDERFLOWING_ALONG
    )


def _may_be_wrongly_infinite(chain: _Chain, known: dict[Value, Range]) -> bool:
    """Whether the chain divides by a value that may flush, or shrinks one that may overflow."""
    members = set(chain.nodes)
    overflows: set[Value] = set()
    for value in chain.nodes:
        inherits = not overflows.isdisjoint(value.args)
        grows = any(arg.op == "constant" and abs(arg.payload) >= 1 for arg in value.args)
        may_flush = value.args[-1] in members and known[value.args[-1]].least_size < 4 / _HUGE
        if value.op == "over" and (inherits or may_flush):
            return True
        if value.op == "times" and inherits and not grows:
            return True
        if inherits or (value.op in (*_CHAIN_RULE, "power") and known[value].size > _HUGE):
            overflows.add(value)
    return False


def _may_be_wrongly_nan(nodes: list[Value], chain: _Chain, known: dict[Value, Range]) -> bool:
    """Whether the chain rule may meet 0 * inf or inf - inf, though the leaves are finite."""
    infinite: set[Value] = set()
    for value in nodes:
        numbers = [arg for arg in value.args if not arg.is_condition]
        inherits = not infinite.isdisjoint(numbers)
        if value in chain.derived and value.op in ("times", "add"):
            is_safe = any(known[arg].least_size and arg not in infinite for arg in numbers)
            if inherits and not is_safe:
                return True
        if value.is_condition or _is_leaf(value) or known[value].size <= _HUGE:
            continue
        sizes = sorted(known[arg].size for arg in numbers)
        is_tame = (
            value.op in _NEVER_LARGER
            or (value.op in ("add", "subtract") and sizes[0] < math.inf)
            or (value.op in _PRODUCTS and sizes[0] <= 1)
        )
        if value.op != "quotient" and (inherits or not (is_tame or value in chain.derived)):
            infinite.add(value)
        if value.op == "over" and (inherits or not known[value.args[1]].least_size):
            infinite.add(value)
    return False


def _loss(chain: _Chain, known: dict[Value, Range]) -> ValueLike:
    """A bound on the slope's error from flushing, in units of the smallest normal number.

    Each product may lose one unit, and scales what its factors have lost. The bound is a plain
    number where the formula's shape limits all those factors.
    """
    losses: dict[Value, ValueLike] = {}

    def plus_scaled(total: ValueLike, factor: Value, by: Value) -> ValueLike:
        if factor not in losses:
            return total
        size: ValueLike = known[by].size
        if size == math.inf:
            size = by if known[by].low >= 0 else abs(by)
        if isinstance(size, Value) or isinstance(losses[factor], Value):
            return fma(losses[factor], size, total)
        return losses[factor] * size + total

    terms: list[ValueLike]
    for value in chain.nodes:
        first, last = value.args[0], value.args[-1]
        if known[value].least_size > SINGLE.smallest_normal and losses.keys().isdisjoint(
            value.args
        ):
            continue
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
    return losses.get(chain.nodes[-1], 0)
