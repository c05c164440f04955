"""How a GPU cuts work into tasks, and its loaded kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from actop.launch import jit, job
from actop.launch.cuda import compiler, driver
from actop.launch.cuda.loops import is_one_unit_per_thread
from actop.launch.cuda.units import LOAD_BYTES, WARP_SHIFT, lanes_of
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import BLOCK, Access, Kernel, RowScheme, Sums
from actop.launch.plan import Launch, Rows

_ENOUGH_THREADS = 2**18  # to fill the largest GPU
_MOST_STEPS = 4  # units per thread, to spread the work of finding a row and its constants
_FINISHING_STEPS = 16
_LEAST_ROWS = 16  # under one piece of a column sum, to keep the pieces small beside the input
_MOST_ROWS = 32  # longer tasks leave the GPU half empty while the last ones finish

# For kernels with reductions.
_MOST_HELD = 32  # columns in one thread's registers
_LARGEST_TEAM = 1024
_BYTES_AHEAD = 2**22
_STREAMED = 16  # columns that a thread takes at a time, of a longer row
_MOST_ALONE = 64  # columns for a thread that has a row to itself, unless there are many rows
_ENOUGH_ROWS = 64  # to fill the GPU with a block for each; fewer go a pass at a time


def tiling(kernel: Kernel, grid: Grid) -> Tiling:
    lanes = lanes_of(kernel)
    shift = min(WARP_SHIFT, (ceil_div(grid.columns, lanes) - 1).bit_length())
    if kernel.is_flat:
        shift = WARP_SHIFT
    sweep = lanes << shift  # the columns that a team covers in one step
    plenty = grid.size // (lanes * _ENOUGH_THREADS)
    if kernel.sums is Sums.COLUMNS:
        rows = max(min(2 * plenty, _MOST_ROWS), _LEAST_ROWS)
        return Tiling(sweep, grid.rows if grid.rows <= 2 * rows else rows, shift)
    if kernel.sums is Sums.ROWS:
        # A short sum is better finished in one launch than spread over more threads.
        is_short = grid.rows * ceil_div(grid.columns, sweep) <= _FINISHING_STEPS
        steps = _FINISHING_STEPS if is_short else min(max(plenty, 4), _FINISHING_STEPS)
        return Tiling(sweep * steps, max(1, steps // ceil_div(grid.columns, sweep)), shift)
    steps = 1 if is_one_unit_per_thread(kernel) else min(max(plenty, 1), _MOST_STEPS)
    return Tiling(sweep * steps, 1, shift)


def row_kernel(rows: Rows) -> tuple[Kernel, list[int]] | None:
    if rows.has_sums:
        return None
    length, grid = rows.along.extent, Grid(rows.along, rows.outer)
    kernel = rows.kernel(grid, Sums.NONE, RowScheme(rows.per_row))
    if rows.runs_across:  # neighbouring threads take neighbouring rows
        if length > _MOST_ALONE and rows.rows < _ENOUGH_THREADS // 4:
            return None
        team, lanes, most = 1, 1, _MOST_HELD // 2
    else:
        if length > _MOST_HELD * _LARGEST_TEAM and rows.rows < _ENOUGH_ROWS:
            return None
        lanes, most = _lanes(rows, kernel), _MOST_HELD
        team = _team(length, lanes)
    pieces, ahead = ceil_div(length, team * lanes), 0
    if not (is_held := pieces * lanes <= most):
        pieces = max(1, _STREAMED // lanes)
    elif lanes > 1 and sum(rows.operands[i].itemsize for i in _own_inputs(rows, kernel)) > 2:
        # A lone input of halves loses by it: its kernel is short of registers, not of loads.
        ahead = ceil_div(_BYTES_AHEAD, team * pieces * LOAD_BYTES)
    scheme = RowScheme(rows.per_row, False, (), team, pieces, lanes, is_held, rows.shared, ahead)
    kernel = replace(kernel, scheme=scheme)
    return kernel, job.pack(kernel, grid, Tiling(length, 1, team.bit_length() - 1))


def _own_inputs(rows: Rows, kernel: Kernel) -> list[int]:
    return [index for index in kernel.varying_inputs() if index not in rows.shared]


def _lanes(rows: Rows, kernel: Kernel) -> int:
    """As many columns as fill a load, if every row is whole loads, all aligned alike."""
    dense = [i for i, each in enumerate(kernel.operands) if each.access is Access.CONTIGUOUS]
    steps = [axis.strides[i] for axis in rows.outer if axis.extent > 1 for i in dense]
    is_ragged = rows.along.extent % lanes_of(kernel) or any(step % LOAD_BYTES for step in steps)
    return 1 if is_ragged else lanes_of(kernel)


def _team(length: int, lanes: int) -> int:
    """A power of two. Fewer threads exchange less, until their share crowds their registers."""
    share = _MOST_HELD if lanes > 1 else _MOST_HELD // 2
    least = min(ceil_div(length, lanes), 4 if lanes > 1 else 2)  # to use most of each sector
    return min(1 << (max(ceil_div(length, share), least) - 1).bit_length(), _LARGEST_TEAM)


@functools.cache
def gpu(ordinal: int) -> driver.Gpu:
    """Raises RuntimeError, saying what is missing."""
    compiler.version()
    with jit.indivisible():
        return driver.Gpu(ordinal)


_loaded: dict[tuple[int, str], int] = {}  # handles, by GPU and kernel


class Cuda:
    has_approximate_instructions = True
    streaming_bytes = math.inf
    tiling, row_kernel = staticmethod(tiling), staticmethod(row_kernel)

    def __init__(self, ordinal: int, stream: Callable[[], int]) -> None:
        """`stream` is asked at each launch."""
        self._ordinal, self._gpu, self._stream = ordinal, gpu(ordinal), stream

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        key, gpu = (self._ordinal, kernel.key), self._gpu
        if key not in _loaded:
            with jit.indivisible():
                image = compiler.cubin(kernel, gpu.capability, gpu.driver_version)
                _loaded[key] = _loaded.get(key) or gpu.load(*image)
        block = kernel.scheme.block if kernel.scheme else BLOCK
        return gpu.launcher(_loaded[key], self._stream, block, 1 << words[Field.TEAM_SHIFT])
