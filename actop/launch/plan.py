"""From layouts to launches. Nearly always one; sums may add a small one to finish them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from actop.functor.expression import number
from actop.functor.precision import DOUBLE, Precision
from actop.functor.program import Program
from actop.launch import job
from actop.launch.backend import Backend, Run
from actop.launch.job import Grid, ceil_div
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout, broadcast, merged_axes

_SLOTS = 3  # room for outer axes comes in threes, so that a new rank seldom compiles
_SMALL = 16  # a temporary has at most one element for this many of the whole
_WORTH_HOISTING = 8  # operations


class Slot(NamedTuple):
    """An operand: its place in a call's inputs, outputs and scratch buffers, and its layout."""

    place: int
    layout: Layout


class Work(NamedTuple):
    program: Program
    precision: Precision
    shape: tuple[int, ...]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    accumulate: bool = False

    def only(self, outputs: Sequence[int]) -> "Work":
        kept = [self.outputs[j] for j in outputs]
        return self._replace(program=self.program.only(outputs), outputs=kept)


class Step(NamedTuple):
    run: Run
    places: tuple[int, ...]


@dataclass
class Plan:
    backend: Backend
    operands: int
    may_stream: bool = False  # the result goes to aligned memory that is neither fresh nor read
    steps: list[Step] = field(default_factory=list)
    scratch: list[Layout] = field(default_factory=list)

    def add(self, work: Work) -> None:
        if 0 in work.shape:
            self._add_empty(work)
            return
        used = work.program.used_inputs()
        inputs = [
            slot if index in used else Slot(slot.place, Layout(slot.layout.dtype, (), ()))
            for index, slot in enumerate(work.inputs)
        ]
        layouts = [slot.layout for slot in (*inputs, *work.outputs)]
        axes = merged_axes(work.shape, layouts, len(inputs))
        for simpler in (self._separate_sums, self._hoist):
            if parts := simpler(work, axes):
                for part in parts:
                    self.add(part)
                return
        self._add_kernel(work, axes)

    def _add_empty(self, work: Work) -> None:
        """A sum of nothing is zero."""
        for slot in work.outputs:
            if slot.layout.size and not work.accumulate:
                zero = Program(0, work.program.parameters, (number(0),))
                self.add(Work(zero, work.precision, slot.layout.shape, [], [slot]))

    def _separate_sums(self, work: Work, axes: list[Axis]) -> list[Work]:
        """Sums over unlike axes share a pass unless their partial results would be large."""
        groups = _sum_groups(work, axes)
        kept = _kept_axes(work, axes)
        if len(groups) < 2 or math.prod(a.extent for a in kept) * _SMALL <= math.prod(work.shape):
            return []
        # The full-size outputs go last, because they may overwrite an input.
        rest = [j for j in range(len(work.outputs)) if j not in groups[0]]
        return [work.only(groups[0]), work.only(rest)]

    def _hoist(self, work: Work, axes: list[Axis]) -> list[Work]:
        """Work on small inputs alone runs once per row; if they vary along the row, beforehand."""
        size = math.prod(work.shape)
        used = work.program.used_inputs()
        small = [i for i in used if work.inputs[i].layout.size * _SMALL <= size]
        if not any(axes[-1].strides[i] for i in small):
            return []
        shape = broadcast([work.inputs[i].layout.shape for i in small]) or ()
        early, late = work.program.hoist(small)
        operations = sum(bool(value.args) for value in early.nodes())
        if operations < _WORTH_HOISTING or math.prod(shape) * _SMALL > size:
            return []
        layout = Layout.dense(work.precision.name, shape)
        results = [Slot(self._reserve(layout), layout) for _ in early.outputs]
        return [
            Work(early, work.precision, shape, work.inputs, results),
            work._replace(program=late, inputs=[*work.inputs, *results]),
        ]

    def _reserve(self, layout: Layout) -> int:
        self.scratch.append(layout)
        return self.operands + len(self.scratch) - 1

    def _add_kernel(self, work: Work, axes: list[Axis]) -> None:
        kept, groups = _kept_axes(work, axes), _sum_groups(work, axes)
        inner, outer = axes[-1], axes[:-1]
        grid = Grid(inner, [a for a in outer if a in kept], [a for a in outer if a not in kept])
        sums = Sums.NONE if not groups else Sums.COLUMNS if inner in kept else Sums.ROWS
        slots = [*work.inputs, *work.outputs]
        kernel = self._kernel(work, grid, sums, [len(work.inputs) + j for g in groups for j in g])
        tiling = self.backend.tiling(kernel, grid)
        pieces = ceil_div(grid.rows, tiling.part_rows)
        if sums is Sums.ROWS:
            pieces *= ceil_div(grid.columns, tiling.tile)
        if sums is Sums.NONE or (pieces == 1 and len(groups) == 1):
            self._add_step(work, kernel, slots, job.pack(kernel, grid, tiling))
            return
        # The pieces go to scratch buffers, and summing those is the same problem, but smaller.
        partial = _PartialSums(kept, pieces, sums)
        for index in kernel.summed:
            slots[index] = Slot(self._reserve(partial.layout), partial.layout)
        kernel, grid = partial.redirect(kernel, grid)
        self._add_step(work, kernel, slots, job.pack(kernel, grid, tiling, partial.piece_stride))
        for group in groups:
            indices = [len(work.inputs) + j for j in group]
            results = [partial.result(work.outputs[i - len(work.inputs)], i) for i in indices]
            copy = Program.identity(len(group), work.program.parameters)
            sources = [slots[i] for i in indices]
            self.add(Work(copy, DOUBLE, partial.layout.shape, sources, results, work.accumulate))

    def _kernel(self, work: Work, grid: Grid, sums: Sums, summed: list[int]) -> Kernel:
        operands = []
        for index, slot in enumerate((*work.inputs, *work.outputs)):
            stride, layout = grid.inner.strides[index], slot.layout
            access = {0: Access.CONSTANT, layout.itemsize: Access.CONTIGUOUS}.get(
                stride, Access.STRIDED
            )
            accumulated = work.accumulate and index >= len(work.inputs)
            operands.append(Operand(layout.dtype, access, index in summed, accumulated))
        kept, over = (ceil_div(len(axes), _SLOTS) * _SLOTS for axes in (grid.kept, grid.summed))
        kernel = Kernel(work.program, work.precision, tuple(operands), sums, kept, over)
        result = operands[-1]
        streaming = (
            self.may_stream
            and kernel.is_flat
            and [slot.place for slot in work.outputs] == [self.operands - 1]
            and result.access is Access.CONTIGUOUS
            and grid.columns * result.itemsize >= self.backend.streaming_bytes
        )
        return replace(kernel, streaming=streaming)

    def _add_step(self, work: Work, kernel: Kernel, slots: list[Slot], words: list[int]) -> None:
        run = self.backend.bind(kernel, words, math.prod(work.shape))
        self.steps.append(Step(run, tuple(slot.place for slot in slots)))


def _sum_groups(work: Work, axes: list[Axis]) -> list[list[int]]:
    """The summed outputs, grouped by the axes that they are summed over."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for j in range(len(work.outputs)):
        pattern = tuple(axis.strides[len(work.inputs) + j] == 0 for axis in axes)
        if any(pattern):
            groups.setdefault(pattern, []).append(j)
    return list(groups.values())


def _kept_axes(work: Work, axes: list[Axis]) -> list[Axis]:
    """The axes that some summed output keeps; all of them if nothing is summed."""
    summed = [len(work.inputs) + j for group in _sum_groups(work, axes) for j in group]
    return [axis for axis in axes if not summed or any(axis.strides[i] for i in summed)]


class _PartialSums:
    """A float64 buffer of pieces for each kept position, ordered so that tasks write densely."""

    def __init__(self, kept: list[Axis], pieces: int, sums: Sums) -> None:
        self._kept = kept
        self._piece_axis = len(kept) if sums is Sums.ROWS else 0
        self.layout = Layout.dense("float64", self._with_pieces([a.extent for a in kept], pieces))
        self._strides = list(self.layout.strides)
        self.piece_stride = self._strides.pop(self._piece_axis)

    def _with_pieces(self, per_axis: list[int], entry: int) -> tuple[int, ...]:
        return (*per_axis[: self._piece_axis], entry, *per_axis[self._piece_axis :])

    def redirect(self, kernel: Kernel, grid: Grid) -> tuple[Kernel, Grid]:
        """The kernel and the grid with their summed outputs in such buffers."""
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

    def result(self, slot: Slot, index: int) -> Slot:
        """A summed output, described on the buffer's axes."""
        extents = [axis.extent if axis.strides[index] else 1 for axis in self._kept]
        strides = self._with_pieces([axis.strides[index] for axis in self._kept], 0)
        return Slot(slot.place, Layout(slot.layout.dtype, self._with_pieces(extents, 1), strides))
