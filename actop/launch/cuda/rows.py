"""The GPU kernel for a program with reductions. A team of threads takes a row through its passes.

If the row fits their registers it is read once. Otherwise each pass reads it again, from the cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, I32, VOID, Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import input_at
from actop.functor.precision import DOUBLE
from actop.functor.stages import Stage, Total
from actop.launch.cuda.sums import exchange
from actop.launch.cuda.units import LOAD_BYTES, WARP, Elements, Unit, prefetch
from actop.launch.job import Field, Job
from actop.launch.kernel import Access, Kernel

_SHARED_MEMORY = 3  # the address space


class _Piece:
    """A thread's run of `lanes` columns. One past the row's end reads the last, and is ignored."""

    def __init__(self, column: Int, length: Int, lanes: int) -> None:
        self.is_inside, self.column = column < length, column.min(length - lanes)
        self.known = [Known() for _ in range(lanes)]


class RowThread:
    def __init__(
        self, code: Code, kernel: Kernel, word: Callable[[int], Int], capability: tuple[int, int]
    ) -> None:
        assert kernel.scheme
        self.code, self.builder, self.kernel, self.scheme = (
            code,
            code.builder,
            kernel,
            kernel.scheme,
        )
        self.job, self.stages = Job(code, kernel, word), kernel.stages()
        self.math = PtxArithmetic(code, kernel.precision, capability)
        self.elements = Elements(self.math)
        block, self.thread = (
            code.call_int(f"llvm.nvvm.read.ptx.sreg.{r}.x") for r in ("ctaid", "tid")
        )
        team = self.scheme.team
        self.index = block * (self.scheme.block // team) + self.thread // team
        self.member = self.thread & (team - 1)
        # A team without a row repeats the last, since the whole warp must take part in exchanges.
        self.has_row, self.row = self.index < self.job[Field.TASKS], self._row_at(self.index)
        self.outputs = {i: v for i, v in kernel.outputs.items() if i not in self.scheme.per_row}

    def _row_at(self, index: Int) -> list[Int]:
        job = self.job
        return job.advance(job.addresses, job.kept, index.min(job[Field.TASKS] - 1))

    def emit(self) -> None:
        if self.scheme.lanes == 1:
            self._passes(is_aligned=False)
            return
        # The plan has seen to the strides, so the addresses decide for all rows alike.
        low_bits = self.code.integer(0)
        for index, operand in enumerate(self.kernel.operands):
            if operand.access is Access.CONTIGUOUS and index not in self.scheme.per_row:
                low_bits |= self.job.addresses[index]
        with self.code.either((low_bits & (LOAD_BYTES - 1)) == 0, likely=True) as (
            aligned,
            otherwise,
        ):
            with aligned:
                self._passes(is_aligned=True)
            with otherwise:
                self._passes(is_aligned=False)

    def _passes(self, *, is_aligned: bool) -> None:
        self.is_aligned, known = is_aligned, Known()
        held = self._pieces(self.code.integer(0)) if self.scheme.is_held else None
        if held:
            self._fetch(held)
        for stage in self.stages:
            for value in stage.per_row:
                if value.op in ("input", "parameter"):
                    known[value] = self.job.leaf(self.math, value, self.row, self.elements.load)
            self.math.evaluate(stage.per_row, known)
            kinds = {total: self.math.type if total.is_max else F64 for total in stage.totals}
            running = {
                t: Variable(self.code, totals.nothing(k, t.is_max)) for t, k in kinds.items()
            }
            with self._sweep(held) as pieces:
                self._step(stage, pieces, known, running)
            whole = self._over_team({total: each.get() for total, each in running.items()})
            for value in stage.reductions:
                count = self.job.parameters[-2:]
                known[value] = totals.result(self.math, value, whole[Total.of(value)], *count)
        with self.code.when(self.has_row & (self.member == 0)):
            for index, value in self.kernel.outputs.items():
                if index not in self.outputs:
                    self._store_one(index, self.row[index], known[value])

    def _fetch(self, pieces: list[_Piece]) -> None:
        """All the row's own loads at once. Weights are cached, and wait to save registers."""
        scheme = self.scheme
        own = [i for i in self.kernel.varying_inputs() if i not in scheme.shared]
        for piece in pieces:
            self._load(piece, own)
        # A team has no load under way while it computes, and the memory would stand idle.
        if scheme.ahead:
            later = self._row_at(self.index + scheme.ahead)
            for index, piece in product(own, pieces):
                prefetch(self.code, later[index] + piece.column * self.job.stride(index))

    def _pieces(self, first: Int) -> list[_Piece]:
        team, lanes = self.scheme.team, self.scheme.lanes
        columns = (first + (self.member + k * team) * lanes for k in range(self.scheme.pieces))
        return [_Piece(column, self.job[Field.COLUMNS], lanes) for column in columns]

    @contextmanager
    def _sweep(self, held: list[_Piece] | None) -> Iterator[list[_Piece]]:
        if held:
            yield held
            return
        width = self.scheme.team * self.scheme.lanes * self.scheme.pieces
        with self.code.range(0, self.job[Field.COLUMNS], width) as first:
            yield self._pieces(first)

    def _step(
        self, stage: Stage, pieces: list[_Piece], constants: Known, running: dict[Total, Variable]
    ) -> None:
        nodes, builder = self.stages.per_element(stage.roots), self.builder
        for piece in pieces:
            self._load(
                piece, [v.payload for v in nodes if v.op == "input" and v not in piece.known[0]]
            )
        for piece in pieces:
            for known in piece.known:
                known.update(constants)
                self.math.evaluate(nodes, known)
            if not stage.reductions:
                with self.code.when(self.has_row & piece.is_inside):
                    self._store(piece)
        for total, variable in running.items():
            parts = []
            for piece in pieces:
                terms = [known[total.term] for known in piece.known]
                if self.stages.is_exact(total):
                    terms = [self.math.convert(term, F64) for term in terms]
                part = totals.in_pairs(self._combiner(total), terms)
                parts.append(
                    builder.select(
                        piece.is_inside.ir, part, totals.nothing(part.type, total.is_max)
                    )
                )
            part = self.math.convert(
                totals.in_pairs(self._combiner(total), parts), variable.get().type
            )
            variable.set(
                self._combiner(total)(variable.get(), part) if not self.scheme.is_held else part
            )

    def _combiner(self, total: Total) -> totals.Combine:
        if total.is_max and self.math.has_nan_maximum:
            return self.math.maximum
        return totals.combiner(self.builder, total.is_max)

    def _over_team(self, own: dict[Total, ir.Value]) -> dict[Total, ir.Value]:
        """Every thread gets the totals: by shuffles in a warp, and through memory between warps."""
        code, warps = self.code, self.scheme.team // WARP
        own = {
            t: self._over_lanes(t, value, min(self.scheme.team, WARP)) for t, value in own.items()
        }
        if warps < 2 or not own:
            return own
        slots = {t: self._shared(value.type, self.scheme.block // WARP) for t, value in own.items()}
        warp = self.thread // WARP  # of the block, which may hold several teams
        with code.when((self.member & (WARP - 1)) == 0):
            for total, value in own.items():
                self.builder.store(value, slots[total](warp))
        code.call("llvm.nvvm.barrier0", VOID)
        other = (warp & -warps) + (self.member & (warps - 1))
        parts = {total: self.builder.load(slots[total](other)) for total in own}
        return {total: self._over_lanes(total, part, warps) for total, part in parts.items()}

    def _over_lanes(self, total: Total, value: ir.Value, count: int) -> ir.Value:
        for shift in range(count.bit_length() - 1):
            value = self._combiner(total)(value, exchange(self.code, value, 1 << shift))
        return value

    def _shared(self, kind: ir.Type, count: int) -> Callable[[Int], ir.Value]:
        """Pointers into a new array in shared memory. Each is used once, so one barrier does."""
        module, whole = self.builder.module, ir.ArrayType(kind, count)
        array = ir.GlobalVariable(module, whole, module.get_unique_name("totals"), _SHARED_MEMORY)
        array.linkage, array.initializer = "internal", whole(ir.Undefined)
        return lambda index: self.builder.gep(array, [I32(0), self.code.c_int(index)])

    def _addresses(self, piece: _Piece, index: int) -> list[Int]:
        stride, lanes = self.job.stride(index), range(self.scheme.lanes)
        return [self.row[index] + (piece.column + lane) * stride for lane in lanes]

    def _load(self, piece: _Piece, indices: list[int]) -> None:
        if self.is_aligned:
            values = Unit(self.job, self.elements, self.row, piece.column).load(indices)
        else:
            dtypes = {index: self.kernel.operands[index].dtype for index in indices}
            values = {
                index: [
                    self.elements.load(address, dtype) for address in self._addresses(piece, index)
                ]
                for index, dtype in dtypes.items()
            }
        for index in indices:
            for known, value in zip(piece.known, values[index], strict=True):
                known[input_at(index)] = value

    def _store(self, piece: _Piece) -> None:
        values = {i: [known[value] for known in piece.known] for i, value in self.outputs.items()}
        if self.is_aligned and not any(self.kernel.operands[i].accumulated for i in values):
            settled = {i: list(map(self._settled, each)) for i, each in values.items()}
            Unit(self.job, self.elements, self.row, piece.column).store(settled)
            return
        for index, each in values.items():
            for address, value in zip(self._addresses(piece, index), each, strict=True):
                self._store_one(index, address, value)

    def _store_one(self, index: int, address: Int, value: ir.Value) -> None:
        operand = self.kernel.operands[index]
        if operand.accumulated:
            value = self.builder.fadd(self.elements.load(address, operand.dtype), value)
        stored = self.elements.narrow(self._settled(value), operand.dtype)
        self.builder.store(stored, self.code.pointer(address, stored.type))

    def _settled(self, value: ir.Value) -> ir.Value:
        return self.math.settle_nan(value) if self.kernel.precision is DOUBLE else value
