"""The GPU kernel for a program with reductions. A team of threads takes a row through its passes.

If the row fits their registers it is read once. Otherwise each pass reads it again, from the cache.
A team that also sums a weight's gradient takes several rows, one after another.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir

from actop.codegen import totals
from actop.codegen.arithmetic import Known
from actop.codegen.builder import F64, I1, I32, Int, Variable
from actop.codegen.storage import FLOATS
from actop.functor.expression import FALSE, input_at
from actop.functor.precision import DOUBLE
from actop.functor.stages import Stage, Total
from actop.kernels.toolkit.accumulators import Accumulators
from actop.kernels.toolkit.gpu_thread import GpuThread
from actop.kernels.toolkit.gpu_units import Unit
from actop.launch.job import Field
from actop.launch.kernel import WARP, Course, RowScheme

_MOST_SLOTS = 5  # of 8 KB at most, within a block's 48 KB


class _Fragment:
    """A thread's `lanes` adjacent columns. Past the row's end it repeats the last, unused."""

    def __init__(self, column: Int, length: Int | None, lanes: int) -> None:
        """Without `length`, the fragment is known to lie inside the row."""
        self.is_inside, self.column = Int(column.builder, I1(True)), column
        if length is not None:
            self.is_inside, self.column = column < length, column.min(length - lanes)
        self.known = [Known() for _ in range(lanes)]


class RowThread(GpuThread[RowScheme]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        kernel = self.kernel
        self.usual, self.alarm, self.general = kernel.courses()
        team, rows = self.scheme.team, self.scheme.block // self.scheme.team
        self.member, self.place = self.thread & (team - 1), self.thread // team
        if self.scheme.lanes_cross_rows:  # a team's members are then in different warps
            self.member, self.place = self.thread // rows, self.thread & (rows - 1)
        self.index = self.block * rows + self.place
        apart = (*self.scheme.per_row, *kernel.summed)
        self.outputs = [i for i in kernel.outputs if i not in apart]
        sizes = {kernel.operands[i].itemsize for i in self.outputs or kernel.outputs}
        self.writes_halves = sizes == {2} and kernel.precision is not DOUBLE
        self.has_task = self.index < self.job[Field.TASKS]
        # Slots that are never used take no shared memory.
        self.slots = [self.shared_array(F64, self.scheme.block) for _ in range(_MOST_SLOTS)]
        self.slots_taken = 0

    def _row_at(self, index: Int) -> list[Int]:
        """Finds a row. A team without one repeats the last, since a whole warp must shuffle."""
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
        return Unit(self, row, column, self.scheme.lanes)

    def _type_of(self, course: Course, total: Total) -> ir.Type:
        """Chooses a total's type. float32 will do for halves if the row is summed pairwise."""
        is_short = self.writes_halves and self.scheme.is_held and not course.stages.is_exact(total)
        return self.math.type if total.is_max or is_short else F64

    def _rows(self, *, is_aligned: bool) -> None:
        code, job, self.is_aligned = self.code, self.job, is_aligned
        # By operand, fragment and lane. The steps are few, so these need not be float64.
        self.sums = {
            (index, fragment): Accumulators(self.math, self.scheme.lanes)
            for index, fragment in product(self.kernel.summed, range(self.scheme.fragments))
        }
        if not self.sums:
            self._passes(self.index)
            return
        with code.range(0, job[Field.PART_ROWS]) as step:
            self._passes(self.index + step * job[Field.TASKS])
            if self.scheme.team > WARP:  # before the shared memory is written again
                self.barrier()
        row = [address + self.index * job.partial_stride for address in job.addresses]
        for place, fragment in enumerate(self._fragments(code.integer(0))):
            sums = {i: self.sums[i, place].get() for i in self.kernel.summed}
            with code.when(self.has_task & fragment.is_inside):
                self._store(fragment, row, sums)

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
            self.scheme = self.scheme._replace(is_held=False, is_skewed=False, fragments=1, lanes=1)
            self.is_aligned = False
        known, held = Known(), self._held()
        for stage in self.general.stages:
            self._take(self.general, stage, self._per_row(stage, known), held)

    def _shared(self, condition: ir.Value) -> Int:
        """Tells whether a condition holds for any row that shares this team's shuffles."""
        team, is_across = self.scheme.team, self.scheme.lanes_cross_rows
        if team == 1 or (not is_across and team in (WARP, self.scheme.block)):
            return Int(self.builder, condition)
        flag, in_warp = self.builder.zext(condition, I32), team < WARP and not is_across
        return Int(self.builder, self.vote(flag, in_warp=in_warp)) != 0

    def _held(self) -> list[_Fragment] | None:
        """Loads the thread's share of the row, if that stays in its registers."""
        if not self.scheme.is_held:
            return None
        fragments = self._fragments(self.code.integer(0))
        self._fetch(fragments, self.kernel.varying_inputs())
        return fragments

    def _per_row(self, stage: Stage, known: Known) -> Known:
        for value in stage.per_row:
            if value.op in ("input", "parameter"):
                known[value] = self.job.leaf(self.math, value, self.row)
        self.math.evaluate(stage.per_row, known)
        return known

    def _take(
        self, course: Course, stage: Stage, known: Known, held: list[_Fragment] | None
    ) -> None:
        """Takes a row through a stage, and adds the reductions to its values per row."""
        running = {
            total: Variable(self.code, totals.nothing(self._type_of(course, total), total.is_max))
            for total in stage.totals
        }
        with self._sweep(held, is_backwards=course.stages.place(stage) % 2 == 1) as fragments:
            self._step(course, stage, fragments, known, running)
        if self.scheme.is_skewed and stage.roots:
            single = copy.copy(self)
            single.scheme, single.is_aligned = self.scheme._replace(lanes=1), False
            single._step(course, stage, [self._end_fragment()], known, running)
        whole = self._over_team({total: each.get() for total, each in running.items()})
        for value in stage.reductions:
            length = self.job.parameters[-2:]
            known[value] = totals.result(self.math, value, whole[Total.of(value)], *length)
        if not stage.reductions:
            with self.code.when(self.has_row & (self.member == 0)):
                for place, value in course.outputs.items():
                    if place in self.scheme.per_row:
                        self._store_one(place, self.row[place], known[value])

    def _fetch(self, fragments: list[_Fragment], indices: list[int]) -> None:
        """Issues all the row's loads at once. Weights are cached, so theirs may be deferred."""
        for fragment in fragments:
            self._load(fragment, [index for index in indices if index not in self.scheme.deferred])

    def _prefetch(self, fragments: list[_Fragment], row: list[Int]) -> None:
        """Prefetches a row, since few teams are resident, and none loads while it computes."""
        for index in self.kernel.varying_inputs():
            with self.code.when(~self.job.is_broadcast(index)):
                for fragment in fragments:
                    self.prefetch(index, row, fragment.column)

    def _body(self) -> tuple[Int, Int]:
        """Gives the range of the row's columns that whole loads cover.

        It follows from the row's offset, and not its address, on which no sum's order may depend.
        """
        length, lanes = self.job[Field.COLUMNS], self.scheme.lanes
        if not self.scheme.is_skewed:
            return self.code.integer(0), length
        operands = self.kernel.operands
        index = next(i for i in self.kernel.varying_inputs() if operands[i].dtype in FLOATS)
        begin = (self.job.addresses[index] - self.row[index]) // operands[
            index
        ].itemsize & lanes - 1
        return begin, begin + (length - begin & -lanes)

    def _end_fragment(self) -> _Fragment:
        """Gives each of the first few threads one column from before the body or after it."""
        begin, end = self._body()
        column = self.code.choose(self.member < begin, self.member, end + self.member - begin)
        return _Fragment(column, self.job[Field.COLUMNS], 1)

    def _fragments(self, first: Int) -> list[_Fragment]:
        team, lanes, count = self.scheme.team, self.scheme.lanes, self.scheme.fragments
        start, length = first + self.member * lanes, self._body()[1]
        inside = count - 1 if self.scheme.is_held else 0  # a held row has no more than it needs
        return [
            _Fragment(start + k * team * lanes, None if k < inside else length, lanes)
            for k in range(count)
        ]

    @contextmanager
    def _sweep(
        self, held: list[_Fragment] | None, *, is_backwards: bool
    ) -> Iterator[list[_Fragment]]:
        """Loops over a row. Passes alternate in direction, to start on columns still cached."""
        if held:
            yield held
            return
        width = self.scheme.team * self.scheme.lanes * self.scheme.fragments
        begin, end = self._body()
        last = begin + (end - begin - 1) // width * width
        with self.code.range(0, end - begin, width) as done:
            yield self._fragments(last - done if is_backwards else begin + done)

    def _step(
        self,
        course: Course,
        stage: Stage,
        fragments: list[_Fragment],
        constants: Known,
        running: dict[Total, Variable],
    ) -> None:
        nodes, builder = course.stages.per_element(stage.roots), self.builder
        inputs = [value.payload for value in nodes if value.op == "input"]
        self._fetch(fragments, inputs)
        for place, fragment in enumerate(fragments):
            self._load(fragment, inputs)
            for known in fragment.known:
                known.update(constants)
                self.math.evaluate(nodes, known)
            if stage.writes:
                with self.code.when(self.has_row & fragment.is_inside):
                    values = {
                        i: [k[course.outputs[i]] for k in fragment.known] for i in self.outputs
                    }
                    self._store(fragment, self.row, values)
                    for i in self.kernel.summed:
                        self.sums[i, place].add(k[course.outputs[i]] for k in fragment.known)
        for total, variable in running.items():
            parts, combine = [], self._combiner(total)
            for fragment in fragments:
                terms = [known[total.term] for known in fragment.known]
                if course.stages.is_exact(total) and not self.writes_halves:
                    terms = [self.math.convert(term, F64) for term in terms]
                part = totals.in_pairs(combine, terms)
                nothing = totals.nothing(part.type, total.is_max)
                parts.append(builder.select(fragment.is_inside.ir, part, nothing))
            part = self.math.convert(totals.in_pairs(combine, parts), variable.get().type)
            variable.set(part if self.scheme.is_held else combine(variable.get(), part))

    def _combiner(self, total: Total) -> totals.Combine:
        if total.is_max and self.math.has_nan_maximum:
            return self.math.maximum
        return totals.combiner(self.builder, total.is_max)

    def _over_team(self, own: dict[Total, ir.Value]) -> dict[Total, ir.Value]:
        """All-reduces the totals: by shuffles in a warp, and by shared memory between warps."""
        if self.scheme.lanes_cross_rows and self.scheme.team > 1:
            return self._over_warps(own)
        code, warps, lanes = self.code, self.scheme.team // WARP, min(self.scheme.team, WARP)
        own = {total: self._over_lanes(total, value, lanes) for total, value in own.items()}
        if warps < 2 or not own:
            return own
        slots = {t: self.shared_array(v.type, self.scheme.block // WARP) for t, v in own.items()}
        warp = self.thread // WARP  # of the block, which may hold several teams
        with code.when((self.member & (WARP - 1)) == 0):
            for total, value in own.items():
                self.builder.store(value, slots[total](warp))
        self.barrier()
        other = (warp & -warps) + (self.member & (warps - 1))
        parts = {total: self.builder.load(slots[total](other)) for total in own}
        return {total: self._over_lanes(total, part, warps) for total, part in parts.items()}

    def _over_warps(self, own: dict[Total, ir.Value]) -> dict[Total, ir.Value]:
        """All-reduces through slots in shared memory, which are reused after a barrier."""
        block, whole, pairs = self.scheme.block, {}, list(own.items())
        for start in range(0, len(pairs), _MOST_SLOTS):
            group = pairs[start : start + _MOST_SLOTS]
            if self.slots_taken + len(group) > _MOST_SLOTS:
                self.barrier()
                self.slots_taken = 0
            slots = self.slots[self.slots_taken :]
            self.slots_taken += len(group)
            for (_, value), slot in zip(group, slots, strict=False):
                self.builder.store(value, self._as(value, slot(self.thread)))
            self.barrier()
            for (total, value), slot in zip(group, slots, strict=False):
                places = (self.place + at for at in range(0, block, block // self.scheme.team))
                parts = [self.builder.load(self._as(value, slot(place))) for place in places]
                whole[total] = totals.in_pairs(self._combiner(total), parts)
        return whole

    def _as(self, value: ir.Value, pointer: ir.Value) -> ir.Value:
        return self.builder.bitcast(pointer, value.type.as_pointer(pointer.type.addrspace))

    def _over_lanes(self, total: Total, value: ir.Value, count: int) -> ir.Value:
        for shift in range(count.bit_length() - 1):
            value = self._combiner(total)(value, self.shuffle_xor(value, 1 << shift))
        return value

    def _addresses(self, fragment: _Fragment, row: list[Int], index: int) -> list[Int]:
        stride, lanes = self.job.stride(index), range(self.scheme.lanes)
        return [row[index] + (fragment.column + lane) * stride for lane in lanes]

    def _load(self, fragment: _Fragment, indices: list[int]) -> None:
        indices = [index for index in indices if input_at(index) not in fragment.known[0]]
        if self.is_aligned:
            values = self._unit(self.row, fragment.column).load(indices)
        else:
            values = {}
            for index in indices:
                load = partial(self.math.load, dtype=self.kernel.operands[index].dtype)
                values[index] = list(map(load, self._addresses(fragment, self.row, index)))
        for index in indices:
            for known, value in zip(fragment.known, values[index], strict=True):
                known[input_at(index)] = value

    def _store(
        self, fragment: _Fragment, row: list[Int], values: dict[int, list[ir.Value]]
    ) -> None:
        if self.is_aligned and not any(self.kernel.operands[i].accumulated for i in values):
            settled = {i: list(map(self._settled, each)) for i, each in values.items()}
            self._unit(row, fragment.column).store(settled)
            return
        for index, each in values.items():
            for address, value in zip(self._addresses(fragment, row, index), each, strict=True):
                self._store_one(index, address, value)

    def _store_one(self, index: int, address: Int, value: ir.Value) -> None:
        operand = self.kernel.operands[index]
        if operand.accumulated:
            value = self.builder.fadd(self.math.load(address, operand.dtype), value)
        self.math.store(address, self._settled(value), operand.dtype)

    def _settled(self, value: ir.Value) -> ir.Value:
        return self.math.settle_nan(value) if self.kernel.precision is DOUBLE else value
