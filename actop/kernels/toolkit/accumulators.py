"""Running sums that stay in registers."""

from collections.abc import Iterable
from itertools import cycle

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import I32, Int, Variable, Variables


class Accumulators(Variables):
    """A row of running sums, scalars or vectors, which start at zero."""

    def __init__(self, math: Arithmetic, count: int) -> None:
        self._math, self._zeros = math, [math.type(None)] * count
        super().__init__(math.code, self._zeros)

    def clear(self) -> None:
        self.set(self._zeros)

    def add(self, terms: Iterable[ir.Value]) -> None:
        for total, term in zip(self.each, terms, strict=True):
            total.set(self._math.builder.fadd(total.get(), term))

    def add_products(self, lefts: list[ir.Value], rights: list[ir.Value]) -> None:
        """Adds a product to each sum. A list with one factor serves all the sums."""
        for total, a, b in zip(self.each, cycle(lefts), cycle(rights)):
            total.set(self._math.multiply_add(a, b, total.get()))


class Reserve:
    """The leading parts of long float sums, so that their running sums stay small.

    They are in memory that is indexed from `zero`. If the assembler cannot know that number, they
    take no registers.
    """

    def __init__(self, math: Arithmetic, sums: list[Variable], zero: Int) -> None:
        self._math, self._sums, self._zero = math, sums, math.code.c_int(zero)
        self._array = math.code.reserve(ir.ArrayType(math.type, len(sums)))
        for place, _ in self._pairs():
            math.builder.store(math.type(0), place)

    def _pairs(self) -> list[tuple[ir.Value, Variable]]:
        """Hides the index anew each time, or LLVM would hold the parts in registers, and spill."""
        builder = self._math.builder
        hidden = self._math.code.assembly("", "=r,0", I32, [self._zero], ordered=True)
        first = builder.gep(self._array, [I32(0), hidden])
        return [(builder.gep(first, [I32(at)]), total) for at, total in enumerate(self._sums)]

    def take(self) -> None:
        """Takes over the running sums, and leaves in each what that addition rounded off."""
        builder = self._math.builder
        for place, total in self._pairs():
            before = builder.load(place)
            builder.store(after := builder.fadd(before, total.get()), place)
            lost = builder.fadd(builder.fsub(before, after), total.get())
            is_finite = builder.fcmp_ordered("==", builder.fsub(lost, lost), self._math.type(0))
            total.set(builder.select(is_finite, lost, self._math.type(0)))

    def give_back(self) -> None:
        for place, total in self._pairs():
            total.set(self._math.builder.fadd(self._math.builder.load(place), total.get()))
