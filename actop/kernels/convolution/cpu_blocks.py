"""Chooses a CPU convolution's lanes and blocks, by a rough count of cycles."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from actop.kernels.convolution.cpu_patch import Phases
from actop.kernels.convolution.cpu_tiles import Lanes
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, Box, Geometry
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.job import ceil_div

# The bytes of a patch and of a block's sums, which share the L2 cache with a panel of filters.
MOST_PATCH, MOST_SUMS = 2**17, 2**18
_KC, _MOST_KC = 600, 4096  # the steps of K in a packed panel of filters
_RUN_KC = 288  # the steps of K that a patch of a channels-last image should have room for
_MOST_TAPS_APART = 128  # in a channels-last patch, where each takes a line of the L1 cache
# Cycles for a vector's worth of elements.
_COPY, _TRANSPOSE, _EPILOGUE, _FETCH = 2, 6, 12, 4
_LATENCY = 8  # multiply-adds that must be in flight
_RUN, _TASK = 6, 500  # cycles to start a run of a copy or of the epilogue; a task


def halved(block: Box, steps: Box) -> Iterator[Box]:
    """Yields the block halved along each of its axes, rounded up to a multiple of the step."""
    for name, extent, step in zip(Box._fields, block, steps, strict=True):
        if extent > step:
            yield block._replace(**{name: ceil_div(extent, 2 * step) * step})


def count_blocks(whole: Box, block: Box) -> int:
    return math.prod(map(ceil_div, whole, block))


def patch_elements(geometry: Geometry, block: Box) -> int:
    """Counts the elements of one input channel in a block's patch."""
    rows, columns = map(Phases.of, geometry.slides, block[2:])
    height, width = block.row + rows.halo, block.column + columns.halo
    return int(block.image * rows.number * height * columns.number * width)


def run_length(geometry: Geometry, block: Box) -> int:
    """Counts a patch's elements from a block's first output to its last, halos included."""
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
    """A choice of lanes for the forward kernel, with the cost model of its blocks."""

    lanes: Lanes
    geometry: Geometry
    result: Box
    inputs: int  # channels in a group
    size: int  # of a sum, in bytes
    x_axis: int  # CHANNEL or COLUMN, whichever the image is contiguous along
    result_axis: int

    @property
    def groups(self) -> int:
        """Depthwise lanes run across the groups, as if they were one."""
        return 1 if self.lanes is Lanes.DEPTHWISE else self.geometry.groups

    @property
    def whole(self) -> Box:
        return self.result._replace(channel=self.result.channel // self.groups)

    @property
    def taps(self) -> int:
        return self.geometry.rows.taps * self.geometry.columns.taps

    @property
    def k(self) -> int:
        return self.inputs * self.taps

    @property
    def vector(self) -> int:
        return processor().vector_bytes // self.size

    @property
    def patch_axis(self) -> int:
        own = self.x_axis if self.taps <= _MOST_TAPS_APART else COLUMN
        return {Lanes.PIXELS: COLUMN, Lanes.DEPTHWISE: CHANNEL}.get(self.lanes, own)

    @property
    def sums_axis(self) -> int:
        return COLUMN if self.lanes is Lanes.PIXELS else CHANNEL

    def sums_shape(self, block: Box) -> tuple[int, int]:
        """Gives the rows of a block's sums, and the vectors in a row."""
        if self.lanes is Lanes.PIXELS:
            return block.channel, ceil_div(run_length(self.geometry, block), self.vector)
        return block.pixels, ceil_div(block.channel, self.vector)

    def _tile_cycles(self, block: Box) -> float:
        """A cycle has two multiply-adds or two loads, but a vector across cache lines takes two."""
        rows, vectors = self.sums_shape(block)
        height, width = min(rows, 6), min(vectors, processor().tile_vectors)
        loads = {
            Lanes.CHANNELS: height + width,
            Lanes.DEPTHWISE: height * width + width,
            Lanes.PIXELS: height + 2 * width,
        }[self.lanes]
        slots = max(height * width + 1.5, loads + 2, _LATENCY)  # the loop's own work counts too
        return self.k * rows * vectors * slots / (2 * height * width)

    def task_cycles(self, block: Box) -> float:
        channels = block.channel if self.lanes is Lanes.DEPTHWISE else self.inputs
        copied = patch_elements(self.geometry, block) * channels
        outputs, run = math.prod(block), block[self.result_axis]
        filters = _FETCH + _TRANSPOSE * (self.lanes is not Lanes.PIXELS)
        moving = copied * (_COPY if self.patch_axis == self.x_axis else _TRANSPOSE)
        moving += self.k * block.channel * filters
        moving += outputs * _TRANSPOSE * (self.sums_axis != self.result_axis)
        runs = copied / (block.column if self.patch_axis == COLUMN else channels) + outputs / run
        epilogue = outputs / run * ceil_div(run, self.vector) * _EPILOGUE
        cycles = self._tile_cycles(block) + moving / self.vector + runs * _RUN + epilogue
        return float(cycles + _TASK)

    def cycles(self, block: Box, threads: int) -> float:
        """Threads are not equally quick, so a part of the last task is spent waiting."""
        tasks = self.groups * count_blocks(self.whole, block)
        return (ceil_div(tasks, threads) + (threads > 1) / 4) * self.task_cycles(block)

    def fits(self, block: Box) -> bool:
        """Tells whether a block's sums and patch fit the cache. A few filters' worth always do.

        A patch needs room for long runs of a channels-last image, or memory would be read slowly.
        """
        channels = min(self.inputs, max(_RUN_KC // self.taps, 1)) if self.x_axis == CHANNEL else 1
        channels = block.channel if self.lanes is Lanes.DEPTHWISE else channels
        most = max(MOST_PATCH // (channels * self.size), 4 * self.taps)
        sums = math.prod(self.sums_shape(block)) * processor().vector_bytes
        return sums <= MOST_SUMS and patch_elements(self.geometry, block) <= most

    def channels(self, block: Box, needs_vectors: bool) -> int:
        """Chooses the input channels in a block of K: whole vectors, if there is room."""
        most = MOST_PATCH // (patch_elements(self.geometry, block) * self.size)
        if self.lanes is not Lanes.PIXELS:
            least = min(self.vector, _MOST_KC // self.taps) * needs_vectors
            most = min(most, max(_KC // self.taps, least))
        step = self.vector if most >= self.vector else 1
        parts = ceil_div(self.inputs, max(most // step * step, 1))
        return min(ceil_div(self.inputs, parts * step) * step, self.inputs)

    def block(self, threads: int) -> Box:
        is_flat = self.lanes is Lanes.PIXELS
        steps = Box(1, 6 if is_flat else 2 * self.vector, 1, self.vector)
        start = self.whole._replace(image=1) if is_flat else self.whole
        return cheapest(start, steps, lambda block: self.cycles(block, threads), self.fits)


def choose(*problem: object, is_depthwise: bool) -> tuple[Choice, Box]:
    """Chooses the lanes and the block. `problem` is all of a `Choice` but its lanes."""
    threads, across = get_num_threads(), Lanes.DEPTHWISE if is_depthwise else Lanes.CHANNELS
    choices = [Choice._make((lanes, *problem)) for lanes in (across, Lanes.PIXELS)]
    pairs = [(choice, choice.block(threads)) for choice in choices]
    return min(pairs, key=lambda pair: pair[0].cycles(pair[1], threads))
