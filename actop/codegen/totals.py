"""The arithmetic of a running sum or maximum, on scalars or on vectors."""

import math
from collections.abc import Sequence

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, I32
from actop.functor.expression import Value


def nothing(kind: ir.Type, is_max: bool) -> ir.Value:
    """The total of no terms."""
    value = -math.inf if is_max else 0.0
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def combine(builder: ir.IRBuilder, is_max: bool, total: ir.Value, term: ir.Value) -> ir.Value:
    """A NaN on either side stays."""
    if not is_max:
        return builder.fadd(total, term)
    larger = builder.select(builder.fcmp_ordered(">", term, total), term, total)
    return builder.select(builder.fcmp_unordered("uno", term, term), term, larger)


def in_pairs(builder: ir.IRBuilder, is_max: bool, terms: Sequence[ir.Value]) -> ir.Value:
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return combine(builder, is_max, *(in_pairs(builder, is_max, half) for half in halves))


def across(builder: ir.IRBuilder, is_max: bool, vector: ir.Value) -> ir.Value:
    """The total of the lanes, by combining halves."""
    while half := vector.type.count // 2:
        picks = (ir.VectorType(I32, half)(list(range(s, s + half))) for s in (0, half))
        vector = combine(
            builder, is_max, *(builder.shuffle_vector(vector, vector, p) for p in picks)
        )
    return builder.extract_element(vector, I32(0))


def result(arithmetic: Arithmetic, reduction: Value, total: ir.Value, count: ir.Value) -> ir.Value:
    """A reduction's value, from its total and the row's length. Both are float64 for a sum."""
    if reduction.op in ("sum", "amax"):
        return arithmetic.convert(total)
    mean = arithmetic.builder.fdiv(total, arithmetic.spread(count))
    rounded = arithmetic.convert(mean)
    if reduction.op == "mean":
        return rounded
    error = arithmetic.builder.fsub(mean, arithmetic.convert(rounded, arithmetic.of(F64)))
    return arithmetic.convert(error)
