"""Runs a job on numba's pool.

Each thread has a share of the tasks, the same at every call, so its data stays in its cache. A long
share is taken in chunks, and a thread that has finished its own takes chunks of the others, so one
slow core does not hold up the rest.
"""

import ctypes
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I64, VOID, WORD, Code, Int
from actop.launch.job import Field
from actop.launch.native.python import Fields
from actop.launch.native.record import FilledJob

_LINE = 16  # words between two shares' counters, to keep them in separate cache lines


class Handle(IntEnum):
    """The CPU's words in a record."""

    KERNEL = 0
    CHUNKS = 1  # in the whole job


class _Shared(NamedTuple):
    """The words that every thread of a launch is given."""

    kernel: Int
    job: Int
    shares: Int
    chunks: Int  # in a share
    counters: Int  # the address of each share's next chunk
    alone: Int  # the address of the job's nanoseconds at the quickest thread's pace


def nanoseconds(code: Code) -> Int:
    if not hasattr(ctypes.pythonapi, "PyTime_PerfCounterRaw"):  # before Python 3.13
        return code.call_word("_PyTime_GetPerfCounter")
    reading = code.stack(1)
    code.call_int("PyTime_PerfCounterRaw", reading)
    return code.word(reading, 0)


def _atomic(code: Code, operation: str, address: Int, index: Int | int, value: Int | int) -> Int:
    place = code.pointer(address, I64, index * WORD)
    return code.integer(
        code.builder.atomic_rmw(operation, place, code.integer(value).ir, "monotonic")
    )


def _define_worker(module: ir.Module) -> ir.Function:
    """A loop in the form of a ufunc's, whose one "pointer" counts shares from 1."""
    code = Code.define(module, f"{module.name}_worker", VOID, arguments=4)
    pointers, counts, _, address = code.arguments
    shared = _Shared(*(code.word(address, index) for index in range(len(_Shared._fields))))
    kernel, job, shares, chunks, counters, alone = shared
    first, tasks = code.word(pointers, 0) - 1, code.word(job, Field.TASKS)
    start, done, chunk = nanoseconds(code), code.variable(0), code.variable(0)

    def claim(share: Int) -> Int:
        chunk.value = _atomic(code, "add", counters, share * _LINE, 1)
        return chunk.value < chunks

    with code.range(first, first + code.choose(chunks > 1, shares, code.word(counts, 0))) as turn:
        share = code.choose(turn < shares, turn, turn - shares)
        with code.loop_while(lambda: claim(share)):
            place = share * chunks + chunk.value
            begin, end = (tasks * edge // (shares * chunks) for edge in (place, place + 1))
            code.call(kernel, VOID, job, begin, end)
            done.value += end - begin
    with code.when(done.value > 0):
        pace = (nanoseconds(code) - start) * (tasks * 16 // done.value) // 16
        _atomic(code, "min", alone, 0, pace)
    code.builder.ret_void()
    return code.builder.function


def run_shared(code: Code, gate: Fields, job: FilledJob, threads: Int, shares: Int) -> Int:
    """Gives the nanoseconds gained over one thread. Call it without the GIL."""
    allowed, tasks = code.call_int(gate["get_num_threads"]), job[Field.TASKS]
    shares = shares.min(allowed).min(tasks)
    team = code.choose(gate["keeps_team"] != 0, threads.min(allowed), shares)
    chunks = (code.word(job.handle, Handle.CHUNKS).min(tasks) // shares).max(1)
    counters = code.integer(code.builder.alloca(I64, (shares * _LINE).ir))
    with code.range(0, shares) as share:
        code.set_word(counters, share * _LINE, 0)
    kernel, alone = code.word(job.handle, Handle.KERNEL), code.words(2**62)
    shared = code.words(*_Shared(kernel, job.address, shares, chunks, counters, alone))
    worker = code.integer(_define_worker(code.builder.module))
    loop = worker, code.words(1), code.words(shares), code.words(1), shared
    start = nanoseconds(code)
    code.call(gate["parallel_for"], VOID, *loop, 0, 1, code.c_int(team))
    elapsed = nanoseconds(code) - start
    # The launch overwrote what numba.get_num_threads() reports.
    code.call(gate["set_num_threads"], VOID, code.c_int(allowed))
    return code.word(alone, 0) - elapsed
