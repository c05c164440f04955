"""Plans a product as a step of actop's own CPU kernel, and says where that beats BLAS."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from actop.functor.expression import input_at, substitute
from actop.functor.precision import Precision
from actop.functor.program import Program
from actop.kernels.cpu import Cpu
from actop.kernels.product.cpu_coded import MOST_KC, CodedProduct
from actop.kernels.product.cpu_tiles import Depth, Packing, Product, Scheme
from actop.kernels.toolkit.coding import STEP, Grouped
from actop.kernels.toolkit.epilogue import after_operands, product_kernel
from actop.launch import job
from actop.launch.cpu.limits import get_num_threads
from actop.launch.cpu.processor import processor
from actop.launch.job import Grid, Tiling, ceil_div
from actop.launch.kernel import Sums
from actop.launch.layout import Axis, Layout
from actop.launch.planner import Buffer, Loop, Planner

# On Zen 3, large products stay within 5% from half to twice each of the next three.
_MOST_ROWS = 768  # MC: the rows of a task, whose sums wait in scratch
_MOST_KC = 768
_PANEL_BYTES = 2**18  # of a task's packed columns of b, which should stay in the L2 cache
_IN_L1 = 2**15  # bytes
_LARGE = 2**20  # elements of a matrix, which has then left the L2 cache
_HUGE = 2048  # M, N and K, from which BLAS is 5 to 10% quicker
_DEEP = 2**15  # K, from which a small result gives the threads too few tasks
_FEW_ROWS = 16  # so few rows do not repay the packing of b
_MOST_STREAMED = 8  # rows of a, for a b that is contiguous along N
_STREAMS = 8  # rows of such a b that are read side by side
_MOST_SPLITS, _LONG_RUN = 16, 2048  # of K for such a b; the columns that a task should have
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
    is_vector = columns == 1 and rows * k > _LARGE
    nearest = min(abs(sizes.rows.strides[0]), abs(sizes.depth.strides[0]))
    is_a_scattered = nearest > precision.bits // 8 and rows * k > _LARGE // 4
    is_deep = (
        k > _DEEP and rows > _MOST_STREAMED and wide < _MOST_ROWS and sizes.results * k > 8 * _LARGE
    )
    is_huge = min(narrow, k) >= _HUGE
    return processor().has_fma and not (is_vector or is_a_scattered or is_deep or is_huge)


def _scheme(sizes: Sizes, precision: Precision, b_itemsize: int) -> Scheme:
    size, (a_step, b_step) = precision.bits // 8, sizes.depth.strides
    lanes, has_32 = processor().lanes(precision), processor().registers == 32
    needed = 1 << (ceil_div(sizes.columns.extent, lanes) - 1).bit_length()
    vectors = min(needed, processor().tile_vectors)
    is_a_dense, rows = a_step == size, sizes.rows.extent
    is_thin = rows <= _FEW_ROWS or sizes.columns.extent <= lanes // 4
    if is_a_dense and b_step == b_itemsize and is_thin and sizes.depth.extent >= 8 * lanes:
        height = min(1 << rows.bit_length() - 1, 4 if has_32 else 2)
        return Scheme(Packing.DOTS, height, vectors, is_a_dense=True)
    is_wide = sizes.columns.strides[1] == b_itemsize and sizes.columns.extent >= 8 * lanes
    if (
        is_wide
        and rows <= _MOST_STREAMED
        and sizes.columns.extent * sizes.depth.extent > _IN_L1 // 4
    ):
        height = min(1 << (rows - 1).bit_length(), 4)
        return Scheme(Packing.STREAMED, height, min((16 if has_32 else 8) // height, 8), is_a_dense)
    packing = Packing.ALONG_COLUMNS if b_step == b_itemsize else Packing.STRIDED
    if sizes.columns.strides[1] == b_itemsize:
        packing = Packing.ALONG_ROWS
    height = 6 if vectors == 4 or (vectors == 2 and not has_32) else 8
    is_a_far = abs(a_step) * sizes.depth.extent > _IN_L1
    packs_a = not is_a_dense and sizes.rows.strides[0] == size and is_a_far
    return Scheme(packing, height, vectors, is_a_dense, packs_a)


def coded_scheme(sizes: Sizes, precision: Precision, form: Grouped, is_transposed: bool) -> Scheme:
    """Chooses a scheme for a quantized b, and an `a` that is contiguous along K."""
    rows, vectors = sizes.rows.extent, processor().tile_vectors
    packing, height = Packing.ALONG_ROWS if is_transposed else Packing.ALONG_COLUMNS, 6
    if rows <= 4 * vectors and not is_transposed:
        packing, height = Packing.DOTS, min(1 << (rows - 1).bit_length(), 2 * vectors)
        vectors = max(16 // processor().lanes(precision), 1)
    return Scheme(packing, height, vectors, is_a_dense=True, coding=form.coding, group=form.group)


def _tiling(grid: Grid, scheme: Scheme, lanes: int, most_panels: int) -> Tiling:
    """Chooses the largest tasks that keep all the threads busy. Each packs its operands anew."""
    width, threads = scheme.vectors * lanes, get_num_threads()
    if scheme.coding and scheme.packing is Packing.ALONG_ROWS:  # a task decodes whole steps
        width, most_panels = max(width, STEP), max(most_panels * width // max(width, STEP), 1)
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


def _blocking(scheme: Scheme, k: int, lanes: int, size: int) -> tuple[int, int]:
    """Gives KC, and the most panels that a task should have."""
    pitch = scheme.vectors * lanes * size
    if scheme.packing is Packing.STREAMED:  # whose sums should stay in the L1 cache
        return _STREAMS, _IN_L1 // 2 // (pitch * scheme.rows)
    wider = 1 + scheme.packs_a  # more columns repay the packing of a
    most, unit = _MOST_KC // wider, STEP if scheme.coding else lanes
    if scheme.coding and scheme.packing is Packing.DOTS:
        most = min(_IN_L1 // 2 // (scheme.rows * size), MOST_KC)
    kc = ceil_div(k, ceil_div(k, most) * unit) * unit
    return kc, _PANEL_BYTES * wider // (kc * pitch)


def _splits(sizes: Sizes, scheme: Scheme) -> int:
    """Chooses how many parts of K get tasks of their own. It does not depend on the threads.

    Threads that shared b's rows instead would each read short runs, at half the bandwidth.
    """
    k, columns = sizes.depth.extent, sizes.columns.extent
    if scheme.packing is not Packing.STREAMED or sizes.batch or k * columns < _LARGE // 4:
        return 1
    wanted = min(_MOST_SPLITS * _LONG_RUN // columns, _MOST_SPLITS, k // (4 * _STREAMS), k & -k)
    return 1 << max(wanted, 1).bit_length() - 1


def _add_split(
    planner: Planner,
    epilogue: Program,
    precision: Precision,
    splits: int,
    buffers: Sequence[Buffer],
) -> None:
    """Adds a product for each part of K, as a batch, and a pass that adds them up and finishes."""
    a, b, *further, y = buffers
    partials = planner.reserve(Layout.dense(precision.name, (splits, *y.layout.shape)))
    parts = []
    for factor, axis in ((a, -1), (b, -2)):
        _, shape, strides = factor.layout
        extents = [splits, *shape]
        extents[axis] //= splits
        parts.append(factor.viewed(extents, (strides[axis] * extents[axis], *strides)))
    sizes = Sizes.of(parts[0].layout, parts[1].layout, [partials.layout])
    add(planner, Program.identity(1, epilogue.parameters), precision, sizes, [*parts, partials])
    step, *within = partials.layout.strides
    terms = [partials.viewed(y.layout.shape, within, part * step) for part in range(splits)]
    program = after_operands(epilogue, splits)
    total = reduce(operator.add, map(input_at, range(splits)))
    program = replace(program, outputs=substitute(program.outputs, {input_at(0): total}))
    planner.add(Loop(program, precision, y.layout.shape, [*terms, *further], [y]))


def add(
    planner: Planner,
    epilogue: Program,
    precision: Precision,
    sizes: Sizes,
    buffers: Sequence[Buffer],
    scheme: Scheme | None = None,
) -> None:
    """Adds the step. `buffers` are a (in the sums' type), b, epilogue inputs and the result."""
    grid, size = Grid(sizes.columns, sizes.batch, [sizes.rows]), precision.bits // 8
    kernel = replace(product_kernel(epilogue, precision, buffers, grid), sums=Sums.COLUMNS)
    scheme = scheme or _scheme(sizes, precision, buffers[1].layout.itemsize)
    if (splits := _splits(sizes, scheme)) > 1:
        _add_split(planner, epilogue, precision, splits, buffers)
        return
    lanes, k = processor().lanes(precision), sizes.depth.extent
    kc, most_panels = _blocking(scheme, k, lanes, size)
    is_small = sizes.rows.extent * (k + sizes.columns.extent) * size <= _IN_L1
    is_single = scheme.packing is Packing.DOTS or (
        is_small and scheme.packing is not Packing.STREAMED
    )
    tiling = _tiling(grid, scheme, lanes, 1 if is_single else most_panels)
    scheme = scheme._replace(has_panels=tiling.tile > scheme.vectors * lanes)
    words = job.pack(kernel, grid, tiling) + list(Depth(k, kc, *sizes.depth.strides))

    vectors = sizes.results / grid.columns * ceil_div(grid.columns, lanes)
    seconds = vectors * (k + len(epilogue.nodes()) + 8) * _LANE_SECONDS
    seconds += sum(b.layout.size * b.layout.itemsize for b in buffers) * _BYTE_SECONDS
    function = (CodedProduct if scheme.coding else Product).address(kernel, scheme)
    launch = planner.backend_as(Cpu).launch_of(function, seconds)
    planner.add_launch(launch, words, buffers)
