"""How values are stored as codes: each is code * scale + bias.

Two 4-bit codes share a byte, with the even column in its low half.

A product decodes each weight whole, before it meets `x`. Sums of the codes and of the biases apart
would be quicker, but they cancel, and the bound of a float32 sum would be lost.
"""

from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.storage import ITEMSIZE
from actop.functor.expression import input_at
from actop.launch.job import ceil_div

STEP = 32  # columns of a weight that a kernel decodes at a time
LEAST_GROUP = 16  # columns
ALIGNMENT = 16  # bytes


class Coding(NamedTuple):
    """How a row is quantized."""

    bits: int
    affine: str  # the dtype of a scale and a bias, which lie side by side

    @property
    def pair_bytes(self) -> int:
        return 2 * ITEMSIZE[self.affine]


class Grouped(NamedTuple):
    """A weight's packed row: its codes, then a scale and a bias for each group, and padding."""

    bits: int
    affine: str
    inputs: int
    group_size: int | None  # None for the whole row

    @property
    def coding(self) -> Coding:
        return Coding(self.bits, self.affine)

    @property
    def padded(self) -> int:
        """The columns that have a code. Those past the inputs have a group too."""
        return ceil_div(self.inputs, STEP) * STEP

    @property
    def group(self) -> int:
        """The columns of a group, or 0 if there is only one."""
        return self.group_size if self.group_size and self.group_size < self.inputs else 0

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group) if self.group else 1

    @property
    def code_bytes(self) -> int:
        return self.padded * self.bits // 8

    @property
    def row_bytes(self) -> int:
        pairs = self.groups(self.padded) * self.coding.pair_bytes
        return self.code_bytes + ceil_div(pairs, ALIGNMENT) * ALIGNMENT


def values_of(
    math: Arithmetic, codes: list[ir.Value], pair: list[ir.Value], affine: str
) -> list[ir.Value]:
    """Gives code * scale + bias, rounded as NumPy does: only a float16 scale's product is exact."""
    scale, bias = pair
    if affine == "float16":
        return [math.multiply_add(each, scale, bias) for each in codes]
    # As operations of a formula, which no compiler may fuse.
    product, total = input_at(0) * input_at(1), input_at(0) + input_at(1)
    return [math.operate(total, [math.operate(product, [each, scale]), bias]) for each in codes]
