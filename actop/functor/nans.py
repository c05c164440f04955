"""Whether the bits of a NaN result are the compiler's to choose.

An instruction passes on one of its NaN operands, and a compiler may swap operands, or fold a
negation into a product, differently in each copy of a loop.
"""

from actop.functor.axis import is_reduction
from actop.functor.expression import Value
from actop.functor.program import Program

_ARITHMETIC = (
    *("add", "subtract", "multiply", "fma", "sqrt", "approximate", "libm"),
    *("divide", "quotient", "vanishing_quotient"),
)
_SETS_SIGN = ("absolute", "negative", "copysign")


def _may_pass_nan(value: Value) -> list[Value]:
    """The arguments whose NaN can reach the result. In `where(x > 0, x, 0)` that of x cannot."""
    if value.op == "where" and value.args[0].op in ("less", "less_equal"):
        condition, then, otherwise = value.args
        if any(then is compared for compared in condition.args):
            return [otherwise]
    return [arg for arg in value.args if not arg.is_condition]


def may_mix_nans(program: Program) -> bool:
    """Whether different NaNs may meet in an operation of this lowered program."""
    sources: dict[Value, frozenset[Value]] = {}
    for value in program.nodes():
        if value.op == "rarely" or is_reduction(value):
            return True
        if value.op == "mostly" and may_mix_nans(value.payload):
            return True
        found = frozenset().union(*(sources[arg] for arg in _may_pass_nan(value)))
        is_negated = any(arg.op == "negative" and sources[arg] for arg in value.args)
        if value.op in _ARITHMETIC and (len(found) > 1 or is_negated):
            return True
        is_nan = value.op == "constant" and value.payload != value.payload
        is_source = value.op == "input" or is_nan or (value.op in _SETS_SIGN and found)
        sources[value] = frozenset([value]) if is_source else found
    return False
