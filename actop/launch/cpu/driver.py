"""The builtins that run a kernel without the GIL: on the calling thread, or on numba's pool."""

import ctypes
from ctypes import c_int64
from enum import IntEnum

from llvmlite import ir

from actop.codegen.builder import I64, VOID, WORD, Code, Int, IntLike
from actop.launch.job import Field
from actop.launch.native.python import Builtin, Python, share
from actop.launch.native.record import FilledJob

_RECHECK = 50_000_000  # nanoseconds between looks at the CPU affinity
_ALLOWANCE = 500_000  # nanoseconds that waking the workers may lose
_MOST_CREDIT = 10_000_000
_REST = 8  # nanoseconds of serial running for each one lost


class Gate(ctypes.Structure):
    """What decides whether a launch may go parallel just now. The GIL guards it.

    On a busy machine a launch waits milliseconds for a worker that is not running. `credit` is the
    time that parallel launches have gained lately. Once losses use it up, launches stay serial for
    long enough to make the loss small.
    """

    _fields_ = (
        *((name, c_int64) for name in ("parallel_for", "get_num_threads", "set_num_threads")),
        ("keeps_team", c_int64),  # wake every thread, even for fewer shares
        ("permit", ctypes.py_object),  # asked before each parallel launch, unless null
        *((name, c_int64) for name in ("limit", "recheck_at", "credit", "resting_until", "in_use")),
    )


gate = Gate(limit=1, credit=_ALLOWANCE)
share("actop_gate", gate)


def _get(code: Code, field: str) -> Int:
    return code.read(code.symbol("actop_gate"), getattr(Gate, field).offset)


def _set(code: Code, field: str, value: IntLike) -> None:
    code.set_word(code.symbol("actop_gate"), getattr(Gate, field).offset // WORD, value)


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


def _run_alone(py: Python, job: FilledJob) -> None:
    with py.without_gil():
        py.code.call(py.code.word(job.handle, 0), VOID, job.address, 0, job[Field.TASKS])
    py.give_none()


def _serial(py: Python, record: Int, arguments: Int) -> None:
    """(parameters, operands, queue) -> None"""
    _run_alone(py, FilledJob(py, record, py.code.word(arguments, 0), py.code.word(arguments, 1)))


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


def _run_shared(py: Python, job: FilledJob, threads: Int, shares: Int) -> Int:
    """Runs the job on the pool, and gives the nanoseconds gained over one thread."""
    code = py.code
    worker = code.integer(_define_worker(code.builder.module))
    with py.without_gil():
        allowed = code.call_int(_get(code, "get_num_threads"))
        shares = shares.min(allowed).min(job[Field.TASKS])
        team = code.choose(_get(code, "keeps_team") != 0, threads.min(allowed), shares)
        shared = code.words(code.word(job.handle, 0), job.address, shares, 2**62)
        loop = worker, code.words(1), code.words(shares), code.words(1), shared
        start = _nanoseconds(code)
        code.call(_get(code, "parallel_for"), VOID, *loop, 0, 1, code.c_int(team))
        elapsed = _nanoseconds(code) - start
        # The launch overwrote what numba.get_num_threads() reports.
        code.call(_get(code, "set_num_threads"), VOID, code.c_int(allowed))
    return code.word(shared, _Shared.QUICKEST) * shares - elapsed


def _threaded(py: Python, bound: Int, arguments: Int) -> None:
    """(parameters, operands, queue) -> None

    Bind it to (record, a function from threads to shares, a function that refreshes the gate's
    limit, whether to heed the gate's credit).
    """
    code, now = py.code, _nanoseconds(py.code)
    with code.when(now > _get(code, "recheck_at"), likely=False):
        _set(code, "recheck_at", now + _RECHECK)
        py.call_for_int(py.item(bound, 2))
    threads = py.call_for_int(code.word(arguments, 2)).min(_get(code, "limit"))
    count = py.new_int(threads)
    shares = code.variable(py.call_for_int(py.item(bound, 1), count))
    py.release(count)
    with code.when((shares.value > 1) & (_get(code, "permit") != 0)):
        shares.value *= py.call_for_int(_get(code, "permit"))

    job = FilledJob(py, py.item(bound, 0), code.word(arguments, 0), code.word(arguments, 1))
    heeds_credit = py.item(bound, 3) == py["True"]
    is_closed = heeds_credit & (now < _get(code, "resting_until")) | (_get(code, "in_use") != 0)
    with code.when(is_closed | (shares.value <= 1)):
        _run_alone(py, job)
    _set(code, "in_use", 1)
    gain = _run_shared(py, job, threads, shares.value)
    _set(code, "in_use", 0)
    credit = (_get(code, "credit") + code.choose(heeds_credit, gain, 0)).min(_MOST_CREDIT)
    _set(code, "credit", code.choose(credit < 0, _ALLOWANCE, credit))
    with code.when(credit < 0, likely=False):
        _set(code, "resting_until", _nanoseconds(code) - credit * _REST)
    py.give_none()


serial = Builtin("serial", _serial)
threaded = Builtin("threaded", _threaded)
