"""Plans a convolution and its weight's gradient as steps for the CPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actop.functor.program import Program
from actop.kernels.convolution import cpu_blocks, cpu_forward, cpu_tiles
from actop.kernels.convolution.cpu_blocks import Choice, count_blocks, patch_elements
from actop.kernels.convolution.cpu_forward import OUTER_AXES, Forward, Scheme, Scratch
from actop.kernels.convolution.cpu_patch import Patch, odd_lines
from actop.kernels.convolution.cpu_scratch import Blocks
from actop.kernels.convolution.cpu_tiles import Lanes
from actop.kernels.convolution.cpu_weights import WeightGradient, Weights
from actop.kernels.convolution.geometry import (
    CHANNEL,
    COLUMN,
    IMAGE,
    ROW,
    Box,
    Filters,
    Geometry,
    is_channels_last,
    unit_axis,
)
from actop.kernels.convolution.steps import Steps, grid_of
from actop.kernels.cpu import Cpu
from actop.kernels.toolkit.cpu_copy import Copy
from actop.kernels.toolkit.cpu_microkernel import Order
from actop.kernels.toolkit.epilogue import after_operands, product_kernel
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.cpu.processor import processor
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer

_CYCLE = 4e-10  # seconds
# For the weight's gradient:
_MC, _KC = 576, 256  # a block's channels times taps, and its pixels: enough to repay its copies
_ENOUGH_TASKS, _LEAST_BLOCKS = 48, 4  # tasks in all; blocks of pixels in a split


def _axis(layout: Layout) -> int:
    return CHANNEL if is_channels_last(layout) or layout.shape[2:] == (1, 1) else COLUMN


class CpuSteps(Steps):
    def forward(self, epilogue: Program, buffers: Sequence[Buffer]) -> None:
        x, weight, *others = buffers
        geometry, precision, result = self.geometry, self.precision, others[-1].layout
        filters, axes = geometry.filters(weight.layout), (_axis(x.layout), _axis(result))
        problem = geometry, Box._make(result.shape), filters.shape.channel, precision.bits // 8
        is_depthwise = _is_depthwise(geometry, filters)
        choice, block = cpu_blocks.choose(*problem, *axes, is_depthwise=is_depthwise)
        lanes = choice.lanes
        channels = choice.channels(block, filters.strides.channel == weight.layout.itemsize)
        held = block if lanes is Lanes.DEPTHWISE else block._replace(channel=channels)
        patch = Patch.of(x.layout, geometry, precision, held, choice.patch_axis)
        tables, pack = [patch.steps(geometry, channels)], 0
        if lanes is Lanes.PIXELS:
            if weight.layout.dtype != precision.name:
                dense = Layout.dense(precision.name, weight.layout.shape)
                self.copy(weight, weight := self.planner.reserve(dense))
            filters = geometry.filters(weight.layout)
            steps = Box._make(np.ix_([0], *map(range, (channels, *filters.shape[2:]))))
            tables += [steps.dot(filters.strides), np.arange(block.channel) * filters.strides.image]
        else:
            filters = _across_groups(filters, geometry, lanes)
            source = Layout(weight.layout.dtype, filters.shape, filters.strides)
            pack = Copy(source.dtype, precision, unit_axis(source), IMAGE).address()

        buffers = x, weight, *others
        grid = grid_of(buffers, choice.result_axis, OUTER_AXES[choice.result_axis])
        kernel = product_kernel(epilogue, precision, buffers, grid)
        own = Forward(
            blocks=Blocks(choice.whole, block, choice.groups),
            patch=patch,
            filters=filters,
            channels=channels,
            multiply=cpu_tiles.address(lanes, precision),
            pack=pack,
            sums=self._scratch(choice, block),
            joins_rows=_joins_rows(choice, block, patch, grid),
        )
        function = cpu_forward.address(kernel, Scheme(lanes, choice.result_axis))
        tasks = choice.groups * count_blocks(choice.whole, block)
        work = function, tasks, tasks * choice.task_cycles(block)
        self._add(kernel, grid, buffers, own, tables, *work)

    def _scratch(self, choice: Choice, block: Box) -> Scratch:
        (rows, vectors), pixels = choice.sums_shape(block), block.pixels
        pitch = odd_lines(vectors * processor().vector_bytes)
        if choice.sums_axis == choice.result_axis:
            return Scratch(pitch, rows * pitch, 0, 0)
        copy = Copy(self.precision.name, self.precision, choice.sums_axis, choice.result_axis)
        lines, length = (pixels, block.channel)[:: 1 if choice.result_axis == CHANNEL else -1]
        transposed = odd_lines(length * choice.size)
        return Scratch(pitch, max(rows * pitch, lines * transposed), copy.address(), transposed)

    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        geometry, precision, size = self.geometry, self.precision, self.precision.bits // 8
        vector, filters = processor().vector_bytes // size, geometry.filters(result.layout)
        outputs, inputs = filters.shape[:2]
        is_unit = geometry.rows.stride == geometry.columns.stride == 1
        if outputs < min(inputs, vector) and is_unit:  # more lanes have work if the two swap roles
            (*_, rows), (*_, columns) = (next(slide.phases()) for slide in geometry.slides)
            swapped = Geometry(rows, columns, geometry.groups, is_transposed=True)
            replace(self, geometry=swapped).weight_gradient(dz, x, result)
            return
        lanes = Lanes.DEPTHWISE if _is_depthwise(geometry, filters) else Lanes.CHANNELS
        groups = 1 if lanes is Lanes.DEPTHWISE else geometry.groups
        whole, taps = _across_groups(filters, geometry, lanes).shape, math.prod(filters.shape[2:])
        channels = ceil_div(inputs, ceil_div(inputs * taps, max(_MC, taps)))
        width = processor().tile_vectors * vector * (2 if taps == 1 else 1)
        block = whole._replace(image=min(whole.image, width), channel=channels)
        held = block.image if lanes is Lanes.DEPTHWISE else channels
        all_pixels = Box._make(dz.layout.shape)._replace(channel=1)
        pixels = cpu_blocks.cheapest(
            all_pixels,
            Box(1, 1, 1, vector),
            lambda own: (
                count_blocks(all_pixels, own)
                * (patch_elements(geometry, own) + 2 * own.image * own.row)
            ),
            lambda own: math.prod(own) <= max(_KC, taps),
        )
        counts = groups * count_blocks(whole, block), count_blocks(all_pixels, pixels)
        splits = max(min(_ENOUGH_TASKS // counts[0], counts[1] // _LEAST_BLOCKS), 1)
        sums = self.splits(result, splits)
        split_stride, *strides = sums.layout.strides
        filters = geometry.filters(result.layout._replace(strides=tuple(strides)))
        filters = _across_groups(filters, geometry, lanes)
        axis = CHANNEL if lanes is Lanes.DEPTHWISE else _axis(x.layout)
        patch = Patch.of(x.layout, geometry, precision, pixels._replace(channel=held), axis)
        unit = unit_axis(Layout(precision.name, filters.shape, filters.strides))
        own = Weights(
            *(Blocks(whole, block, groups), counts[0], Blocks(all_pixels, pixels, 1), counts[1]),
            *(splits, patch, cpu_tiles.address(lanes, precision, Order.C_LAST)),
            Copy(dz.layout.dtype, precision, unit_axis(dz.layout), CHANNEL).address(),
            Box._make(dz.layout.strides),
            odd_lines(block.image * size),
            Copy(precision.name, precision, IMAGE, unit or IMAGE).address(),
            *(split_stride, filters.group_stride, filters.strides),
        )
        buffers, grid = (
            [x, dz, sums],
            Grid(Axis(1, (0, 0, 0))),
        )  # the job holds nothing but addresses
        operands = (Operand(precision.name),) * 3  # so that all dtypes share the kernel
        kernel = Kernel(after_operands(self.identity, 2), precision, operands, Sums.NONE, 0, 0)
        function = WeightGradient.address(kernel, lanes)
        vectors = groups * ceil_div(whole.image, vector) * math.prod(all_pixels)
        work = function, splits * counts[0], vectors * (inputs * taps / 2 + 8)
        self._add(kernel, grid, buffers, own, [patch.steps(geometry, channels)], *work)
        if sums.place != result.place:
            self.copy(sums, result)

    def _add(
        self,
        kernel: Kernel,
        grid: Grid,
        buffers: Sequence[Buffer],
        own: Any,
        tables: Sequence[Any],
        function: int,
        tasks: int,
        cycles: float,
    ) -> None:
        words = job.pack(kernel, grid, Tiling(1)) + flatten(own)
        words[Field.TASKS] = tasks
        content = b"".join(t.astype(np.int64).tobytes() for t in tables)
        launch = self.planner.backend_as(Cpu).launch_of(function, cycles * _CYCLE)
        self.planner.add_launch(launch, words, buffers, content)


def _is_depthwise(geometry: Geometry, filters: Filters) -> bool:
    return geometry.groups > 1 and filters.shape[:2] == (1, 1)


def _across_groups(filters: Filters, geometry: Geometry, lanes: Lanes) -> Filters:
    """Views depthwise filters as one group of output channels."""
    if lanes is not Lanes.DEPTHWISE:
        return filters
    strides = filters.strides._replace(image=filters.group_stride)
    return Filters(filters.shape._replace(image=geometry.groups), strides, 0)


def _joins_rows(choice: Choice, block: Box, patch: Patch, grid: Grid) -> bool:
    if choice.result_axis != COLUMN or block.column < choice.whole.column:
        return False
    down = grid.kept[OUTER_AXES[COLUMN].index(ROW)].strides
    is_dense = down == tuple(stride * block.column for stride in grid.inner.strides)
    return is_dense and not (choice.lanes is Lanes.PIXELS and patch.columns.halo)
