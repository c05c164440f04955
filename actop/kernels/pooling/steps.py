"""Plans pooling, or its gradient, as one step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, ROW, Box, is_channels_last
from actop.kernels.cpu import Cpu
from actop.kernels.cuda import Cuda
from actop.kernels.pooling import cpu, gpu
from actop.kernels.pooling.windows import IMAGE, POOLED, Problem, Scheme, Strides, Windows
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.cpu.processor import processor
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import BLOCK, Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer, Planner

_CYCLE = 4e-10  # seconds
_PLAIN, _ONE_BY_ONE, _GATHERED = 2, 16, 48  # cycles for a vector
_MOST_SPAN = 256  # channels, so that a single row still makes several tasks


class Steps(NamedTuple):
    """Every buffer has four axes. They are the image, the pooled array, and any winners."""

    rows: Windows
    columns: Windows
    precision: Precision
    is_max: bool
    is_backward: bool

    def add(self, planner: Planner, buffers: Sequence[Buffer]) -> None:
        layouts = [buffer.layout for buffer in buffers]
        if self._is_one_run(image := layouts[IMAGE]):
            size = self.rows.size * self.columns.size
            flat = buffers[IMAGE].viewed((*image.shape[:2], 1, size), image.strides)
            joined = self._replace(rows=_whole(1), columns=_whole(size))
            joined.add(planner, [flat, *buffers[POOLED:]])
            return
        shape = Box._make(layouts[IMAGE if self.is_backward else POOLED].shape)
        if isinstance(planner.backend, Cpu):
            cycles, axis = min((self._cycles(layouts, shape, a), a) for a in (CHANNEL, COLUMN))
            span = _MOST_SPAN if _is_dense(layouts[IMAGE], CHANNEL) else self._lanes
            span = span if axis == CHANNEL else 1
            kernel, scheme, words = self._job(layouts, axis, span)
            words[Field.TASKS] = shape.image * ceil_div(shape.channel, span) * shape.row
            function = cpu.PoolThread.address(kernel, scheme)
            launch = planner.backend.launch_of(function, cycles * _CYCLE)
        else:
            axis = CHANNEL if is_channels_last(layouts[IMAGE]) else COLUMN
            kernel, scheme, words = self._job(layouts, axis, 1)
            words[Field.TASKS] = ceil_div(math.prod(shape), BLOCK)
            source = gpu.PoolThread.source(kernel, scheme)
            launch = planner.backend_as(Cuda).launch_of(source, BLOCK)
        planner.add_launch(launch, words, buffers)

    def _is_one_run(self, image: Layout) -> bool:
        """Tells whether a gradient fills each plane from one window, and may join its rows."""
        is_whole = all(own == _whole(own.size, own.stride) for own in (self.rows, self.columns))
        is_dense = image.strides[ROW] == image.strides[COLUMN] * self.columns.size
        return self.is_backward and is_whole and is_dense and self.rows.size > 1

    def _job(self, layouts: list[Layout], axis: int, span: int) -> tuple[Kernel, Scheme, list[int]]:
        """Describes the kernel and its job, with lanes along this axis."""
        boxes = list(map(_strides, layouts))
        steps = tuple(box[axis] for box in boxes)
        operands = tuple(map(Operand.at_stride, [Operand(own.dtype) for own in layouts], steps))
        kernel = Kernel(Program.identity(1, 0), self.precision, operands, Sums.NONE, 0, 0)
        fixed = self.rows.fixed, self.columns.fixed
        scheme = Scheme(self.is_max, self.is_backward, axis == COLUMN, *fixed)
        strides = Strides(boxes[IMAGE], boxes[POOLED], boxes[-1])
        images, channels = layouts[IMAGE].shape[:2]
        problem = Problem(images, channels, self.rows, self.columns, strides, span)
        return kernel, scheme, job.pack(kernel, Grid(Axis(1, steps)), Tiling(1)) + flatten(problem)

    @property
    def _lanes(self) -> int:
        return processor().lanes(self.precision)

    def _cycles(self, layouts: list[Layout], shape: Box, axis: int) -> float:
        """Estimates a CPU's cycles, with lanes along this axis of the result."""
        is_dense = [_is_dense(layout, axis) for layout in layouts]
        reads, writes = is_dense[IMAGE], all(is_dense[POOLED:])
        loads: float = math.prod(min(own.taps, own.size) for own in (self.rows, self.columns))
        if self.is_backward:
            reads, writes, loads = writes, reads, loads / (self.rows.stride * self.columns.stride)
            if axis == COLUMN and not reads:
                return math.inf
        if axis == CHANNEL:
            load = _PLAIN if reads else _GATHERED if shape.channel < self._lanes else _ONE_BY_ONE
        else:
            is_plain = self.is_backward or (reads and self.columns.stride <= 2)
            load = 2 * _PLAIN if is_plain else _GATHERED
        vectors = math.prod(shape) // shape[axis] * ceil_div(shape[axis], self._lanes)
        return vectors * (loads * load + (_PLAIN if writes else _GATHERED))


def _whole(size: int, stride: int | None = None) -> Windows:
    return Windows(size, 1, size, stride or size, 0, 0)


def _strides(layout: Layout) -> Box:
    """An axis of length 1 counts as contiguous, so that vectors may run along it."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return Box._make(stride if extent > 1 else layout.itemsize for extent, stride in pairs)


def _is_dense(layout: Layout, axis: int) -> bool:
    return bool(_strides(layout)[axis] == layout.itemsize)
