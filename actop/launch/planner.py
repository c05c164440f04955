"""Plans element-wise work: one step as a rule, and a second to add up any partial sums."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from actop.functor.expression import node, number
from actop.functor.precision import DOUBLE, SINGLE, Precision
from actop.functor.program import Program
from actop.functor.shapes import broadcast
from actop.launch import job
from actop.launch.job import Grid, ceil_div
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout, merged_axes
from actop.launch.plan import Backend, Launch, LibraryStep, Rows, Step

B = TypeVar("B")
_SMALL = 16  # a temporary has at most one element for this many of the whole
_WORTH_HOISTING = 8  # operations
_WORTH_COPYING = 2**12  # elements of the whole, which repay a launch


class Buffer(NamedTuple):
    """A view of one of a call's arrays, which are numbered: inputs, results, and then scratch."""

    place: int
    layout: Layout
    offset: int = 0  # bytes from the array's first element to the view's

    def viewed(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Buffer":
        """Gives another view of the same memory, which starts `offset` bytes further on."""
        layout = Layout(self.layout.dtype, tuple(shape), tuple(strides))
        return Buffer(self.place, layout, self.offset + offset)


class Loop(NamedTuple):
    """A program to run at every element of a shape."""

    program: Program
    precision: Precision
    shape: tuple[int, ...]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    accumulate: bool = False
    is_max: bool = False  # whether a summed output takes a maximum instead

    def only(self, outputs: Sequence[int]) -> "Loop":
        kept = [self.outputs[j] for j in outputs]
        return self._replace(program=self.program.only(outputs), outputs=kept)


@dataclass
class Planner:
    backend: Backend
    operands: int  # the call's inputs and results, after which scratch is counted
    may_stream: bool = False  # the result goes to aligned memory that is neither fresh nor read
    steps: list[Step | LibraryStep] = field(default_factory=list)
    scratch: list[Layout] = field(default_factory=list)
    _is_spare: list[bool] = field(default_factory=list)  # for each entry of `scratch`
    _fixed: tuple[float, ...] = ()

    def backend_as(self, kind: type[B]) -> B:
        """Gives the back end, to steps whose kernel exists for only this kind."""
        assert isinstance(self.backend, kind)
        return self.backend

    def add(self, loop: Loop) -> None:
        if 0 in loop.shape:
            self._add_empty(loop)
            return
        used = loop.program.used_inputs()
        inputs = [
            buffer if index in used else buffer.viewed((), ())
            for index, buffer in enumerate(loop.inputs)
        ]
        layouts = [buffer.layout for buffer in (*inputs, *loop.outputs)]
        axes = merged_axes(loop.shape, layouts, len(inputs))
        for simpler in (self._separate_sums, self._hoist, self._gather):
            if parts := simpler(loop, axes):
                for part in parts:
                    self.add(part)
                return
        self._add_kernel(loop, axes)

    def _add_empty(self, loop: Loop) -> None:
        """A sum of nothing is zero, and the largest of nothing is -inf."""
        for buffer in loop.outputs:
            if buffer.layout.size and not loop.accumulate:
                self.fill(buffer, -math.inf if loop.is_max else 0, loop.program.parameters)

    def fill(self, target: Buffer, value: float, parameters: int) -> None:
        """Adds a step that writes one value everywhere, for a call with so many parameters."""
        program = Program(0, parameters, (number(value),))
        self.add(Loop(program, SINGLE, target.layout.shape, [], [target]))

    def _separate_sums(self, loop: Loop, axes: list[Axis]) -> list[Loop]:
        """Sums over unlike axes share a pass unless their partial results would be large."""
        groups = _sum_groups(loop, axes)
        kept = _kept_axes(loop, axes)
        if len(groups) < 2 or math.prod(a.extent for a in kept) * _SMALL <= math.prod(loop.shape):
            return []
        # The full-size outputs go last, because they may overwrite an input.
        rest = [j for j in range(len(loop.outputs)) if j not in groups[0]]
        return [loop.only(groups[0]), loop.only(rest)]

    def _hoist(self, loop: Loop, axes: list[Axis]) -> list[Loop]:
        """Costly terms of bias-shaped inputs, such as exp(w), are computed once, into scratch."""
        size = math.prod(loop.shape)
        used = loop.program.used_inputs()
        small = [i for i in used if loop.inputs[i].layout.size * _SMALL <= size]
        if not any(axes[-1].strides[i] for i in small):
            return []
        shape = broadcast([loop.inputs[i].layout.shape for i in small]) or ()
        early, late = loop.program.hoist(small)
        operations = sum(bool(value.args) for value in early.nodes())
        if operations < _WORTH_HOISTING or math.prod(shape) * _SMALL > size:
            return []
        layout = Layout.dense(loop.precision.name, shape)
        results = [self.reserve(layout) for _ in early.outputs]
        return [
            Loop(early, loop.precision, shape, loop.inputs, results),
            loop._replace(program=late, inputs=[*loop.inputs, *results]),
        ]

    def _gather(self, loop: Loop, axes: list[Axis]) -> list[Loop]:
        dense = self.with_dense_inputs(loop, axes[-1].strides)
        return [] if dense is loop else [dense]

    def with_dense_inputs(self, loop: Loop, steps: Sequence[int]) -> Loop:
        """Copies each small input that would be gathered many times, at its step between lanes."""
        size, parameters, copies = math.prod(loop.shape), loop.program.parameters, {}
        for index in loop.program.used_inputs() if size >= _WORTH_COPYING else ():
            source = loop.inputs[index]
            (_, shape, strides), step = source.layout, abs(steps[index])
            if steps[index] in (0, source.layout.itemsize) or source.layout.size * _SMALL > size:
                continue
            order = [0 if abs(stride) == step else abs(stride) + 1 for stride in strides]
            copies[index] = copy = self.reserve(Layout.dense(loop.precision.name, shape, order))
            self.add(Loop(Program.identity(1, parameters), loop.precision, shape, [source], [copy]))
        inputs = [copies.get(index, buffer) for index, buffer in enumerate(loop.inputs)]
        return loop._replace(inputs=inputs) if copies else loop

    def reserve(self, layout: Layout) -> Buffer:
        """Reserves scratch memory for a dense layout, which lasts as long as the call."""
        for index, held in enumerate(self.scratch):
            if self._is_spare[index] and held.dtype == layout.dtype:
                self.scratch[index] = max(held, layout, key=lambda each: each.size)
                self._is_spare[index] = False
                return Buffer(self.operands + index, layout)
        return self.add_scratch(layout)

    def reserve_alike(self, layout: Layout, count: int) -> list[Buffer]:
        """Reserves several such buffers in one allocation."""
        if count < 2:
            return [self.reserve(layout) for _ in range(count)]
        whole = self.reserve(Layout.dense(layout.dtype, (count * layout.size,)))
        step = layout.size * layout.itemsize
        return [whole.viewed(layout.shape, layout.strides, k * step) for k in range(count)]

    def add_scratch(self, layout: Layout) -> Buffer:
        """A place for scratch that no earlier step has used."""
        self.scratch.append(layout)
        self._is_spare.append(False)
        return Buffer(self.operands + len(self.scratch) - 1, layout)

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Lets later steps reuse the scratch that is reserved within the block."""
        before = list(self._is_spare)
        yield
        self._is_spare[:] = before + [True] * (len(self.scratch) - len(before))

    @contextmanager
    def fixing(self, *parameters: float) -> Iterator[None]:
        """Gives the programs that are added within the block these as their last parameters."""
        self._fixed = parameters
        yield
        self._fixed = ()

    def _add_kernel(self, loop: Loop, axes: list[Axis]) -> None:
        kept, groups = _kept_axes(loop, axes), _sum_groups(loop, axes)
        inner, outer = axes[-1], axes[:-1]
        grid = Grid(inner, [a for a in outer if a in kept], [a for a in outer if a not in kept])
        sums = Sums.NONE if not groups else Sums.COLUMNS if inner in kept else Sums.ROWS
        buffers = [*loop.inputs, *loop.outputs]
        kernel = self._kernel(loop, grid, sums, [len(loop.inputs) + j for g in groups for j in g])
        tiling = self.backend.tiling(kernel, grid)
        partials = ceil_div(grid.rows, tiling.part_rows)
        if sums is Sums.ROWS:
            partials *= ceil_div(grid.columns, tiling.tile)
        if sums is Sums.NONE or (partials == 1 and len(groups) == 1):
            self.add_step(loop, kernel, buffers, job.pack(kernel, grid, tiling))
            return
        # The partial sums go to scratch, and adding them up is the same problem, but smaller.
        room = _PartialSums(kept, partials, sums)
        for index, own in zip(
            kernel.summed, self.reserve_alike(room.layout, len(kernel.summed)), strict=True
        ):
            buffers[index] = own
        kernel, grid = room.redirect(kernel, grid)
        self.add_step(loop, kernel, buffers, job.pack(kernel, grid, tiling, room.partial_stride))
        for group in groups:
            indices = [len(loop.inputs) + j for j in group]
            results = [room.result(loop.outputs[i - len(loop.inputs)], i) for i in indices]
            self.add_partials(loop, [buffers[i] for i in indices], results)

    def add_partials(self, loop: Loop, partials: list[Buffer], results: list[Buffer]) -> None:
        """Adds up the partial sums that a loop's tasks have left in scratch."""
        copy, shape = (
            Program.identity(len(partials), loop.program.parameters),
            partials[0].layout.shape,
        )
        adding = Loop(copy, DOUBLE, shape, partials, results, loop.accumulate, loop.is_max)
        if not self._add_as_reduction(adding):
            self.add(adding)

    def _add_as_reduction(self, loop: Loop) -> bool:
        """Adds many rows of partial sums in one launch, if the back end has such a kernel."""
        buffers, count = [*loop.inputs, *loop.outputs], len(loop.inputs)
        down, *across = axes = merged_axes(loop.shape, [each.layout for each in buffers], count)
        if down.extent <= self.backend.most_partials or _kept_axes(loop, axes) != across:
            return False
        totals = [node("amax" if loop.is_max else "sum", each) for each in loop.program.outputs]
        program = Program(count, loop.program.parameters + 2, tuple(totals))  # a length, unread
        operands = [
            Operand(each.layout.dtype, accumulated=loop.accumulate and index >= count)
            for index, each in enumerate(buffers)
        ]
        rows = Rows(program, DOUBLE, down, across, operands, tuple(range(count, len(buffers))))
        if made := across and self.backend.row_kernel(rows):
            self.add_step(loop, made[0], buffers, made[1])
        return bool(made)

    def _kernel(self, loop: Loop, grid: Grid, sums: Sums, summed: list[int]) -> Kernel:
        operands = []
        for index, buffer in enumerate((*loop.inputs, *loop.outputs)):
            accumulated = loop.accumulate and index >= len(loop.inputs)
            operand = Operand(buffer.layout.dtype, Access.CONSTANT, index in summed, accumulated)
            operands.append(operand.at_stride(grid.inner.strides[index]))
        kernel = Kernel(
            loop.program, loop.precision, tuple(operands), sums, *grid.room, is_max=loop.is_max
        )
        result = operands[-1]
        streaming = (
            self.may_stream
            and kernel.is_flat
            and [buffer.place for buffer in loop.outputs] == [self.operands - 1]
            and result.access is Access.CONTIGUOUS
            and grid.columns * result.itemsize >= self.backend.streaming_bytes
        )
        return replace(kernel, streaming=streaming)

    def add_step(self, loop: Loop, kernel: Kernel, buffers: list[Buffer], words: list[int]) -> None:
        end = job.Field.ADDRESSES + len(buffers) + kernel.program.parameters
        words[end - len(self._fixed) : end] = map(job.float_word, self._fixed)
        self.add_launch(self.backend.launcher(kernel, words, math.prod(loop.shape)), words, buffers)

    def add_launch(
        self, launch: Launch, words: list[int], buffers: Sequence[Buffer], tables: bytes = b""
    ) -> None:
        """Adds the step that runs a compiled kernel on a job, which any `tables` follow."""
        first = job.Field.ADDRESSES
        words[first : first + len(buffers)] = [buffer.offset for buffer in buffers]
        places = job.to_bytes([buffer.place for buffer in buffers])
        self.steps.append(Step(launch, job.to_bytes(words) + tables, places))


def _sum_groups(loop: Loop, axes: list[Axis]) -> list[list[int]]:
    """Groups the summed outputs by the axes that they are summed over."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for j in range(len(loop.outputs)):
        pattern = tuple(axis.strides[len(loop.inputs) + j] == 0 for axis in axes)
        if any(pattern):
            groups.setdefault(pattern, []).append(j)
    return list(groups.values())


def _kept_axes(loop: Loop, axes: list[Axis]) -> list[Axis]:
    """Lists the axes that some summed output keeps: all of them if nothing is summed."""
    summed = [len(loop.inputs) + j for group in _sum_groups(loop, axes) for j in group]
    return [axis for axis in axes if not summed or any(axis.strides[i] for i in summed)]


class _PartialSums:
    """A float64 buffer of partial sums for each kept position, which tasks write densely."""

    def __init__(self, kept: list[Axis], partials: int, sums: Sums) -> None:
        self._kept = kept
        self._partial_axis = len(kept) if sums is Sums.ROWS else 0
        self.layout = Layout.dense(
            "float64", self._with_partials([a.extent for a in kept], partials)
        )
        self._strides = list(self.layout.strides)
        self.partial_stride = self._strides.pop(self._partial_axis)

    def _with_partials(self, per_axis: list[int], entry: int) -> tuple[int, ...]:
        return (*per_axis[: self._partial_axis], entry, *per_axis[self._partial_axis :])

    def redirect(self, kernel: Kernel, grid: Grid) -> tuple[Kernel, Grid]:
        """Gives the kernel and the grid with their summed outputs sent to partial sums."""
        summed = kernel.summed
        moved = [
            Axis(axis.extent, tuple(own if i in summed else s for i, s in enumerate(axis.strides)))
            for axis, own in zip(self._kept, self._strides, strict=True)
        ]
        inner, access = grid.inner, Access.CONSTANT
        if kernel.sums is Sums.COLUMNS:
            inner, access = moved.pop(), Access.CONTIGUOUS
        buffer = Operand("float64", access, summed=True)
        operands = tuple(buffer if operand.summed else operand for operand in kernel.operands)
        return replace(kernel, operands=operands), Grid(inner, moved, grid.summed)

    def result(self, buffer: Buffer, index: int) -> Buffer:
        """Views a summed output on the axes of the partial sums."""
        extents = [axis.extent if axis.strides[index] else 1 for axis in self._kept]
        strides = self._with_partials([axis.strides[index] for axis in self._kept], 0)
        return buffer.viewed(self._with_partials(extents, 1), strides)
