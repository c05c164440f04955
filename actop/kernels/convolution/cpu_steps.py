"""From a convolution's layouts to the CPU's steps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.functor.program import Program
from actop.kernels.convolution import cpu_blocks, cpu_forward, cpu_tiles, cpu_weights
from actop.kernels.convolution.cpu_blocks import Choice, count_blocks, patch_elements
from actop.kernels.convolution.cpu_copy import Copy
from actop.kernels.convolution.cpu_forward import OUTER_AXES, Forward, Scheme, Scratch
from actop.kernels.convolution.cpu_patch import Patch, odd_lines
from actop.kernels.convolution.cpu_scratch import Blocks
from actop.kernels.convolution.cpu_tiles import Lanes, panel_vectors
from actop.kernels.convolution.cpu_weights import Weights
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
from actop.kernels.convolution.steps import Steps, grid_of, kernel_of
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.cpu.processor import processor
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Kernel
from actop.launch.layout import Layout
from actop.launch.planner import Buffer

_CYCLE = 4e-10  # seconds
# For the weight's gradient:
_TERMS, _PIXELS = 576, 256  # in a block; enough to repay its copies
_ENOUGH_TASKS, _LEAST_BLOCKS = 48, 4  # the blocks of pixels are those of a piece


def _axis(layout: Layout) -> int:
    return CHANNEL if is_channels_last(layout) or layout.shape[2:] == (1, 1) else COLUMN


class CpuSteps(Steps):
    def forward(self, epilogue: Program, buffers: Sequence[Buffer]) -> None:
        x, weight, *others = buffers
        geometry, precision, result = self.geometry, self.precision, others[-1].layout
        filters, axes = geometry.filters(weight.layout), (_axis(x.layout), _axis(result))
        problem = (
            geometry,
            Box._make(result.shape),
            filters.shape.channel,
            precision.bits // 8,
            *axes,
        )
        choice, block = cpu_blocks.choose(*problem, is_depthwise=_is_depthwise(geometry, filters))
        lanes = choice.lanes
        at_a_time = choice.at_a_time(block, filters.strides.channel == weight.layout.itemsize)
        held = block if lanes is Lanes.DEPTHWISE else block._replace(channel=at_a_time)
        patch = Patch.of(x.layout, geometry, precision, held, choice.patch_axis)
        tables, pack = [patch.terms(geometry, at_a_time)], 0
        if lanes is Lanes.PIXELS:
            weight = self.converted(weight)
            filters = geometry.filters(weight.layout)
            terms = Box._make(np.ix_([0], *map(range, (at_a_time, *filters.shape[2:]))))
            tables += [terms.dot(filters.strides), np.arange(block.channel) * filters.strides.image]
        else:
            filters = _across_groups(filters, geometry, lanes)
            source = Layout(weight.layout.dtype, filters.shape, filters.strides)
            pack = Copy(source.dtype, precision, unit_axis(source), IMAGE).address()

        buffers = x, weight, *others
        grid = grid_of(buffers, choice.result_axis, OUTER_AXES[choice.result_axis])
        kernel = kernel_of(epilogue, precision, buffers, grid)
        own = Forward(
            blocks=Blocks(choice.whole, block, choice.groups),
            patch=patch,
            filters=filters,
            at_a_time=at_a_time,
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
        (rows, vectors), pixels = choice.sums_shape(block), math.prod(block) // block.channel
        pitch = odd_lines(vectors * processor().vector_bytes)
        if choice.sums_axis == choice.result_axis:
            return Scratch(pitch, rows * pitch, 0, 0)
        turn = Copy(self.precision.name, self.precision, choice.sums_axis, choice.result_axis)
        lines, length = (pixels, block.channel)[:: 1 if choice.result_axis == CHANNEL else -1]
        turned = odd_lines(length * choice.size)
        return Scratch(pitch, max(rows * pitch, lines * turned), turn.address(), turned)

    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        geometry, precision, size = self.geometry, self.precision, self.precision.bits // 8
        vector, filters = processor().vector_bytes // size, geometry.filters(result.layout)
        outputs, inputs = filters.shape[:2]
        is_unit = geometry.rows.stride == geometry.columns.stride == 1
        if outputs < min(inputs, vector) and is_unit:  # more lanes have work if the two swap roles
            (*_, rows), (*_, columns) = (next(slide.phases()) for slide in geometry.slides)
            swapped = Geometry(rows, columns, geometry.groups, is_transposed=True)
            CpuSteps(self.planner, swapped, precision, self.parameters).weight_gradient(
                dz, x, result
            )
            return
        lanes = Lanes.DEPTHWISE if _is_depthwise(geometry, filters) else Lanes.CHANNELS
        groups = 1 if lanes is Lanes.DEPTHWISE else geometry.groups
        whole, taps = _across_groups(filters, geometry, lanes).shape, math.prod(filters.shape[2:])
        at_a_time = ceil_div(inputs, ceil_div(inputs * taps, max(_TERMS, taps)))
        width = panel_vectors() * vector * (2 if taps == 1 else 1)
        block = whole._replace(image=min(whole.image, width), channel=at_a_time)
        held = block.image if lanes is Lanes.DEPTHWISE else at_a_time
        all_pixels = Box._make(dz.layout.shape)._replace(channel=1)
        pixels = cpu_blocks.cheapest(
            all_pixels,
            Box(1, 1, 1, vector),
            lambda own: (
                count_blocks(all_pixels, own)
                * (patch_elements(geometry, own) + 2 * own.image * own.row)
            ),
            lambda own: math.prod(own) <= max(_PIXELS, taps),
        )
        counts = groups * count_blocks(whole, block), count_blocks(all_pixels, pixels)
        pieces = max(min(_ENOUGH_TASKS // counts[0], counts[1] // _LEAST_BLOCKS), 1)
        sums = self.pieces(result, pieces)
        piece_stride, *strides = sums.layout.strides
        filters = geometry.filters(result.layout._replace(strides=tuple(strides)))
        filters = _across_groups(filters, geometry, lanes)
        axis = CHANNEL if lanes is Lanes.DEPTHWISE else _axis(x.layout)
        patch = Patch.of(x.layout, geometry, precision, pixels._replace(channel=held), axis)
        unit = unit_axis(Layout(precision.name, filters.shape, filters.strides))
        own = Weights(
            *(Blocks(whole, block, groups), counts[0], Blocks(all_pixels, pixels, 1), counts[1]),
            *(pieces, patch, cpu_tiles.address(lanes, precision)),
            Copy(dz.layout.dtype, precision, unit_axis(dz.layout), CHANNEL).address(),
            Box._make(dz.layout.strides),
            odd_lines(block.image * size),
            Copy(precision.name, precision, IMAGE, unit or IMAGE).address(),
            *(piece_stride, filters.group_stride, filters.strides),
        )
        kernel, grid = self.bare_kernel([x, dz, sums])
        function = cpu_weights.address(kernel, is_depthwise=lanes is Lanes.DEPTHWISE)
        vectors = groups * ceil_div(whole.image, vector) * math.prod(all_pixels)
        work = function, pieces * counts[0], vectors * (inputs * taps / 2 + 8)
        self._add(kernel, grid, [x, dz, sums], own, [patch.terms(geometry, at_a_time)], *work)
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
        launch = self.planner.backend.launch_of(function, cycles * _CYCLE)  # type: ignore[attr-defined]
        self.planner.add_launch(launch, words, buffers, content)


def _is_depthwise(geometry: Geometry, filters: Filters) -> bool:
    return geometry.groups > 1 and filters.shape[:2] == (1, 1)


def _across_groups(filters: Filters, geometry: Geometry, lanes: Lanes) -> Filters:
    """Depthwise filters, as one group of output channels."""
    if lanes is not Lanes.DEPTHWISE:
        return filters
    shape, strides = filters.shape, filters.strides
    return Filters(
        shape._replace(image=geometry.groups), strides._replace(image=filters.group_stride), 0
    )


def _joins_rows(choice: Choice, block: Box, patch: Patch, grid: Grid) -> bool:
    if choice.result_axis != COLUMN or block.column < choice.whole.column:
        return False
    down = grid.kept[OUTER_AXES[COLUMN].index(ROW)].strides
    is_dense = down == tuple(stride * block.column for stride in grid.inner.strides)
    return is_dense and not (choice.lanes is Lanes.PIXELS and patch.columns.halo)
