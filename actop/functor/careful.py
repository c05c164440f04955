"""A slope for the rare element, where plain arithmetic would lose it.

Three things differ from the plain slope. Exponents have no bounds, so nothing overflows or
underflows on the way. A zero that the variable moves is an infinitesimal, so the slope of
sqrt(x) * sqrt(x) at 0 is its limit. Any other zero is exact, and makes a product of the chain
rule zero whatever the other factor is: (t / x)^0.7 does not depend on x where t is 0.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_

from actop.functor.elementary import unbounded
from actop.functor.elementary.unbounded import Unbounded
from actop.functor.expression import (
    FALSE,
    TRUE,
    Value,
    input_at,
    node,
    number,
    substitute,
    walk,
    where,
)
from actop.functor.functions import copysign, ordinary
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.functor.ranges import ranges
from actop.functor.records import RECORDS

_ARITHMETIC: dict[str, Callable[..., Unbounded]] = {
    "over": unbounded.divide,
    "quotient": unbounded.divide,
    "fold": lambda p, x: unbounded.negative(p, unbounded.absolute(p, x)),
    **{name: getattr(unbounded, name) for name in ("add", "subtract", "multiply", "divide")},
    **{name: getattr(unbounded, name) for name in ("times", "fma", "negative", "absolute", "sqrt")},
}
_FAR = 2.0**100
_SCALING = ("multiply", "times", "divide", "over", "quotient", "fma", "power")
_CHOOSING = ("maximum", "minimum", "clip", "call", "detach", "widen", "nonpositive")
_CROSSING_ZERO = ("add", "subtract", "fma", "log", "log2", "log10", "erf")


def careful_slope(
    p: Precision, slope: Value, leaves: list[Value], derived: set[Value], variable: Value | None
) -> Program:
    """The slope as a program of its leaves. The chain rule made the nodes in `derived`."""
    side = input_at(-1)  # 1 or -1: the sign of the infinitesimals
    moved = {leaf: input_at(index) for index, leaf in enumerate((*leaves, side))}
    evaluation = _Evaluation(p, slope, leaves)
    zeros = evaluation.zeros(derived, variable)
    one_side = Program(len(moved), 0, ordinary(substitute([evaluation.slope(zeros, side)], moved)))
    inputs = [moved[leaf] for leaf in leaves]
    right, left = (
        node("rarely", TRUE, number(0), *inputs, number(sign), payload=one_side) for sign in (1, -1)
    )
    if zeros:  # at a kink, as of sqrt(x * x), the mean of both sides
        is_kink = (abs(left) < math.inf) & (abs(right) < math.inf) & (left != right)
        right = where(is_kink, left * 0.5 + right * 0.5, where(right != right, left, right))
    return Program(len(leaves), 0, (where(abs(right) < p.smallest_normal, 0, right),))


class _Evaluation:
    def __init__(self, p: Precision, slope: Value, leaves: list[Value]) -> None:
        self.p, self.leaves = p, dict.fromkeys(leaves)
        self.nodes, self.ranges = walk([slope], self.leaves.__contains__), ranges(walk([slope]))
        self.known: dict[Value, Unbounded] = {}  # the other nodes are right as plain numbers

    def zeros(self, derived: set[Value], variable: Value | None) -> list[Value]:
        """The variable, and the formula's values that it moves through zero, if there is a pole."""
        moving, poles = {variable}, []
        for value in self.nodes:
            if any(arg in moving for arg in value.args if not arg.is_condition):
                moving.add(value)
            if value.op in ("divide", "over", "power"):
                poles.append(value.args[value.op != "power"])
        if all(pole not in moving or self._is_ordinary(pole) for pole in poles):
            return []
        return [
            value
            for value in self.nodes
            if value in moving and value not in derived and not self._is_ordinary(value)
            if value is variable or value.op in _CROSSING_ZERO
        ]

    def slope(self, zeros: list[Value], side: Value) -> Value:
        places = {zero: place for place, zero in enumerate(zeros)}
        for value in self.nodes:
            if result := self._operate(value):
                self.known[value] = result
            if value in places:
                own, tiny = self._of(value), unbounded.infinitesimal(side, places[value])
                self.known[value] = unbounded.choose(own.fraction == 0, tiny, own)
        has_nan, plain = reduce(or_, [leaf != leaf for leaf in self.leaves], FALSE), self.nodes[-1]
        return where(has_nan & (plain != plain), plain, unbounded.rounded(self.p, self._of(plain)))

    def _is_ordinary(self, value: Value) -> bool:
        """Whether a node is always far from both ends of the type's range."""
        return self.ranges[value].least_size > 1 / _FAR and self.ranges[value].size < _FAR

    def _of(self, value: Value) -> Unbounded:
        return self.known.get(value) or unbounded.of(self.p, value)

    def _operate(self, value: Value) -> Unbounded | None:
        if value in self.leaves or value.is_condition or not value.args or self._is_ordinary(value):
            return None
        p, op, first, record = self.p, value.op, value.args[0], RECORDS[value.op]
        if op == "exp":
            return unbounded.exponential(p, first)
        if not record.tail and op not in _SCALING and self.known.keys().isdisjoint(value.args):
            return None
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](p, *map(self._of, value.args))
        if op == "where":
            return unbounded.choose(first, *map(self._of, value.args[1:]))
        plain, is_tiny = unbounded.of(p, value), abs(value) < p.smallest_normal
        is_lost = is_tiny | (abs(value) == math.inf)
        if record.tail:
            plain = unbounded.choose(is_lost, record.tail(p, first), plain)
        if op in _CHOOSING:
            for arg in reversed(value.args[: 1 if op == "call" else None]):
                if arg in self.known:
                    plain = unbounded.choose(value == arg, self.known[arg], plain)
            return plain
        if op in ("power", "cbrt"):
            exponent = value.args[1] if op == "power" else number(1 / 3)
            size = unbounded.power_of_size(p, self._of(first), exponent)
            signed = size._replace(fraction=copysign(size.fraction, value))
            return unbounded.choose(is_lost, signed, plain)
        if record.is_linear_at_zero:
            return unbounded.choose(is_tiny, self._of(first), plain)
        return plain if record.tail else None
