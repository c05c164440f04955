"""From a convolution's layouts to the GPU's steps."""

from collections.abc import Sequence
from typing import Any

from actop.functor.expression import input_at
from actop.functor.program import Program
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box, is_channels_last
from actop.kernels.convolution.steps import Steps, grid_of, kernel_of
from actop.kernels.product import gpu_plain, gpu_tiles
from actop.kernels.product.gpu_tiles import Scheme
from actop.kernels.product.gpu_work import Place, Problem, Run, Runs
from actop.kernels.toolkit.gpu_units import LOAD_BYTES
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.job import Field, Tiling, ceil_div
from actop.launch.kernel import BLOCK
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop

# A sum is cut until there are so many blocks, if each piece keeps so many terms.
_CUTS = ((400, 128), (1024, 1024))
_PLAIN_CUTS = ((2048, 64),)
_MOST_TERMS = 2**30  # of a piece, which a kernel counts in 32 bits
_WORTH_PACKING = 4096  # pixels


class GpuSteps(Steps):
    def forward(self, epilogue: Program, buffers: Sequence[Buffer]) -> None:
        x, weight, *others = buffers
        result, is_last = Box._make(others[-1].layout.shape), is_channels_last(x.layout)
        filters = self.geometry.filters(weight.layout)
        is_scattered = is_last and weight.layout.itemsize not in filters.strides[:2]
        if is_scattered and result.image * result.row * result.column >= _WORTH_PACKING:
            packed = Layout.dense(weight.layout.dtype, weight.layout.shape, like=(3, 0, 2, 1))
            self.copy(weight, weight := self.planner.reserve(packed))
            filters = self.geometry.filters(packed)
        strides, offset = filters.strides, 0
        if self.geometry.is_transposed:
            offset = Box(0, 0, filters.shape.row - 1, filters.shape.column - 1).dot(strides)
            strides = strides._replace(row=-strides.row, column=-strides.column)
        channels, *taps = self._filter_runs(x.layout, filters.shape, strides)
        terms = [*taps, channels] if is_last else [channels, *taps]
        pixels = self._pixel_runs(x.layout, result, Box(0, 0, 0, 0))
        of_b = offset, Run(filters.shape.image, Place(0, 0, 0, strides.image)), filters.group_stride
        problem = self._problem(x.layout, pixels, terms, *of_b)
        self._multiply(problem, epilogue, [x, weight, *others], CHANNEL, (IMAGE, ROW, COLUMN))

    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        shape, strides = self.geometry.filters(result.layout).shape, Box._make(dz.layout.strides)
        terms, order = self._filter_runs(x.layout, shape, Box(0, 0, 0, 0)), [CHANNEL, ROW, COLUMN]
        if is_channels_last(x.layout):
            terms, order = terms[1:] + terms[:1], order[1:] + order[:1]
        pixels = self._pixel_runs(x.layout, Box._make(dz.layout.shape), strides)
        of_b = 0, Run(shape.image, Place(0, 0, 0, strides.channel)), shape.image * strides.channel
        problem = self._problem(x.layout, terms, pixels, *of_b)
        self._multiply(problem, self._bare, [x, dz, result], IMAGE, order)

    @property
    def _bare(self) -> Program:
        return Program.identity(1, self.parameters)

    def _runs(self, x: Layout, axis: int, extents: Box, steps: Sequence[int], b: Box) -> list[Run]:
        """Along this axis, and then by these steps along the image's rows and columns."""
        down, across = steps
        return [
            Run(extents[axis], Place(x.strides[axis], 0, 0, b[axis])),
            Run(extents.row, Place(down * x.strides[ROW], down, 0, b.row)),
            Run(extents.column, Place(across * x.strides[COLUMN], 0, across, b.column)),
        ]

    def _pixel_runs(self, x: Layout, extents: Box, b: Box) -> list[Run]:
        return self._runs(x, IMAGE, extents, [slide.stride for slide in self.geometry.slides], b)

    def _filter_runs(self, x: Layout, extents: Box, b: Box) -> list[Run]:
        return self._runs(x, CHANNEL, extents, [each.dilation for each in self.geometry.slides], b)

    def _problem(
        self, x: Layout, rows: list[Run], terms: list[Run], b: int, columns: Run, b_group: int
    ) -> Problem:
        geometry = self.geometry
        if (extent := max(max(each.span, each.size) for each in geometry.slides)) >= 2**31:
            raise ValueError(
                f"conv2d: on a GPU, a padded image's sides are below 2^31, not {extent}"
            )
        corner = Box(0, 0, -geometry.rows.before, -geometry.columns.before)
        group = Place(x.shape[CHANNEL] // geometry.groups * x.strides[CHANNEL], 0, 0, b_group)
        terms = sorted(terms, key=lambda run: run.extent > 1)
        origin = Place(corner.dot(x.strides), corner.row, corner.column, b)
        runs = Runs._make(rows), Runs._make(terms), columns, Run(geometry.groups, group)
        return Problem(origin, x.shape[ROW], x.shape[COLUMN], *runs, piece_terms=0)

    def _multiply(
        self,
        problem: Problem,
        epilogue: Program,
        buffers: list[Buffer],
        inner: int,
        outer: Sequence[int],
    ) -> None:
        """The result's axis `inner` has the columns, and its axes `outer` the rows."""
        a, b, *inputs, result = buffers
        scheme = self._scheme(problem, result.layout, inner)
        piece_terms, count, tasks = self._cut(problem, scheme, result.layout)
        program, piece_stride = epilogue, 0
        if count > 1:
            pieces, program = self.pieces(result, count), self._bare
            _, (_, *shape), (piece_stride, *strides) = pieces.layout
            buffers = [a, b, pieces.viewed(shape, strides)]
        grid = grid_of(buffers, inner, outer)
        kernel, backend = kernel_of(program, self.precision, buffers, grid), self.planner.backend
        words = job.pack(kernel, grid, Tiling(1), piece_stride)
        words += flatten(problem._replace(piece_terms=piece_terms))
        words[Field.TASKS] = tasks
        if scheme:
            source = gpu_tiles.source(kernel, scheme)
        else:
            runs_across = abs(problem.groups.step.a) < abs(_step(problem.rows).a)
            source = gpu_plain.source(kernel, runs_across=runs_across)
        launch: Any = backend.launch_of(source, BLOCK)  # type: ignore[attr-defined]
        self.planner.add_launch(launch, words, buffers)
        if count > 1 and epilogue.outputs[0] is input_at(0):
            self.copy(pieces, result)
        elif count > 1:
            self.copy(pieces, sums := self.planner.reserve(buffers[-1].layout))
            self.planner.add(
                Loop(epilogue, self.precision, sums.layout.shape, [sums, *inputs], [result])
            )

    def _scheme(self, problem: Problem, result: Layout, inner: int) -> Scheme | None:
        """None for the plain kernel."""
        columns, row, term = problem.columns, _step(problem.rows), _step(problem.terms)
        if columns.extent == 1:
            return None
        is_wide = ceil_div(columns.extent, 64) * 64 <= ceil_div(columns.extent, 32) * 36
        return Scheme(
            vector=LOAD_BYTES * 8 // self.precision.bits,
            thread_columns=min(1 << (ceil_div(columns.extent, 4) - 1).bit_length(), 8),
            warps_across=1 + is_wide,
            is_padded=any(slide.is_padded for slide in self.geometry.slides),
            a_along_terms=abs(term.a) < abs(row.a) and abs(row.a) > 4 * result.itemsize,
            b_along_terms=abs(term.b) < abs(columns.step.b),
            result_along_columns=result.strides[inner] == result.itemsize,
        )

    def _cut(self, problem: Problem, scheme: Scheme | None, result: Layout) -> tuple[int, int, int]:
        """(terms in a piece, pieces, blocks)"""
        rows, terms, groups = problem.rows.size, problem.terms.size, problem.groups.extent
        blocks = ceil_div(rows * groups, BLOCK)
        if scheme:
            across = ceil_div(problem.columns.extent, scheme.columns)
            blocks = ceil_div(rows, scheme.rows) * across * groups
        cuts = _CUTS if scheme else _PLAIN_CUTS
        count = max(min(enough // blocks, terms // least) for enough, least in cuts)
        count = min(count, self.scratch // (result.size * self.precision.bits // 8) - 1)
        step = scheme.depth if scheme else problem.terms.inner.extent
        piece_terms = ceil_div(terms, max(count, ceil_div(terms, _MOST_TERMS)) * step) * step
        count = ceil_div(terms, piece_terms)
        return piece_terms, count, blocks * count


def _step(runs: Runs) -> Place:
    """From one to the next, as a rule."""
    return next((run.step for run in runs[::-1] if run.extent > 1), Place(2**62, 0, 0, 2**62))
