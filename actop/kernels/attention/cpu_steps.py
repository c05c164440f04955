"""Plans attention as steps of the CPU's kernels: how to block it, and how to cut it into tasks."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from actop.functor.precision import DOUBLE
from actop.functor.program import Program
from actop.kernels.attention.cpu_backward import Backward, Deal
from actop.kernels.attention.cpu_blocks import Blocking, BlockThread, Reading, Scheme
from actop.kernels.attention.cpu_forward import Cuts, Forward
from actop.kernels.attention.cpu_products import Dots, Tiles
from actop.kernels.attention.work import ENDLESS, Problem, axes_of, by_key, by_query, kernel_of
from actop.kernels.cpu import Cpu
from actop.kernels.toolkit.cpu_copy import Copy
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Operand
from actop.launch.layout import Axis, Layout
from actop.launch.plan import NOWHERE
from actop.launch.planner import Buffer, Loop, Planner

_BLOCK = 256  # keys
_BLOCK_BYTES = 2**18  # of a block's packed keys and values, which should stay in the L2 cache
_STRIP = 24  # rows, whose scores should stay in the L1 cache
_SHORT = 512  # queries; up to here a band's corners count, and strips are half as high
# A backward's rows are K for the keys' gradients. A long K is quicker, but a band hides more of it.
_SHORTEST_K, _LONGEST_K, _KEYS_PER_ROW = 24, 96, 16
_MOST_ROWS, _LEAST_ROWS = 768, 48  # of a task, which packs every block anew
_LARGEST_GROUP = 128  # heads
_FEW_ROWS = 8  # so few rows do not repay the packing of a block
_ENOUGH_TASKS = 48  # where the cuts decide the order of additions, and so cannot follow the threads
_LEAST_SPLIT = 512  # keys
_TEAMS = 4, 16, 32  # the counts of threads that such cuts should suit
_PACKING_ROWS = 24  # take as long as a backward takes to pack their block and to fetch its sums
_MOST_PARTIALS = 2**22  # elements of gradients that are kept apart for the sake of more tasks
_LANE_SECONDS, _BYTE_SECONDS = 2e-10, 4e-11
_ABSENT = Buffer(NOWHERE, Layout("float32", (), ()))


class _Steps:
    """`inputs` are those of the score's program, with `q` first, and then `k` and `v`."""

    def __init__(
        self, planner: Planner, problem: Problem, program: Program, inputs: Sequence[Buffer]
    ) -> None:
        self.planner, self.problem, self.program = planner, problem, program
        self.sizes, self.precision, batch = problem.sizes, problem.precision, problem.batch
        q, *further, self.k, self.v = inputs
        self.size, self.lanes = self.precision.bits // 8, processor().lanes(self.precision)
        self.others = [axis for axis, extent in enumerate(batch) if extent > 1]
        shapes = self.k.layout.shape, self.v.layout.shape
        shared = [a for a in self.others if shapes[0][a] == shapes[1][a] == 1]
        self.heads = next((a for a in reversed(shared) if batch[a] <= _LARGEST_GROUP), None)
        self.group = 1 if self.heads is None else batch[self.heads]
        self.others = [axis for axis in self.others if axis != self.heads]
        self.rows = self.sizes.queries * self.group
        self.seen = min(self.sizes.keys, self.sizes.behind + self.sizes.ahead + 1)  # by a query
        self.heads_bytes = max(self.sizes.head + self.sizes.value_head, 1) * self.size
        self.block = min(max(_BLOCK_BYTES // self.heads_bytes // 64 * 64, 64), _BLOCK)
        converted = list(map(self._converted, further))
        self.inputs = [by_query(q), *converted, by_key(self.k), by_key(self.v)]
        self.can_grow = converted == further

    def _converted(self, buffer: Buffer) -> Buffer:
        """Converts the keys' positions once for many rows, since AVX2 takes them one at a time."""
        dtype, shape, _ = buffer.layout
        if not (dtype.endswith("int64") and shape[-2] == 1 < shape[-1] and self.rows > _LEAST_ROWS):
            return buffer
        copy = self.planner.reserve(Layout.dense(self.precision.name, shape))
        self._add_copy(buffer, copy)
        return copy

    def _add_copy(self, source: Buffer, target: Buffer) -> None:
        """Adds a step that converts a buffer, and sums it over any axes that `target` lacks."""
        program = Program.identity(1, self.program.parameters)
        precision = DOUBLE if source.layout.dtype == DOUBLE.name else self.precision
        self.planner.add(Loop(program, precision, source.layout.shape, [source], [target]))

    def tiles(self, *, is_weighted: bool) -> int:
        width = processor().tile_vectors
        return Tiles(self.precision, self.precision.name, 6, width, is_weighted).address()

    def reading(self, buffer: Buffer, *, of_scores: bool) -> Reading:
        (dtype, _, (*_, down, across)), itemsize = buffer.layout, buffer.layout.itemsize
        if self.rows <= _FEW_ROWS and across == itemsize:
            height = min(1 << self.rows.bit_length() - 1, processor().registers // 8)
            flat = Tiles(self.precision, dtype, height, 8 if height == 1 else 4, is_weighted=True)
            return Reading(
                0, (Dots(self.precision, dtype) if of_scores else flat).address(), across
            )
        along = 3 if across == itemsize else 2 if down == itemsize else None
        copy = Copy(dtype, self.precision, along, 2 if of_scores else 3)
        return Reading(copy.address(), self.tiles(is_weighted=not of_scores), across)

    def strip(self, rows: int) -> int:
        """The queries in a strip of about so many rows."""
        return min(max(rows // self.group, 1), self.sizes.queries)

    def seconds(self, products: float) -> float:
        """Estimates one thread's time for so many pairs of products."""
        groups = math.prod(self.problem.batch) // self.group
        operations = self.heads_bytes // self.size * products + len(self.program.nodes()) + 24
        per_key = self.rows * operations / self.lanes * _LANE_SECONDS
        return float(groups * self.seen * (per_key + self.heads_bytes * _BYTE_SECONDS))

    def add(
        self,
        thread: type[BlockThread],
        buffers: Sequence[Buffer],
        serial: Sequence[int],
        strip: int,
        launches: Sequence[tuple[int, float, Any]],
        sums: int = 0,
    ) -> None:
        """Adds a step for each (tasks, seconds, own words). It adds to the last `sums` buffers."""
        problem, count = self.problem, len(self.inputs) - 2
        buffers = [*self.inputs, *buffers]
        *batch, queries, keys = axes_of(problem, buffers)
        heads = Axis(1, (0,) * len(buffers)) if self.heads is None else batch[self.heads]
        kept = [batch[axis] for axis in self.others if axis not in serial]
        grid = Grid(keys, kept, [*(batch[axis] for axis in serial), queries, heads])
        first_sum = len(buffers) - sums
        operands = [
            Operand(b.layout.dtype, accumulated=i >= first_sum) for i, b in enumerate(buffers)
        ]
        pairs = {*range(1, count), *range(first_sum + 3, len(buffers))}
        kernel = kernel_of(self.program, self.precision, operands, pairs, grid)
        function = thread.address(kernel, Scheme(count, problem.hiding, problem.may_hide))
        blocking = Blocking(self.sizes, job.float_word(problem.unit), self.block, strip)
        for tasks, seconds, own in launches:
            words = job.pack(kernel, grid, Tiling(ENDLESS)) + flatten([blocking, own])
            words[Field.TASKS] = tasks
            launch = self.planner.backend_as(Cpu).launch_of(function, seconds if tasks > 1 else 0)
            self.planner.add_launch(launch, words, buffers)


class ForwardSteps(_Steps):
    def add_to(self, outputs: Sequence[Buffer]) -> None:
        """Adds the steps to `y` and any kept rows. With `can_grow`, the jobs are linear in S."""
        sizes = self.sizes
        strip = self.strip(_STRIP >> (self.problem.has_band and sizes.queries <= _SHORT))
        groups = math.prod(self.problem.batch) // self.group
        part, splits = self._part(groups, strip), self._splits(groups)
        pitch = (
            ceil_div((sizes.value_head + 2 * self.lanes) * self.size, CACHE_LINE) | 1
        ) * CACHE_LINE
        cuts = Cuts(part, ceil_div(sizes.queries, part), splits, 0, pitch)
        readings = self.reading(self.k, of_scores=True), self.reading(self.v, of_scores=False)
        launches = [(groups * cuts.parts * splits, self.seconds(1), (cuts, readings))]
        states = _ABSENT
        if splits > 1:
            size = groups * splits * self.rows * pitch
            layout = Layout.dense(self.precision.name, (size // self.size,))
            states = states._replace(place=self.planner.reserve(layout).place)
            launches.append((groups, size * _BYTE_SECONDS, (cuts._replace(merges=1), readings)))
        self.add(Forward, [states, *map(by_query, outputs)], (), strip, launches)

    def _part(self, groups: int, strip: int) -> int:
        """Chooses the queries of a task: as many as still leave each thread several tasks."""
        most = min(_MOST_ROWS, max(2 * _BLOCK_BYTES // self.heads_bytes, _LEAST_ROWS))
        threads = get_num_threads()
        for_threads = ceil_div(4 * threads, groups) if threads > 1 else 1
        parts = max(ceil_div(self.rows, most), min(for_threads, self.rows // _LEAST_ROWS))
        return min(ceil_div(self.sizes.queries, parts * strip) * strip, int(self.sizes.queries))

    def _splits(self, groups: int) -> int:
        """Few rows make too few tasks, so their keys are split, alike for a whole octave of S."""
        keys = min(1 << self.sizes.keys.bit_length() - 1, self.sizes.behind + self.sizes.queries)
        return (
            max(min(_ENOUGH_TASKS // groups, keys // _LEAST_SPLIT), 1)
            if self.rows <= _LEAST_ROWS
            else 1
        )


class BackwardSteps(_Steps):
    def add_to(self, dy: Buffer, kept: Buffer, targets: Sequence[Buffer | None]) -> None:
        """Adds the steps to `dq`, `dk` and `dv`, each None unless wanted, and further gradients."""
        batch, strip = self.problem.batch, self._strip()
        serial = self._serial([each.layout for each in targets if each])
        groups = math.prod(batch[axis] for axis in self.others if axis not in serial)
        hands = self._hands(groups, strip)
        sums = [each and self._sums(each, serial, place > 2) for place, each in enumerate(targets)]
        for own in filter(None, sums):
            self.planner.fill(own, 0, self.program.parameters)
        dq, dk, dv, *further = sums
        readings = (
            self.reading(self.k, of_scores=True),
            self.reading(self.v, of_scores=True),
            self.reading(self.k, of_scores=False) if dq else Reading(0, 0, 0),
        )
        functions = [self.tiles(is_weighted=True) if each else 0 for each in (dk, dv)]
        deal = Deal(hands, 0, math.prod(batch[axis] for axis in serial), bool(dq), *functions)
        tasks, seconds = groups * hands, self.seconds(2.5) / hands
        launches = [(tasks, seconds, (deal._replace(turn=n), readings)) for n in range(hands)]
        absent = _ABSENT._replace(layout=Layout(self.precision.name, (), ()))
        views = zip((by_query, by_key, by_key), (dq, dk, dv), strict=True)
        buffers = [*(view(own) if own else absent for view, own in views), *filter(None, further)]
        self.add(
            Backward, [by_query(dy), by_query(kept), *buffers], serial, strip, launches, len(sums)
        )
        for total, target in zip(sums, targets, strict=True):
            if total and target and total is not target:
                self._add_copy(total, target)

    def _strip(self) -> int:
        seen = self.seen // _KEYS_PER_ROW if self.problem.has_band else _LONGEST_K
        return self.strip(min(max(seen // _SHORTEST_K, 1) * _SHORTEST_K, _LONGEST_K))

    def _hands(self, groups: int, strip: int) -> int:
        """Chooses the hands that waste least, on idle threads and on packing each block again."""
        rows = min(self.sizes.queries, self.seen) * self.group
        most = min(rows // (strip * self.group), self.sizes.keys // self.block, _TEAMS[-1])

        def cost(hands: int) -> float:
            waves = statistics.geometric_mean(ceil_div(groups * hands, team) for team in _TEAMS)
            return waves * (rows / hands + _PACKING_ROWS)

        return min(range(1, max(most, 1) + 1), key=cost)

    def _serial(self, targets: Sequence[Layout]) -> list[int]:
        """Lists the axes of the batch that a task goes through, since a gradient sums over them.

        While tasks are few, a small gradient instead gets a partial sum for each position.
        """
        batch, sizes = self.problem.batch, [each.size for each in targets]
        shared = [a for a in self.others if any(each.shape[a] == 1 for each in targets)]
        tasks, serial = math.prod(batch[a] for a in self.others if a not in shared), []
        for axis in shared:
            grown = [n * batch[axis] // t.shape[axis] for n, t in zip(sizes, targets, strict=True)]
            partials = sum(n for n, each in zip(grown, targets, strict=True) if n > each.size)
            if tasks < _ENOUGH_TASKS and partials <= _MOST_PARTIALS:
                tasks, sizes = tasks * batch[axis], grown
            else:
                serial.append(axis)
        return serial

    def _sums(self, target: Buffer, serial: list[int], is_further: bool) -> Buffer:
        """Gives the memory in which a gradient is summed: its own, if that is fit."""
        *batch, rows, columns = target.layout.shape
        for axis in set(self.others) - set(serial):
            batch[axis] = self.problem.batch[axis]
        dtype = self.precision.name
        if is_further and 1 in (rows, columns):
            # Only a task's own queries or keys are its to add to, so one number gets a column.
            dtype, rows = DOUBLE.name, self.sizes.queries if columns == 1 else rows
        layout = Layout.dense(dtype, (*batch, rows, columns))
        return target if layout.has_order_of(target.layout) else self.planner.reserve(layout)
