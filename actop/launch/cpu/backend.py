"""The CPU's back end: how it cuts a grid into tasks, and what a kernel will cost."""

from collections.abc import Callable
from functools import partial

import numpy as np

from actop.codegen.storage import NUMBER
from actop.functor.precision import DOUBLE
from actop.launch import job
from actop.launch.cpu import driver, threads, tuning
from actop.launch.cpu.loops import FLAT_TILE, address
from actop.launch.cpu.processor import last_cache_bytes
from actop.launch.cpu.sums import MAX_COLUMN_TILE
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Access, Kernel, Sums
from actop.launch.layout import Axis
from actop.launch.plan import Launch

_TASK = 4096  # elements: enough to hide what a task costs to set up
_ENOUGH_TASKS = 512  # to balance any number of threads; more would only add pieces to sum
_LEAST_ROWS = 32  # under one piece of a column sum, to keep the pieces small beside the input
_ROW_COST = 32  # elements' worth of time to start and end a row
_NEVER_PARALLEL = 256  # elements
_BRIEF = 4096  # elements; up to here, giving up the GIL can cost as much as the kernel
_SAMPLE = 16384  # elements to time: past the L1 cache, like the sizes where threads begin to pay


class Cpu:
    has_approximate_instructions = False
    streaming_bytes = float(last_cache_bytes())
    parallel = "tuned"  # or "always" or "never", to show benchmarks what tuning gains

    def __init__(self, limit: Callable[[], int] | None, pool: int) -> None:
        """The arguments are those of `driver.Threaded`."""
        self._limit, self._pool = limit, pool

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling:
        if kernel.is_flat:
            return Tiling(FLAT_TILE)
        task = max(_TASK, ceil_div(grid.size, _ENOUGH_TASKS * FLAT_TILE) * FLAT_TILE)
        if kernel.sums is Sums.COLUMNS:
            rows = ceil_div(task, min(grid.columns, MAX_COLUMN_TILE))
            return Tiling(MAX_COLUMN_TILE, max(rows, _LEAST_ROWS))
        return Tiling(task, ceil_div(task, grid.columns))

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        seconds = 0.0
        if self.parallel != "never" and size > _NEVER_PARALLEL and words[Field.TASKS] > 1:
            seconds = cost(kernel) * (size + _ROW_COST * size // words[Field.COLUMNS])
        always = self.parallel == "always"
        if size <= _BRIEF and seconds <= 2 * tuning.LEAST_OVERHEAD and not always:
            return driver.brief.bind(address(kernel))
        return threads.launcher(address(kernel), seconds, self._limit, self._pool, always=always)


def cost(kernel: Kernel) -> float:
    """Seconds per element on one thread."""

    def measure() -> tuple[float]:
        whole, bare = (_seconds_for_a_row(kernel, columns) for columns in (_SAMPLE, FLAT_TILE))
        return (max(whole - bare, whole / 2) / _SAMPLE,)

    return tuning.remembered(("cost", kernel.key), measure)[0]


def _seconds_for_a_row(kernel: Kernel, columns: int) -> float:
    strides = (0 if o.access is Access.CONSTANT else o.itemsize for o in kernel.operands)
    tiling = Tiling(FLAT_TILE if kernel.is_flat else MAX_COLUMN_TILE)
    words = job.pack(kernel, Grid(Axis(columns, tuple(strides))), tiling)
    # These bytes are an ordinary number in every dtype.
    arrays = [np.full(columns * operand.itemsize, 0x3F, np.uint8) for operand in kernel.operands]
    one, pairs = DOUBLE.pattern(1), zip(kernel.operands, arrays, strict=True)
    filled = [one if operand.dtype == NUMBER else array.ctypes.data for operand, array in pairs]
    filled += [one] * kernel.program.parameters
    words[Field.ADDRESSES : Field.ADDRESSES + len(filled)] = filled
    launch = driver.serial.bind(address(kernel))
    return tuning.seconds(partial(launch, job.to_bytes(words), words[Field.TASKS]))
