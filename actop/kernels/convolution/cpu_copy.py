"""Copies a box of elements to scratch, in the type of the sums."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.arithmetic import Arithmetic, type_suffix
from actop.codegen.builder import I32, VOID, Code, Int
from actop.codegen.storage import ITEMSIZE, STORED
from actop.functor.precision import Precision
from actop.kernels.convolution.geometry import Box
from actop.kernels.toolkit import cpu_function, words
from actop.kernels.toolkit.cpu_vectors import load_scalar, storage, transposed
from actop.launch import jit
from actop.launch.cpu.processor import processor


class Copy(NamedTuple):
    """What is fixed when the function is compiled."""

    dtype: str  # of the source
    precision: Precision
    source_axis: int | None  # along which the source is contiguous
    target_axis: int

    def address(self) -> int:
        return jit.function(self, partial(_build, self))


class Call(NamedTuple):
    source: Int
    target: Int
    extents: Box
    source_strides: Box
    target_strides: Box

    def emit(self, code: Code, function: Int) -> None:
        given = self.source, self.target, *self.extents, *self.source_strides, *self.target_strides
        code.call(function, VOID, code.words(*given))


def _build(copy: Copy, module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, VOID, arguments=1)
    cpu_function.use_whole_vectors(code)
    _Copier(code, copy).emit()
    code.builder.ret_void()


class _Copier:
    def __init__(self, code: Code, copy: Copy) -> None:
        self.code, self.builder, self.copy = code, code.builder, copy
        self.call = words.read(Call, partial(code.word, code.arguments[0]), 0)
        self.size, self.extents = copy.precision.bits // 8, list(self.call.extents)
        self.lanes = processor().vector_bytes // self.size
        self.math = Arithmetic(code, copy.precision, self.lanes)

    def emit(self) -> None:
        *_, across, along = self.copy
        others = [axis for axis in range(4) if axis not in (across, along)]
        for inner in dict.fromkeys([along] if across is None else [across, along]):
            self._merge(inner, others)
        with self._loops(others) as (source, target):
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

    @contextmanager
    def _loops(self, axes: list[int]) -> Iterator[tuple[Int, Int]]:
        source, target, _, source_strides, target_strides = self.call
        with ExitStack() as nest:
            for axis in axes:
                index = nest.enter_context(self.code.range(0, self.extents[axis]))
                source += index * source_strides[axis]
                target += index * target_strides[axis]
            yield source, target

    def _elements(self, source: Int, target: Int, axis: int) -> None:
        code, dtype, stride = self.code, self.copy.dtype, self.call.source_strides[axis]
        count, scalar = self.extents[axis], Arithmetic(code, self.copy.precision)
        done = code.variable(0)
        # A stride of two is common: the even elements of two vectors, less the very last.
        with code.when(stride == 2 * ITEMSIZE[dtype]), code.range(0, count, self.lanes) as at:
            ends = [(count - at) * 2 - 1 - first for first in (0, self.lanes)]
            start, evens = source + at * stride, list(range(0, 2 * self.lanes, 2))
            halves = map(self._load, (start, start + self.lanes * ITEMSIZE[dtype]), ends)
            picked = self.builder.shuffle_vector(*halves, self.math.of(I32)(evens))
            self._store(picked, target + at * self.size, count - at)
            done.value = count
        with code.range(done.value, count) as at:
            value = load_scalar(scalar, source + at * stride, dtype)
            self.builder.store(value, code.pointer(target, value.type, at * self.size), align=1)

    def _run(self, source: Int, target: Int, count: Int) -> None:
        """The last vector overlaps the one before, since AVX2's masks are slow."""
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
                    for lane, vector in enumerate(transposed(self.math, square)):
                        self._store(vector, corner + down * lane)
                with ragged:
                    starts = (start + onward * (columns - 1).min(lane) for lane in range(lanes))
                    square = [self._load(each, rows) for each in starts]
                    for lane, vector in enumerate(transposed(self.math, square)):
                        with code.when(rows > lane):
                            self._store(vector, corner + down * lane, columns)

    def _mask(self, count: Int) -> ir.Value:
        limit = self.math.spread(self.code.c_int(count.min(self.lanes)))
        return self.builder.icmp_signed("<", self.math.of(I32)(list(range(self.lanes))), limit)

    def _load(self, address: Int, count: Int | None = None) -> ir.Value:
        kind = self.math.of(STORED[self.copy.dtype])
        place, name = self.code.pointer(address, kind), f"llvm.masked.load.{type_suffix(kind)}.p0"
        if count is None:
            stored = self.builder.load(place, align=1)
        else:
            stored = self.code.call(name, kind, place, I32(1), self._mask(count), kind(None))
        return storage(self.math).widen(stored, self.copy.dtype)

    def _store(self, vector: ir.Value, address: Int, count: Int | None = None) -> None:
        place = self.code.pointer(address, vector.type)
        if count is None:
            self.builder.store(vector, place, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(vector.type)}.p0"
            self.code.call(name, VOID, vector, place, I32(1), self._mask(count))
