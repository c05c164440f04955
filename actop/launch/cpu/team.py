"""Divides tasks among a pool's threads, in generated code.

Each thread has a share of the tasks, the same at every call, so its data stays in its cache. A long
share is taken in chunks, with work stealing, so that one slow core does not hold up the rest.
"""

import ctypes
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, VOID, Code, Int
from actop.launch.cpu.status import DONE, OUT_OF_MEMORY
from actop.launch.native.python import Fields, Python

_SHARE_BYTES = 128  # keeps the shares' counters apart by two cache lines, which prefetch together
_MOST_ON_STACK = 128 * _SHARE_BYTES
_WIDE_ENOUGH = 32  # threads; OpenBLAS stops at 64, however many cores there are


class ThreadingLayer(ctypes.Structure):
    """The C functions of numba's threading layer, and whether to wake its idle threads too."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("parallel_for", "get_num_threads", "set_num_threads", "keeps_team")
    )


class Pool(ctypes.Structure):
    """A pool other than numba's.

    `run(int count, function, first, int stride)` calls `function(first + i * stride)` on `count`
    threads. `width` is the address of an int that holds the most threads that it may be asked for.
    """

    _fields_ = (("run", ctypes.c_int64), ("width", ctypes.c_int64))


def is_wide_enough(pool: int, threads: int) -> bool:
    """Tells whether a Pool can serve a call with this limit. Each launch checks that again."""
    width = ctypes.c_int.from_address(Pool.from_address(pool).width).value
    return width >= min(threads, _WIDE_ENOUGH)


class Tasks(NamedTuple):
    function: Int
    words: Int
    tasks: Int


class _Launch(NamedTuple):
    """The words that all the threads of a launch read."""

    function: Int
    words: Int
    tasks: Int
    first_share: Int  # its address
    shares: Int
    chunks: Int  # in a share
    alone: Int  # the address of the nanoseconds that the quickest thread would need for everything
    status: Int  # the address of the launch's status, which any task's failure sets


class _Share(IntEnum):
    """The words of one thread's share."""

    NEXT_CHUNK = 0
    INDEX = 1
    LAUNCH = 2


def nanoseconds(code: Code) -> Int:
    """Reads the clock of `time.perf_counter_ns`, without the GIL."""
    if not hasattr(ctypes.pythonapi, "PyTime_PerfCounterRaw"):  # before Python 3.13
        return code.call_word("_PyTime_GetPerfCounter")
    reading = code.stack(1)
    code.call_int("PyTime_PerfCounterRaw", reading)
    return code.word(reading, 0)


def _define_worker(module: ir.Module) -> ir.Function:
    """Defines `void work(share)`, which runs on each thread."""
    code = Code.define(module, f"{module.name}_work", VOID, arguments=1)
    first, address = (code.word(code.arguments[0], word) for word in (_Share.INDEX, _Share.LAUNCH))
    launch = _Launch(*(code.word(address, index) for index in range(len(_Launch._fields))))
    shares, chunks, tasks = launch.shares, launch.chunks, launch.tasks
    start, done, chunk = nanoseconds(code), code.variable(0), code.variable(0)

    def claim(share: Int) -> Int:
        chunk.value = code.atomic("add", launch.first_share + share * _SHARE_BYTES, 1)
        return chunk.value < chunks

    with code.range(first, first + code.choose(chunks > 1, shares, 1)) as visit:
        share = code.choose(visit < shares, visit, visit - shares)
        with code.loop_while(lambda: claim(share)):
            place = share * chunks + chunk.value
            begin, end = (tasks * edge // (shares * chunks) for edge in (place, place + 1))
            status = code.call_word(launch.function, launch.words, begin, end)
            with code.when(status == OUT_OF_MEMORY, likely=False):
                code.atomic("xchg", launch.status, status)
            done.value += end - begin
    with code.when(done.value > 0):
        taken = nanoseconds(code) - start
        code.atomic("min", launch.alone, taken * (tasks * 16 // done.value) // 16)
    code.builder.ret_void()
    return code.builder.function


def _define_ufunc_loop(module: ir.Module, worker: ir.Function) -> ir.Function:
    """Defines the ufunc loop that numba runs on each thread, over part of the array of shares."""
    code = Code.define(module, f"{module.name}_loop", VOID, arguments=4)
    pointers, counts, _, _ = code.arguments
    with code.range(0, code.word(counts, 0)) as index:
        code.call(code.integer(worker), VOID, code.word(pointers, 0) + index * _SHARE_BYTES)
    code.builder.ret_void()
    return code.builder.function


class Team(NamedTuple):
    """How many threads a launch may use, and how it divides its tasks among them."""

    threads: Int
    shares: Int
    chunks: Int  # in all the shares
    first_share: Int  # the address of the array of shares

    @classmethod
    def allocate(cls, py: Python, threads: Int, shares: Int, chunks: Int) -> "Team":
        room = py.code.allocate(shares * _SHARE_BYTES, py.raise_no_memory, _MOST_ON_STACK)
        return cls(threads, shares, chunks, room)


def run_shared(code: Code, layer: Fields, pool: Int, work: Tasks, team: Team) -> tuple[Int, Int]:
    """Runs the tasks on a Pool, or on numba's if `pool` is zero.

    It gives their status, and the nanoseconds gained over one thread.
    """
    threads, shares, chunks, first_share = team
    allowed = code.call_int(layer["get_num_threads"])  # the user's limit, on whichever pool
    threads, width, other = threads.min(allowed), code.variable(0), Fields(code, Pool, pool)
    with code.when(pool != 0):
        width.value = code.read(other["width"], kind=I32)
    # OpenBLAS may have been limited since it was chosen, and then numba's pool has to serve.
    is_other = width.value >= threads.min(_WIDE_ENOUGH)
    shares = shares.min(work.tasks).min(code.choose(is_other, width.value.min(threads), threads))

    alone, status = code.words(2**62), code.words(DONE)
    chunks = (chunks.min(work.tasks) // shares).max(1)
    launch = code.words(*_Launch(*work, first_share, shares, chunks, alone, status))
    with code.range(0, shares) as index:
        for word, value in zip(_Share, (code.integer(0), index, launch), strict=True):
            code.set_word(first_share + index * _SHARE_BYTES, word, value)

    worker, start = _define_worker(code.builder.module), nanoseconds(code)
    with code.either(is_other) as (on_other, on_numbas):
        with on_other:
            count = code.c_int(shares)
            code.call_int(other["run"], count, code.integer(worker), first_share, I32(_SHARE_BYTES))
        with on_numbas:
            loop = code.integer(_define_ufunc_loop(code.builder.module, worker))
            array = code.words(first_share), code.words(shares), code.words(_SHARE_BYTES)
            woken = code.c_int(code.choose(layer["keeps_team"] != 0, threads, shares))
            code.call(layer["parallel_for"], VOID, loop, *array, 0, 0, 1, woken)
            # The launch overwrote what numba.get_num_threads() reports.
            code.call(layer["set_num_threads"], VOID, code.c_int(allowed))
    return code.word(status, 0), code.word(alone, 0) - (nanoseconds(code) - start)
