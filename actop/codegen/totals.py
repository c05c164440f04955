"""The arithmetic of a running sum or maximum, on scalars or on vectors."""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import I32
from actop.functor.expression import Value
from actop.functor.precision import DOUBLE

Combine = Callable[[ir.Value, ir.Value], ir.Value]


def nothing(kind: ir.Type, is_max: bool) -> ir.Value:
    """Gives the identity of a sum or of a maximum."""
    value = -math.inf if is_max else 0.0
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def larger(builder: ir.IRBuilder, total: ir.Value, term: ir.Value) -> ir.Value:
    """Gives the maximum in one instruction, which ignores a NaN `term`."""
    return builder.select(builder.fcmp_ordered(">", term, total), term, total)


def combiner(builder: ir.IRBuilder, is_max: bool) -> Combine:
    """Gives the operation of a sum or of a maximum. Both propagate a NaN from either side."""

    def maximum(total: ir.Value, term: ir.Value) -> ir.Value:
        is_nan = builder.fcmp_unordered("uno", term, term)
        return builder.select(is_nan, term, larger(builder, total, term))

    return maximum if is_max else builder.fadd


def in_pairs(combine: Combine, terms: Sequence[ir.Value]) -> ir.Value:
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(in_pairs(combine, terms[:half]), in_pairs(combine, terms[half:]))


def across(builder: ir.IRBuilder, combine: Combine, vector: ir.Value) -> ir.Value:
    """Reduces a vector's lanes to a scalar, by combining its halves."""
    while half := vector.type.count // 2:
        picks = (ir.VectorType(I32, half)(list(range(s, s + half))) for s in (0, half))
        vector = combine(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, I32(0))


def result(
    arithmetic: Arithmetic, reduction: Value, total: ir.Value, count: ir.Value, inverse: ir.Value
) -> ir.Value:
    """Finishes a reduction, given its total, and the row's length and 1 / length in float64."""
    builder, count, inverse = arithmetic.builder, *map(arithmetic.spread, (count, inverse))
    if reduction.op in ("sum", "amax"):
        return arithmetic.convert(total)
    if arithmetic.precision is DOUBLE:
        return builder.fdiv(total, count)
    mean = arithmetic.convert(builder.fmul(total, arithmetic.convert(inverse, total.type)))
    if reduction.op == "mean":
        return mean
    excess = builder.fsub(total, builder.fmul(arithmetic.convert(mean, total.type), count))
    return arithmetic.convert(builder.fmul(excess, inverse))
