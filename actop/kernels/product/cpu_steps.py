"""Plans a product as a step of actop's own CPU kernel, and says where that beats BLAS."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.cpu import Cpu
from actop.kernels.product import cpu_tiles
from actop.kernels.product.cpu_tiles import Depth, Packing, Scheme
from actop.kernels.toolkit.epilogue import product_kernel
from actop.launch import job
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.job import Grid, Tiling, ceil_div
from actop.launch.kernel import Sums
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer, Planner

# On Zen 3, large products stay within 5% from half to twice each of the next three.
_MOST_ROWS = 768  # MC: the rows of a task, whose sums wait in scratch
_MOST_KC = 768
_PANEL_BYTES = 2**18  # of a task's packed columns of b, which should stay in the L2 cache
_IN_L1 = 2**15  # bytes
_LARGE = 2**20  # elements of a matrix, which has then left the L2 cache
_HUGE = 2048  # M, N and K, from which BLAS is 5 to 10% quicker
_DEEP = 2**15  # K, from which a small result gives the threads too few tasks
_FEW_ROWS = 16  # so few rows do not repay the packing of b
_LEAST_ROWS = 48  # of a task, when rows are cut to give each thread work
_LANE_SECONDS = 3e-10  # for a vector's multiply-add, or for an operation of the epilogue
_BYTE_SECONDS = 3e-11


class Sizes(NamedTuple):
    """The result as a batch of matrices. Each axis has a stride for a, b and every other array."""

    batch: list[Axis]
    rows: Axis
    columns: Axis
    depth: Axis  # with strides for a and b alone

    @classmethod
    def of(cls, a: Layout, b: Layout, others: Sequence[Layout]) -> "Sizes":
        """The last of `others` is the result, with an axis for the rows and one for the columns."""
        shape = others[-1].shape
        *of_a, a_row, a_step = a.strides_over(len(shape))
        *of_b, b_step, b_column = b.strides_over(len(shape))
        strides = [(*of_a, a_row, 0), (*of_b, 0, b_column)]
        strides += [layout.strides_over(len(shape)) for layout in others]
        *outer, columns = map(Axis, shape, zip(*strides, strict=True))
        *batch, rows = outer
        batch = [axis for axis in batch if axis.extent > 1]
        while batch and not batch[-1].strides[1]:  # entries that share b may be more rows
            if rows.extent == 1:
                rows = batch.pop()
            elif batch[-1].strides == tuple(stride * rows.extent for stride in rows.strides):
                rows = Axis(batch.pop().extent * rows.extent, rows.strides)
            else:
                break
        return cls(batch, rows, columns, Axis(a.shape[-1], (a_step, b_step)))

    @property
    def results(self) -> int:
        return math.prod(axis.extent for axis in (*self.batch, self.rows, self.columns))


def wins(sizes: Sizes, precision: Precision) -> bool:
    """Tells whether actop's kernel is at least about as quick as BLAS and an epilogue pass.

    A tie counts, because BLAS's threads go on spinning, and may take the cores of the next call.
    """
    rows, columns, k = (axis.extent for axis in sizes[1:])
    narrow, wide = sorted((rows, columns))
    is_vector = narrow == 1 and wide * k > _LARGE
    nearest = min(abs(sizes.rows.strides[0]), abs(sizes.depth.strides[0]))
    is_a_scattered = nearest > precision.bits // 8 and rows * k > _LARGE // 4
    is_deep = k > _DEEP and wide < _MOST_ROWS and sizes.results * k > 8 * _LARGE
    is_huge = min(narrow, k) >= _HUGE
    has_vectors = processor().is_x86 and processor().has_fma
    return has_vectors and not (is_vector or is_a_scattered or is_deep or is_huge)


def _scheme(sizes: Sizes, precision: Precision, b_itemsize: int) -> Scheme:
    size, (a_step, b_step) = precision.bits // 8, sizes.depth.strides
    lanes, has_32 = processor().lanes(precision), processor().vector_bytes == 64
    vectors = min(1 << (ceil_div(sizes.columns.extent, lanes) - 1).bit_length(), 4 if has_32 else 2)
    is_a_dense, rows = a_step == size, sizes.rows.extent
    is_thin = rows <= _FEW_ROWS or sizes.columns.extent <= lanes // 4
    if is_a_dense and b_step == b_itemsize and is_thin and sizes.depth.extent >= 8 * lanes:
        height = min(1 << rows.bit_length() - 1, 4 if has_32 else 2)
        return Scheme(Packing.DOTS, height, vectors, is_a_dense=True)
    packing = Packing.ALONG_COLUMNS if b_step == b_itemsize else Packing.STRIDED
    if sizes.columns.strides[1] == b_itemsize:
        packing = Packing.ALONG_ROWS
    height = 6 if vectors == 4 or (vectors == 2 and not has_32) else 8
    is_a_far = abs(a_step) * sizes.depth.extent > _IN_L1
    packs_a = not is_a_dense and sizes.rows.strides[0] == size and is_a_far
    return Scheme(packing, height, vectors, is_a_dense, packs_a)


def _tiling(grid: Grid, scheme: Scheme, lanes: int, most_panels: int) -> Tiling:
    """Chooses the largest tasks that keep all the threads busy. Each packs its operands anew."""
    width, threads = scheme.vectors * lanes, get_num_threads()
    # The cost of bringing in an element of each operand, in scalar multiply-adds.
    of_a, of_b = lanes * (2 if scheme.packs_a else 0.25), lanes * 1.5

    def tiling(across: int, down: int) -> Tiling:
        columns = ceil_div(grid.columns, across * width) * width
        return Tiling(columns, ceil_div(grid.rows, down * scheme.rows) * scheme.rows)

    def cost(each: Tiling) -> float:
        columns, rows, _ = each
        tasks = ceil_div(grid.columns, columns) * ceil_div(grid.rows, rows) * grid.groups
        waves = ceil_div(tasks, threads) + 0.1 * (threads > 1)  # for a late thread
        return waves * (rows * columns + of_a * rows + of_b * columns)

    across, down = ceil_div(grid.columns, most_panels * width), ceil_div(grid.rows, _MOST_ROWS)
    choices = [tiling(across, down)]
    while across * down * grid.groups < 8 * threads:
        can_cut_columns = across * width < grid.columns
        can_cut_rows = (down + 1) * _LEAST_ROWS <= grid.rows
        if not (can_cut_columns or can_cut_rows):
            break
        # Another cut of the rows packs all of b again, and one of the columns all of a.
        prefers_rows = of_b * grid.columns * down < of_a * grid.rows * across
        if can_cut_rows and (prefers_rows or not can_cut_columns):
            down += 1
        else:
            across += 1
        choices.append(tiling(across, down))
    return min(choices, key=cost)


def add(
    planner: Planner,
    epilogue: Program,
    precision: Precision,
    sizes: Sizes,
    buffers: Sequence[Buffer],
) -> None:
    """Adds the step. `buffers` are a (in the sums' type), b, epilogue inputs and the result."""
    grid, size = Grid(sizes.columns, sizes.batch, [sizes.rows]), precision.bits // 8
    kernel = replace(product_kernel(epilogue, precision, buffers, grid), sums=Sums.COLUMNS)
    scheme = _scheme(sizes, precision, buffers[1].layout.itemsize)
    lanes, k = processor().lanes(precision), sizes.depth.extent
    wider = 1 + scheme.packs_a  # more columns repay the packing of a
    kc = ceil_div(k, ceil_div(k, _MOST_KC // wider) * lanes) * lanes
    most_panels = _PANEL_BYTES * wider // (kc * scheme.vectors * lanes * size)
    is_small = sizes.rows.extent * (k + sizes.columns.extent) * size <= _IN_L1
    is_single = scheme.packing is Packing.DOTS or is_small
    tiling = _tiling(grid, scheme, lanes, 1 if is_single else most_panels)
    scheme = scheme._replace(has_panels=tiling.tile > scheme.vectors * lanes)
    words = job.pack(kernel, grid, tiling) + list(Depth(k, kc, *sizes.depth.strides))

    vectors = sizes.results / grid.columns * ceil_div(grid.columns, lanes)
    seconds = vectors * (k + len(epilogue.nodes()) + 8) * _LANE_SECONDS
    seconds += sum(b.layout.size * b.layout.itemsize for b in buffers) * _BYTE_SECONDS
    launch = planner.backend_as(Cpu).launch_of(cpu_tiles.address(kernel, scheme), seconds)
    planner.add_launch(launch, words, buffers)
