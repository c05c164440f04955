"""The total of a pass over a row, in vector registers."""

import math
from functools import partial, reduce
from typing import TypeAlias

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import F64, I1, Variable
from actop.codegen.totals import across, in_pairs, larger, nothing
from actop.launch.cpu.processor import processor


class RunningSum:
    """A sum in float64. Unless it `is_exact`, a few terms are first added in their own type."""

    def __init__(self, arithmetic: Arithmetic, *, is_exact: bool) -> None:
        self._math, self._builder, self._is_exact = arithmetic, arithmetic.builder, is_exact
        self._total = Variable(arithmetic.code, arithmetic.of(F64)(None))

    def add(self, terms: list[ir.Value], mask: ir.Value | None) -> None:
        builder, arithmetic = self._builder, self._math
        if mask is not None:
            terms = [builder.select(mask, term, term.type(None)) for term in terms]
        if not self._is_exact:
            terms = [in_pairs(builder.fadd, terms)]
        doubles = [arithmetic.convert(term, arithmetic.of(F64)) for term in terms]
        self._total.set(builder.fadd(self._total.get(), in_pairs(builder.fadd, doubles)))

    def result(self, per_row: Arithmetic) -> ir.Value:
        """Gives a sum for each lane, or the sum of all lanes if a value per row is a scalar."""
        total = self._total.get()
        return total if per_row.lanes else across(self._builder, self._builder.fadd, total)


class RunningCount:
    """A count of the elements where a condition holds, at one instruction for each vector.

    With AVX-512 that is a masked addition of floats. Otherwise a mask is -1 as an integer.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._builder, self._has_masks = arithmetic.builder, processor().vector_bytes == 64
        integers = arithmetic.of(ir.IntType(arithmetic.precision.bits))
        self._kind = arithmetic.type if self._has_masks else integers
        self._total = Variable(arithmetic.code, self._kind(None))

    def add(self, terms: list[ir.Value], mask: ir.Value | None) -> None:
        builder, kind, total = self._builder, self._kind, self._total.get()
        for holds in (term if mask is None else builder.and_(term, mask) for term in terms):
            if self._has_masks:
                total = builder.select(holds, builder.fadd(total, kind([1.0] * kind.count)), total)
            else:
                total = builder.sub(total, builder.sext(holds, kind))
        self._total.set(total)

    def result(self, per_row: Arithmetic) -> ir.Value:
        builder, total = self._builder, self._total.get()
        if not per_row.lanes:
            total = across(builder, builder.fadd if self._has_masks else builder.add, total)
        return (builder.fpext if self._has_masks else builder.sitofp)(total, per_row.of(F64))


class RunningMax:
    """A maximum that notes NaNs on the side: selecting them at each step trebles its latency."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._builder, self._larger = arithmetic.builder, partial(larger, arithmetic.builder)
        self._total = Variable(arithmetic.code, nothing(arithmetic.type, is_max=True))
        self._has_nan = Variable(arithmetic.code, arithmetic.of(I1)(None))

    def add(self, terms: list[ir.Value], mask: ir.Value | None) -> None:
        builder = self._builder
        if mask is not None:
            terms = [builder.select(mask, term, nothing(term.type, is_max=True)) for term in terms]
        pairs = zip(terms[::2], [*terms[1::2], terms[-1]], strict=False)
        nans = (builder.fcmp_unordered("uno", *pair) for pair in pairs)
        self._has_nan.set(builder.or_(self._has_nan.get(), reduce(builder.or_, nans)))
        self._total.set(self._larger(self._total.get(), in_pairs(self._larger, terms)))

    def result(self, per_row: Arithmetic) -> ir.Value:
        builder, total, has_nan = self._builder, self._total.get(), self._has_nan.get()
        if not per_row.lanes:
            lanes = builder.bitcast(has_nan, ir.IntType(has_nan.type.count))
            has_nan = builder.icmp_unsigned("!=", lanes, lanes.type(0))
            total = across(builder, self._larger, total)
        return builder.select(has_nan, per_row.constant(per_row.element, math.nan), total)


Running: TypeAlias = RunningSum | RunningCount | RunningMax
