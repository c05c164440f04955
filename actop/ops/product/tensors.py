"""Products by torch's own kernels: as a step of a plan, and where torch must follow them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.arrays.draft import Draft
from actop.arrays.library import Shape
from actop.launch.planner import Buffer
from actop.ops.sums import Types
from actop.ops.tensors import cast


class _Folded:
    """alpha * a @ b as one `baddbmm`, for batches that broadcast, and summed down to `batch`.

    An axis that only `a` has joins the rows, one that only `b` has joins the columns, and a summed
    one joins K. Broadcasting them instead, as `torch.matmul` does, can take far more memory.
    """

    def __init__(self, a: Shape, b: Shape, batch: Shape | None = None) -> None:
        rank = max(len(a), len(b)) - 2
        a, b = ((1,) * (rank + 2 - len(shape)) + shape for shape in (a, b))
        both = [axis for axis in range(rank) if a[axis] == b[axis]]
        summed = [axis for axis in both if batch is not None and batch[axis] != a[axis]]
        shared = [axis for axis in both if axis not in summed]
        rows = [axis for axis in range(rank) if axis not in both and b[axis] == 1]
        columns = [axis for axis in range(rank) if axis not in both and a[axis] == 1]
        down, across = rank, rank + 1
        self._a = _Folding(a, [shared, [*rows, *columns, down], [*summed, across]])
        self._b = _Folding(b, [shared, [*summed, down], [*rows, *columns, across]])
        axes = [*shared, *summed, *rows, down, *columns, across]
        extents = dict.fromkeys(summed, 1) | {axis: b[axis] for axis in (*columns, across)}
        self._shape = [extents.get(axis, a[axis]) for axis in axes]
        self._back: list[int] | None = sorted(range(len(axes)), key=axes.__getitem__)
        if _keeps_order(axes, dict(zip(axes, self._shape, strict=True))):
            self._shape, self._back = [self._shape[place] for place in self._back], None

    def __call__(self, a: Tensor, b: Tensor, alpha: float, out: Tensor | None = None) -> Tensor:
        """`out` is C-ordered."""
        a, b = self._a(a), self._b(b)
        if out is not None and self._back is None:
            return out.view(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=alpha)
        # Inductor's own product multiplies the addend by beta, so there it must be finite.
        unread = a.new_zeros(()) if torch.compiler.is_compiling() else a.new_empty(())
        z = torch.baddbmm(unread, a, b, beta=0, alpha=alpha).view(self._shape)
        z = z if self._back is None else z.permute(self._back)
        return z.contiguous() if out is None else out.copy_(z)


class _Folding:
    """Merges a tensor's axes into three, one for each of these groups."""

    def __init__(self, shape: Shape, groups: Sequence[Sequence[int]]) -> None:
        order = [axis for group in groups for axis in group]
        self._shape, self._order = shape, None if _keeps_order(order, shape) else order
        self._folded = [math.prod(shape[axis] for axis in group) for group in groups]

    def __call__(self, x: Tensor) -> Tensor:
        if self._order:
            x = x.reshape(self._shape).permute(self._order)
        return x.reshape(self._folded)


def _keeps_order(axes: Sequence[int], extents: Any) -> bool:
    """Whether putting axes in this order moves only those of length 1."""
    moved = [axis for axis in axes if extents[axis] != 1]
    return moved == sorted(moved)


def _shares_a_batch(a: Shape, b: Shape) -> bool:
    """Whether `torch.matmul` would make neither operand larger."""
    return len(b) <= 2 or a[:-2] == b[:-2]


def multiplier(draft: Draft, operands: Sequence[Buffer], is_scaled: bool) -> Callable[..., Any]:
    left, right, sums, *rest = map(draft.viewer, operands)
    shapes = [operand.layout.shape for operand in operands[:2]]
    if rest:
        return lambda _, a, b, z, bias: torch.addmm(rest[0](bias), left(a), right(b), out=sums(z))
    if not is_scaled and _shares_a_batch(*shapes):
        return lambda _, a, b, z: torch.matmul(left(a), right(b), out=sums(z))
    if len(shapes[0]) == 2:
        return lambda op, a, b, z: sums(z).addmm_(
            left(a), right(b), beta=0, alpha=op.parameters[-2]
        )
    folded = _Folded(*shapes)
    return lambda op, a, b, z: folded(
        left(a), right(b), op.parameters[-2] if is_scaled else 1, sums(z)
    )


class TorchProduct(NamedTuple):
    """The `TorchSums` of `linear`, or of `matmul`."""

    is_linear: bool

    def stock(self, a: Any, b: Any, bias: Any) -> Any:
        return F.linear(a, b, bias) if self.is_linear else torch.matmul(a, b)

    def eager(self, a: Any, b: Any, types: Types) -> Callable[[Any, Any, float], Any]:
        shapes = tuple(a.shape), tuple(b.shape)
        is_plain, folded = _shares_a_batch(*shapes), _Folded(*[m.shape for m in _matrices(a, b)])
        lacking = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)

        def product(a: Tensor, b: Tensor, alpha: float) -> Tensor:
            a, b = cast(a, types), cast(b, types)
            if is_plain and alpha == 1:
                return self.stock(a, b, None).contiguous()
            z = folded(*_matrices(a, b), alpha)
            return z.squeeze(lacking) if lacking else z

        return product

    def gradient(self, place: int, dz: Any, a: Any, b: Any, types: Types, alpha: float) -> Any:
        dz = dz.unsqueeze(-1) if b.ndim == 1 else dz
        dz = dz.unsqueeze(-2) if a.ndim == 1 else dz
        a, b = _matrices(cast(a, types), cast(b.T if self.is_linear else b, types))
        left, right, own = (a.mT, dz, b) if place else (dz, b.mT, a)
        if place and self.is_linear:
            left, right = right.mT, left.mT
        batch = (1,) * (dz.ndim - own.ndim) + own.shape[:-2]
        return _Folded(left.shape, right.shape, batch)(left, right, alpha)


def _matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands, with a vector as a row or a column."""
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
