"""The GPU kernel for a program with reductions. A team of threads takes a row through its passes.

If the row fits their registers it is read once. Otherwise each pass reads it again, from the cache.
A team that also sums a weight's gradient takes several rows in turn.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, I1, I32, VOID, Code, Int, Variable
from actop.codegen.ptx import PtxArithmetic
from actop.functor.expression import FALSE, input_at
from actop.functor.precision import DOUBLE
from actop.functor.stages import Stage, Total
from actop.kernels.elementwise.gpu_sums import exchange
from actop.kernels.toolkit.gpu_units import Elements, Unit, prefetch, shared_array
from actop.launch.job import Field, Job
from actop.launch.kernel import WARP, Course, Kernel

_MOST_SLOTS = 5  # of 8 KB at most, within a block's 48 KB
_WARP_VOTE, _BLOCK_VOTE = "vote.sync.any.pred p, p, -1", "bar.red.or.pred p, 0, p"


class _Piece:
    """A thread's run of `lanes` columns. One past the row's end reads the last, and is ignored."""

    def __init__(self, column: Int, length: Int | None, lanes: int) -> None:
        """Without `length`, it is known to be inside."""
        self.is_inside, self.column = Int(column.builder, I1(True)), column
        if length is not None:
            self.is_inside, self.column = column < length, column.min(length - lanes)
        self.known = [Known() for _ in range(lanes)]


class RowThread:
    def __init__(
        self, code: Code, kernel: Kernel, word: Callable[[int], Int], capability: tuple[int, int]
    ) -> None:
        assert kernel.scheme
        self.code, self.builder = code, code.builder
        self.kernel, self.scheme = kernel, kernel.scheme
        self.job = Job(code, kernel, word)
        self.usual, self.alarm, self.general = kernel.courses()
        self.math = PtxArithmetic(code, kernel.precision, capability)
        self.elements = Elements(self.math)
        block, self.thread = (
            code.call_int(f"llvm.nvvm.read.ptx.sreg.{r}.x") for r in ("ctaid", "tid")
        )
        team, rows = self.scheme.team, self.scheme.block // self.scheme.team
        self.member, self.place = self.thread & (team - 1), self.thread // team
        if self.scheme.lanes_cross_rows:  # a team's members are then in different warps
            self.member, self.place = self.thread // rows, self.thread & (rows - 1)
        self.index = block * rows + self.place
        apart = (*self.scheme.per_row, *kernel.summed)
        self.outputs = [i for i in kernel.outputs if i not in apart]
        sizes = {kernel.operands[i].itemsize for i in self.outputs or kernel.outputs}
        self.writes_halves = sizes == {2} and kernel.precision is not DOUBLE
        self.has_task = self.index < self.job[Field.TASKS]
        # Those that are never used take no room.
        self.slots = [shared_array(code, F64, self.scheme.block) for _ in range(_MOST_SLOTS)]
        self.slots_taken = 0

    def _row_at(self, index: Int) -> list[Int]:
        """A team without a row repeats the last, since the whole warp must join in exchanges."""
        job = self.job
        return job.advance(job.addresses, job.summed, index.min(job[Field.ROWS] - 1))

    def emit(self) -> None:
        if self.scheme.lanes == 1:
            self._rows(is_aligned=False)
            return
        # The plan has seen to the strides, so the addresses decide for all rows alike.
        unit = self._unit(self.job.addresses, self.code.integer(0))
        with self.code.either(unit.is_aligned(), likely=True) as (aligned, otherwise):
            with aligned:
                self._rows(is_aligned=True)
            with otherwise:
                self._rows(is_aligned=False)

    def _unit(self, row: list[Int], column: Int) -> Unit:
        return Unit(self.job, self.elements, row, column, self.scheme.lanes)

    def _type_of(self, course: Course, total: Total) -> ir.Type:
        """A held row is added in pairs throughout, and for halves float32 has bits to spare."""
        is_short = self.writes_halves and self.scheme.is_held and not course.stages.is_exact(total)
        return self.math.type if total.is_max or is_short else F64

    def _rows(self, *, is_aligned: bool) -> None:
        code, job, self.is_aligned = self.code, self.job, is_aligned
        # By operand, piece and lane. The steps are few, so these need not be float64.
        self.sums = {
            (index, piece): [Variable(code, self.math.type(0)) for _ in range(self.scheme.lanes)]
            for index, piece in product(self.kernel.summed, range(self.scheme.pieces))
        }
        if not self.sums:
            self._passes(self.index)
            return
        with code.range(0, job[Field.PART_ROWS]) as step:
            self._passes(self.index + step * job[Field.TASKS])
            if self.scheme.team > WARP:  # before the shared memory is written again
                code.call("llvm.nvvm.barrier0", VOID)
        row = [address + self.index * job.piece_stride for address in job.addresses]
        for place, piece in enumerate(self._pieces(code.integer(0))):
            sums = {i: [total.get() for total in self.sums[i, place]] for i in self.kernel.summed}
            with code.when(self.has_task & piece.is_inside):
                self._store(piece, row, sums)

    def _passes(self, index: Int) -> None:
        self.has_row = self.has_task & (index < self.job[Field.ROWS])
        self.row = self._row_at(index)
        known, held = Known(), self._held()
        if held and self.sums and self.scheme.team >= WARP:
            self._prefetch(held, self._row_at(index + self.job[Field.TASKS]))
        *reducing, last = self.usual.stages
        for stage in reducing:
            self._take(self.usual, stage, self._per_row(stage, known), held)
        self._per_row(last, known)
        if self.alarm is FALSE:
            self._take(self.usual, last, known, held)
            return
        # Without a branch before the last pass, its loads can be under way during the others.
        has_row, is_unusual = self.has_row, Int(self.builder, known[self.alarm])
        self.has_row = has_row & ~is_unusual
        self._take(self.usual, last, known, held)
        with self.code.when(self._shared(is_unusual.ir), likely=False):
            rare = copy.copy(self)
            rare.has_row = has_row & is_unusual
            rare._in_general()

    def _in_general(self) -> None:
        """Takes an unusual row again. To spare registers, it is held only if sums need that."""
        if not self.sums:
            self.scheme = self.scheme._replace(is_held=False, pieces=1, lanes=1)
            self.is_aligned = False
        known, held = Known(), self._held()
        for stage in self.general.stages:
            self._take(self.general, stage, self._per_row(stage, known), held)

    def _shared(self, condition: ir.Value) -> Int:
        """Whether it holds for any row whose threads take part in this team's exchanges."""
        team, is_across = self.scheme.team, self.scheme.lanes_cross_rows
        if team == 1 or (not is_across and team in (WARP, self.scheme.block)):
            return Int(self.builder, condition)
        vote = _WARP_VOTE if team < WARP and not is_across else _BLOCK_VOTE
        text = f"{{ .reg .pred p; setp.ne.u32 p, $1, 0; {vote}; selp.u32 $0, 1, 0, p; }}"
        own = self.builder.zext(condition, I32)
        return Int(self.builder, self.code.assembly(text, "=r,r", I32, [own], ordered=True)) != 0

    def _held(self) -> list[_Piece] | None:
        """The thread's share of the row, if that stays in its registers."""
        if not self.scheme.is_held:
            return None
        pieces = self._pieces(self.code.integer(0))
        self._fetch(pieces, self.kernel.varying_inputs())
        return pieces

    def _per_row(self, stage: Stage, known: Known) -> Known:
        for value in stage.per_row:
            if value.op in ("input", "parameter"):
                known[value] = self.job.leaf(self.math, value, self.row, self.elements.load)
        self.math.evaluate(stage.per_row, known)
        return known

    def _take(self, course: Course, stage: Stage, known: Known, held: list[_Piece] | None) -> None:
        """Takes a row through a stage, and adds the reductions to its values per row."""
        running = {
            total: Variable(self.code, totals.nothing(self._type_of(course, total), total.is_max))
            for total in stage.totals
        }
        with self._sweep(held, is_backwards=course.stages.place(stage) % 2 == 1) as pieces:
            self._step(course, stage, pieces, known, running)
        whole = self._over_team({total: each.get() for total, each in running.items()})
        for value in stage.reductions:
            length = self.job.parameters[-2:]
            known[value] = totals.result(self.math, value, whole[Total.of(value)], *length)
        if not stage.reductions:
            with self.code.when(self.has_row & (self.member == 0)):
                for place, value in course.outputs.items():
                    if place in self.scheme.per_row:
                        self._store_one(place, self.row[place], known[value])

    def _fetch(self, pieces: list[_Piece], indices: list[int]) -> None:
        """All the row's own loads at once. Weights are cached, and may wait to save registers."""
        for piece in pieces:
            self._load(piece, [index for index in indices if index not in self.scheme.deferred])

    def _prefetch(self, pieces: list[_Piece], row: list[Int]) -> None:
        """A team has no load under way while it computes, and few such teams fit together."""
        for index in self.kernel.varying_inputs():
            with self.code.when(~self.job.is_broadcast(index)):
                for piece in pieces:
                    prefetch(self.code, row[index] + piece.column * self.job.stride(index))

    def _pieces(self, first: Int) -> list[_Piece]:
        team, lanes = self.scheme.team, self.scheme.lanes
        count = self.scheme.pieces
        length = self.job[Field.COLUMNS]
        start = first + self.member * lanes
        inside = count - 1 if self.scheme.is_held else 0  # a held row has no more than it needs
        return [
            _Piece(start + k * team * lanes, None if k < inside else length, lanes)
            for k in range(count)
        ]

    @contextmanager
    def _sweep(self, held: list[_Piece] | None, *, is_backwards: bool) -> Iterator[list[_Piece]]:
        """Passes change direction, so that each begins with the columns still in the cache."""
        if held:
            yield held
            return
        width = self.scheme.team * self.scheme.lanes * self.scheme.pieces
        length = self.job[Field.COLUMNS]
        with self.code.range(0, length, width) as done:
            yield self._pieces((length - 1) // width * width - done if is_backwards else done)

    def _step(
        self,
        course: Course,
        stage: Stage,
        pieces: list[_Piece],
        constants: Known,
        running: dict[Total, Variable],
    ) -> None:
        nodes, builder = course.stages.per_element(stage.roots), self.builder
        inputs = [value.payload for value in nodes if value.op == "input"]
        self._fetch(pieces, inputs)
        for place, piece in enumerate(pieces):
            self._load(piece, inputs)
            for known in piece.known:
                known.update(constants)
                self.math.evaluate(nodes, known)
            if not stage.reductions:
                with self.code.when(self.has_row & piece.is_inside):
                    values = {i: [k[course.outputs[i]] for k in piece.known] for i in self.outputs}
                    self._store(piece, self.row, values)
                    self._add_to_sums(course, place, piece)
        for total, variable in running.items():
            parts = []
            for piece in pieces:
                terms = [known[total.term] for known in piece.known]
                if course.stages.is_exact(total) and not self.writes_halves:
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

    def _add_to_sums(self, course: Course, place: int, piece: _Piece) -> None:
        for index in self.kernel.summed:
            for total, known in zip(self.sums[index, place], piece.known, strict=True):
                total.set(self.builder.fadd(total.get(), known[course.outputs[index]]))

    def _combiner(self, total: Total) -> totals.Combine:
        if total.is_max and self.math.has_nan_maximum:
            return self.math.maximum
        return totals.combiner(self.builder, total.is_max)

    def _over_team(self, own: dict[Total, ir.Value]) -> dict[Total, ir.Value]:
        """Every thread gets the totals: by shuffles in a warp, and through memory between warps."""
        if self.scheme.lanes_cross_rows and self.scheme.team > 1:
            return self._over_warps(own)
        code, warps = self.code, self.scheme.team // WARP
        own = {
            t: self._over_lanes(t, value, min(self.scheme.team, WARP)) for t, value in own.items()
        }
        if warps < 2 or not own:
            return own
        slots = {
            t: shared_array(self.code, value.type, self.scheme.block // WARP)
            for t, value in own.items()
        }
        warp = self.thread // WARP  # of the block, which may hold several teams
        with code.when((self.member & (WARP - 1)) == 0):
            for total, value in own.items():
                self.builder.store(value, slots[total](warp))
        code.call("llvm.nvvm.barrier0", VOID)
        other = (warp & -warps) + (self.member & (warps - 1))
        parts = {total: self.builder.load(slots[total](other)) for total in own}
        return {total: self._over_lanes(total, part, warps) for total, part in parts.items()}

    def _over_warps(self, own: dict[Total, ir.Value]) -> dict[Total, ir.Value]:
        """Through slots in shared memory, which are used again once all have been."""
        block, whole, pairs = self.scheme.block, {}, list(own.items())
        for start in range(0, len(pairs), _MOST_SLOTS):
            group = pairs[start : start + _MOST_SLOTS]
            if self.slots_taken + len(group) > _MOST_SLOTS:
                self.code.call("llvm.nvvm.barrier0", VOID)
                self.slots_taken = 0
            slots = self.slots[self.slots_taken :]
            self.slots_taken += len(group)
            for (_, value), slot in zip(group, slots, strict=False):
                self.builder.store(value, self._as(value, slot(self.thread)))
            self.code.call("llvm.nvvm.barrier0", VOID)
            for (total, value), slot in zip(group, slots, strict=False):
                places = (
                    self.place + first for first in range(0, block, block // self.scheme.team)
                )
                parts = [self.builder.load(self._as(value, slot(place))) for place in places]
                whole[total] = totals.in_pairs(self._combiner(total), parts)
        return whole

    def _as(self, value: ir.Value, pointer: ir.Value) -> ir.Value:
        return self.builder.bitcast(pointer, value.type.as_pointer(pointer.type.addrspace))

    def _over_lanes(self, total: Total, value: ir.Value, count: int) -> ir.Value:
        for shift in range(count.bit_length() - 1):
            value = self._combiner(total)(value, exchange(self.code, value, 1 << shift))
        return value

    def _addresses(self, piece: _Piece, row: list[Int], index: int) -> list[Int]:
        stride, lanes = self.job.stride(index), range(self.scheme.lanes)
        return [row[index] + (piece.column + lane) * stride for lane in lanes]

    def _load(self, piece: _Piece, indices: list[int]) -> None:
        indices = [index for index in indices if input_at(index) not in piece.known[0]]
        if self.is_aligned:
            values = self._unit(self.row, piece.column).load(indices)
        else:
            dtypes = {index: self.kernel.operands[index].dtype for index in indices}
            values = {
                index: [
                    self.elements.load(address, dtype)
                    for address in self._addresses(piece, self.row, index)
                ]
                for index, dtype in dtypes.items()
            }
        for index in indices:
            for known, value in zip(piece.known, values[index], strict=True):
                known[input_at(index)] = value

    def _store(self, piece: _Piece, row: list[Int], values: dict[int, list[ir.Value]]) -> None:
        if self.is_aligned and not any(self.kernel.operands[i].accumulated for i in values):
            settled = {i: list(map(self._settled, each)) for i, each in values.items()}
            self._unit(row, piece.column).store(settled)
            return
        for index, each in values.items():
            for address, value in zip(self._addresses(piece, row, index), each, strict=True):
                self._store_one(index, address, value)

    def _store_one(self, index: int, address: Int, value: ir.Value) -> None:
        operand = self.kernel.operands[index]
        if operand.accumulated:
            value = self.builder.fadd(self.elements.load(address, operand.dtype), value)
        stored = self.elements.narrow(self._settled(value), operand.dtype)
        self.builder.store(stored, self.code.pointer(address, stored.type))

    def _settled(self, value: ir.Value) -> ir.Value:
        return self.math.settle_nan(value) if self.kernel.precision is DOUBLE else value
