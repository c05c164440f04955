"""Loading and storing a run of a row's columns as one vector."""

from itertools import product

from llvmlite import ir

from actop.codegen.arithmetic import RARE, Arithmetic, Known, type_suffix
from actop.codegen.builder import I32, I64, VOID, Int
from actop.codegen.storage import STORED, Storage
from actop.functor.expression import Value
from actop.launch.cpu.processor import processor
from actop.launch.job import Job
from actop.launch.kernel import Access, Operand

_WITH_LATENCY = ("add", "subtract", "multiply", "fma")


class Vectors:
    """The columns from `column` on, `lanes` of them; with `end`, only those in [0, end)."""

    def __init__(self, job: Job, lanes: int, column: Int, end: Int | None = None) -> None:
        self.job, self.code, self.builder, self.column = job, job.code, job.code.builder, column
        self.lanes, self.math = lanes, Arithmetic(job.code, job.kernel.precision, lanes)
        self.mask = None if end is None else self._mask(end)

    def _mask(self, end: Int) -> ir.Value:
        lanes = self.math.of(I32)(list(range(self.lanes)))
        bounds = (bound.max(0).min(self.lanes) for bound in (self.column * -1, end - self.column))
        low, high = (self.math.spread(self.code.c_int(bound)) for bound in bounds)
        compare = self.builder.icmp_signed
        return self.builder.and_(compare(">=", lanes, low), compare("<", lanes, high))

    def load(self, index: int, row: Int, math: Arithmetic | None = None) -> ir.Value:
        operand = self.job.kernel.operands[index]
        kind, place = self.math.of(STORED[operand.dtype]), self._place(index, row)
        if operand.access is Access.CONTIGUOUS and self.mask is None:
            stored = self.builder.load(place, align=1)
        else:
            name = self._intrinsic(index, kind, "load", "gather")
            stored = self.code.call(name, kind, place, I32(1), self._active(), kind(None))
        return storage(math or self.math).widen(stored, operand.dtype)

    def store(self, index: int, row: Int, value: ir.Value, math: Arithmetic | None = None) -> None:
        operand = self.job.kernel.operands[index]
        if operand.accumulated:
            value = self.builder.fadd(self.load(index, row, math), value)
        if self.job.kernel.must_settle_nans():
            value = (math or self.math).settle_nan(value)
        stored, place = storage(self.math).narrow(value, operand.dtype), self._place(index, row)
        if operand.access is not Access.CONTIGUOUS or self.mask is not None:
            name = self._intrinsic(index, stored.type, "store", "scatter")
            self.code.call(name, VOID, stored, place, I32(1), self._active())
        elif self.job.kernel.streaming:
            store = self.builder.store(stored, place, align=self.lanes * operand.itemsize)
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))
        else:
            self.builder.store(stored, place, align=1)

    def _place(self, index: int, row: Int) -> ir.Value:
        """A pointer to the vector, or for a strided operand a vector of pointers."""
        operand, stride = self.job.kernel.operands[index], self.job.stride(index)
        element, math = STORED[operand.dtype], self.math
        if operand.access is Access.CONTIGUOUS:
            return self.code.pointer(row, math.of(element), self.column * stride)
        lanes = math.of(I64)(list(range(self.lanes)))
        steps = self.builder.mul(lanes, math.spread(self.code.integer(stride).ir))
        addresses = self.builder.add(math.spread((row + self.column * stride).ir), steps)
        return self.builder.inttoptr(addresses, math.of(element.as_pointer()))

    def _intrinsic(self, index: int, kind: ir.Type, contiguous: str, strided: str) -> str:
        if self.job.kernel.operands[index].access is Access.CONTIGUOUS:
            return f"llvm.masked.{contiguous}.{type_suffix(kind)}.p0"
        return f"llvm.masked.{strided}.{type_suffix(kind)}.v{self.lanes}p0"

    def _active(self) -> ir.Value:
        return self.math.constant(ir.IntType(1), 1) if self.mask is None else self.mask


def evaluate_together(
    math: Arithmetic, nodes: list[Value], tracks: list[Known], *, in_lockstep: bool
) -> None:
    """Each operation for every track, before the next operation for any."""
    for value, known in product(nodes, tracks):
        if value.op in RARE and value not in known:
            results = math.rarely(value, [[each[arg] for arg in value.args] for each in tracks])
            for each, result in zip(tracks, results, strict=True):
                each[value] = result
        math.evaluate([value], known)
        if in_lockstep and len(tracks) > 1 and value.op in _WITH_LATENCY:
            # An x86 vector goes through an empty instruction, which LLVM keeps in order.
            vector = known[value]
            known[value] = math.code.assembly("", "=v,0", vector.type, [vector], ordered=True)


def transposed(math: Arithmetic, square: list[ir.Value]) -> list[ir.Value]:
    """Each round swaps the off-diagonal blocks of squares half as large as the last."""
    vectors, lanes = list(square), len(square)
    size = lanes
    while size := size // 2:
        for low in (lane for lane in range(lanes) if not lane & size):
            picks = [k - size + lanes if k & size else k for k in range(lanes)]
            masks = (math.of(I32)([k + shift for k in picks]) for shift in (0, size))
            pair = vectors[low], vectors[low + size]
            vectors[low], vectors[low + size] = (
                math.builder.shuffle_vector(*pair, m) for m in masks
            )
    return vectors


def load_scalar(math: Arithmetic, address: Int, dtype: str) -> ir.Value:
    stored = math.builder.load(math.code.pointer(address, STORED[dtype]), align=1)
    return storage(math).widen(stored, dtype)


def store_scalar(math: Arithmetic, operand: Operand, address: Int, value: ir.Value) -> None:
    if operand.accumulated:
        value = math.builder.fadd(load_scalar(math, address, operand.dtype), value)
    stored = storage(math).narrow(value, operand.dtype)
    math.builder.store(stored, math.code.pointer(address, stored.type), align=1)


def storage(math: Arithmetic) -> Storage:
    return Storage(math, native_half=processor().converts_float16)
