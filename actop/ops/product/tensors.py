"""Products by torch's own kernels: as a step of a plan, and where torch must follow them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.arrays.draft import Draft
from actop.arrays.library import COMPLEX, CPU, Shape
from actop.interop.torch import private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import TORCH
from actop.launch.layout import Layout
from actop.launch.planner import Buffer
from actop.ops.epilogue import Epilogue
from actop.ops.layer import Layer
from actop.ops.product.folding import Folded
from actop.ops.product.sums import Linear, Matmul
from actop.ops.sums import Types
from actop.ops.tensors import cast, kept_wide


def _shares_a_batch(a: Shape, b: Shape) -> bool:
    """Whether `torch.matmul` would make neither operand larger."""
    return len(b) <= 2 or a[:-2] == b[:-2]


def multiplier(draft: Draft, operands: Sequence[Buffer], is_scaled: bool) -> Callable[..., Any]:
    left, right, sums = map(draft.viewer, operands)
    shapes = [operand.layout.shape for operand in operands[:2]]
    if operands[0].layout.dtype != operands[2].layout.dtype:
        return lambda _, a, b, z: torch.bmm(left(a), right(b), torch.float32, out=sums(z))
    if not is_scaled and _shares_a_batch(*shapes):
        return lambda _, a, b, z: torch.matmul(left(a), right(b), out=sums(z))
    folded = Folded(*shapes)
    return lambda op, a, b, z: folded(
        left(a), right(b), op.parameters[-2] if is_scaled else 1, sums(z)
    )


class TorchProduct:
    """The `TorchSums` of `linear`, or of `matmul`."""

    def __init__(self, sums: Matmul) -> None:
        self._is_linear = isinstance(sums, Linear)

    def stock(self, a: Any, b: Any, bias: Any) -> Any:
        return F.linear(a, b, bias) if self._is_linear else torch.matmul(a, b)

    def add_steps(
        self, draft: Draft, epilogue: Epilogue, types: Types, others: Sequence[Buffer]
    ) -> None:
        """Adds the step in which torch makes the sums from the call's own tensors, and any pass."""
        is_scaled = epilogue.has_alpha and types.sums not in COMPLEX
        takes_bias = draft.device != CPU and epilogue.is_bias_only and bool(epilogue.addends)
        operands, y = draft.inputs[: 2 + takes_bias], others[-1]  # cuBLAS adds a bias for nothing
        function = kept_wide(self._maker(draft.values[: len(operands)], types, is_scaled), types)
        made = Layout.dense(types.sums, draft.results[0].shape)
        z = draft.add_maker(function, operands, made, y)
        rest = epilogue.head if takes_bias else epilogue.rest if is_scaled else epilogue
        sums = z._replace(layout=Layout.dense(types.sums, y.layout.shape))
        rest.add_pass(draft, types.result, sums, others)

    def _maker(self, like: Sequence[Tensor], types: Types, is_scaled: bool) -> Callable[..., Any]:
        """A library step's function for such tensors. The simplest that serves is the quickest."""
        own: Any = F.linear if self._is_linear else torch.matmul
        if is_scaled or not _shares_a_batch(like[0].shape, like[1].shape):
            product = self.eager(like[0], like[1], types)
            return lambda op, a, b: product(a, b, op.parameters[-2] if is_scaled else 1.0)
        if any(TORCH.dtype(each) != types.sums for each in like):
            return lambda _, *tensors: own(*[cast(each, types) for each in tensors]).contiguous()
        if self._is_linear and [each.ndim for each in like] == [1, 2]:
            return lambda _, x, weight: torch.mv(weight, x)
        return lambda _, *tensors: own(*tensors).contiguous()

    def eager(self, a: Any, b: Any, types: Types) -> Callable[[Any, Any, float], Any]:
        is_plain = _shares_a_batch(tuple(a.shape), tuple(b.shape))
        lacking = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
        shapes = (1,) * (a.ndim == 1) + a.shape, b.shape + (1,) * (b.ndim == 1)
        folded = Folded(*shapes, is_traced=private.is_traced((a, b)))
        # torch's backward would scale a gradient of float16 only after it has overflowed.
        is_followed = private.is_transformed((a, b)) or private.has_tangents()
        needs_node = types.sums == "float16" and TORCH.wants_gradient((a, b)) and not is_followed

        def product(a: Tensor, b: Tensor, alpha: float) -> Tensor:
            a, b = cast(a, types), cast(b, types)
            if is_plain and alpha == 1:
                return self.stock(a, b, None).contiguous()
            if needs_node and alpha != 1:
                return node_of("matmul")(_scaled_halves(float(alpha)), a, b)
            return (
                folded(*_matrices(a, b), alpha).squeeze(lacking) if lacking else folded(a, b, alpha)
            )

        return product

    def gradient(self, place: int, dz: Any, a: Any, b: Any, types: Types, alpha: float) -> Any:
        dz = dz.unsqueeze(-1) if b.ndim == 1 else dz
        dz = dz.unsqueeze(-2) if a.ndim == 1 else dz
        a, b = _matrices(cast(a, types), cast(b.T if self._is_linear else b, types))
        left, right, own = (a.mT, dz, b) if place else (dz, b.mT, a)
        if place and self._is_linear:
            left, right = right.mT, left.mT
        batch = (1,) * (dz.ndim - own.ndim) + own.shape[:-2]
        folded = Folded(left.shape, right.shape, batch, is_traced=private.is_traced((dz,)))
        return folded(left, right, alpha)


def _matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands, with a vector as a row or a column."""
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


@lru_cache
def _scaled_halves(alpha: float) -> Layer:
    return Layer(Matmul(), Epilogue("matmul", scale=alpha), dtype="float16")
