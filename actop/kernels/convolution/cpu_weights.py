"""The CPU's kernel for the gradient of a convolution's weight.

It is the forward's GEMM with the tables swapped: M is a filter's channels and taps, and K is the
pixels. A task takes a block of the weight and one split of K. Splits follow from the shapes alone,
so threads change no bit. The operands are the image, the sums' gradient `dz`, and a weight for each
split.

K may have millions of terms, so it is summed at three levels: each block of pixels from zero, then
a run of blocks, and the runs in float64.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import WORD, Int
from actop.kernels.convolution.cpu_patch import Memory, Patch
from actop.kernels.convolution.cpu_scratch import Blocks, scratch
from actop.kernels.convolution.cpu_tiles import Gathered, Gemm, Lanes, Matrix
from actop.kernels.convolution.geometry import Box
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_copy import Call
from actop.kernels.toolkit.cpu_thread import CpuThread

_RUN = 32  # blocks of pixels


class Weights(NamedTuple):
    """The words after the job. The patch's table of offsets for a filter follows."""

    filters: Blocks  # output channels count as images
    filter_blocks: Any  # how many blocks `filters` has
    pixels: Blocks  # of one channel of dz
    pixel_blocks: Any
    splits: Any
    patch: Patch
    multiply: Any
    pack: Any  # copies a block of dz, with a row for each pixel
    dz_strides: Box
    pitch: Any  # bytes in a row of the packed dz, and of the sums
    unpack: Any  # copies the sums to the weight
    split_stride: Any
    group_stride: Any
    weight_strides: Box


class WeightGradient(CpuThread[Lanes]):
    always_flushes = reads_subnormals = True

    def emit(self) -> None:
        code, (self.x, self.dz, self.result) = self.code, self.job.addresses
        self.own = own = words.read(Weights, self.words)
        self.rows, pixels, filters = self.unread_words(), own.pixels.block, own.filters.block
        m, k = filters.image_size, pixels.pixels
        self.widening = 8 // self.size
        totals = code.choose(own.pixel_blocks > own.splits * _RUN, m * own.pitch * self.widening, 0)
        sizes = own.patch.nbytes, k * own.pitch, m * own.pitch, k * WORD, totals
        self.patch, self.packed, self.sums, self.pixels, self.totals = scratch(self, sizes)
        self.memory = Memory(code, self.patch)
        with code.range(self.first_task, self.last_task) as number:
            self._task(*code.divmod(number, own.filter_blocks))

    def _task(self, split: Int, number: Int) -> None:
        code, own = self.code, self.own
        group, first, filters = own.filters.emit_find(code, number)
        output, input = (group * own.filters.whole[axis] + first[axis] for axis in range(2))
        begin, end = (own.pixel_blocks * edge // own.splits for edge in (split, split + 1))
        with code.range(begin, end, _RUN) as run:
            with code.range(run, end.min(run + _RUN)) as place:
                self._add(place, output, input, filters, adds=place - run)
            with code.when(end - begin > _RUN):
                self._total(filters.image_size * own.pitch, is_first=run == begin)
        row = filters.column * own.pitch
        strides = Box(self.size, filters.row * row, row, own.pitch)
        target = self.result + split * own.split_stride + group * own.group_stride
        target += first.dot(own.weight_strides)
        words.call(code, own.unpack, Call(self.sums, target, filters, strides, own.weight_strides))

    def _total(self, nbytes: Int, is_first: Int) -> None:
        """Adds a run's sums to the totals, and leaves those in the sums too, rounded."""
        code, builder = self.code, self.code.builder
        wide = ir.VectorType(ir.DoubleType(), self.lanes)
        with code.range(0, nbytes, self.math.nbytes) as offset:
            own, place = self.math.at(self.sums, offset), self.totals + offset * self.widening
            sums, total = builder.load(own), code.pointer(place, wide)
            earlier = builder.select(is_first.ir, wide(0.0), builder.load(total, align=8))
            value = builder.fadd(earlier, builder.fpext(sums, wide))
            builder.store(value, total, align=8)
            builder.store(builder.fptrunc(value, sums.type), own)

    def _add(self, place: Int, output: Int, input: Int, filters: Box, adds: Int) -> None:
        """Adds one block of pixels to the sums, whose channels start at `output` and `input`."""
        code, own = self.code, self.own
        _, first, block = own.pixels.emit_find(code, place)
        of_dz = first._replace(channel=output), block._replace(channel=filters.image)
        of_x = first._replace(channel=input), block._replace(channel=filters.channel)
        of_patch = of_dz if self.scheme is Lanes.DEPTHWISE else of_x
        own.patch.emit_fill(code, self.x, self.memory, *of_patch)
        own.patch.emit_pixels(code, self.pixels, block)
        row = block.column * own.pitch
        strides = Box(block.row * row, self.size, row, own.pitch)
        source = self.dz + of_dz[0].dot(own.dz_strides)
        words.call(code, own.pack, Call(source, self.packed, of_dz[1], own.dz_strides, strides))
        a = Gathered(self.patch, self.rows, filters.image_size, self.pixels, block.pixels)
        b, c = Matrix(self.packed, own.pitch), Matrix(self.sums, own.pitch)
        words.call(code, own.multiply, Gemm(a, b, filters.image, c, adds))
