"""The CPU's vectors: arithmetic on them, and loads and stores with or without a mask."""

from functools import partial
from itertools import product

from llvmlite import ir

from actop.codegen.arithmetic import RARE, Known, type_suffix
from actop.codegen.builder import I1, I32, I64, VOID, Code, Int, IntLike, Variable
from actop.codegen.storage import ITEMSIZE, POSITION, STORED, Storage
from actop.functor.expression import Value
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Job
from actop.launch.kernel import Access

LOCKSTEP = 25  # operations for each element, from which vectors in lockstep pay
_PAGE = 4096  # bytes, at least
_WITH_LATENCY = ("add", "subtract", "multiply", "fma")


class Simd(Storage):
    """Arithmetic on a CPU's vectors, or on its scalars if `lanes` is None."""

    alignment = 1

    @property
    def native_half(self) -> bool:
        return processor().converts_float16

    @property
    def scalar(self) -> "Simd":
        return Simd(self.code, self.precision)

    @property
    def nbytes(self) -> int:
        return self.size * (self.lanes or 1)

    def quiet(self, value: ir.Value) -> ir.Value:
        if not processor().compares_by_minimum:
            return value
        fence = f"llvm.arithmetic.fence.{type_suffix(self.element)}"  # or LLVM drops the product
        one = self.code.call(fence, self.element, self.element(1))
        return self.builder.fmul(value, self.spread(one))

    def at(self, address: Int, offset: IntLike = 0) -> ir.Value:
        """Gives a pointer to a vector of the computation's type, `offset` bytes after `address`."""
        return self.code.pointer(address, self.type, offset)

    def spaced(self, start: Int, stride: IntLike, dtype: str) -> ir.Value:
        """Gives a vector of pointers to elements that lie `stride` bytes apart."""
        lanes = self.of(I64)(list(range(self.lanes or 1)))
        steps = self.builder.mul(lanes, self.spread(self.code.integer(stride).ir))
        addresses = self.builder.add(self.spread(start.ir), steps)
        return self.builder.inttoptr(addresses, self.of(STORED[dtype].as_pointer()))

    def first_lanes(self, count: Int | None) -> ir.Value | None:
        """Gives the mask of the first `count` lanes. None stands for all of them, in both."""
        if count is None:
            return None
        lanes = self.of(I32)(list(range(self.lanes or 1)))
        limit = self.spread(self.code.c_int(count.min(self.lanes or 1)))
        return self.builder.icmp_signed("<", lanes, limit)

    def load_masked(self, place: ir.Value, dtype: str, mask: ir.Value | None) -> ir.Value:
        """Loads through a pointer, or gathers through a vector of them. Masked lanes are zero."""
        code, kind = self.code, self.of(STORED[dtype])
        is_contiguous = isinstance(place.type, ir.PointerType)
        if mask is None and is_contiguous:
            return self.widen(self.builder.load(place, align=1), dtype)
        name, mask = self._intrinsic(place, kind, "load", "gather"), mask or self.constant(I1, 1)
        by_mask = partial(code.call, name, kind, place, I32(1), mask, kind(None))
        if processor().has_masks or not is_contiguous:
            return self.widen(by_mask(), dtype)
        # LLVM would branch on each lane. But a page with a lane that is wanted can be read whole.
        room, stored = _PAGE - kind.count * ITEMSIZE[dtype], Variable(code, kind(None))
        is_safe = (code.integer(place) & _PAGE - 1 <= room) & self.any(mask)
        with code.either(is_safe, likely=True) as (whole, by_lane):
            with whole:
                stored.set(self.builder.select(mask, self.builder.load(place, align=1), kind(None)))
            with by_lane:
                stored.set(by_mask())
        return self.widen(stored.get(), dtype)

    def store_masked(self, place: ir.Value, stored: ir.Value, mask: ir.Value | None) -> None:
        """Stores through a pointer, or scatters through a vector of them."""
        is_contiguous = isinstance(place.type, ir.PointerType)
        if mask is None and is_contiguous:
            self.builder.store(stored, place, align=1)
            return
        name = self._intrinsic(place, stored.type, "store", "scatter")
        mask = mask or self.constant(I1, 1)
        by_mask = partial(self.code.call, name, VOID, stored, place, I32(1), mask)
        if processor().has_masks or not is_contiguous:
            by_mask()
            return
        # The other lanes may be another thread's, so only a full vector can be stored at once.
        with self.code.either(self.any(self.builder.not_(mask))) as (by_lane, whole):
            with by_lane:
                by_mask()
            with whole:
                self.builder.store(stored, place, align=1)

    def _intrinsic(self, place: ir.Value, kind: ir.Type, contiguous: str, strided: str) -> str:
        if isinstance(place.type, ir.PointerType):
            return f"llvm.masked.{contiguous}.{type_suffix(kind)}.p0"
        return f"llvm.masked.{strided}.{type_suffix(kind)}.v{self.lanes}p0"

    def transposed(self, square: list[ir.Value]) -> list[ir.Value]:
        """Transposes a square of vectors, by swapping ever smaller off-diagonal blocks."""
        vectors, lanes = list(square), len(square)
        size = lanes
        while size := size // 2:
            picks = [k - size + lanes if k & size else k for k in range(lanes)]
            for low in (lane for lane in range(lanes) if not lane & size):
                pair = vectors[low], vectors[low + size]
                vectors[low] = self.code.shuffle(*pair, picks)
                vectors[low + size] = self.code.shuffle(*pair, [k + size for k in picks])
        return vectors

    def lane_sums(self, vectors: list[ir.Value]) -> ir.Value:
        """Gives a vector of the horizontal sums of these, by pairwise additions of lanes."""

        def halved(low: ir.Value, high: ir.Value, count: int) -> ir.Value:
            picks = (range(odd, 2 * count, 2) for odd in (0, 1))
            return self.builder.fadd(*(self.code.shuffle(low, high, each) for each in picks))

        wanted = len(vectors)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [halved(low, high, low.type.count) for low, high in pairs]
        (sums,) = vectors
        while sums.type.count > wanted:
            sums = halved(sums, sums, sums.type.count // 2)
        return sums

    def interleave(self, nodes: list[Value], tracks: list[Known], *, in_lockstep: bool) -> None:
        """Evaluates the nodes for several vectors: each node for all of them before the next."""
        for value, known in product(nodes, tracks):
            if value.op in RARE and value not in known:
                alike = (v for v in nodes if v.op in RARE and v.args[0] is value.args[0])
                ready = [v for v in alike if v not in known and all(a in known for a in v.args)]
                pairs = list(product(ready, tracks))
                results = self.rarely([(v, [each[arg] for arg in v.args]) for v, each in pairs])
                for (own, each), result in zip(pairs, results, strict=True):
                    each[own] = result
            self.evaluate([value], known)
            if in_lockstep and len(tracks) > 1 and value.op in _WITH_LATENCY:
                known[value] = processor().in_order(self.code, known[value])


class Vectors:
    """A vector of each operand's columns from `column` on, masked to any [begin, end)."""

    def __init__(
        self, job: Job, column: Int, end: Int | None = None, begin: IntLike = 0, lanes: int = 0
    ) -> None:
        self.job, self.code, self.builder, self.column = job, job.code, job.code.builder, column
        self.lanes = lanes or processor().lanes(job.kernel.precision)
        self.math = Simd(job.code, job.kernel.precision, self.lanes)
        self.mask = None if end is None else self._mask(job.code.integer(begin), end)

    def _mask(self, begin: Int, end: Int) -> ir.Value:
        lanes = self.math.of(I32)(list(range(self.lanes)))
        bounds = ((bound - self.column).max(0).min(self.lanes) for bound in (begin, end))
        low, high = (self.math.spread(self.code.c_int(bound)) for bound in bounds)
        compare = self.builder.icmp_signed
        return self.builder.and_(compare(">=", lanes, low), compare("<", lanes, high))

    def load(self, index: int, row: Int, math: Simd | None = None) -> ir.Value:
        dtype = self.job.kernel.operands[index].dtype
        if dtype == POSITION:  # which moves along a row only if it is contiguous
            steps = self.math.type([float(lane) for lane in range(self.lanes)])
            return self.builder.fadd(self.math.load(row + self.column, dtype), steps)
        if self.job.kernel.operands[index].access is Access.STRIDED and self.mask is None:
            return (math or self.math).widen(self._one_by_one(index, row), dtype)
        return (math or self.math).load_masked(self._place(index, row), dtype, self.mask)

    def _one_by_one(self, index: int, row: Int) -> ir.Value:
        """Loads a strided vector lane by lane, which spares a vector of addresses."""
        kind, stride = STORED[self.job.kernel.operands[index].dtype], self.job.stride(index)
        first = row + self.column * stride
        offsets = (self.code.integer(stride) * lane for lane in range(self.lanes))
        return self.code.pack([self.code.load(first, kind, each, align=1) for each in offsets])

    def store(self, index: int, row: Int, value: ir.Value, math: Simd | None = None) -> None:
        operand = self.job.kernel.operands[index]
        if operand.accumulated:
            value = self.builder.fadd(self.load(index, row, math), value)
        if self.job.kernel.must_settle_nans():
            value = (math or self.math).settle_nan(value)
        stored, place = self.math.narrow(value, operand.dtype), self._place(index, row)
        if self.job.kernel.streaming and operand.access is Access.CONTIGUOUS and self.mask is None:
            store = self.builder.store(stored, place, align=self.lanes * operand.itemsize)
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))
        elif operand.access is Access.STRIDED and processor().vector_bytes == 64:
            stride = self.code.integer(self.job.stride(index))
            with self.code.either(stride == 2 * operand.itemsize) as (alternate, otherwise):
                with alternate:
                    self._store_alternate(row + self.column * stride, stored, operand.itemsize)
                with otherwise:
                    self.math.store_masked(place, stored, self.mask)
        else:
            self.math.store_masked(place, stored, self.mask)

    def _store_alternate(self, start: Int, stored: ir.Value, itemsize: int) -> None:
        """Stores to every other element, by two masks, which are far quicker than a scatter."""
        code, lanes, mask = self.code, self.lanes, self.mask or self.math.constant(I1, 1)
        for first in (0, lanes // 2):
            picks = [lanes if lane % 2 else first + lane // 2 for lane in range(lanes)]
            spaced = (code.shuffle(each, each.type(None), picks) for each in (stored, mask))
            self.math.store_masked(code.pointer(start, stored.type, 2 * first * itemsize), *spaced)

    def _place(self, index: int, row: Int) -> ir.Value:
        """Gives a pointer to the vector, or for a strided operand a vector of pointers."""
        operand, stride = self.job.kernel.operands[index], self.job.stride(index)
        if operand.access is Access.CONTIGUOUS:
            return self.code.pointer(row, self.math.of(STORED[operand.dtype]), self.column * stride)
        return self.math.spaced(row + self.column * stride, stride, operand.dtype)


def prefetch_lines(code: Code, start: Int, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        code.prefetch(start + offset)
