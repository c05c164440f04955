"""`matmul` and `linear` as sums: their shapes, and the products that give their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import Array, Shape
from actop.arrays.op import Axes
from actop.functor.shapes import broadcast
from actop.launch.planner import Buffer
from actop.ops.devices.entries import Sharer
from actop.ops.devices.work import Ending
from actop.ops.epilogue import Epilogue
from actop.ops.layer import Layer
from actop.ops.product import steps
from actop.ops.product.matrices import merged, runs_down, transposed, with_axis
from actop.ops.product.shared import ProductSharer
from actop.ops.sums import Sums, Types, with_rank

if TYPE_CHECKING:
    from actop.ops.product.tensors import TorchProduct


@dataclass(frozen=True)
class Matmul(Sums):
    """a @ b, with the shapes of `np.matmul`."""

    operands, takes_complex = ("a", "b"), True

    def shape(self, a: Shape, b: Shape) -> Shape:
        if not (a and b):
            raise ValueError(f"matmul: {'b' if a else 'a'} must have at least one axis")
        if a[-1] != (rows := b[-2:][0]):
            raise ValueError(f"matmul: a {a} has {a[-1]} columns, but b {b} has {rows} rows")
        if (batch := broadcast([a[:-2], b[:-2]])) is None:
            raise ValueError(f"matmul: the batches of a {a} and b {b} do not broadcast")
        return *batch, *a[-2:-1], *b[1:][-1:]

    def terms(self, a: Shape, b: Shape) -> int:
        return a[-1]

    def axes(self, a: int, b: int) -> Axes:
        rows, columns = ("row",) * (a > 1), ("column",) * (b > 1)
        first, second, both = ([f"batch {i}" for i in range(2 - n, 0)] for n in (a, b, max(a, b)))
        of_a, of_b, result = (
            (*first, *rows, "sum"),
            (*second, "sum", *columns),
            (*both, *rows, *columns),
        )
        return Axes([of_a, of_b], result, set(result))

    def arranged(self, a: Buffer, b: Buffer, others: Sequence[Buffer]) -> list[Buffer]:
        """Makes batches of matrices of one rank. A vector becomes a row or a column."""
        ranks = len(a.layout.shape), len(b.layout.shape)
        rank = max(*ranks, 2)
        others = [with_rank(each, rank - ranks.count(1)) for each in others]
        if ranks[1] == 1:
            b, *others = (with_axis(each, after=0) for each in (b, *others))
        if ranks[0] == 1:
            others = [with_axis(each, after=1) for each in others]
        return [with_rank(a, rank), with_rank(b, rank), *others]

    def add_steps(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
    ) -> None:
        if steps.add_kernel(draft, epilogue, types, buffers):
            return
        if draft.library.is_torch and not draft.written:  # which spares the views, and their time
            self.in_torch().add_steps(draft, epilogue, types, buffers[2:])
        else:
            steps.add_library_product(draft, epilogue, types, buffers)

    def add_gradient(
        self, draft: Draft, head: Epilogue, types: Types, place: int, buffers: Sequence[Buffer]
    ) -> None:
        a, b, dz, target = buffers
        left, right = (transposed(a), dz) if place else (dz, transposed(b))
        if runs_down(target.layout):
            left, right, target = map(transposed, (right, left, target))
        # The batch that an operand was broadcast to joins K, so the product itself sums over it.
        batch = enumerate(zip(target.layout.shape[:-2], dz.layout.shape, strict=False))
        summed = [axis for axis, (own, whole) in batch if own != whole]
        left = merged(draft, left, summed, -1, types.sums)
        right = merged(draft, right, summed, -2, types.sums)
        if not steps.add_kernel(draft, head, types, operands := [left, right, target]):
            steps.add_library_product(draft, head, types, operands)

    def in_torch(self) -> TorchProduct:
        return _torch_sums()(self)

    def sharer(self, a: Array, b: Array, types: Types, ending: Ending) -> Sharer:
        term = Layer(Matmul(), Epilogue(ending.epilogue.title), dtype=ending.dtype)
        return ProductSharer(a, b, types.cast or types.result, ending, term)


class Linear(Matmul):
    """x @ weight.T, with `weight` as (outputs, inputs)."""

    operands, takes_complex, adds_bias_on_gpu = ("x", "weight"), False, True

    def shape(self, a: Shape, b: Shape) -> Shape:
        if not a or len(b) != 2 or a[-1] != b[1]:
            raise ValueError(
                f"linear: x must be (..., inputs) and weight (outputs, inputs), not {a} and {b}"
            )
        return *a[:-1], b[0]

    def axes(self, a: int, b: int) -> Axes:
        (of_a, of_b), result, independent = super().axes(a, b)
        return Axes([of_a, of_b[::-1]], result, independent)

    def arranged(self, a: Buffer, b: Buffer, others: Sequence[Buffer]) -> list[Buffer]:
        return super().arranged(a, transposed(b), others)


@lazy
def _torch_sums() -> Callable[[Matmul], TorchProduct]:
    from actop.ops.product.tensors import TorchProduct

    return TorchProduct
