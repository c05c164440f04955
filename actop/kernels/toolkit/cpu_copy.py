"""Packs a box of elements: a strided copy, in the type of the sums, which may transpose."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import Code, Int
from actop.codegen.storage import ITEMSIZE, STORED
from actop.functor.precision import Precision
from actop.kernels.toolkit.cpu_thread import subroutine
from actop.kernels.toolkit.cpu_vectors import Simd
from actop.launch.cpu.processor import processor
from actop.launch.job import moved


class Copy(NamedTuple):
    """What is fixed when the function is compiled."""

    dtype: str  # of the source
    precision: Precision
    source_axis: int | None  # the axis along which the source is contiguous
    target_axis: int

    def address(self) -> int:
        return subroutine(self, lambda code: _Copier(code, self).emit())


class Call(NamedTuple):
    """The arguments of a `Copy`'s function."""

    source: Int
    target: Int
    extents: Sequence[Any]  # these three have an entry for each of the four axes
    source_strides: Sequence[Any]
    target_strides: Sequence[Any]


class _Copier:
    def __init__(self, code: Code, copy: Copy) -> None:
        self.code, self.copy = code, copy
        source, target, *boxes = (code.word(code.arguments[0], place) for place in range(14))
        self.call = Call(source, target, boxes[:4], boxes[4:8], boxes[8:])
        self.size, self.extents = copy.precision.bits // 8, list(self.call.extents)
        self.lanes = processor().lanes(copy.precision)
        self.math = Simd(code, copy.precision, self.lanes)

    def emit(self) -> None:
        *_, across, along = self.copy
        others = [axis for axis in range(4) if axis not in (across, along)]
        for inner in dict.fromkeys([along] if across is None else [across, along]):
            self._merge(inner, others)
        source, target, _, *strides = self.call
        with ExitStack() as nest:
            for axis in others:
                index = nest.enter_context(self.code.range(0, self.extents[axis]))
                source, target = moved([source, target], [each[axis] for each in strides], index)
            if across is None:
                self._elements(source, target, along)
            elif across == along:
                self._run(source, target, self.extents[along])
            else:
                self._squares(source, target, across, along)

    def _merge(self, inner: int, others: list[int]) -> None:
        """Lengthens an axis by those that continue it, on both sides."""
        code, call, extents = self.code, self.call, self.extents
        for axis in reversed(others):
            source, target = (
                strides[axis] == strides[inner] * extents[inner]
                for strides in (call.source_strides, call.target_strides)
            )
            extents[inner] *= code.choose(source & target, extents[axis], 1)
            extents[axis] = code.choose(source & target, 1, extents[axis])

    def _elements(self, source: Int, target: Int, axis: int) -> None:
        code, dtype, stride = self.code, self.copy.dtype, self.call.source_strides[axis]
        count, done = self.extents[axis], code.variable(0)
        # A stride of two is common: the even elements of two vectors, less the very last.
        with code.when(stride == 2 * ITEMSIZE[dtype]), code.range(0, count, self.lanes) as at:
            ends = [(count - at) * 2 - 1 - first for first in (0, self.lanes)]
            start = source + at * stride
            halves = map(self._load, (start, start + self.lanes * ITEMSIZE[dtype]), ends)
            picked = code.shuffle(next(halves), next(halves), range(0, 2 * self.lanes, 2))
            self._store(picked, target + at * self.size, count - at)
            done.value = count
        with code.range(done.value, count) as at:
            value = self.math.scalar.load(source + at * stride, dtype)
            code.store(target, value, at * self.size, align=1)

    def _run(self, source: Int, target: Int, count: Int) -> None:
        """Copies a contiguous run. Its last two vectors overlap, since AVX2's masks are slow."""
        code, itemsize = self.code, ITEMSIZE[self.copy.dtype]
        with code.either(count >= self.lanes) as (long, short):
            with long, code.range(0, count, self.lanes) as start:
                at = start.min(count - self.lanes)
                self._store(self._load(source + at * itemsize), target + at * self.size)
            with short:
                self._store(self._load(source, count), target, count)

    def _squares(self, source: Int, target: Int, across: int, along: int) -> None:
        code, lanes, call = self.code, self.lanes, self.call
        height, width = self.extents[across], self.extents[along]
        down, onward = call.target_strides[across], call.source_strides[along]
        with code.range(0, width, lanes) as column, code.range(0, height, lanes) as row:
            rows, columns = height - row, width - column
            start = source + column * onward + row * ITEMSIZE[self.copy.dtype]
            corner = target + row * down + column * self.size
            with code.either((rows >= lanes) & (columns >= lanes)) as (whole, ragged):
                with whole:
                    square = [self._load(start + onward * lane) for lane in range(lanes)]
                    for lane, vector in enumerate(self.math.transposed(square)):
                        self._store(vector, corner + down * lane)
                with ragged:
                    starts = (start + onward * (columns - 1).min(lane) for lane in range(lanes))
                    square = [self._load(each, rows) for each in starts]
                    for lane, vector in enumerate(self.math.transposed(square)):
                        with code.when(rows > lane):
                            self._store(vector, corner + down * lane, columns)

    def _load(self, address: Int, count: Int | None = None) -> ir.Value:
        place = self.code.pointer(address, self.math.of(STORED[self.copy.dtype]))
        return self.math.load_masked(place, self.copy.dtype, self.math.first_lanes(count))

    def _store(self, vector: ir.Value, address: Int, count: Int | None = None) -> None:
        self.math.store_masked(self.math.at(address), vector, self.math.first_lanes(count))
