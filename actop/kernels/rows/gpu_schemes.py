"""How a GPU's threads share the rows of a program with reductions.

The numbers come from scans of softmax and the norms on Hopper GPUs, over rows of 10 to 131,072.
"""

import math
from dataclasses import replace

from actop.codegen.storage import FLOATS, POSITION
from actop.functor.precision import SINGLE
from actop.kernels.toolkit.gpu_thread import LOAD_BYTES
from actop.kernels.toolkit.gpu_units import lanes_of
from actop.launch import job
from actop.launch.job import Grid, Tiling, ceil_div
from actop.launch.kernel import REGISTERS, WARP, Access, Kernel, RowScheme, Sums
from actop.launch.plan import Rows

# Columns in one thread's registers:
_MOST_HELD = 32
_FEW = 16  # without vectors, beside sums, or at a time of a longer row
_MOST_WITH_WEIGHTS = 12  # if the weights are to be loaded with the row
# Threads in a team:
_LEAST_TEAM = 8  # for their stores to fill whole sectors
_LARGEST_TEAM, _STREAMING_TEAM, _LARGEST_ACROSS = 1024, 512, 32
_MOST_ACROSS = 2048  # columns, unless the rows are enough
_ENOUGH_ROWS = 64  # blocks, to fill the GPU; fewer long rows go a pass at a time
_LONG = 2**14  # columns, from which a row may be better streamed than held
_SMALL_TEAM, _ROWS_FOR_SMALL_TEAMS = 256, 512
_CACHED_ROW = 2**17  # bytes; with two such on each multiprocessor, they fill the L2 cache
_SPARE, _LEAST_REGISTERS, _MOST_REGISTERS = 32, 64, 255  # of a thread: beside its values; in all
_MANY_REGISTERS = 128  # of a thread; with more, too few warps are resident to hide its latencies
# A team that also sums a weight's gradient takes several rows, and has a row of scratch.
_LEAST_STEPS, _MOST_STEPS = 8, 64
_SUMMING_THREADS = 2**16  # as many as run at once


def row_kernel(rows: Rows) -> tuple[Kernel, list[int]] | None:
    rows = _with_narrow_sums(rows)
    length, grid = rows.along.extent, Grid(rows.along, [], rows.outer)
    kernel = rows.kernel(grid, Sums.ROWS, RowScheme(rows.per_row))
    scheme: RowScheme | None
    if rows.is_seldom_read:
        team = WARP if rows.rows >= _ENOUGH_ROWS else _STREAMING_TEAM
        scheme = RowScheme(rows.per_row, team=team)
    elif (scheme := _across(rows) if rows.runs_across else _along(rows, kernel)) is None:
        return None
    columns, steps = scheme.fragments * scheme.lanes, 1
    registers = _registers(rows, kernel, columns)
    if rows.has_sums:
        if not scheme.is_held or registers > min(REGISTERS // scheme.block, _MOST_REGISTERS):
            return None
        steps = ceil_div(rows.rows * scheme.team, _SUMMING_THREADS)
        most = _MOST_STEPS if _own_inputs(rows, kernel) else steps  # or scratch would outgrow them
        steps = min(max(min(steps, most), _LEAST_STEPS), rows.rows)
    elif columns > _MOST_WITH_WEIGHTS:
        scheme = scheme._replace(deferred=rows.shared)
    blocks = max(1, REGISTERS // (registers * scheme.block))
    kernel = replace(kernel, scheme=scheme._replace(blocks=blocks))
    tiling = Tiling(length, steps, scheme.team.bit_length() - 1)
    return kernel, job.pack(kernel, grid, tiling, length * rows.precision.bits // 8)


def _with_narrow_sums(rows: Rows) -> Rows:
    """Gives a team's partial sums the type of the computation, since they have few terms."""
    size = rows.precision.bits // 8
    operands = [o._replace(dtype=rows.precision.name) if o.summed else o for o in rows.operands]
    strides = [size if o.summed else s for o, s in zip(operands, rows.along.strides, strict=True)]
    return rows._replace(operands=operands, along=rows.along._replace(strides=tuple(strides)))


def _across(rows: Rows) -> RowScheme | None:
    """Gives neighbouring rows to neighbouring threads, with a team for each row that is long."""
    length = rows.along.extent
    team = min(_enough(length, _FEW), _LARGEST_ACROSS)
    if rows.has_sums or (length > _MOST_ACROSS and rows.rows < _ENOUGH_ROWS * WARP):
        return None
    count = ceil_div(length, team)
    return RowScheme(rows.per_row, True, (), team, min(count, _FEW), 1, is_held=count <= _FEW)


def _along(rows: Rows, kernel: Kernel) -> RowScheme | None:
    """Chooses the smallest team whose registers hold a row, since it shuffles least."""
    length, lanes = rows.along.extent, _lanes(rows, kernel)
    if length > _LONG and rows.rows >= _ENOUGH_ROWS:
        if lanes < lanes_of(kernel) and _is_skewable(rows, kernel):
            return _streamed(rows, kernel, lanes_of(kernel))._replace(is_skewed=True)
        if length > _MOST_HELD * _LARGEST_TEAM or _suits_small_teams(rows):
            return _streamed(rows, kernel, lanes)
    if length > _MOST_HELD * _LARGEST_TEAM:
        return None
    holds_few = lanes == 1 or rows.has_sums or _is_crowded(rows, kernel)
    team = _enough(length, _FEW if holds_few else _MOST_HELD)
    if written := [rows.operands[i].itemsize for i in kernel.outputs if i not in rows.per_row]:
        loads = max(length * min(written) // LOAD_BYTES, 1)
        team = max(team, min(1 << loads.bit_length() - 1, _LEAST_TEAM))
    team = min(team, _LARGEST_TEAM)
    return RowScheme(rows.per_row, False, (), team, ceil_div(length, team * lanes), lanes, True)


def _is_crowded(rows: Rows, kernel: Kernel) -> bool:
    """Whether a thread's values would leave few warps resident, and a larger team would fit."""
    fits = _enough(rows.along.extent, _FEW) * _registers(rows, kernel, _FEW) <= REGISTERS
    return fits and _registers(rows, kernel, _MOST_HELD) > _MANY_REGISTERS


def _is_skewable(rows: Rows, kernel: Kernel) -> bool:
    """Whether each row starts as far from a whole load in all its operands, as in dense arrays."""
    moving = [i for i, each in enumerate(kernel.operands) if each.access is not Access.CONSTANT]
    floats = [i for i in moving if kernel.operands[i].dtype in FLOATS]
    sizes = {i: kernel.operands[i].itemsize for i in floats}
    steps = {tuple(axis.strides[i] / sizes[i] for axis in rows.outer) for i in floats}
    is_dense = all(kernel.operands[i].access is Access.CONTIGUOUS for i in floats)
    is_whole = all(step.is_integer() for each in steps for step in each)
    return (
        is_dense
        and is_whole
        and len(steps) == 1
        and not {*floats}.isdisjoint(kernel.varying_inputs())
    )


def _streamed(rows: Rows, kernel: Kernel, lanes: int) -> RowScheme:
    """Chooses a scheme in which each pass reads the row again.

    That is quick only if the rows under way fit the L2 cache. So for a large row one team loads
    twice as much at a time, and has a multiprocessor to itself.
    """
    team, columns = _STREAMING_TEAM, _FEW
    sizes = [kernel.operands[index].itemsize for index in _own_inputs(rows, kernel)]
    if rows.along.extent * sum(sizes) > _CACHED_ROW and rows.precision is SINGLE and lanes > 1:
        if len(sizes) == 1:
            team = _LARGEST_TEAM
        elif len(sizes) == 2:  # which would spill the registers of so many threads
            columns = _MOST_HELD
    if _suits_small_teams(rows) and lanes > 1:
        team, columns = _SMALL_TEAM, _MOST_HELD
    return RowScheme(rows.per_row, False, (), team, max(1, columns // lanes), lanes)


def _suits_small_teams(rows: Rows) -> bool:
    """Whether rows are many and have a gather, whose work several resident teams hide best."""
    has_gather = any(operand.dtype == POSITION for operand in rows.operands)
    return has_gather and rows.rows >= _ROWS_FOR_SMALL_TEAMS and rows.precision is SINGLE


def _own_inputs(rows: Rows, kernel: Kernel) -> list[int]:
    """Lists the inputs that differ from row to row, unlike weights."""
    return [index for index in kernel.varying_inputs() if index not in rows.shared]


def _enough(length: int, share: int) -> int:
    """Gives the least power of two of threads that leaves each at most `share` columns."""
    return 1 << (ceil_div(length, share) - 1).bit_length()


def _lanes(rows: Rows, kernel: Kernel) -> int:
    """Gives the most columns in a load, such that every row is whole loads, aligned alike."""
    steps = [
        axis.strides[i] // operand.itemsize if axis.strides[i] % operand.itemsize == 0 else 1
        for i, operand in enumerate(kernel.operands)
        for axis in rows.outer
        if operand.access is Access.CONTIGUOUS and axis.extent > 1
    ]
    return math.gcd(lanes_of(kernel), rows.along.extent, *steps)


def _registers(rows: Rows, kernel: Kernel, columns: int) -> int:
    """Estimates a thread's registers. The assembler would take twice as many if not told."""
    carried = kernel.courses()[0].stages.most_carried()
    values = max(len(_own_inputs(rows, kernel)), carried) + len(kernel.summed)
    words = kernel.precision.bits // 32
    return max((values * columns + _SPARE) * words, _LEAST_REGISTERS)
