"""A thread's unit of work: as many neighbouring columns as fill a 16-byte load."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from actop.codegen.builder import (
    I1,
    Int,
    IntLike,
    Variables,
)
from actop.codegen.ptx import word_type
from actop.codegen.storage import FLOATS, POSITION, STORED
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES, GpuThread
from actop.launch.kernel import Access, Kernel

Words = dict[int, list[ir.Value]]  # by operand


def lanes_of(kernel: Kernel) -> int:
    moving = (o for o in kernel.operands if o.access is not Access.CONSTANT and not o.summed)
    return LOAD_BYTES // min((o.itemsize for o in moving if o.dtype in FLOATS), default=4)


class Unit:
    """A thread's columns from `column` on. All must be in the row, and `is_aligned` must hold."""

    def __init__(
        self, thread: GpuThread[Any], row: list[Int], column: Int, lanes: int | None = None
    ) -> None:
        """Fewer `lanes` than usual make for narrower loads."""
        self.job = job = thread.job
        self.math, self.code, self.builder = thread.math, thread.code, thread.builder
        self.operands, self.lanes = job.kernel.operands, lanes or lanes_of(job.kernel)
        self._starts = [address + column * job.stride(i) for i, address in enumerate(row)]

    def is_aligned(self) -> Int:
        kernel = self.job.kernel
        moved = [i for i in (*kernel.varying_inputs(), *kernel.outputs) if i not in kernel.summed]
        return self._are_aligned(moved)

    def address(self, index: int, lane: IntLike = 0) -> Int:
        return self._starts[index] + self.code.integer(lane) * self.job.stride(index)

    def has(self, lane: int) -> Int:
        return Int(self.builder, I1(True))

    def load(self, indices: list[int]) -> dict[int, list[ir.Value]]:
        floats = [i for i in indices if self.operands[i].dtype in FLOATS]
        words = {i: self._load_elements(i) for i in floats if i not in self._contiguous(floats)}
        words |= self._load_contiguous(self._contiguous(floats))
        values = {i: self.math.from_words(words[i], self.operands[i].dtype) for i in floats}
        for index in indices:  # an integer may be a single byte, so each is loaded on its own
            if (dtype := self.operands[index].dtype) == POSITION:  # converting is slow; adding not
                first, kind = self.math.load(self._starts[index], dtype), self.math.element
                values[index] = [self.builder.fadd(first, kind(k)) for k in range(self.lanes)]
            elif index not in floats:
                values[index] = [self.math.load(a, dtype) for a in self._addresses(index)]
        return values

    def store(self, values: dict[int, list[ir.Value]]) -> None:
        words = {i: self.math.to_words(v, self.operands[i].dtype) for i, v in values.items()}
        self._store_contiguous({i: words.pop(i) for i in self._contiguous(list(values))})
        for index, strided in words.items():
            self._store_elements(index, strided)

    def _contiguous(self, indices: list[int]) -> list[int]:
        """Picks out the operands that are loaded and stored as vectors."""
        operands = ((i, self.operands[i]) for i in indices)
        return [i for i, o in operands if o.access is Access.CONTIGUOUS and o.dtype in FLOATS]

    def _are_aligned(self, indices: list[int]) -> Int:
        low_bits = self.code.integer(0)
        for index in self._contiguous(indices):
            low_bits |= self._starts[index] & (self._load_bytes(index) - 1)
        return low_bits == 0

    def _load_bytes(self, index: int) -> int:
        return min(self.lanes * self.operands[index].itemsize, LOAD_BYTES)

    def _vector_places(self, index: int) -> list[ir.Value]:
        operand, size = self.operands[index], self._load_bytes(index)
        word = word_type(operand.dtype)
        kind = ir.VectorType(word, size * 8 // word.width)
        offsets = range(0, self.lanes * operand.itemsize, size)
        return [self.code.pointer(self._starts[index], kind, offset) for offset in offsets]

    def _load_contiguous(self, indices: list[int]) -> Words:
        words: Words = {index: [] for index in indices}
        for index in indices:
            for place in self._vector_places(index):
                vector = self.builder.load(place, align=self._load_bytes(index))
                words[index] += self.code.unpack(vector)
        return words

    def _store_contiguous(self, words: Words) -> None:
        for index in words:
            remaining = iter(words[index])
            for place in self._vector_places(index):
                vector = self.code.pack([next(remaining) for _ in range(place.type.pointee.count)])
                self.builder.store(vector, place, align=self._load_bytes(index))

    def _lane_to_read(self, lane: int) -> Int:
        return self.code.integer(lane)

    def _addresses(self, index: int) -> Iterator[Int]:
        return (self.address(index, self._lane_to_read(lane)) for lane in range(self.lanes))

    def _load_elements(self, index: int) -> list[ir.Value]:
        dtype = self.operands[index].dtype
        stored = [self.code.load(address, STORED[dtype]) for address in self._addresses(index)]
        return self.math.join(stored, dtype)

    def _store_elements(self, index: int, words: list[ir.Value]) -> None:
        for lane, stored in enumerate(self.math.split(words, self.operands[index].dtype)):
            place = self.code.pointer(self.address(index, lane), stored.type)
            with self.code.when(self.has(lane)):
                self.builder.store(stored, place)


class RaggedUnit(Unit):
    """A unit that keeps to the columns in [0, end), and may have any alignment.

    If it is whole, its inputs or its outputs may still be aligned and move 16 bytes at a time.
    """

    def __init__(
        self, thread: GpuThread[Any], row: list[Int], column: Int, end: Int | None = None
    ) -> None:
        """Without `end`, the unit is known to be whole."""
        super().__init__(thread, row, column)
        # The lanes in [first, stop) are inside. 32 bits, because a GPU has no 64-bit comparison.
        bounds = self.code.integer(0), self.code.integer(self.lanes)
        if end is not None:
            bounds = (column * -1).max(0), (end - column).min(self.lanes)
        self._first, self._stop = map(self.code.narrow, bounds)

    def has(self, lane: int) -> Int:
        return (self._first <= lane) & (self._stop > lane)

    def _lane_to_read(self, lane: int) -> Int:
        """Clamps a lane to those inside the row, so that no branch separates the loads."""
        return self.code.integer(self._first.max(lane).min(self._stop - 1).ir)

    def _either_way(self, indices: list[int]) -> Any:
        is_whole = (self._first == 0) & (self._stop == self.lanes)
        return self.code.either(is_whole & self._are_aligned(indices))

    def _load_contiguous(self, indices: list[int]) -> Words:
        with self._either_way(indices) as (together, apart):
            with together:
                vectors = super()._load_contiguous(indices)
                held = {i: Variables(self.code, vectors[i]) for i in indices}
            with apart:
                for index in indices:
                    held[index].set(self._load_elements(index))
        return {index: held[index].get() for index in indices}

    def _store_contiguous(self, words: Words) -> None:
        with self._either_way(list(words)) as (together, apart):
            with together:
                super()._store_contiguous(words)
            with apart:
                for index in words:
                    self._store_elements(index, words[index])
