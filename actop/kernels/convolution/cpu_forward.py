"""The CPU's kernel for a convolution and its epilogue: `void kernel(words, first, last)`.

A task is a block of the result within one group. For some input channels at a time it copies a
patch, and packs each panel of filters. Its sums wait in scratch for the epilogue. The operands are
the image, the filters, the epilogue's inputs and the result.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import WORD, Code, Int
from actop.kernels.convolution.cpu_copy import Call
from actop.kernels.convolution.cpu_patch import Patch
from actop.kernels.convolution.cpu_scratch import Blocks, scratch
from actop.kernels.convolution.cpu_tiles import Factors, Lanes, panel_vectors
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box, Filters
from actop.kernels.toolkit import cpu_function, words
from actop.kernels.toolkit.epilogue import emit_row
from actop.launch import jit, job
from actop.launch.cpu.processor import processor
from actop.launch.cpu.status import DONE
from actop.launch.job import Job
from actop.launch.kernel import Kernel

OUTER_AXES = {CHANNEL: (IMAGE, ROW, COLUMN), COLUMN: (IMAGE, CHANNEL, ROW)}
_X, _FILTERS = 0, 1


class Scheme(NamedTuple):
    lanes: Lanes
    axis: int  # of the job's columns, along which the result's memory runs: CHANNEL or COLUMN


class Scratch(NamedTuple):
    """For a block's sums."""

    pitch: Any
    nbytes: Any
    turn: Any  # the function that transposes them, if they run across the result's memory
    turned_pitch: Any


class Forward(NamedTuple):
    """The words after the job. Then come the patch's table of terms, and for lanes along pixels
    the filters' own, and their table of rows.
    """

    blocks: Blocks
    patch: Patch
    filters: Filters
    at_a_time: Any  # input channels
    multiply: Any
    pack: Any  # copies a panel of filters, with a row for each term
    sums: Scratch
    joins_rows: Any  # whether a block's rows are one run for the epilogue


def address(kernel: Kernel, scheme: Scheme) -> int:
    def emit(code: Code) -> None:
        _Forward(code, kernel, scheme).emit()

    # A subnormal operand may meet a huge one, so only results are flushed.
    define = partial(cpu_function.define, emit, flushes=kernel.flushes, reads_subnormals=True)
    return jit.function((kernel.key, scheme), define)


class _Forward:
    def __init__(self, code: Code, kernel: Kernel, scheme: Scheme) -> None:
        self.code, self.lanes, self.axis = code, scheme.lanes, scheme.axis
        word, self.size = partial(code.word, code.arguments[0]), kernel.precision.bits // 8
        self.job, self.own = Job(code, kernel, word), words.read(Forward, word, job.length(kernel))
        self.terms = code.arguments[0] + (job.length(kernel) + words.length(Forward)) * WORD
        self.math = Arithmetic(
            code, kernel.precision, vector := processor().vector_bytes // self.size
        )
        self.taps = self.own.filters.shape.row * self.own.filters.shape.column
        self.width = (self.own.blocks.block.channel + vector - 1 & -vector).min(
            panel_vectors() * vector
        )

    def emit(self) -> None:
        code, own, largest = self.code, self.own, self.own.blocks.block
        panel = (
            own.at_a_time * self.taps * self.width * self.size * (self.lanes is not Lanes.PIXELS)
        )
        table = largest.image * largest.row * largest.column * WORD
        sizes = own.patch.nbytes, panel, own.sums.nbytes, own.sums.nbytes, table
        places = scratch(code, sizes, cleared=2)
        self.patch, self.panel, self.sums, self.turned, self.pixels = places
        with code.range(*code.arguments[1:]) as number:
            group, first, block = own.blocks.emit_find(code, number)
            corner = first._replace(channel=first.channel + group * own.blocks.whole.channel)
            self._sum(group, first, block)
            self._finish(corner, block)
        code.give(DONE)

    def _sum(self, group: Int, first: Box, block: Box) -> None:
        code, own, (shape, strides, group_stride) = self.code, self.own, self.own.filters
        if self.lanes is not Lanes.PIXELS:
            own.patch.emit_pixels(code, self.pixels, block)
        filters = (
            self.job.addresses[_FILTERS] + group * group_stride + first.channel * strides.image
        )
        with code.range(0, shape.channel, own.at_a_time) as start:
            count = own.at_a_time.min(shape.channel - start)
            inputs = (
                first._replace(channel=group * shape.channel + start),
                block._replace(channel=count),
            )
            if self.lanes is Lanes.DEPTHWISE:
                inputs = first, block
            own.patch.emit_fill(code, self.job.addresses[_X], self.patch, *inputs)
            multiply = self._along_pixels if self.lanes is Lanes.PIXELS else self._along_channels
            multiply(filters + start * strides.channel, block, count, adds=start)

    def _along_channels(self, filters: Int, block: Box, count: Int, adds: Int) -> None:
        code, own, (shape, strides, _) = self.code, self.own, self.own.filters
        pitch = self.width * self.size
        packed = Box(code.integer(self.size), self.taps * pitch, shape.column * pitch, pitch)
        with code.range(0, block.channel, self.width) as first:
            own_shape = shape._replace(image=self.width.min(block.channel - first), channel=count)
            source, offset = filters + first * strides.image, first * self.size
            Call(source, self.panel, own_shape, strides, packed).emit(code, own.pack)
            Factors(
                a=self.patch + offset * (self.lanes is Lanes.DEPTHWISE),
                rows=self.pixels,
                row_count=block.image * block.row * block.column,
                terms=self.terms,
                term_count=count * self.taps,
                b=self.panel,
                b_terms=pitch,
                column_count=own_shape.image,
                sums=self.sums + offset,
                pitch=own.sums.pitch,
                adds=adds,
            ).emit(code, own.multiply)

    def _along_pixels(self, filters: Int, block: Box, count: Int, adds: Int) -> None:
        """The lanes run on through the halo, from row to row. What they sum there is never used."""
        own, table_bytes = self.own, self.own.at_a_time * self.taps * WORD
        Factors(
            a=filters,
            rows=self.terms + table_bytes * 2,
            row_count=block.channel,
            terms=self.terms + table_bytes,
            term_count=count * self.taps,
            b=self.patch,
            b_terms=self.terms,
            column_count=(block.row - 1) * (own.patch.strides.row // self.size) + block.column,
            sums=self.sums,
            pitch=own.sums.pitch,
            adds=adds,
        ).emit(self.code, own.multiply)

    def _arranged(self, block: Box) -> tuple[Int, Box]:
        """(the sums, their strides), running along the result's memory."""
        code, own, size = self.code, self.own, self.code.integer(self.size)

        def strides_along(axis: int, pitch: Int) -> Box:
            pixel, channel = (pitch, size) if axis == CHANNEL else (size, pitch)
            return Box(block.row * block.column * pixel, channel, block.column * pixel, pixel)

        axis = COLUMN if self.lanes is Lanes.PIXELS else CHANNEL
        strides = strides_along(axis, own.sums.pitch)
        if self.lanes is Lanes.PIXELS:
            strides = strides._replace(row=own.patch.strides.row)
        if axis == self.axis:
            return self.sums, strides
        turned = strides_along(self.axis, own.sums.turned_pitch)
        Call(self.sums, self.turned, block, strides, turned).emit(code, own.sums.turn)
        return self.turned, turned

    def _finish(self, first: Box, block: Box) -> None:
        code, addresses = self.code, self.job.addresses
        sums, strides = self._arranged(block)
        if self.axis == COLUMN:
            rows = code.choose(self.own.joins_rows != 0, block.row, 1)
            block = block._replace(row=block.row // rows, column=block.column * rows)
        with ExitStack() as nest:
            for axis, (_, *steps) in zip(OUTER_AXES[self.axis], self.job.kept[::-1], strict=True):
                index = nest.enter_context(code.range(0, block[axis]))
                sums += index * strides[axis]
                pairs = zip(addresses, steps, strict=True)
                addresses = [address + (first[axis] + index) * step for address, step in pairs]
            begin = first[self.axis]
            emit_row(self.job, self.math, sums, addresses, begin, begin + block[self.axis])
