"""A thread's unit of work: as many neighbouring columns as fill a 16-byte load."""

from llvmlite import ir

from actop.codegen.builder import F32, I16, I32, I64, Code, Int, Variable
from actop.codegen.ptx import AMPERE, PtxArithmetic
from actop.codegen.storage import ITEMSIZE, STORED, Storage
from actop.launch.job import Job
from actop.launch.kernel import Access, Kernel

LOAD_BYTES = 16


def lanes_of(kernel: Kernel) -> int:
    moving = (o for o in kernel.operands if o.access is not Access.CONSTANT and not o.summed)
    return LOAD_BYTES // min((operand.itemsize for operand in moving), default=4)


def _are_aligned(code: Code, addresses: list[Int]) -> Int:
    low_bits = code.integer(0)
    for address in addresses:
        low_bits |= address
    return (low_bits & (LOAD_BYTES - 1)) == 0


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
            single = self.math.convert(value, F32)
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

    def to_words(self, values: list[ir.Value], dtype: str) -> list[ir.Value]:
        if ITEMSIZE[dtype] > 2 or self.math.capability < AMPERE:
            return self.join([self.narrow(value, dtype) for value in values], dtype)
        text = f"cvt.rn.{'f16' if dtype == 'float16' else 'bf16'}x2.f32 $0, $2, $1;"
        singles = [self.math.convert(value, F32) for value in values]
        return [self.code.assembly(text, "=r,f,f", I32, pair) for pair in _pairs(singles)]


def word_type(dtype: str) -> ir.Type:
    return I64 if ITEMSIZE[dtype] == 8 else I32


def _pairs(items: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return list(zip(items[::2], items[1::2], strict=True))


class Unit:
    """The columns from `column` on that lie in [0, end).

    Whole, aligned units move 16 bytes at a time and others element by element. The arithmetic
    between is the same instructions either way.
    """

    def __init__(
        self, job: Job, elements: Elements, row: list[Int], column: Int, end: Int | None
    ) -> None:
        """Without `end`, the unit is known to be whole."""
        self.job, self.elements, self.code, self.builder = job, elements, job.code, job.code.builder
        self.operands, self.lanes = job.kernel.operands, lanes_of(job.kernel)
        self._starts = [address + column * job.stride(i) for i, address in enumerate(row)]
        # The lanes in [first, stop) are inside. 32 bits, because a GPU has no 64-bit comparison.
        bounds = I32(0), I32(self.lanes)
        if end is not None:
            wide = (column * -1).max(0), (end - column).min(self.lanes)
            bounds = self.code.c_int(wide[0]), self.code.c_int(wide[1])
        self._first, self._stop = (Int(self.builder, bound) for bound in bounds)

    def has(self, lane: int) -> Int:
        return (self._first <= lane) & (self._stop > lane)

    def address(self, index: int, lane: int) -> Int:
        return self._starts[index] + self.job.stride(index) * lane

    def _can_vectorise(self, indices: list[int]) -> Int:
        aligned = _are_aligned(self.code, [self._starts[index] for index in indices])
        return aligned & (self._first == 0) & (self._stop == self.lanes)

    def _contiguous(self, indices: list[int]) -> list[int]:
        return [i for i in indices if self.operands[i].access is Access.CONTIGUOUS]

    def _vector_places(self, index: int) -> list[ir.Value]:
        operand = self.operands[index]
        word = word_type(operand.dtype)
        kind = ir.VectorType(word, LOAD_BYTES * 8 // word.width)
        offsets = range(0, self.lanes * operand.itemsize, LOAD_BYTES)
        return [self.code.pointer(self._starts[index], kind, offset) for offset in offsets]

    def load(self, indices: list[int]) -> dict[int, list[ir.Value]]:
        contiguous = self._contiguous(indices)
        words = {i: self._load_elements(i) for i in indices if i not in contiguous}
        held = {i: [Variable(self.code, word) for word in self._no_words(i)] for i in contiguous}
        with self.code.either(self._can_vectorise(contiguous), likely=True) as branches:
            for branch, load in zip(
                branches, (self._load_vectors, self._load_elements), strict=True
            ):
                with branch:
                    for index in contiguous:
                        for variable, word in zip(held[index], load(index), strict=True):
                            variable.set(word)
        words |= {i: [variable.get() for variable in held[i]] for i in contiguous}
        return {i: self._values(words[i], self.operands[i].dtype) for i in indices}

    def _values(self, words: list[ir.Value], dtype: str) -> list[ir.Value]:
        return [self.elements.widen(stored, dtype) for stored in self.elements.split(words, dtype)]

    def _no_words(self, index: int) -> list[ir.Value]:
        word = word_type(self.operands[index].dtype)
        return [word(0)] * (self.lanes * self.operands[index].itemsize * 8 // word.width)

    def _load_vectors(self, index: int) -> list[ir.Value]:
        vectors = [
            self.builder.load(place, align=LOAD_BYTES) for place in self._vector_places(index)
        ]
        extract = self.builder.extract_element
        return [extract(vector, I32(k)) for vector in vectors for k in range(vector.type.count)]

    def _load_elements(self, index: int) -> list[ir.Value]:
        # A lane outside the row reads the nearest one inside: no branch keeps the loads apart.
        dtype, stored = self.operands[index].dtype, []
        for lane in range(self.lanes):
            nearest = self._first.max(lane).min(self._stop - 1)
            offset = self.code.integer(nearest.ir) * self.job.stride(index)
            place = self.code.pointer(self._starts[index], STORED[dtype], offset)
            stored.append(self.builder.load(place))
        return self.elements.join(stored, dtype)

    def store(self, values: dict[int, list[ir.Value]]) -> None:
        words = {i: self.elements.to_words(v, self.operands[i].dtype) for i, v in values.items()}
        contiguous = self._contiguous(list(values))
        with self.code.either(self._can_vectorise(contiguous), likely=True) as branches:
            for branch, store in zip(
                branches, (self._store_vectors, self._store_elements), strict=True
            ):
                with branch:
                    for index in contiguous:
                        store(index, words[index])
        for index in values:
            if index not in contiguous:
                self._store_elements(index, words[index])

    def _store_vectors(self, index: int, words: list[ir.Value]) -> None:
        remaining = iter(words)
        for place in self._vector_places(index):
            vector = place.type.pointee(ir.Undefined)
            for k in range(vector.type.count):
                vector = self.builder.insert_element(vector, next(remaining), I32(k))
            self.builder.store(vector, place, align=LOAD_BYTES)

    def _store_elements(self, index: int, words: list[ir.Value]) -> None:
        for lane, stored in enumerate(self.elements.split(words, self.operands[index].dtype)):
            with self.code.when(self.has(lane)):
                self.builder.store(
                    stored, self.code.pointer(self.address(index, lane), stored.type)
                )
