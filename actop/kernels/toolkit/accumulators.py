"""Running sums that stay in registers."""

from collections.abc import Iterable
from itertools import cycle

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import Variables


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
