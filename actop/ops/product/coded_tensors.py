"""Products with a quantized weight where torch must follow them.

Autograd and the compiler get an operator of actop's. Exporters and `torch.func` get the weight
decoded whole, in torch's own operations.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from actop.arrays.execute import execute
from actop.functor.precision import FORMATS
from actop.interop.torch import private
from actop.interop.torch.library import DTYPES, TORCH
from actop.interop.torch.tools import Setting, setting_of
from actop.kernels.toolkit.coding import Grouped
from actop.ops.epilogue import Epilogue
from actop.ops.layer import Layer
from actop.ops.product.coded import Coded
from actop.ops.sums import Types


class TorchCoded:
    """The `TorchSums` of a `Coded`."""

    def __init__(self, sums: Coded) -> None:
        self._form = sums.form

    def stock(self, a: Any, b: Any, bias: Any) -> Any:
        return torch.nn.functional.linear(a, decoded(b, self._form).to(a.dtype), bias)

    def eager(self, a: Any, b: Any, types: Types) -> Callable[[Any, Any, float], Any]:
        return lambda a, b, _: self._product(a, b, types, is_transposed=False)

    def gradient(self, place: int, dz: Any, a: Any, b: Any, types: Types, alpha: float) -> Any:
        return self._product(dz, b, types, is_transposed=True)

    def _product(self, x: Tensor, rows: Tensor, types: Types, *, is_transposed: bool) -> Tensor:
        is_followed = private.is_transformed((x, rows)) or private.has_tangents()
        if is_followed or setting_of((x, rows)) in (Setting.RECORDED, Setting.FOREIGN):
            weight = decoded(rows, self._form).to(DTYPES[types.sums])
            return x.to(weight.dtype) @ (weight if is_transposed else weight.T)
        bits, affine, inputs, group_size = self._form
        y: Tensor = _operator(x, rows, bits, affine, inputs, group_size, is_transposed, types.sums)
        return y


@lru_cache(maxsize=256)
def _layer(form: Grouped, is_transposed: bool, dtype: str) -> Layer:
    return Layer(Coded(form, is_transposed), Epilogue("linear"), dtype=dtype)


@torch.library.custom_op("actop::quantized_product", mutates_args=())
def _operator(
    x: Tensor,
    rows: Tensor,
    bits: int,
    affine: str,
    inputs: int,
    group_size: int | None,
    is_transposed: bool,
    dtype: str,
) -> Tensor:
    layer = _layer(Grouped(bits, affine, inputs, group_size), is_transposed, dtype)
    y: Tensor = execute(TORCH, layer, (x, rows))
    return y


@_operator.register_fake
def _(x: Tensor, rows: Tensor, *options: Any) -> Tensor:
    *form, is_transposed, dtype = options
    shape = Coded(Grouped(*form), is_transposed).shape(tuple(x.shape), tuple(rows.shape))
    return x.new_empty(shape, dtype=DTYPES[dtype])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, rows, *ctx.options = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(rows)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *form, is_transposed, dtype = ctx.options
    dx = _operator(dy, *ctx.saved_tensors, *form, not is_transposed, dtype)
    return dx.to(ctx.dtype), *[None] * (1 + len(ctx.options))


_operator.register_autograd(_backward, setup_context=_save)


def decoded(rows: Tensor, form: Grouped) -> Tensor:
    """Gives packed rows' float32 values by arithmetic alone, since ONNX cannot recast bytes."""
    codes = rows[..., : form.code_bytes].float()
    if form.bits == 4:
        high = (codes / 16).floor()
        codes = torch.stack([codes - 16 * high, high], -1).flatten(-2)
    size, groups = form.coding.pair_bytes // 2, form.groups(form.inputs)
    pairs = rows[..., form.code_bytes : form.code_bytes + groups * 2 * size]
    pairs = _floats([pairs[..., byte::size].float() for byte in range(size)], form.affine)
    group = torch.arange(form.inputs, device=rows.device) // (form.group or form.inputs)
    scale, bias = (pairs.index_select(-1, 2 * group + place) for place in range(2))
    return codes[..., : form.inputs] * scale + bias


def _floats(parts: list[Tensor], dtype: str) -> Tensor:
    """Assembles finite floats from their bytes, the least significant first."""
    stored = FORMATS[dtype]
    *lower, second, top = parts
    is_negative, below = top >= 128, 2.0 ** (stored.fraction_bits - 8 * len(lower))
    upper = top.where(~is_negative, top - 128) * 256 + second
    exponent = (upper / below).floor()
    fraction = upper - exponent * below
    for part in reversed(lower):
        fraction = fraction * 256 + part
    octaves = range(2 * stored.bias + 1)
    powers = [2.0 ** (max(octave, 1) - stored.bias) for octave in octaves]
    power = torch.tensor(powers, dtype=torch.float32, device=top.device)[exponent.long()]
    size = (fraction * stored.epsilon + (exponent > 0)) * power
    return size.where(~is_negative, -size)
