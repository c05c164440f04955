"""The CUDA back end: how it cuts a grid into tasks, and launches a kernel on a stream."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from actop.kernels.elementwise.gpu_loops import Thread, blocks_for, is_one_unit_per_thread
from actop.kernels.rows.gpu_passes import RowThread
from actop.kernels.rows.gpu_schemes import row_kernel
from actop.kernels.toolkit.gpu_thread import WARP_SHIFT
from actop.kernels.toolkit.gpu_units import lanes_of
from actop.launch.cuda.compiler import Source
from actop.launch.cuda.devices import gpu, loaded
from actop.launch.cuda.memory import Memory, scratch
from actop.launch.job import Field, Grid, Tiling, ceil_div
from actop.launch.kernel import Kernel, Sums
from actop.launch.plan import Launch

_ENOUGH_THREADS = 2**18  # to fill the largest GPU
_MOST_STEPS = 4  # units per thread, to spread the work of finding a row and its constants
_FINISHING_STEPS = 16
_LEAST_ROWS = 16  # in a task that sums columns, to keep the partial sums small beside the input
_MOST_ROWS = 32  # longer tasks leave the GPU half empty while the last ones finish


def tiling(kernel: Kernel, grid: Grid) -> Tiling:
    lanes = lanes_of(kernel)
    shift = min(WARP_SHIFT, (ceil_div(grid.columns, lanes) - 1).bit_length())
    if kernel.is_flat:
        shift = WARP_SHIFT
    sweep = lanes << shift  # the columns that a team covers in one step
    plenty = grid.size // (lanes * _ENOUGH_THREADS)
    if kernel.sums is Sums.COLUMNS:
        # Where every input is broadcast, short tasks would leave more partial sums than data.
        strides = zip(grid.inner.strides, *(axis.strides for axis in grid.summed), strict=True)
        has_data = any(all(own) for own in list(strides)[: kernel.program.inputs])
        rows = max(min(2 * plenty, _MOST_ROWS) if has_data else plenty, _LEAST_ROWS)
        return Tiling(sweep, grid.rows if grid.rows <= 2 * rows else rows, shift)
    if kernel.sums is Sums.ROWS:
        # A short sum is better finished in one launch than spread over more threads.
        is_short = grid.rows * ceil_div(grid.columns, sweep) <= _FINISHING_STEPS
        steps = _FINISHING_STEPS if is_short else min(max(plenty, 4), _FINISHING_STEPS)
        return Tiling(sweep * steps, max(1, steps // ceil_div(grid.columns, sweep)), shift)
    steps = 1 if is_one_unit_per_thread(kernel) else min(max(plenty, 1), _MOST_STEPS)
    return Tiling(sweep * steps, 1, shift)


def source_of(kernel: Kernel) -> Source:
    if scheme := kernel.scheme:
        return RowThread.source(kernel, scheme, scheme.block, scheme.blocks)
    return Thread.source(kernel, None, blocks=blocks_for(kernel))


class Cuda:
    has_approximate_instructions = True
    streaming_bytes = math.inf
    most_partials: float = 2 * _LEAST_ROWS  # what `tiling` adds up in one launch
    tiling, row_kernel = staticmethod(tiling), staticmethod(row_kernel)

    def __init__(self, ordinal: int, stream: Callable[[], int]) -> None:
        """Each launch calls `stream` for the current stream."""
        self._ordinal, self._gpu, self.stream = ordinal, gpu(ordinal), stream

    def launcher(self, kernel: Kernel, words: list[int], size: int) -> Launch:
        return self.launch_of(source_of(kernel), 1 << words[Field.TEAM_SHIFT])

    def launch_of(self, source: Source, threads_per_task: int) -> Launch:
        handle = loaded(self._ordinal, source)
        return self._gpu.launcher(handle, self.stream, source.block, threads_per_task)

    def allocate(self, size: int) -> Memory:
        return Memory(self._gpu, size)

    def scratch(self, size: int) -> AbstractContextManager[int]:
        return scratch(self._gpu, size, self.stream())

    def is_capturing(self, stream: int) -> bool:
        return self._gpu.is_capturing(stream)
