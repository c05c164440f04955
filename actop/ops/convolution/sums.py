"""`conv2d` as sums: by actop's kernels, by FFTs, or by torch's convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import CPU, Array, Library, Shape
from actop.arrays.op import Axes
from actop.interop.route import run
from actop.kernels.convolution.cpu_steps import CpuSteps
from actop.kernels.convolution.geometry import Geometry, is_channels_last
from actop.kernels.convolution.gpu_steps import GpuSteps
from actop.kernels.convolution.steps import MOST_SCRATCH, Steps
from actop.launch.layout import Layout
from actop.launch.planner import Buffer
from actop.ops.convolution import phases, spectral
from actop.ops.convolution.options import Options
from actop.ops.convolution.shared import ConvolutionSharer
from actop.ops.devices.entries import Sharer
from actop.ops.devices.work import Ending
from actop.ops.epilogue import Epilogue
from actop.ops.layer import Layer
from actop.ops.sums import Sums, Types, with_rank

if TYPE_CHECKING:
    from actop.ops.convolution.tensors import TorchConvolution

_CHANNELS_LAST = 3, 0, 2, 1


def order_like(image: Layout) -> tuple[int, ...]:
    """Gives the order of a `Result` that keeps an image's channels last, if they are."""
    return _CHANNELS_LAST[-len(image.shape) :] if is_channels_last(image) else ()


@dataclass(frozen=True)
class Convolution(Sums):
    """The sums of images and filters. A part of a larger convolution has its geometry given."""

    options: Options
    part: Geometry | None = None
    scratch: int = MOST_SCRATCH  # bytes, for a GPU's split-K sums

    operands, bias_axis = ("x", "weight"), -3

    def geometry(self, x: Shape, weight: Shape) -> Geometry:
        return self.part or self.options.geometry(x, weight)

    def shape(self, a: Shape, b: Shape) -> Shape:
        return *a[:-3], *self.geometry(a, b).result_shape(1, b)[1:]

    def terms(self, a: Shape, b: Shape) -> int:
        return math.prod(b[1:])

    def axes(self, a: int, b: int) -> Axes:
        return Axes([tuple("ncij"[-a:]), tuple("odrs")], tuple("nkhw"[-a:]), {"n"})

    def order(self, a: Layout) -> tuple[int, ...]:
        return order_like(a)

    def rounds_halves(self, library: Library, device: int, cast: str | None) -> bool:
        """True just where torch convolves: it has cuDNN, and on a CPU kernels for autocast."""
        is_quicker = cast is not None if device == CPU else self.options.method == "direct"
        return library.is_torch and is_quicker

    def arranged(self, a: Buffer, b: Buffer, others: Sequence[Buffer]) -> list[Buffer]:
        """Gives every buffer four axes."""
        return [with_rank(buffer, 4) for buffer in (a, b, *others)]

    def add_steps(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: Sequence[Buffer]
    ) -> None:
        (x, weight, *others), y = buffers, buffers[-1]
        geometry = self.geometry(x.layout.shape, weight.layout.shape)
        if self.rounds_halves(draft.library, draft.device, types.cast):
            z = self.in_torch().add_sums(draft, types, y)
        elif self.options.method == "fft":
            z = draft.stand_in(y, types.sums, y.layout.strides)
            convolve = partial(spectral.convolve, geometry, types.sums)
            draft.add_call(lambda _, *views: convolve(*views), [x, weight, z])
        else:
            program = epilogue.routine.lowered(types.result, on_tensors=draft.library.is_torch)
            self._kernels(draft, epilogue, types, geometry).forward(program, buffers)
            return
        epilogue.add_pass(draft, types.result, z, others)

    def add_gradient(
        self, draft: Draft, head: Epilogue, types: Types, place: int, buffers: Sequence[Buffer]
    ) -> None:
        x, weight, dz, target = buffers
        geometry = self.geometry(x.layout.shape, weight.layout.shape)
        if self.rounds_halves(draft.library, draft.device, types.cast):
            self.in_torch().add_gradient(draft, types, place, buffers)
        elif place == 0:
            self._add_image_gradient(draft, head, types, geometry, buffers)
        elif self.options.method == "fft":
            correlate = partial(spectral.correlate, geometry, types.sums)
            draft.add_call(lambda _, *views: correlate(*views), [x, dz, target])
        else:
            dense = draft.stand_in(target, target.layout.dtype)
            self._kernels(draft, head, types, geometry).weight_gradient(x, dz, dense)
            draft.add_copy(dense, target)

    def _add_image_gradient(
        self,
        draft: Draft,
        head: Epilogue,
        types: Types,
        geometry: Geometry,
        buffers: Sequence[Buffer],
    ) -> None:
        """Adds a convolution of `dz` for each remainder by the stride, so that none meets zeros."""
        _, weight, dz, dx = buffers
        if phases.leave_gaps(geometry):
            draft.add_zeros(dx)
        may_band = self.options.method == "direct"
        for part, taps, target in phases.parts(
            geometry, weight, dx, draft.device, may_band=may_band
        ):
            with draft.planner.temporarily():
                Convolution(self.options, part).add_steps(draft, head, types, [dz, taps, target])

    def _kernels(self, draft: Draft, epilogue: Epilogue, types: Types, geometry: Geometry) -> Steps:
        kind, precision = CpuSteps if draft.device == CPU else GpuSteps, epilogue.routine.precision
        return kind(
            draft.planner, geometry, precision(types.result), draft.parameters, self.scratch
        )

    def in_torch(self) -> TorchConvolution:
        return _torch_sums()(self)

    def sharer(self, a: Array, b: Array, types: Types, ending: Ending) -> Sharer:
        convolve: Any = spectral.convolve if self.options.method == "fft" else self._convolve
        geometry = self.geometry(a.shape, b.shape)
        return ConvolutionSharer(a, b, types.cast or types.result, ending, geometry, convolve)

    def _convolve(
        self, part: Geometry, dtype: str, *arrays: Array, scratch: int, adds: bool
    ) -> None:
        """Writes or adds a tile's sums by actop's kernels, as `spectral.convolve` does by FFTs."""
        (x, weight, out), epilogue = arrays, Epilogue("conv2d", addends=("residual",) * adds)
        tile = Layer(Convolution(self.options, part, scratch), epilogue, dtype=dtype)
        run(tile, (x, weight, *[out] * adds), out)


@lazy
def _torch_sums() -> Callable[[Convolution], TorchConvolution]:
    from actop.ops.convolution.tensors import TorchConvolution

    return TorchConvolution
