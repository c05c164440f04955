"""Divides tasks among a pool's threads, in generated code.

Each thread has a share of the tasks, the same at every call, so its data stays in its cache. A long
share is taken in chunks, with work stealing, so that one slow core does not hold up the rest.
"""

import ctypes
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import VOID, Code, Int
from actop.launch.cpu import workers
from actop.launch.cpu.clock import NEVER, nanoseconds
from actop.launch.cpu.status import DONE, OUT_OF_MEMORY
from actop.launch.native.python import Fields, Python

NUMBAS_POOL, OWN_POOL = 0, 1
_SHARE_BYTES = 128  # keeps the shares' counters apart by two cache lines, which prefetch together
_MOST_ON_STACK = 128 * _SHARE_BYTES


class ThreadingLayer(ctypes.Structure):
    """The C functions of numba's threading layer, and whether to wake its idle threads too."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("parallel_for", "get_num_threads", "set_num_threads", "keeps_team")
    )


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
    """Runs the tasks on a pool, and gives their status and the nanoseconds that it saved."""
    threads, shares, chunks, first_share = team
    alone, status = code.words(NEVER), code.words(DONE)
    chunks = (chunks.min(work.tasks) // shares).max(1)
    launch = code.words(*_Launch(*work, first_share, shares, chunks, alone, status))
    with code.range(0, shares) as index:
        for word, value in zip(_Share, (code.integer(0), index, launch), strict=True):
            code.set_word(first_share + index * _SHARE_BYTES, word, value)

    worker, start = _define_worker(code.builder.module), nanoseconds(code)
    with code.either(pool == OWN_POOL) as (on_own, on_numbas):
        with on_own:
            workers.emit_run(code, shares, code.integer(worker), first_share, _SHARE_BYTES)
        with on_numbas:
            loop = code.integer(_define_ufunc_loop(code.builder.module, worker))
            array = code.words(first_share), code.words(shares), code.words(_SHARE_BYTES)
            woken = code.c_int(code.choose(layer["keeps_team"] != 0, threads, shares))
            # The launch overwrites what numba.get_num_threads() reports.
            allowed = code.call_int(layer["get_num_threads"])
            code.call(layer["parallel_for"], VOID, loop, *array, 0, 0, 1, woken)
            code.call(layer["set_num_threads"], VOID, code.c_int(allowed))
    return code.word(status, 0), code.word(alone, 0) - (nanoseconds(code) - start)
