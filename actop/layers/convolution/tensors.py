"""Convolutions of tensors: by torch's own kernels, or by actop's as a node of autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.interop.torch import private
from actop.kernels.convolution.geometry import Geometry
from actop.launch.memo import remember
from actop.layers.convolution.checks import Convolution, order_of
from actop.layers.convolution.convolver import Convolver, OwnConvolver, is_empty
from actop.layers.convolution.options import Options
from actop.layers.epilogue import Epilogue
from actop.layers.finishing import finish_again
from actop.layers.tensors import TENSORS, wants_gradient


def convolver_of(convolution: Convolution, own: OwnConvolver) -> Convolver:
    """torch's where it has cuDNN, and where a tracer, a transform or autocast must see the call."""
    x, weight = convolution.x, convolution.weight
    tensors = [value for value in convolution.arrays if isinstance(value, Tensor)]
    has_kernel = convolution.options.method == "fft" or x.is_cpu or is_empty(x, weight)
    if not has_kernel or private.is_watched(tensors) or (x.is_cpu and private.autocast_dtype(x)):
        return Torchs(own.algebra, own.dtype)
    return _Recorded(own) if wants_gradient(tensors) else own


def _key(options: Options, arrays: tuple[Any, ...]) -> object:
    key = TENSORS.key_of(arrays)
    return key and (options, key, arrays[0].stride(), arrays[1].stride())


def learn(convolution: Convolution) -> None:
    """After a call to cuDNN, if the operands need no conversion, padding or change of layout."""
    _, x, weight, epilogue, options, geometry, _, dtype = convolution
    is_plain = set(map(type, convolution.arrays)) <= set(private.PLAIN_TYPES) and x.ndim == 4
    if not is_plain or TENSORS.has_mode() or private.is_watched(convolution.arrays):
        return
    is_kept = x.is_contiguous() and weight.is_contiguous() and not order_of(TENSORS, weight)
    is_kept = (
        x.is_contiguous(memory_format=torch.channels_last) if order_of(TENSORS, x) else is_kept
    )
    is_even = all(slide.after <= slide.before for slide in geometry.slides)
    if (
        is_kept
        and is_even
        and not is_empty(x, weight)
        and TENSORS.dtype(x) == TENSORS.dtype(weight) == dtype
    ):
        remember(
            epilogue.shortcuts.by_library, _key(options, convolution.arrays), _options(geometry)
        )


def repeat(options: Options, epilogue: Epilogue, arrays: tuple[Any, ...]) -> Tensor | None:
    """Such a call again, without the checks, which take as long as a small convolution."""
    if (learnt := epilogue.shortcuts.by_library.get(_key(options, arrays))) is None:
        return None
    x, weight, *inputs = arrays
    z = F.conv2d(x, weight, None, *learnt)
    if "bias" in epilogue.addends:
        inputs[0] = inputs[0].view(-1, 1, 1)
    return finish_again(TENSORS, epilogue, (z, *inputs))


def _options(geometry: Geometry) -> tuple[Any, ...]:
    """(stride, padding, dilation, groups)"""
    pairs = ((slide.stride, slide.before, slide.dilation) for slide in geometry.slides)
    return *zip(*pairs, strict=True), geometry.groups


class Torchs(Convolver):
    def _arguments(self, x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Any, ...]:
        """(x, weight, stride, padding, dilation, groups). torch pads both sides alike."""
        (rows, columns), dtype = geometry.slides, self.algebra.multiplied_in(self.dtype, x)
        x, weight = self.algebra.convert(x, dtype), self.algebra.convert(weight, dtype)
        if any(odd := [max(slide.after - slide.before, 0) for slide in (columns, rows)]):
            x = F.pad(x, (0, odd[0], 0, odd[1]))
        return x, weight, *_options(geometry)

    def _like(self, images: Tensor, x: Tensor) -> Tensor:
        if order_of(self.algebra, x):  # under vmap, contiguous() takes no other format
            is_last = images.permute(0, 2, 3, 1).is_contiguous()
            return (
                images if is_last else images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
            )
        return images.contiguous()

    def sums(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        own, weight, *rest = self._arguments(x, weight, geometry)
        return self._like(F.conv2d(own, weight, None, *rest), x)

    def _gradient(self, place: int, dz: Tensor, *operands: Any) -> Tensor:
        x, weight, *pairs, groups = self._arguments(*operands)
        wanted = place == 0, place == 1, False
        options = None, *pairs, False, (0, 0), groups, wanted
        gradient = torch.ops.aten.convolution_backward(dz.to(x.dtype), x, weight, *options)[place]
        return self.algebra.convert(gradient, self.algebra.gradient_dtype(operands[place]))

    def image_gradient(self, dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        dx = self._gradient(0, dz, x, weight, geometry)
        return self._like(dx if dx.shape == x.shape else dx[..., : x.shape[2], : x.shape[3]], x)

    def weight_gradient(self, dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return self._gradient(1, dz, x, weight, geometry)


class _Recorded(Convolver):
    """A gradient that is itself differentiated, or comes in a batch, is left to torch's kernels."""

    def __init__(self, own: OwnConvolver) -> None:
        super().__init__(own.algebra, own.dtype)
        self._own = own

    def sums(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return _apply(self, geometry, x, weight)

    def _for(self, *tensors: Tensor) -> Convolver:
        is_followed = self.algebra.is_recorded(tensors) or private.is_legacy_batch(tensors[0])
        return (
            Torchs(self.algebra, self.dtype)
            if is_followed and not is_empty(*tensors)
            else self._own
        )

    def image_gradient(self, dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return self._for(dz, x, weight).image_gradient(dz, x, weight, geometry)

    def weight_gradient(self, dz: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return self._for(dz, x, weight).weight_gradient(dz, x, weight, geometry)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: _Recorded, geometry: Geometry, x: Tensor, weight: Tensor) -> Any:
        ctx.owner, ctx.geometry = owner, geometry
        ctx.save_for_backward(x, weight)
        return owner._own.sums(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        ways = ctx.owner.image_gradient, ctx.owner.weight_gradient
        pairs = zip(ways, ctx.needs_input_grad[2:], strict=True)
        operands = dz, *ctx.saved_tensors, ctx.geometry
        return None, None, *[way(*operands) if is_needed else None for way, is_needed in pairs]


_apply = private.direct_apply(_Convolve)
