"""A *patch*: a task's own copy of the part of an image that a block of outputs needs.

It has its zeros of padding, and each element once. Rows and columns are sorted into *phases*, one
for each remainder by the stride, so that neighbouring outputs read neighbouring places.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from actop.codegen.builder import Code, Int
from actop.functor.precision import Precision
from actop.kernels.convolution.cpu_scratch import clear
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, Box, Geometry, Slide, unit_axis
from actop.kernels.toolkit import words
from actop.kernels.toolkit.cpu_copy import Call, Copy
from actop.launch.cpu.processor import CACHE_LINE
from actop.launch.layout import Layout


class Phases(NamedTuple):
    """The phases of one axis. Each takes every `stride`-th element; they start `spacing` apart."""

    number: Any
    spacing: Any
    halo: Any  # a phase's length, less the count of outputs
    stride: Any
    size: Any
    before: Any
    reach: Any  # from a filter's first tap to its last

    @classmethod
    def of(cls, slide: Slide, outputs: int) -> "Phases":
        """If the taps lie so far apart that most of a halo would go unused, each has a phase."""
        shared = math.gcd(slide.stride, slide.dilation)
        rest = slide.stride, slide.size, slide.before, (slide.taps - 1) * slide.dilation
        number, halo = slide.stride // shared, (slide.taps - 1) * slide.dilation // slide.stride
        if slide.taps * outputs <= number * (outputs + halo):
            return cls(slide.taps, slide.dilation, 0, *rest)
        return cls(number, shared, halo, *rest)

    def places(self, slide: Slide) -> tuple[NDArray[Any], NDArray[Any]]:
        """Gives each tap's phase, and its offset within that phase."""
        taps = np.arange(slide.taps)
        if not self.halo and self.spacing == slide.dilation:
            return taps, 0 * taps
        distance, remainder = np.divmod(taps * slide.dilation, self.stride)
        return remainder // self.spacing, distance


def odd_lines(size: int) -> int:
    """Rounds bytes up to an odd count of cache lines, a stride that uses all a cache's sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


class Memory:
    """A patch's zeroed buffer, whose padding lasts while blocks lie alike at the image's edges."""

    def __init__(self, code: Code, address: Int) -> None:
        self.address, self._is_used = address, code.variable(0)
        self._margins = code.variable(0), code.variable(0)

    def emit_pad(self, code: Code, margins: list[Int], nbytes: Int) -> None:
        (rows, columns), (last_rows, last_columns) = margins, self._margins
        has_moved = (rows != last_rows.value) | (columns != last_columns.value)
        with code.when(has_moved & ((rows | columns) != 0) & (self._is_used.value != 0)):
            clear(code, self.address, nbytes)
        last_rows.value, last_columns.value, self._is_used.value = rows, columns, code.integer(1)


class Patch(NamedTuple):
    copy: Any
    rows: Phases
    columns: Phases
    source_strides: Box
    strides: Box
    phase_stride: Any
    nbytes: Any

    @classmethod
    def of(
        cls, x: Layout, geometry: Geometry, precision: Precision, block: Box, axis: int
    ) -> "Patch":
        """Lays out a patch for a block of outputs and input channels, contiguous along `axis`."""
        rows, columns = map(Phases.of, geometry.slides, block[2:])
        height, width = block.row + rows.halo, block.column + columns.halo
        size, phases = precision.bits // 8, rows.number * columns.number
        if axis == CHANNEL:
            pixel = block.channel * size
            pixel = odd_lines(pixel) if pixel >= CACHE_LINE else pixel
            phase = height * width * pixel
            strides = Box(phases * phase, size, width * pixel, pixel)
        else:
            phase = height * width * size
            plane = odd_lines(phases * phase)
            strides = Box(block.channel * plane, plane, width * size, size)
        source_axis = unit_axis(x)
        if (source_axis == COLUMN and geometry.columns.stride > 1) or source_axis not in (1, 3):
            source_axis = None
        copy = Copy(x.dtype, precision, source_axis, axis).address()
        nbytes = odd_lines(block.image * strides.image)
        return cls(copy, rows, columns, Box._make(x.strides), strides, phase, nbytes)

    def steps(self, geometry: Geometry, channels: int) -> NDArray[np.int64]:
        """Lists the offsets of a filter's channels, rows and columns from an output's place."""
        row_phase, down = self.rows.places(geometry.rows)
        column_phase, across = self.columns.places(geometry.columns)
        rows = row_phase * (self.columns.number * self.phase_stride) + down * self.strides.row
        columns = column_phase * self.phase_stride + across * self.strides.column
        taps = np.add.outer(rows, columns).ravel()[:: -1 if geometry.is_transposed else 1]
        return np.add.outer(np.arange(channels) * self.strides.channel, taps).ravel()

    def emit_fill(self, code: Code, x: Int, memory: Memory, first: Box, block: Box) -> None:
        """Fills the patch. `first` and `block` count output pixels and input channels."""
        rows, columns, strides, patch = self.rows, self.columns, self.source_strides, memory.address
        margins = list(map(partial(_margin, code), (rows, columns), first[2:], block[2:]))
        memory.emit_pad(code, margins, self.nbytes)
        steps = strides._replace(row=strides.row * rows.stride)
        steps = steps._replace(column=strides.column * columns.stride)
        with code.range(0, rows.number) as down, code.range(0, columns.number) as across:
            row, top, height = _inside(rows, down, first.row, block.row)
            column, left, width = _inside(columns, across, first.column, block.column)
            source = x + first._replace(row=row, column=column).dot(strides)
            target = patch + (down * columns.number + across) * self.phase_stride
            target += top * self.strides.row + left * self.strides.column
            with code.when((height > 0) & (width > 0)):
                extents = block._replace(row=height, column=width)
                words.call(code, self.copy, Call(source, target, extents, steps, self.strides))

    def emit_pixels(self, code: Code, table: Int, block: Box) -> None:
        """Fills a table with each output's own place."""
        count, strides = code.variable(0), self.strides
        with (
            code.range(0, block.image) as image,
            code.range(0, block.row) as row,
            code.range(0, block.column) as column,
        ):
            code.set_word(table, count.value, Box(image, code.integer(0), row, column).dot(strides))
            count.value += 1


def _margin(code: Code, phases: Phases, first: Int, outputs: Int) -> Int:
    """Names a block's padding along one axis, or gives zero if it has none."""
    start = first * phases.stride - phases.before
    last = start + (outputs - 1) * phases.stride + phases.reach
    return code.choose((start < 0) | (last >= phases.size), first + 1, 0)


def _inside(phases: Phases, phase: Int, first: Int, outputs: Int) -> tuple[Int, Int, Int]:
    """Clips a phase to the image. Gives its start in the image and the patch, and its length."""
    start = first * phases.stride + phase * phases.spacing - phases.before
    edges = start * 0, phases.size
    begin, end = ((edge - start).max(0).ceil_div(phases.stride) for edge in edges)
    halo = ((phases.reach - phase * phases.spacing) // phases.stride).min(phases.halo)
    return start + begin * phases.stride, begin, end.min(outputs + halo) - begin
