"""What both back ends share in planning a lookup's step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.embedding.work import (
    FURTHER,
    INDICES,
    NOTHING_FOUND,
    OFFSETS,
    PRUNED,
    Bags,
    Chunks,
    Feature,
    Pooling,
    Report,
    Table,
)
from actop.kernels.toolkit.epilogue import after_operands
from actop.launch import job
from actop.launch.job import Grid, Tiling, ceil_div
from actop.launch.kernel import Access, Kernel, Operand, Sums
from actop.launch.layout import Axis, Layout
from actop.launch.plan import Launch
from actop.launch.planner import Buffer, Planner

NO_CHUNKS = job.to_bytes(Chunks(shift=62, address=0))  # a chunk would be longer than any bag


class BadOffsetError(Exception):
    """Holds a bad offset's position. The caller has the arrays, and words the message."""


class BadIndexError(Exception):
    """Holds a bad index's position and its feature."""


class Features:
    """The table that each feature reads."""

    def __init__(
        self, tables: Sequence[Table], padding: int | None, kept: dict[object, Any]
    ) -> None:
        """In `kept`, a back end may keep things for as long as the tables live."""
        self.tables, self.padding, self.kept = tables, padding, kept
        widths = [table.width for table in tables]
        self.columns, self.widest = sum(widths), max(widths)
        self.mean_width = ceil_div(self.columns, len(tables))

    def words(self, readers: Sequence[int]) -> list[int]:
        words: list[int] = []
        column, padding = 0, PRUNED if self.padding is None else self.padding
        for table, reader in zip(self.tables, readers, strict=True):
            _, *geometry = table
            words += Feature._make([*geometry, table.code_bytes, column, padding, reader])
            column += table.width
        return words


def operands_of(layouts: Sequence[Layout]) -> tuple[Operand, ...]:
    """Describes the indices, offsets, weights, the activation's other inputs and the result."""
    bare = [Operand(layout.dtype) for layout in layouts]
    operands = list(map(Operand.at_stride, bare, _strides(layouts)[1]))
    for place in (INDICES, -1):  # the sums and the result differ from column to column
        if operands[place].access is Access.CONSTANT:
            operands[place] = operands[place]._replace(access=Access.STRIDED)
    return tuple(operands)


def _strides(layouts: Sequence[Layout]) -> tuple[tuple[int, ...], ...]:
    """Gives the strides from row to row of the result, and those along a row or a list."""
    pairs = []
    for place, layout in enumerate(layouts):
        down, along = layout.strides_over(2)
        is_list = place < FURTHER or place == len(layouts) - 1
        pairs.append((down, layout.itemsize if is_list and layout.shape[-1:] < (2,) else along))
    return tuple(zip(*pairs, strict=True))


class Steps(ABC):
    """Makes the steps of calls that differ only in their sizes. It compiles what they share."""

    address: int  # of the features' words

    def __init__(
        self,
        features: Features,
        pooling: Pooling,
        epilogue: Program,
        precision: Precision,
        operands: tuple[Operand, ...],
        *,
        checks: bool,
    ) -> None:
        program = after_operands(epilogue, FURTHER)
        self.kernel = Kernel(program, precision, operands, Sums.NONE, kept_axes=1, summed_axes=0)
        self.features, self.pooling, self.checks = features, pooling, checks

    @abstractmethod
    def _cut(self, bags: Bags, count: int) -> tuple[int, Launch]:
        """Gives `Bags.per_task` and a launch, for about `count` indices.

        The launch gets their exact count, in place of that of tasks. If it checks, it raises
        BadOffsetError or BadIndexError before it writes.
        """

    def add(self, planner: Planner, buffers: Sequence[Buffer], batch: int) -> None:
        """Adds the lookup's step. `buffers` are in the order of `operands_of`.

        The job has a column and a task for each index, so `job.resize` fits it to another count.
        """
        layouts, features = [buffer.layout for buffer in buffers], self.features
        count, sizes = layouts[INDICES].size, (len(features.tables), batch, layouts[OFFSETS].size)
        bags = Bags(self.address, *sizes, per_task=0, widest=features.widest)
        (per_task, launch), (down, along) = self._cut(bags, count), _strides(layouts)
        words = job.pack(self.kernel, Grid(Axis(count, along), [Axis(1, down)]), Tiling(1))
        words += bags._replace(per_task=per_task)
        planner.add_launch(launch, words, buffers)

    def _raise_if_bad(self, report: Report) -> None:
        if report.bad_offset != NOTHING_FOUND:
            raise BadOffsetError(report.bad_offset)
        if report.bad_index != NOTHING_FOUND:
            raise BadIndexError(*divmod(report.bad_index, len(self.features.tables)))
