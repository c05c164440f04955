"""Any product of batches of tensors as one call of BLAS, without broadcasting either operand."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from actop.arrays.library import Shape


class Folded:
    """alpha * a @ b as one product, for batches that broadcast, and summed down to `batch`.

    An axis that only `a` has joins the rows, one that only `b` has joins the columns, and a summed
    one joins K. Broadcasting them instead, as `torch.matmul` does, can take far more memory.
    """

    def __init__(
        self, a: Shape, b: Shape, batch: Shape | None = None, *, is_traced: bool = False
    ) -> None:
        rank, given = max(len(a), len(b)) - 2, (a, b)
        a, b = ((1,) * (rank + 2 - len(shape)) + shape for shape in (a, b))
        both = [axis for axis in range(rank) if a[axis] == b[axis]]
        summed = [axis for axis in both if batch is not None and batch[axis] != a[axis]]
        shared = [axis for axis in both if axis not in summed]
        rows = [axis for axis in range(rank) if axis not in both and b[axis] == 1]
        columns = [axis for axis in range(rank) if axis not in both and a[axis] == 1]
        down, across = rank, rank + 1
        # Inductor would apply addmm's alpha after rounding, but leaves baddbmm whole.
        first = [shared] * (bool(shared) or is_traced)
        self._a = _Folding(a, [*first, [*rows, *columns, down], [*summed, across]], given[0])
        self._b = _Folding(b, [*first, [*summed, down], [*rows, *columns, across]], given[1])
        self._multiply = torch.baddbmm if first else torch.addmm
        # Inductor's own product multiplies the addend by beta, so there it must be finite.
        self._addend = Tensor.new_zeros if is_traced else Tensor.new_empty
        axes = [*shared, *summed, *rows, down, *columns, across]
        extents = dict.fromkeys(summed, 1) | {axis: b[axis] for axis in (*columns, across)}
        self._shape = [extents.get(axis, a[axis]) for axis in axes]
        self._back: list[int] | None = sorted(range(len(axes)), key=axes.__getitem__)
        if _keeps_order(axes, dict(zip(axes, self._shape, strict=True))):
            self._shape, self._back = [self._shape[place] for place in self._back], None

    def __call__(self, a: Tensor, b: Tensor, alpha: float, out: Tensor | None = None) -> Tensor:
        """The C-ordered product, in `out` if that is given."""
        a, b = self._a(a), self._b(b)
        if out is None:
            z = self._multiply(self._addend(a, ()), a, b, beta=0, alpha=alpha)
        else:  # given an `out` of its own, torch's product ignores autocast
            shape = (*a.shape[:-1], b.shape[-1])
            z = a.new_empty(shape) if self._back else out if out.ndim == 2 else out.view(shape)
            self._multiply(z, a, b, beta=0, alpha=alpha, out=z)
            if not self._back:
                return out
        z = z if z.ndim == len(self._shape) == 2 else z.view(self._shape)
        z = z if self._back is None else z.permute(self._back)
        return z.contiguous() if out is None else out.copy_(z)


class _Folding:
    """Merges the axes of a tensor, which has `shape` but for leading ones, into these groups."""

    def __init__(self, shape: Shape, groups: Sequence[Sequence[int]], given: Shape) -> None:
        order = [axis for group in groups for axis in group]
        self._shape, self._order = shape, None if _keeps_order(order, shape) else order
        self._folded = tuple([math.prod(shape[axis] for axis in group) for group in groups])
        self._is_done = not self._order and self._folded == given

    def __call__(self, x: Tensor) -> Tensor:
        if self._order:
            x = x.reshape(self._shape).permute(self._order)
        return x if self._is_done else x.reshape(self._folded)


def _keeps_order(axes: Sequence[int], extents: Any) -> bool:
    """Whether putting axes in this order moves only those of length 1."""
    moved = [axis for axis in axes if extents[axis] != 1]
    return moved == sorted(moved)
