"""The CPU's kernel for the gradient of a convolution's weight.

It is the forward's tile with the tables swapped: a row is a term of the filter, and the sum runs
over pixels. A task takes a block of the weight and one *piece* of the batch. Pieces follow from the
shapes alone, so threads change no bit. The operands are the image, the sums' gradient `dz`, and a
weight for each piece.
"""

from functools import partial
from typing import Any, NamedTuple

from actop.codegen.builder import WORD, Code, Int
from actop.kernels.convolution.cpu_copy import Call
from actop.kernels.convolution.cpu_patch import Patch
from actop.kernels.convolution.cpu_scratch import Blocks, scratch
from actop.kernels.convolution.cpu_tiles import Factors
from actop.kernels.convolution.geometry import Box
from actop.kernels.toolkit import cpu_function, words
from actop.launch import jit, job
from actop.launch.cpu.status import DONE
from actop.launch.job import Field
from actop.launch.kernel import Kernel


class Weights(NamedTuple):
    """The words after the job. Then comes the patch's table of terms."""

    filters: Blocks  # output channels count as images
    filter_blocks: Any  # their count
    pixels: Blocks  # of one channel of dz
    pixel_blocks: Any
    pieces: Any
    patch: Patch
    multiply: Any
    pack: Any  # copies a block of dz, with a row for each pixel
    dz_strides: Box
    pitch: Any  # of that, and of the sums
    turn: Any  # copies the sums out
    piece_stride: Any
    group_stride: Any
    weight_strides: Box


def address(kernel: Kernel, *, is_depthwise: bool) -> int:
    def emit(code: Code) -> None:
        _Weights(code, kernel, is_depthwise).emit()

    key = kernel.key, "weight gradient", is_depthwise
    return jit.function(
        key, partial(cpu_function.define, emit, flushes=True, reads_subnormals=True)
    )


class _Weights:
    def __init__(self, code: Code, kernel: Kernel, is_depthwise: bool) -> None:
        self.code, self.is_depthwise = code, is_depthwise
        word = partial(code.word, code.arguments[0])
        self.size = code.integer(kernel.precision.bits // 8)
        self.own = words.read(Weights, word, job.length(kernel))
        self.x, self.dz, self.result = (word(Field.ADDRESSES + place) for place in range(3))
        self.terms = code.arguments[0] + (job.length(kernel) + words.length(Weights)) * WORD

    def emit(self) -> None:
        code, own = self.code, self.own
        pixels, filters = own.pixels.block, own.filters.block
        count = pixels.image * pixels.row * pixels.column
        terms = filters.channel * filters.row * filters.column
        sizes = own.patch.nbytes, count * own.pitch, terms * own.pitch, count * WORD
        places = scratch(code, sizes, cleared=2)
        self.patch, self.packed, self.sums, self.pixels = places
        with code.range(*code.arguments[1:]) as number:
            self._task(*code.divmod(number, own.filter_blocks))
        code.give(DONE)

    def _task(self, piece: Int, number: Int) -> None:
        code, own = self.code, self.own
        group, first, filters = own.filters.emit_find(code, number)
        output, input = (group * own.filters.whole[axis] + first[axis] for axis in range(2))
        begin, end = (own.pixel_blocks * edge // own.pieces for edge in (piece, piece + 1))
        with code.range(begin, end) as place:
            self._add(place, output, input, filters, adds=place - begin)
        row = filters.column * own.pitch
        strides = Box(self.size, filters.row * row, row, own.pitch)
        target = self.result + piece * own.piece_stride + group * own.group_stride
        target += first.dot(own.weight_strides)
        Call(self.sums, target, filters, strides, own.weight_strides).emit(code, own.turn)

    def _add(self, place: Int, output: Int, input: Int, filters: Box, adds: Int) -> None:
        """The terms of one block of pixels, for the channels from these on."""
        code, own = self.code, self.own
        _, first, block = own.pixels.emit_find(code, place)
        of_dz = first._replace(channel=output), block._replace(channel=filters.image)
        of_x = first._replace(channel=input), block._replace(channel=filters.channel)
        own.patch.emit_fill(code, self.x, self.patch, *(of_dz if self.is_depthwise else of_x))
        own.patch.emit_pixels(code, self.pixels, block)
        row = block.column * own.pitch
        strides = Box(block.row * row, self.size, row, own.pitch)
        source = self.dz + of_dz[0].dot(own.dz_strides)
        Call(source, self.packed, of_dz[1], own.dz_strides, strides).emit(code, own.pack)
        Factors(
            a=self.patch,
            rows=self.terms,
            row_count=filters.channel * filters.row * filters.column,
            terms=self.pixels,
            term_count=block.image * block.row * block.column,
            b=self.packed,
            b_terms=own.pitch,
            column_count=filters.image,
            sums=self.sums,
            pitch=own.pitch,
            adds=adds,
        ).emit(code, own.multiply)
