"""The CPU's back end: how it cuts a grid into tasks, and what a kernel will cost."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from actop.codegen.storage import NUMBER
from actop.functor.precision import DOUBLE
from actop.functor.stages import Stages
from actop.functor.unusual import versions
from actop.kernels.elementwise.cpu_loops import FLAT_TILE, Loops
from actop.kernels.elementwise.cpu_sums import MAX_COLUMN_TILE
from actop.kernels.rows.cpu_across import AcrossRows
from actop.kernels.rows.cpu_along import AlongRows
from actop.launch import job
from actop.launch.cpu import driver, threads, tuning
from actop.launch.cpu.processor import last_cache_bytes
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Access, Kernel, RowScheme, Sums
from actop.launch.layout import Axis
from actop.launch.plan import Launch, Rows

_TASK = 4096  # elements: enough to hide what a task costs to set up
_TASK_OPERATIONS, _LEAST_TASK = 2**17, 256  # a long formula needs fewer elements for that
_ENOUGH_TASKS = 512  # to balance any number of threads; more would only add partial sums
_LEAST_ROWS = 32  # in a task that sums columns, to keep the partial sums small beside the input
_ROW_COST = 32  # elements' worth of time to start and end a row
_NEVER_PARALLEL = 256  # elements
_BRIEF = 4096  # elements; up to here, giving up the GIL can cost as much as the kernel
_SAMPLE = 16384  # elements to time: past the L1 cache, like the sizes where threads begin to pay

# For kernels with reductions. Lanes cross rows if that is how memory runs, or the rows are short.
_LEAST_ACROSS = 4  # rows side by side
_MOST_TRANSPOSED = 48  # columns
_COLUMNS_PER_OPERATION = 3  # more, if there is much to do once for each row, which lanes then share
_MOST_ACROSS = 512  # columns; longer rows are better streamed, a pass at a time
_CACHED, _MOST_CACHED_ACROSS = 2**19, 8192  # elements; columns, in an array of no more
_MOST_ALONG = 2**16  # columns; a longer row is shared among threads, a pass at a time
_ACROSS_TILE = 16  # rows; a multiple of every vector's lanes
# A kernel that also sums a weight's gradient has a row of scratch for each task.
_LEAST_PARTIALS, _MOST_PARTIALS = 16, 64
_MOST_WITH_SUMS = 1024  # columns; longer rows must make enough tasks to keep the threads busy


class Cpu:
    has_approximate_instructions = False
    streaming_bytes = float(last_cache_bytes())
    most_partials = math.inf  # launches are cheap, and reading down a column is not
    parallel = "tuned"  # or "always" or "never", to show benchmarks what tuning gains

    def __init__(self, limit: Callable[[], int] | None, pool: int) -> None:
        """The arguments are those of `driver.Threaded`."""
        self._limit, self._pool = limit, pool

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling:
        if kernel.is_flat:
            return Tiling(FLAT_TILE)
        least = _TASK
        if kernel.sums is Sums.ROWS:  # a likelihood of a thousand terms may be worth sharing
            least = min(least, max(_TASK_OPERATIONS // len(kernel.program.nodes()), _LEAST_TASK))
        task = max(
            least // FLAT_TILE * FLAT_TILE,
            ceil_div(grid.size, _ENOUGH_TASKS * FLAT_TILE) * FLAT_TILE,
        )
        if kernel.sums is Sums.COLUMNS:
            rows = ceil_div(task, min(grid.columns, MAX_COLUMN_TILE))
            return Tiling(MAX_COLUMN_TILE, max(rows, _LEAST_ROWS))
        return Tiling(task, ceil_div(task, grid.columns))

    def row_kernel(self, rows: Rows) -> tuple[Kernel, list[int]] | None:
        has_neighbours = rows.outer[-1].extent >= _LEAST_ACROSS
        is_across = has_neighbours and (rows.runs_across or _is_short(rows))
        return (_across if is_across and not rows.is_seldom_read else _along)(rows)

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        seconds = 0.0
        if self.parallel != "never" and size > _NEVER_PARALLEL and words[Field.TASKS] > 1:
            seconds = cost(kernel) * (size + _ROW_COST * size // words[Field.COLUMNS])
        if size <= _BRIEF and seconds <= 2 * tuning.LEAST_OVERHEAD and self.parallel != "always":
            return driver.brief.bind(address(kernel))
        return self.launch_of(address(kernel), seconds)

    def launch_of(self, function: int, seconds: float) -> Launch:
        """Makes the launch of any kernel's function, which takes `seconds` on one thread."""
        always = self.parallel == "always"
        return threads.launcher(function, seconds, self._limit, self._pool, always=always)


def address(kernel: Kernel) -> int:
    """Gives the machine code of an element-wise kernel or a row kernel."""
    if scheme := kernel.scheme:
        return (AcrossRows if scheme.lanes_cross_rows else AlongRows).address(kernel, scheme)
    return Loops.address(kernel, None)


def _is_short(rows: Rows) -> bool:
    """Whether rows are so short that transposing them costs less than finishing each alone."""
    length = rows.along.extent
    if length <= _MOST_TRANSPOSED:
        return True
    if rows.has_sums or length > _MOST_ACROSS or rows.outer[-1].extent < _ACROSS_TILE:
        return False
    per_row = Stages(versions(rows.program, rows.per_row).usual.outputs, rows.per_row, []).per_row
    return length <= _COLUMNS_PER_OPERATION * sum(bool(value.args) for value in per_row)


def _along(rows: Rows) -> tuple[Kernel, list[int]] | None:
    length = rows.along.extent
    part_rows = _TASK // _ROW_COST if rows.is_seldom_read else max(1, _TASK // length)
    if rows.has_sums:
        part_rows = max(part_rows, _LEAST_ROWS, ceil_div(rows.rows, _MOST_PARTIALS))
        if length > _MOST_WITH_SUMS and rows.rows < _LEAST_PARTIALS * part_rows:
            return None
    if length > _MOST_ALONG and not rows.is_seldom_read:
        return None
    grid = Grid(rows.along, [], rows.outer)
    kernel = rows.kernel(grid, Sums.ROWS, RowScheme(rows.per_row))
    return kernel, job.pack(kernel, grid, Tiling(length, part_rows), length * DOUBLE.bits // 8)


def _across(rows: Rows) -> tuple[Kernel, list[int]] | None:
    length, (*outer, across) = rows.along.extent, rows.outer
    longest = _MOST_ACROSS if length * rows.rows > _CACHED else _MOST_CACHED_ACROSS
    if length > longest or rows.has_sums:
        return None
    lengthwise = (i for i in rows.contiguous(rows.along) if i not in rows.contiguous(across))
    transposed = tuple(i for i in lengthwise if across.strides[i])
    grid = Grid(across, outer, [rows.along])
    scheme = RowScheme(rows.per_row, lanes_cross_rows=True, transposed=transposed)
    kernel = rows.kernel(grid, Sums.COLUMNS, scheme)
    tile = ceil_div(_TASK, length * _ACROSS_TILE) * _ACROSS_TILE
    return kernel, job.pack(kernel, grid, Tiling(tile, length))


def cost(kernel: Kernel) -> float:
    """Gives a kernel's seconds per element on one thread, measured once per machine."""

    def measure() -> tuple[float]:
        whole, bare = (_seconds_for_a_row(kernel, columns) for columns in (_SAMPLE, FLAT_TILE))
        return (max(whole - bare, whole / 2) / _SAMPLE,)

    return tuning.remembered(("cost", kernel.key), measure)[0]


def _seconds_for_a_row(kernel: Kernel, columns: int) -> float:
    strides = (0 if o.access is Access.CONSTANT else o.itemsize for o in kernel.operands)
    tiling = Tiling(FLAT_TILE if kernel.is_flat else MAX_COLUMN_TILE)
    grid = Grid(Axis(columns, tuple(strides)))
    if kernel.scheme:
        grid, tiling = _sample_rows(kernel, columns)
    words = job.pack(kernel, grid, tiling)
    # These bytes are an ordinary number in every dtype.
    arrays = [np.full(columns * operand.itemsize, 0x3F, np.uint8) for operand in kernel.operands]
    one, pairs = DOUBLE.pattern(1), zip(kernel.operands, arrays, strict=True)
    filled = [one if operand.dtype == NUMBER else array.ctypes.data for operand, array in pairs]
    filled += [one] * kernel.program.parameters
    words[Field.ADDRESSES : Field.ADDRESSES + len(filled)] = filled
    launch = driver.serial.bind(address(kernel))
    return tuning.seconds(partial(launch, job.to_bytes(words), words[Field.TASKS]))


def _sample_rows(kernel: Kernel, size: int) -> tuple[Grid, Tiling]:
    """Makes rows that touch at most `size` elements, for timing a kernel with reductions."""
    assert kernel.scheme
    scheme, sizes = kernel.scheme, [operand.itemsize for operand in kernel.operands]
    along = tuple(0 if index in scheme.per_row else each for index, each in enumerate(sizes))
    if not scheme.lanes_cross_rows:
        return Grid(Axis(size, along)), Tiling(size)
    length = 8  # these rows overlap, which timing does not mind
    return Grid(Axis(size // length, tuple(sizes)), [], [Axis(length, along)]), Tiling(size, length)
