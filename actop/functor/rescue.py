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

from actop.functor.axis import REDUCTIONS, reduces
from actop.functor.careful import careful_slope
from actop.functor.expression import (
    FALSE,
    Value,
    ValueLike,
    input_at,
    node,
    number,
    substitute,
    walk,
    where,
)
from actop.functor.functions import fma, ordinary
from actop.functor.precision import SINGLE, Precision
from actop.functor.program import Program
from actop.functor.ranges import is_for_unusual_rows, ranges
from actop.functor.records import RECORDS, Range
from actop.functor.underflow import NEGLIGIBLE

_HUGE = SINGLE.largest
_FEW = 2  # slopes
_GRADUAL_ULPS = 4  # the most that an operation loses of a subnormal result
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


class _Risk(NamedTuple):
    """What can go wrong with one slope."""

    usual: Value  # the slope in plain arithmetic
    loss: Value | None  # a bound on what underflow has cost it, if that may show
    needed: Value  # where it must be computed again
    careful: Program  # which does so, from the leaves


def with_rescues(program: Program, precision: Precision) -> Program:
    """The program in ordinary operations, with each slope that is at risk under a "rarely" node.

    Such a node has the arguments (needed, usual, *leaves). Its value is `usual`, or where `needed`
    holds, what the program in its payload makes of the leaves.
    """
    # The tails of many peaks, or of distant pairs, underflow all the time. If they do so gradually,
    # which costs a lone slope too much, they seldom need a rescue.
    outputs = program.outputs
    is_gradual = not program.flushes and (len(outputs) > _FEW or reduces(outputs))
    while marks := _innermost_slopes(outputs):
        groups: dict[tuple[Value, frozenset[Value]], list[Value]] = {}
        for mark in marks:
            leaves = filter(_is_leaf, walk(mark.args[:1], _is_leaf))
            groups.setdefault((mark.args[1], frozenset(leaves)), []).append(mark)
        rescued: dict[Value, Value] = {}
        for (live, _), group in groups.items():
            rescued |= zip(group, _rescued(precision, group, live, is_gradual), strict=True)
        outputs = substitute(outputs, {mark: node("result", new) for mark, new in rescued.items()})
    return replace(program, outputs=ordinary(outputs))


def _innermost_slopes(roots: tuple[Value, ...]) -> list[Value]:
    marks, above = [], set[Value]()
    for value in walk(roots):
        if not above.isdisjoint(value.args):
            above.add(value)
        elif value.op == "slope":
            marks.append(value)
            above.add(value)
    return marks


def _is_leaf(value: Value) -> bool:
    is_known = value.op in ("input", "parameter", "count", "position", "result", *REDUCTIONS)
    return is_known or is_for_unusual_rows(value)


def _rescued(p: Precision, marks: list[Value], live: Value, is_gradual: bool) -> list[Value]:
    """Slopes of the same leaves, recomputed where at risk. None is used where `live` is false.

    Several share one rough test, and each makes its own only where that one fails.
    """
    leaves = list(filter(_is_leaf, walk([mark.args[0] for mark in marks], _is_leaf)))
    found = [_risk(p, leaves, is_gradual, mark.args[0], *mark.args[2:]) for mark in marks]
    risks = [each for each in found if isinstance(each, _Risk)]
    alarm = _alarm(risks) if len(risks) > _FEW and is_gradual else None

    def rescued(risk: _Risk) -> Value:
        own = node("rarely", risk.needed & live, risk.usual, *leaves, payload=risk.careful)
        if alarm is None:
            return own
        moved = {leaf: input_at(index) for index, leaf in enumerate(leaves)}
        tested = Program(len(leaves), 0, ordinary(substitute([own], moved)))
        return node("rarely", alarm & live, risk.usual, *leaves, payload=tested)

    return [rescued(each) if isinstance(each, _Risk) else each for each in found]


def _alarm(risks: list[_Risk]) -> Value:
    """A condition that holds wherever one of the slopes is `needed`, and takes fewer operations."""
    slopes = (risk.usual for risk in risks)
    unsigned = dict.fromkeys(each.args[0] if each.op == "negative" else each for each in slopes)
    alarm = ~(abs(_in_pairs(list(unsigned))) < math.inf)
    if losses := list(dict.fromkeys(risk.loss for risk in risks if risk.loss is not None)):
        alarm |= ~(_in_pairs(losses) < NEGLIGIBLE)
    return alarm


def _in_pairs(terms: list[Value]) -> Value:
    half = len(terms) // 2
    return _in_pairs(terms[:half]) + _in_pairs(terms[half:]) if half else terms[0]


def _risk(
    p: Precision, leaves: list[Value], is_gradual: bool, slope: Value, variable: Value | None = None
) -> _Risk | Value:
    """The slope's risk, or the slope itself if it has none."""
    nodes = walk([slope], _is_leaf)
    chain, known, needed = _chain(nodes), ranges(walk([slope])), FALSE
    if slope not in chain.derived:  # a user's own slope is evaluated as written
        return slope
    loss = _loss(chain, known, p, is_gradual)
    if may_show := isinstance(loss, Value) or loss > NEGLIGIBLE:
        unnoticed = fma(abs(slope), 2.0**-p.fraction_bits / p.smallest_normal, NEGLIGIBLE)
        needed |= ~(unnoticed > loss)  # the slope may be NaN, and the bound infinite or 0 * inf
    if _may_be_wrongly_infinite(chain, known):
        needed |= ~(abs(slope) < math.inf)
    if needed is FALSE and _may_be_wrongly_nan(nodes, chain, known):
        needed = slope != slope
    flushed = {} if is_gradual else _with_flushed_tails(nodes, chain)
    usual, needed, bound = substitute([slope, needed, number(loss)], flushed)
    if needed is FALSE:
        return usual
    careful = careful_slope(p, slope, leaves, chain.derived, variable)
    return _Risk(usual, bound if may_show else None, needed, careful)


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


def _loss(chain: _Chain, known: dict[Value, Range], p: Precision, is_gradual: bool) -> ValueLike:
    """A bound on the slope's error from flushing, in units of the smallest normal number.

    Each product may lose a unit, or under gradual underflow a few ULP, and scales what its factors
    have lost. The bound is a plain
    number where the formula's shape limits all those factors.
    """
    losses: dict[Value, ValueLike] = {}
    unit = _GRADUAL_ULPS * p.epsilon if is_gradual else 1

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
            terms = [unit]
        elif value.op in _PRODUCTS:
            terms = [plus_scaled(plus_scaled(unit, first, last), last, first)]
        elif value.op in _QUOTIENTS:
            least = 0.5 if value.op == "quotient" else known[last].low
            terms = [
                unit,
                losses[first] / (least if least > 0 else abs(last)) if first in losses else 0,
            ]
        elif value.op in ("sqrt", "power"):  # a root of a flushed number need not be small at all
            is_root = first in losses and not (last.op == "constant" and last.payload >= 1)
            is_tiny = abs(first) < p.smallest_normal if is_gradual else first == 0
            terms = [where(is_tiny, math.inf, unit) if is_root else unit]
        else:
            terms = [losses.get(arg, 0) for arg in value.args]
        if value.op == "where" and any(isinstance(term, Value) for term in terms):
            losses[value] = where(first, *terms[1:])
        else:
            losses[value] = reduce(add, [t for t in terms if isinstance(t, Value) or t] or [0])
    return losses.get(chain.nodes[-1], 0)
