"""Plans a convolution and its weight's gradient as implicit GEMMs for the GPU.

Gathering patches for cuBLAS (im2col) would cost more in writing them than its product could save.
"""

from collections.abc import Sequence

from actop.functor.expression import input_at
from actop.functor.program import Program
from actop.kernels.convolution.geometry import CHANNEL, COLUMN, IMAGE, ROW, Box, is_channels_last
from actop.kernels.convolution.steps import Steps, grid_of
from actop.kernels.cuda import Cuda
from actop.kernels.product.gpu_plain import PlainScheme, PlainThread
from actop.kernels.product.gpu_tiles import BLOCKS, Scheme, TileThread
from actop.kernels.product.gpu_work import CHAIN, Place, Problem, Run, Runs
from actop.kernels.toolkit.epilogue import product_kernel
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES
from actop.kernels.toolkit.words import flatten
from actop.launch import job
from actop.launch.job import Field, Tiling, ceil_div
from actop.launch.kernel import BLOCK
from actop.launch.layout import Layout
from actop.launch.planner import Buffer, Loop

# For each (blocks, least), K is split to give that many blocks, if each split keeps `least` steps.
_SPLITS = ((400, 128), (1024, 1024))
_PLAIN_SPLITS = ((2048, 64),)
_MOST_PER_SPLIT = 2**30  # steps of K, which a kernel counts in 32 bits
_WORTH_PACKING = 4096  # pixels


class GpuSteps(Steps):
    def forward(self, epilogue: Program, buffers: Sequence[Buffer]) -> None:
        x, weight, *others = buffers
        result, is_last = Box._make(others[-1].layout.shape), is_channels_last(x.layout)
        filters = self.geometry.filters(weight.layout)
        is_scattered = is_last and weight.layout.itemsize not in filters.strides[:2]
        if is_scattered and result.pixels >= _WORTH_PACKING:
            packed = Layout.dense(weight.layout.dtype, weight.layout.shape, like=(3, 0, 2, 1))
            self.copy(weight, weight := self.planner.reserve(packed))
            filters = self.geometry.filters(packed)
        strides, offset = filters.strides, 0
        if self.geometry.is_transposed:
            offset = Box(0, 0, filters.shape.row - 1, filters.shape.column - 1).dot(strides)
            strides = strides._replace(row=-strides.row, column=-strides.column)
        channels, *taps = self._filter_runs(x.layout, filters.shape, strides)
        k = [*taps, channels] if is_last else [channels, *taps]
        pixels = self._pixel_runs(x.layout, result, Box(0, 0, 0, 0))
        of_b = offset, Run(filters.shape.image, Place(0, 0, 0, strides.image)), filters.group_stride
        problem = self._problem(x.layout, pixels, k, *of_b)
        self._multiply(problem, epilogue, [x, weight, *others], CHANNEL, (IMAGE, ROW, COLUMN))

    def weight_gradient(self, x: Buffer, dz: Buffer, result: Buffer) -> None:
        shape, strides = self.geometry.filters(result.layout).shape, Box._make(dz.layout.strides)
        k, order = self._filter_runs(x.layout, shape, Box(0, 0, 0, 0)), [CHANNEL, ROW, COLUMN]
        if is_channels_last(x.layout):
            k, order = k[1:] + k[:1], order[1:] + order[:1]
        pixels = self._pixel_runs(x.layout, Box._make(dz.layout.shape), strides)
        of_b = 0, Run(shape.image, Place(0, 0, 0, strides.channel)), shape.image * strides.channel
        problem = self._problem(x.layout, k, pixels, *of_b)
        self._multiply(problem, self.identity, [x, dz, result], IMAGE, order)

    def _runs(self, x: Layout, axis: int, extents: Box, steps: Sequence[int], b: Box) -> list[Run]:
        """Lists three runs: along `axis`, and by `steps` along the image's rows and columns."""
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
        self, x: Layout, rows: list[Run], k: list[Run], b: int, columns: Run, b_group: int
    ) -> Problem:
        geometry = self.geometry
        if (extent := max(max(each.span, each.size) for each in geometry.slides)) >= 2**31:
            raise ValueError(
                f"conv2d: on a GPU, a padded image's sides are below 2^31, not {extent}"
            )
        corner = Box(0, 0, -geometry.rows.before, -geometry.columns.before)
        group = Place(x.shape[CHANNEL] // geometry.groups * x.strides[CHANNEL], 0, 0, b_group)
        k = sorted(k, key=lambda run: run.extent > 1)
        origin = Place(corner.dot(x.strides), corner.row, corner.column, b)
        runs = Runs._make(rows), Runs._make(k), columns, Run(geometry.groups, group)
        return Problem(origin, x.shape[ROW], x.shape[COLUMN], *runs, k_per_split=0)

    def _multiply(
        self,
        problem: Problem,
        epilogue: Program,
        buffers: list[Buffer],
        inner: int,
        outer: Sequence[int],
    ) -> None:
        """Adds the GEMM's steps. The result's axis `inner` is N, and its axes `outer` are M."""
        a, b, *inputs, result = buffers
        scheme = self._scheme(problem, result.layout, inner)
        k_per_split, count, tasks = self._split(problem, scheme, result.layout)
        program, split_stride = epilogue, 0
        if count > 1:
            partials, program = self.splits(result, count), self.identity
            _, (_, *shape), (split_stride, *strides) = partials.layout
            buffers = [a, b, partials.viewed(shape, strides)]
        grid = grid_of(buffers, inner, outer)
        kernel = product_kernel(program, self.precision, buffers, grid)
        words = job.pack(kernel, grid, Tiling(1), split_stride)
        words += flatten(problem._replace(k_per_split=k_per_split))
        words[Field.TASKS] = tasks
        # Only a weight's gradient, whose N is the filters, sums over pixels: millions, maybe.
        is_long = inner == IMAGE and k_per_split > CHAIN
        if scheme:
            source = TileThread.source(kernel, scheme._replace(is_long=is_long), blocks=BLOCKS)
        else:
            runs_across = abs(problem.groups.step.a) < abs(_step(problem.rows).a)
            source = PlainThread.source(kernel, PlainScheme(runs_across, is_long))
        launch = self.planner.backend_as(Cuda).launch_of(source, BLOCK)
        self.planner.add_launch(launch, words, buffers)
        if count > 1 and epilogue.outputs[0] is input_at(0):
            self.copy(partials, result)
        elif count > 1:
            self.copy(partials, sums := self.planner.reserve(buffers[-1].layout))
            loop = Loop(epilogue, self.precision, sums.layout.shape, [sums, *inputs], [result])
            self.planner.add(loop)

    def _scheme(self, problem: Problem, result: Layout, inner: int) -> Scheme | None:
        """Chooses the tiled kernel's scheme, or None for the plain kernel."""
        columns, row, k = problem.columns, _step(problem.rows), _step(problem.k)
        if columns.extent == 1:
            return None
        is_wide = ceil_div(columns.extent, 64) * 64 <= ceil_div(columns.extent, 32) * 36
        return Scheme(
            vector=LOAD_BYTES * 8 // self.precision.bits,
            thread_columns=min(1 << (ceil_div(columns.extent, 4) - 1).bit_length(), 8),
            warps_across=1 + is_wide,
            is_padded=any(slide.is_padded for slide in self.geometry.slides),
            a_along_k=abs(k.a) < abs(row.a) and abs(row.a) > 4 * result.itemsize,
            b_along_k=abs(k.b) < abs(columns.step.b),
            result_along_columns=result.strides[inner] == result.itemsize,
        )

    def _split(
        self, problem: Problem, scheme: Scheme | None, result: Layout
    ) -> tuple[int, int, int]:
        """Chooses split-K: the steps of K in a split, the splits, and the blocks in all."""
        rows, k, groups = problem.rows.size, problem.k.size, problem.groups.extent
        blocks = ceil_div(rows * groups, BLOCK)
        if scheme:
            across = ceil_div(problem.columns.extent, scheme.columns)
            blocks = ceil_div(rows, scheme.rows) * across * groups
        targets = _SPLITS if scheme else _PLAIN_SPLITS
        count = max(min(enough // blocks, k // least) for enough, least in targets)
        count = min(count, self.scratch // (result.size * self.precision.bits // 8) - 1)
        step = scheme.kc if scheme else problem.k.inner.extent
        k_per_split = ceil_div(k, max(count, ceil_div(k, _MOST_PER_SPLIT)) * step) * step
        count = ceil_div(k, k_per_split)
        return k_per_split, count, blocks * count


def _step(runs: Runs) -> Place:
    """Gives the step of the innermost run that has more than one element."""
    return next((run.step for run in runs[::-1] if run.extent > 1), Place(2**62, 0, 0, 2**62))
