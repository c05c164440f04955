"""Convolutions by torch's own kernels, and actop's as a node of autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.arrays.draft import Draft
from actop.arrays.library import Shape
from actop.interop.torch import private
from actop.interop.torch.autograd import node_of
from actop.interop.torch.library import DTYPES, TORCH
from actop.kernels.convolution.geometry import Geometry, is_channels_last
from actop.launch.layout import Layout
from actop.launch.planner import Buffer
from actop.ops.convolution.sums import Convolution
from actop.ops.epilogue import Epilogue
from actop.ops.layer import Layer
from actop.ops.sums import Types, with_rank
from actop.ops.tensors import cast


class Planned:
    """torch's convolution for one geometry. Its results are dense, and maybe channels-last."""

    def __init__(self, geometry: Geometry, types: Types, is_last: bool) -> None:
        self._types, self._is_last = types, is_last
        pairs = ((slide.stride, slide.before, slide.dilation) for slide in geometry.slides)
        self._options: Any = *zip(*pairs, strict=True), geometry.groups
        below, right = (max(slide.after - slide.before, 0) for slide in geometry.slides)
        self._odd = (0, right, 0, below) if below or right else None  # torch pads both sides alike

    def _images(self, x: Tensor) -> Tensor:
        return F.pad(x, self._odd) if self._odd else x

    def _ordered(self, images: Tensor) -> Tensor:
        if not self._is_last:
            return images.contiguous()
        if images.ndim == 4 and not private.is_func_wrapper(images):  # vmap has no other format
            return images.contiguous(memory_format=torch.channels_last)
        return images.movedim(-3, -1).contiguous().movedim(-1, -3)

    def sums(self, x: Tensor, weight: Tensor, alpha: float = 1.0) -> Tensor:
        x, weight = self._images(cast(x, self._types)), cast(weight, self._types)
        return self._ordered(F.conv2d(x, weight, None, *self._options))

    def gradient(self, place: int, dz: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        dz, x, weight = (each.to(DTYPES[self._types.sums]) for each in (dz, x, weight))
        *pairs, groups = self._options
        options = None, *pairs, False, (0, 0), groups, (place == 0, place == 1, False)
        own = torch.ops.aten.convolution_backward(dz, self._images(x), weight, *options)[place]
        if place:
            return own.contiguous()
        return self._ordered(own[..., : x.shape[2], : x.shape[3]] if self._odd else own)


class TorchConvolution(NamedTuple):
    """The `TorchSums` of `conv2d`."""

    convolution: Convolution

    def stock(self, a: Any, b: Any, bias: Any) -> Any:
        stride, padding, dilation, groups, _ = self.convolution.options
        if padding == "same" and stride != (1, 1):  # which torch refuses
            pads = []
            for axis in (-1, -2):
                spare = dilation[axis] * (b.shape[axis] - 1) - (a.shape[axis] - 1) % stride[axis]
                total = (spare + abs(spare)) // 2
                pads += [total // 2, total - total // 2]
            a, padding = F.pad(a, pads), (0, 0)
        return F.conv2d(a, b, bias, stride, padding, dilation, groups)

    def _for(self, x: Layout, weight: Shape, types: Types) -> Planned:
        return Planned(self.convolution.geometry(x.shape, weight), types, is_channels_last(x))

    def add_sums(self, draft: Draft, types: Types, y: Buffer) -> Buffer:
        """Adds the step in which torch makes the sums. Returns them, with four axes."""
        (x, weight), (result, *_) = draft.inputs[:2], draft.results
        sums = self._for(x.layout, weight.layout.shape, types).sums
        made = Layout.dense(types.sums, result.shape, result.order)
        left, right = map(draft.viewer, (x, weight))
        z = draft.add_maker(lambda _, x, weight: sums(left(x), right(weight)), [x, weight], made, y)
        return with_rank(z, 4)

    def add_gradient(
        self, draft: Draft, types: Types, place: int, buffers: Sequence[Buffer]
    ) -> None:
        x, weight, dz, target = buffers
        gradient = self._for(x.layout, weight.layout.shape, types).gradient
        order = () if place else self.convolution.order(x.layout)
        made, sources = Layout.dense(types.sums, target.layout.shape, order), [dz, x, weight]
        function = draft.on_views(lambda _, *views: gradient(place, *views), sources)
        draft.add_copy(draft.add_maker(function, sources, made, target), target)

    def eager(self, a: Any, b: Any, types: Types) -> Callable[[Any, Any, float], Any]:
        is_torchs = self.convolution.rounds_halves(TORCH, a.get_device(), types.cast)
        if private.is_watched((a, b)) or (is_torchs and a.numel() and b.numel()):
            return self._for(TORCH.layout(a), tuple(b.shape), types).sums
        sums, node = (
            Layer(self.convolution, Epilogue("conv2d"), dtype=types.sums),
            node_of("convolution"),
        )
        return lambda x, weight, _: node(sums, x, weight)

    def gradient(self, place: int, dz: Any, a: Any, b: Any, types: Types, alpha: float) -> Any:
        if not (a.numel() and b.numel()):
            return torch.zeros_like((a, b)[place])
        dz, a = (each if each.ndim == 4 else each[None] for each in (dz, a))
        return self._for(TORCH.layout(a), tuple(b.shape), types).gradient(place, dz, a, b)
