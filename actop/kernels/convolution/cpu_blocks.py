"""Chooses a CPU convolution's lanes and blocks, by a rough count of cycles."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from actop.kernels.convolution.cpu_patch import Phases
from actop.kernels.convolution.cpu_tiles import Lanes, panel_vectors
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, Box, Geometry
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.job import ceil_div

MOST_PATCH, MOST_SUMS = (
    2**17,
    2**17,
)  # bytes; with the filters that pass by, they share the L2 cache
# Cycles for a vector's worth of elements.
_COPY, _TRANSPOSE, _EPILOGUE, _FILTER_FETCH = 2, 6, 12, 4
_RUN, _TASK = 6, 500  # cycles to start a run of a copy or of the epilogue; a task


def halved(block: Box, steps: Box) -> Iterator[Box]:
    """Along each axis in turn, to a multiple of its step."""
    for name, extent, step in zip(Box._fields, block, steps, strict=True):
        if extent > step:
            yield block._replace(**{name: ceil_div(extent, 2 * step) * step})


def count_blocks(whole: Box, block: Box) -> int:
    return math.prod(map(ceil_div, whole, block))


def patch_elements(geometry: Geometry, block: Box) -> int:
    """For one input channel."""
    rows, columns = map(Phases.of, geometry.slides, block[2:])
    height, width = block.row + rows.halo, block.column + columns.halo
    return int(block.image * rows.number * height * columns.number * width)


def run_length(geometry: Geometry, block: Box) -> int:
    """For lanes along pixels: from a block's first output to its last, within the patch."""
    pitch = block.column + Phases.of(geometry.columns, block.column).halo
    return int((block.row - 1) * pitch + block.column)


def cheapest(
    block: Box, steps: Box, cost: Callable[[Box], float], fits: Callable[[Box], bool]
) -> Box:
    """Halves a block in the cheapest way until it fits, and then for as long as that pays."""
    while smaller := min(halved(block, steps), key=cost, default=None):
        if fits(block) and cost(smaller) >= cost(block):
            break
        block = smaller
    return block


class Choice(NamedTuple):
    """For the forward kernel."""

    lanes: Lanes
    geometry: Geometry
    result: Box
    inputs: int  # channels in a group
    size: int  # of a sum, in bytes
    x_axis: int  # along which the image's memory runs, CHANNEL or COLUMN
    result_axis: int

    @property
    def groups(self) -> int:
        """Depthwise lanes run across the groups, as if they were one."""
        return 1 if self.lanes is Lanes.DEPTHWISE else self.geometry.groups

    @property
    def whole(self) -> Box:
        return self.result._replace(channel=self.result.channel // self.groups)

    @property
    def vector(self) -> int:
        return processor().vector_bytes // self.size

    @property
    def patch_axis(self) -> int:
        return {Lanes.PIXELS: COLUMN, Lanes.DEPTHWISE: CHANNEL}.get(self.lanes, self.x_axis)

    @property
    def sums_axis(self) -> int:
        return COLUMN if self.lanes is Lanes.PIXELS else CHANNEL

    def sums_shape(self, block: Box) -> tuple[int, int]:
        """(rows, vectors in a row)"""
        if self.lanes is Lanes.PIXELS:
            return block.channel, ceil_div(run_length(self.geometry, block), self.vector)
        return block.image * block.row * block.column, ceil_div(block.channel, self.vector)

    def task_cycles(self, block: Box) -> float:
        (rows, vectors), slides = self.sums_shape(block), self.geometry.slides
        terms, width = self.inputs * slides[0].taps * slides[1].taps, min(vectors, panel_vectors())
        height = min(rows, 6)
        # A cycle has two multiply-adds or two loads, and one of a vector across cache lines.
        loads = {
            Lanes.CHANNELS: height + width,
            Lanes.DEPTHWISE: height * width + width,
            Lanes.PIXELS: height + 2 * width,
        }[self.lanes]
        cycles = terms * rows * vectors * max(height * width, loads + 2, 8) / (2 * height * width)
        copied = patch_elements(self.geometry, block) * self._patch_channels(block, self.inputs)
        cycles += copied / self.vector * (_COPY if self.patch_axis == self.x_axis else _TRANSPOSE)
        cycles += (
            copied
            / (
                block.column
                if self.patch_axis == COLUMN
                else self._patch_channels(block, self.inputs)
            )
            * _RUN
        )
        cycles += terms * block.channel / self.vector * _FILTER_FETCH
        outputs, run = math.prod(block), block[self.result_axis]
        cycles += outputs / run * (_RUN + ceil_div(run, self.vector) * _EPILOGUE)
        cycles += outputs / self.vector * _TRANSPOSE * (self.sums_axis != self.result_axis)
        return float(cycles + _TASK)

    def _patch_channels(self, block: Box, inputs: int) -> int:
        return int(block.channel if self.lanes is Lanes.DEPTHWISE else inputs)

    def cycles(self, block: Box, threads: int) -> float:
        """With threads that are not equally quick, the last task ends half its length late."""
        tasks = self.groups * count_blocks(self.whole, block)
        turns = ceil_div(tasks, threads) + (threads > 1) / 4
        packed = 0 if self.lanes is Lanes.PIXELS else self.result.channel * self.inputs
        packed *= self.geometry.rows.taps * self.geometry.columns.taps
        return turns * self.task_cycles(block) + packed / self.vector * _TRANSPOSE / threads

    def fits(self, block: Box) -> bool:
        patch = patch_elements(self.geometry, block) * self._patch_channels(block, 1) * self.size
        sums = math.prod(self.sums_shape(block)) * processor().vector_bytes
        least = self.geometry.rows.taps * self.geometry.columns.taps * self.size
        return sums <= MOST_SUMS and patch <= max(
            MOST_PATCH, 4 * least * self._patch_channels(block, 1)
        )

    def block(self, threads: int) -> Box:
        is_flat = self.lanes is Lanes.PIXELS
        steps = Box(1, 6 if is_flat else panel_vectors() * self.vector, 1, self.vector)
        start = self.whole._replace(image=1) if is_flat else self.whole
        return cheapest(start, steps, lambda block: self.cycles(block, threads), self.fits)


def choose(*problem: object, is_depthwise: bool) -> tuple[Choice, Box]:
    """`problem` is all of a `Choice` but its lanes."""
    threads, across = get_num_threads(), Lanes.DEPTHWISE if is_depthwise else Lanes.CHANNELS
    choices = [Choice._make((lanes, *problem)) for lanes in (across, Lanes.PIXELS)]
    pairs = [(choice, choice.block(threads)) for choice in choices]
    return min(pairs, key=lambda pair: pair[0].cycles(pair[1], threads))
