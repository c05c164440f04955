"""How the CPU cuts work into tasks, and which way it launches them."""

import math

from actop.launch.backend import Run
from actop.launch.cpu import driver, tuning
from actop.launch.cpu.loops import FLAT_TILE, address
from actop.launch.cpu.processor import last_cache_bytes
from actop.launch.cpu.sums import MAX_COLUMN_TILE
from actop.launch.cpu.threads import threaded
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Kernel, Sums
from actop.launch.native.record import record

_TASK = 4096  # elements: enough to hide what a task costs to set up
_ENOUGH_TASKS = 512  # to balance any number of threads; more would only add pieces to sum
_LEAST_ROWS = 32  # under one piece of a column sum, to keep the pieces small beside the input
_ROW_COST = 32  # elements' worth of time to start and end a row
_NEVER_PARALLEL = 256  # elements
_CHUNK = 100e-6  # seconds of work that a thread takes at a time
_MOST_CHUNKS = 64  # more would put several threads on each fresh huge page


class Cpu:
    has_approximate_instructions = False

    def __init__(self) -> None:
        self.streaming_bytes = float(last_cache_bytes())
        self.parallel = "tuned"  # or "always" or "never", to show benchmarks what tuning gains

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling:
        if kernel.is_flat:
            return Tiling(FLAT_TILE)
        task = max(_TASK, ceil_div(grid.size, _ENOUGH_TASKS * FLAT_TILE) * FLAT_TILE)
        if kernel.sums is Sums.COLUMNS:
            rows = ceil_div(task, min(grid.columns, MAX_COLUMN_TILE))
            return Tiling(MAX_COLUMN_TILE, max(rows, _LEAST_ROWS))
        return Tiling(task, ceil_div(task, grid.columns))

    def bind(self, kernel: Kernel, words: list[int], size: int) -> Run:
        work = 0.0
        if self.parallel != "never" and size > _NEVER_PARALLEL and words[Field.TASKS] > 1:
            work = tuning.cost(kernel) * (size + _ROW_COST * size // words[Field.COLUMNS])
        chunks = min(int(work / _CHUNK), _MOST_CHUNKS)
        launch = record([address(kernel), chunks], words)
        if self.parallel == "always":
            return threaded(kernel, launch, math.inf)
        if work > 2 * tuning.LEAST_OVERHEAD:
            return threaded(kernel, launch, work)
        return driver.serial.bind(launch)


cpu = Cpu()
