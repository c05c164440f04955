"""A thread's unit of work: as many neighbouring columns as fill a 16-byte load."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from actop.codegen.builder import F32, I1, I16, I32, I64, VOID, Code, Int, IntLike, Variable
from actop.codegen.ptx import AMPERE, PtxArithmetic
from actop.codegen.storage import FLOATS, ITEMSIZE, STORED, Storage
from actop.launch.job import Job
from actop.launch.kernel import WARP, Access, Kernel

LOAD_BYTES = 16
_SHARED_MEMORY = 3  # the address space
WARP_SHIFT = WARP.bit_length() - 1
Words = dict[int, list[ir.Value]]  # by operand


class Team(NamedTuple):
    """The threads that share a task, a warp at most, and this thread's number among them."""

    size: Int
    member: Int


def lanes_of(kernel: Kernel) -> int:
    moving = (o for o in kernel.operands if o.access is not Access.CONSTANT and not o.summed)
    return LOAD_BYTES // min((o.itemsize for o in moving if o.dtype in FLOATS), default=4)


class Elements:
    """Converts between computed values and the 32- or 64-bit words that memory moves in."""

    def __init__(self, math: PtxArithmetic) -> None:
        self.math, self.code, self.builder = math, math.code, math.builder
        self._storage = Storage(math, native_half=False)

    def widen(self, stored: ir.Value, dtype: str) -> ir.Value:
        if dtype == "float16":
            return self.math.convert(
                self.code.assembly("cvt.f32.f16 $0, $1;", "=f,h", F32, [stored])
            )
        return self._storage.widen(stored, dtype)

    def narrow(self, value: ir.Value, dtype: str) -> ir.Value:
        if dtype == "float16":
            single = self.math.to_single_for_half(value)
            return self.code.assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", I16, [single])
        return self._storage.narrow(value, dtype)

    def load(self, address: Int, dtype: str) -> ir.Value:
        return self.widen(self.builder.load(self.code.pointer(address, STORED[dtype])), dtype)

    def join(self, stored: list[ir.Value], dtype: str) -> list[ir.Value]:
        builder = self.builder
        if ITEMSIZE[dtype] > 2:
            return [builder.bitcast(element, word_type(dtype)) for element in stored]
        wide = [builder.zext(element, I32) for element in stored]
        return [builder.or_(low, builder.shl(high, I32(16))) for low, high in _pairs(wide)]

    def split(self, words: list[ir.Value], dtype: str) -> list[ir.Value]:
        builder = self.builder
        if ITEMSIZE[dtype] > 2:
            return [builder.bitcast(word, STORED[dtype]) for word in words]
        return [
            builder.trunc(h, I16) for word in words for h in (word, builder.lshr(word, I32(16)))
        ]

    def from_words(self, words: list[ir.Value], dtype: str) -> list[ir.Value]:
        return [self.widen(stored, dtype) for stored in self.split(words, dtype)]

    def to_words(self, values: list[ir.Value], dtype: str) -> list[ir.Value]:
        if ITEMSIZE[dtype] > 2 or self.math.capability < AMPERE:
            return self.join([self.narrow(value, dtype) for value in values], dtype)
        text = f"cvt.rn.{'f16' if dtype == 'float16' else 'bf16'}x2.f32 $0, $2, $1;"
        singles = [self.math.to_single_for_half(value) for value in values]
        return [self.code.assembly(text, "=r,f,f", I32, pair) for pair in _pairs(singles)]


def word_type(dtype: str) -> ir.Type:
    return I64 if ITEMSIZE[dtype] == 8 else I32


def _pairs(items: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return list(zip(items[::2], items[1::2], strict=True))


class Unit:
    """The columns from `column` on, for when all are inside the row and `is_aligned` holds."""

    def __init__(
        self, job: Job, elements: Elements, row: list[Int], column: Int, lanes: int | None = None
    ) -> None:
        """Fewer `lanes` than usual make for narrower loads."""
        self.job, self.elements, self.code, self.builder = job, elements, job.code, job.code.builder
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
        values = {i: self.elements.from_words(words[i], self.operands[i].dtype) for i in floats}
        for index in indices:  # an integer may be a single byte, so each is loaded on its own
            if index not in floats:
                dtype = self.operands[index].dtype
                values[index] = [self.elements.load(a, dtype) for a in self._addresses(index)]
        return values

    def store(self, values: dict[int, list[ir.Value]]) -> None:
        words = {i: self.elements.to_words(v, self.operands[i].dtype) for i, v in values.items()}
        self._store_contiguous({i: words.pop(i) for i in self._contiguous(list(values))})
        for index, strided in words.items():
            self._store_elements(index, strided)

    def _contiguous(self, indices: list[int]) -> list[int]:
        """Those that move in vectors."""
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
                positions = map(I32, range(vector.type.count))
                words[index] += [self.builder.extract_element(vector, k) for k in positions]
        return words

    def _store_contiguous(self, words: Words) -> None:
        for index in words:
            remaining = iter(words[index])
            for place in self._vector_places(index):
                vector = place.type.pointee(ir.Undefined)
                for k in range(vector.type.count):
                    vector = self.builder.insert_element(vector, next(remaining), I32(k))
                self.builder.store(vector, place, align=self._load_bytes(index))

    def _lane_to_read(self, lane: int) -> Int:
        return self.code.integer(lane)

    def _addresses(self, index: int) -> Iterator[Int]:
        return (self.address(index, self._lane_to_read(lane)) for lane in range(self.lanes))

    def _load_elements(self, index: int) -> list[ir.Value]:
        dtype, addresses = self.operands[index].dtype, self._addresses(index)
        stored = [self.builder.load(self.code.pointer(a, STORED[dtype])) for a in addresses]
        return self.elements.join(stored, dtype)

    def _store_elements(self, index: int, words: list[ir.Value]) -> None:
        for lane, stored in enumerate(self.elements.split(words, self.operands[index].dtype)):
            place = self.code.pointer(self.address(index, lane), stored.type)
            with self.code.when(self.has(lane)):
                self.builder.store(stored, place)


class RaggedUnit(Unit):
    """Only the columns in [0, end), at any alignment.

    If it is whole, its inputs or its outputs may still be aligned and move 16 bytes at a time.
    """

    def __init__(
        self, job: Job, elements: Elements, row: list[Int], column: Int, end: Int | None = None
    ) -> None:
        """Without `end`, the unit is known to be whole."""
        super().__init__(job, elements, row, column)
        # The lanes in [first, stop) are inside. 32 bits, because a GPU has no 64-bit comparison.
        bounds = self.code.integer(0), self.code.integer(self.lanes)
        if end is not None:
            bounds = (column * -1).max(0), (end - column).min(self.lanes)
        self._first, self._stop = (Int(self.builder, self.code.c_int(bound)) for bound in bounds)

    def has(self, lane: int) -> Int:
        return (self._first <= lane) & (self._stop > lane)

    def _lane_to_read(self, lane: int) -> Int:
        """The nearest one inside, so that no branch keeps the loads apart."""
        return self.code.integer(self._first.max(lane).min(self._stop - 1).ir)

    def _either_way(self, indices: list[int]) -> Any:
        is_whole = (self._first == 0) & (self._stop == self.lanes)
        return self.code.either(is_whole & self._are_aligned(indices))

    def _load_contiguous(self, indices: list[int]) -> Words:
        with self._either_way(indices) as (together, apart):
            with together:
                vectors = super()._load_contiguous(indices)
                held = {i: [Variable(self.code, word) for word in vectors[i]] for i in indices}
            with apart:
                for index in indices:
                    for variable, word in zip(held[index], self._load_elements(index), strict=True):
                        variable.set(word)
        return {index: [variable.get() for variable in held[index]] for index in indices}

    def _store_contiguous(self, words: Words) -> None:
        with self._either_way(list(words)) as (together, apart):
            with together:
                super()._store_contiguous(words)
            with apart:
                for index in words:
                    self._store_elements(index, words[index])


def shared_array(code: Code, kind: ir.Type, count: int) -> Callable[[Int], ir.Value]:
    """Gives pointers into a new array in a block's shared memory."""
    module, whole = code.builder.module, ir.ArrayType(kind, count)
    array = ir.GlobalVariable(module, whole, module.get_unique_name("shared"), _SHARED_MEMORY)
    array.linkage, array.initializer = "internal", whole(ir.Undefined)
    array.align = LOAD_BYTES
    return lambda index: code.builder.gep(array, [I32(0), code.c_int(index)])


def prefetch(code: Code, address: Int) -> None:
    code.assembly("prefetch.global.L2 [$0];", "l", VOID, [address.ir], ordered=True)
