"""The CPU's kernels for a convolution and its epilogue: `void kernel(words, first, last)`.

A task is a block of the result within one group. It copies a patch of some input channels at a
time, keeps its sums in scratch, and then applies the epilogue. The operands are the image, the
filters, the epilogue's inputs and the result, with the job's columns along `Scheme.axis`.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from actop.codegen.arithmetic import Arithmetic
from actop.codegen.builder import VOID, WORD, Code, Int
from actop.kernels.convolution import words
from actop.kernels.convolution.cpu_copy import Call
from actop.kernels.convolution.cpu_patch import Patch
from actop.kernels.convolution.cpu_tiles import Lanes, Product, panel_vectors
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box
from actop.kernels.epilogue import emit_row
from actop.launch import jit, job
from actop.launch.cpu import loops
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Field, Job
from actop.launch.kernel import Kernel

OUTER_AXES = {CHANNEL: (IMAGE, ROW, COLUMN), COLUMN: (IMAGE, CHANNEL, ROW)}
_X, _FILTERS = 0, 1


class Scheme(NamedTuple):
    lanes: Lanes
    axis: int  # along which the result's memory runs: CHANNEL or COLUMN


class Blocks(NamedTuple):
    """How a group's share of the result is cut."""

    whole: Box
    block: Box
    groups: Any

    def emit_find(self, code: Code, number: Int) -> tuple[Int, Box, Box]:
        """(the group, the first indices, the extents) of a block. Channels count fastest."""
        first, group = list(self.block), number
        for axis in (CHANNEL, COLUMN, ROW, IMAGE):
            number, index = code.divmod(number, self.whole[axis].ceil_div(self.block[axis]))
            first[axis] *= index
            if axis == CHANNEL:
                number, group = code.divmod(number, self.groups)
        extents = (
            n.min(whole - at) for n, whole, at in zip(self.block, self.whole, first, strict=True)
        )
        return group, Box._make(first), Box._make(extents)


class Forward(NamedTuple):
    """The words after the job. Then come the patch's table of terms, and for lanes along pixels
    the filters' own, and their table of rows.
    """

    blocks: Blocks
    patch: Patch
    multiply: Any
    inputs: Any  # channels in a group
    at_a_time: Any  # of those
    taps: Any
    filter_strides: Box  # for a group, an output channel, an input channel and a packed term
    pitch: Any  # of the sums
    sums_bytes: Any
    turn: Any  # the function that transposes the sums, if they run across the result's memory
    turned_pitch: Any
    joins_rows: Any  # whether a block's rows are one run for the epilogue


def address(kernel: Kernel, scheme: Scheme) -> int:
    def emit(code: Code) -> None:
        _Forward(code, kernel, scheme).emit()

    # A subnormal operand may meet a huge one, so only results are flushed.
    return jit.function((kernel.key, scheme), partial(loops.define, emit, reads_subnormals=True))


class _Forward:
    def __init__(self, code: Code, kernel: Kernel, scheme: Scheme) -> None:
        self.code, self.lanes, self.axis = code, scheme.lanes, scheme.axis
        word, self.size = partial(code.word, code.arguments[0]), kernel.precision.bits // 8
        self.job, self.own = Job(code, kernel, word), words.read(Forward, word, job.length(kernel))
        self.terms = code.arguments[0] + (job.length(kernel) + words.length(Forward)) * WORD
        self.math = Arithmetic(code, kernel.precision, processor().vector_bytes // self.size)
        self.panel_bytes = code.integer(panel_vectors() * processor().vector_bytes)

    def emit(self) -> None:
        code, own, largest = self.code, self.own, self.own.blocks.block
        # A vector may start at the patch's last element.
        patch_bytes, pixels = (
            own.patch.nbytes + CACHE_LINE,
            largest.image * largest.row * largest.column,
        )
        memory = code.call_word(
            "malloc", patch_bytes + own.sums_bytes * 2 + pixels * WORD + CACHE_LINE
        )
        self.patch = memory + CACHE_LINE & -CACHE_LINE
        self.sums = self.patch + patch_bytes
        self.turned, self.pixels = (self.sums + own.sums_bytes * k for k in (1, 2))
        # Spare lanes would otherwise meet stray subnormals, which are slow.
        code.call_word("memset", self.patch, code.c_int(code.integer(0)), patch_bytes)
        with code.range(*code.arguments[1:]) as number:
            group, first, block = own.blocks.emit_find(code, number)
            self._sum(group, first, block)
            channel = first.channel + group * own.blocks.whole.channel
            self._finish(first._replace(channel=channel), block)
        code.call("free", VOID, memory)
        code.builder.ret_void()

    def _sum(self, group: Int, first: Box, block: Box) -> None:
        code, own, patch = self.code, self.own, self.own.patch
        if self.lanes is not Lanes.PIXELS:
            patch.emit_pixels(code, self.pixels, block)
        with code.range(0, own.inputs, own.at_a_time) as start:
            count = own.at_a_time.min(own.inputs - start)
            needed = (
                first._replace(channel=group * own.inputs + start),
                block._replace(channel=count),
            )
            if self.lanes is Lanes.DEPTHWISE:
                needed = first, block
            patch.emit_fill(code, self.job.addresses[_X], self.patch, *needed)
            filters = Box(group, first.channel, start, code.integer(0)).dot(own.filter_strides)
            operands = self._operands(
                self.job.addresses[_FILTERS] + filters, block, count * own.taps
            )
            Product(*operands, self.sums, own.pitch, start).emit(code, own.multiply)

    def _operands(self, filters: Int, block: Box, count: Int) -> tuple[Int, ...]:
        own, pixels = self.own, block.image * block.row * block.column
        if self.lanes is not Lanes.PIXELS:
            _, per_channel, _, per_term = own.filter_strides
            panel = per_channel * (self.panel_bytes // self.size)
            return (
                self.patch,
                self.pixels,
                pixels,
                self.terms,
                count,
                filters,
                per_term,
                block.channel,
                panel,
            )
        # The lanes run on through the halo from row to row. What they sum there is never used.
        columns = (block.row - 1) * (own.patch.strides.row // self.size) + block.column
        terms, rows = (self.terms + own.at_a_time * own.taps * (k * WORD) for k in (1, 2))
        return (
            filters,
            rows,
            block.channel,
            terms,
            count,
            self.patch,
            self.terms,
            columns,
            self.panel_bytes,
        )

    def _arranged(self, block: Box) -> tuple[Int, Box]:
        """(the sums, their strides), running along the result's memory."""
        code, own, size = self.code, self.own, self.code.integer(self.size)

        def strides_along(axis: int, pitch: Int) -> Box:
            pixel, channel = (pitch, size) if axis == CHANNEL else (size, pitch)
            return Box(block.row * block.column * pixel, channel, block.column * pixel, pixel)

        axis = COLUMN if self.lanes is Lanes.PIXELS else CHANNEL
        strides = strides_along(axis, own.pitch)
        if self.lanes is Lanes.PIXELS:
            strides = strides._replace(row=own.patch.strides.row)
        if axis == self.axis:
            return self.sums, strides
        turned = strides_along(self.axis, own.turned_pitch)
        Call(self.sums, self.turned, block, strides, turned).emit(code, own.turn)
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


class Packing(NamedTuple):
    """The words after a job whose operands are the filters and their packed copy.

    That has, for each group and panel of output channels, a row for each term.
    """

    blocks: Blocks  # of the filters, so the output channels count as images
    copy: Any
    group_stride: Any
    source_strides: Box
    packed_group_stride: Any
    panel_stride: Any
    packed_strides: Box


def packing_address(kernel: Kernel) -> int:
    def emit(code: Code) -> None:
        word = partial(code.word, code.arguments[0])
        own = words.read(Packing, word, job.length(kernel))
        filters, packed = (word(Field.ADDRESSES + place) for place in range(2))
        with code.range(*code.arguments[1:]) as number:
            group, first, block = own.blocks.emit_find(code, number)
            source = filters + group * own.group_stride + first.dot(own.source_strides)
            target = (
                packed
                + group * own.packed_group_stride
                + first.channel * own.packed_strides.channel
            )
            target += first.image // own.blocks.block.image * own.panel_stride
            with code.when(block.image < own.blocks.block.image):
                size = block.channel * own.packed_strides.channel
                code.call_word("memset", target, code.c_int(code.integer(0)), size)
            Call(source, target, block, own.source_strides, own.packed_strides).emit(code, own.copy)
        code.builder.ret_void()

    return jit.function(
        (kernel.key, "pack filters"), partial(loops.define, emit, reads_subnormals=True)
    )
