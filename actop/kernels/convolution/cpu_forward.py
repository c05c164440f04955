"""The CPU's kernel for a convolution and its epilogue.

A task is a block of the result within one group. For each block of input channels it copies a
patch, and packs each panel of filters. Its sums wait in scratch for the epilogue. The operands are
the image, the filters, the epilogue's inputs and the result.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

from actop.codegen.builder import WORD, Int
from actop.kernels.convolution.cpu_patch import Memory, Patch
from actop.kernels.convolution.cpu_scratch import Blocks, scratch
from actop.kernels.convolution.cpu_tiles import Gathered, Gemm, Lanes, Matrix
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box, Filters
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_copy import Call
from actop.kernels.toolkit.cpu_thread import CpuThread
from actop.kernels.toolkit.epilogue import finish_row
from actop.launch.cpu.processor import processor
from actop.launch.job import moved
from actop.launch.kernel import Kernel

OUTER_AXES = {CHANNEL: (IMAGE, ROW, COLUMN), COLUMN: (IMAGE, CHANNEL, ROW)}
_X, _FILTERS = 0, 1


class Scheme(NamedTuple):
    lanes: Lanes
    axis: int  # the job's columns, along which the result is contiguous: CHANNEL or COLUMN


class Scratch(NamedTuple):
    """How a block's sums lie in scratch."""

    pitch: Any
    nbytes: Any
    transpose: Any  # the address of a `Copy`, if the lanes run across the result's memory
    transposed_pitch: Any


class Forward(NamedTuple):
    """The words after the job.

    Tables of offsets follow: the patch's along K, and for lanes along pixels the filters' along K
    and along M.
    """

    blocks: Blocks
    patch: Patch
    filters: Filters
    channels: Any  # the input channels in a block of K
    multiply: Any
    pack: Any  # copies a panel of filters, with a row for each step of K
    sums: Scratch
    joins_rows: Any  # whether a block's rows are one run for the epilogue


def address(kernel: Kernel, scheme: Scheme) -> int:
    return _Forward.address(kernel, scheme)


class _Forward(CpuThread[Scheme]):
    reads_subnormals = True

    def emit(self) -> None:
        code, lanes = self.code, self.lanes
        self.own = own = words.read(Forward, self.words)
        self.steps, largest = self.unread_words(), own.blocks.block
        self.taps = own.filters.shape.row * own.filters.shape.column
        self.width = (largest.channel + lanes - 1 & -lanes).min(processor().tile_vectors * lanes)
        self.along_pixels = self.scheme.lanes is Lanes.PIXELS
        panel = own.channels * self.taps * self.width * self.size * (not self.along_pixels)
        table = largest.pixels * WORD
        sizes = own.patch.nbytes, panel, own.sums.nbytes, own.sums.nbytes, table
        self.patch, self.panel, self.sums, self.transposed, self.pixels = scratch(self, sizes)
        self.memory = Memory(code, self.patch)
        with code.range(self.first_task, self.last_task) as number:
            group, first, block = own.blocks.emit_find(code, number)
            corner = first._replace(channel=first.channel + group * own.blocks.whole.channel)
            self._sum(group, first, block)
            self._finish(corner, block)

    def _sum(self, group: Int, first: Box, block: Box) -> None:
        code, own, (shape, strides, group_stride) = self.code, self.own, self.own.filters
        if not self.along_pixels:
            own.patch.emit_pixels(code, self.pixels, block)
        filters = self.job.addresses[_FILTERS] + group * group_stride
        filters += first.channel * strides.image
        with code.range(0, shape.channel, own.channels) as start:
            count = own.channels.min(shape.channel - start)
            corner = first._replace(channel=group * shape.channel + start)
            inputs = corner, block._replace(channel=count)
            if self.scheme.lanes is Lanes.DEPTHWISE:
                inputs = first, block
            own.patch.emit_fill(code, self.job.addresses[_X], self.memory, *inputs)
            multiply = self._by_pixels if self.along_pixels else self._by_channels
            multiply(filters + start * strides.channel, block, count, adds=start)

    def _by_channels(self, filters: Int, block: Box, count: Int, adds: Int) -> None:
        code, own, (shape, strides, _) = self.code, self.own, self.own.filters
        pitch = self.width * self.size
        packed = Box(code.integer(self.size), self.taps * pitch, shape.column * pitch, pitch)
        with code.range(0, block.channel, self.width) as first:
            panel = shape._replace(image=self.width.min(block.channel - first), channel=count)
            source, offset = filters + first * strides.image, first * self.size
            words.call(code, own.pack, Call(source, self.panel, panel, strides, packed))
            image = self.patch + offset * (self.scheme.lanes is Lanes.DEPTHWISE)
            a = Gathered(image, self.pixels, block.pixels, self.steps, count * self.taps)
            b, c = Matrix(self.panel, pitch), Matrix(self.sums + offset, own.sums.pitch)
            words.call(code, own.multiply, Gemm(a, b, panel.image, c, adds))

    def _by_pixels(self, filters: Int, block: Box, count: Int, adds: Int) -> None:
        """Multiplies with lanes that run on through the halo, whose sums are never used."""
        own, table_bytes = self.own, self.own.channels * self.taps * WORD
        rows, steps = self.steps + table_bytes * 2, self.steps + table_bytes
        a = Gathered(filters, rows, block.channel, steps, count * self.taps)
        n = (block.row - 1) * (own.patch.strides.row // self.size) + block.column
        b, c = Matrix(self.patch, self.steps), Matrix(self.sums, own.sums.pitch)
        words.call(self.code, own.multiply, Gemm(a, b, n, c, adds))

    def _arranged(self, block: Box) -> tuple[Int, Box]:
        """Gives the sums and their strides, transposed if need be to match the result's order."""
        code, own, size = self.code, self.own, self.code.integer(self.size)

        def strides_along(axis: int, pitch: Int) -> Box:
            pixel, channel = (pitch, size) if axis == CHANNEL else (size, pitch)
            return Box(block.row * block.column * pixel, channel, block.column * pixel, pixel)

        axis = COLUMN if self.along_pixels else CHANNEL
        strides = strides_along(axis, own.sums.pitch)
        if self.along_pixels:
            strides = strides._replace(row=own.patch.strides.row)
        if axis == self.scheme.axis:
            return self.sums, strides
        transposed = strides_along(self.scheme.axis, own.sums.transposed_pitch)
        copy = Call(self.sums, self.transposed, block, strides, transposed)
        words.call(code, own.sums.transpose, copy)
        return self.transposed, transposed

    def _finish(self, first: Box, block: Box) -> None:
        code, addresses, along = self.code, self.job.addresses, self.scheme.axis
        sums, strides = self._arranged(block)
        if along == COLUMN:
            rows = code.choose(self.own.joins_rows != 0, block.row, 1)
            block = block._replace(row=block.row // rows, column=block.column * rows)
        with ExitStack() as nest:
            for axis, (_, *steps) in zip(OUTER_AXES[along], self.job.kept[::-1], strict=True):
                index = nest.enter_context(code.range(0, block[axis]))
                sums += index * strides[axis]
                addresses = moved(addresses, steps, first[axis] + index)
            begin = first[along]
            finish_row(self, sums, addresses, begin, begin + block[along])
