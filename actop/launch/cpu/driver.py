"""The builtins that run a kernel without the GIL: on the calling thread, or on numba's pool."""

import ctypes
from enum import IntEnum

from llvmlite import ir

from actop.codegen.builder import I64, VOID, WORD, Code, Int
from actop.launch.job import Field
from actop.launch.native.python import Builtin, Python
from actop.launch.native.record import FilledJob


class PoolWord(IntEnum):
    """The functions of a threading layer, in the order that `parallel` reads them."""

    parallel_for = 0
    get_num_threads = 1
    set_num_threads = 2


class _Shared(IntEnum):
    KERNEL = 0
    JOB = 1
    SHARES = 2
    QUICKEST = 3  # nanoseconds that the quickest share took


def _nanoseconds(code: Code) -> Int:
    if not hasattr(ctypes.pythonapi, "PyTime_PerfCounterRaw"):  # before Python 3.13
        return code.call_word("_PyTime_GetPerfCounter")
    reading = code.stack(1)
    code.call_int("PyTime_PerfCounterRaw", reading)
    return code.word(reading, 0)


def _serial(py: Python, record: Int, arguments: Int) -> None:
    """(parameters, operands, queue) -> None"""
    code = py.code
    job = FilledJob(py, record, code.word(arguments, 0), code.word(arguments, 1))
    with py.without_gil():
        code.call(code.word(job.handle, 0), VOID, job.address, 0, job[Field.TASKS])
    py.give_none()


def _define_worker(module: ir.Module) -> ir.Function:
    """A loop in the form of a ufunc's, whose one "pointer" counts shares from 1."""
    code = Code.define(module, f"{module.name}_worker", VOID, arguments=4)
    pointers, counts, _, shared = code.arguments
    first = code.word(pointers, 0) - 1
    job, shares = code.word(shared, _Shared.JOB), code.word(shared, _Shared.SHARES)
    tasks = code.word(job, Field.TASKS)
    with code.range(first, first + code.word(counts, 0)) as share:
        start = _nanoseconds(code)
        span = tasks * share // shares, tasks * (share + 1) // shares
        code.call(code.word(shared, _Shared.KERNEL), VOID, job, *span)
        quickest = code.pointer(shared, I64, _Shared.QUICKEST * WORD)
        code.builder.atomic_rmw("min", quickest, (_nanoseconds(code) - start).ir, "monotonic")
    code.builder.ret_void()
    return code.builder.function


def _parallel(py: Python, record: Int, arguments: Int) -> None:
    """(parameters, operands, pool, team, shares) -> nanoseconds gained over one thread"""
    code = py.code
    job = FilledJob(py, record, code.word(arguments, 0), code.word(arguments, 1))
    pool, team, shares = (py.as_int(code.word(arguments, index)) for index in (2, 3, 4))
    worker = code.integer(_define_worker(code.builder.module))
    with py.without_gil():
        allowed = code.call_int(code.word(pool, PoolWord.get_num_threads))
        shares = shares.min(allowed).min(job[Field.TASKS])
        shared = code.words(code.word(job.handle, 0), job.address, shares, 2**62)
        start = _nanoseconds(code)
        loop = worker, code.words(1), code.words(shares), code.words(1), shared
        threads = code.c_int(code.choose(team == 0, shares, team.min(allowed)))
        code.call(code.word(pool, PoolWord.parallel_for), VOID, *loop, 0, 1, threads)
        elapsed = _nanoseconds(code) - start
        # The launch overwrote what numba.get_num_threads() reports.
        code.call(code.word(pool, PoolWord.set_num_threads), VOID, code.c_int(allowed))
    code.give(py.new_int(code.word(shared, _Shared.QUICKEST) * shares - elapsed))


serial = Builtin("serial", _serial)
parallel = Builtin("parallel", _parallel)
