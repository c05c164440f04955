"""The builtins that run a kernel without the GIL: on the calling thread, or on numba's pool."""

import ctypes
from ctypes import c_int64
from enum import IntEnum

from llvmlite import ir

from actop.codegen.builder import I64, VOID, WORD, Code, Int
from actop.launch.cpu import feedback
from actop.launch.cpu.feedback import Contest
from actop.launch.job import Field
from actop.launch.native.python import Builtin, Fields, Python, share
from actop.launch.native.record import FilledJob

_RECHECK = 50_000_000  # nanoseconds between looks at the CPU affinity


class Gate(ctypes.Structure):
    """The thread pool, and who may use how much of it. The GIL guards this."""

    _fields_ = (
        *((name, c_int64) for name in ("parallel_for", "get_num_threads", "set_num_threads")),
        ("keeps_team", c_int64),  # wake every thread, even for fewer shares
        ("permit", ctypes.py_object),  # asked before each parallel launch, unless null
        ("refresh", ctypes.py_object),  # brings `limit` up to date
        *((name, c_int64) for name in ("limit", "recheck_at", "in_use")),
    )


gate = Gate(limit=1)
share("actop_gate", gate)


def _gate(code: Code) -> Fields:
    return Fields(code, Gate, code.symbol("actop_gate"))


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


def _serial(py: Python, record: Int, arguments: Int) -> None:
    """(parameters, operands, queue) -> None"""
    _run_alone(py, FilledJob(py, record, py.code.word(arguments, 0), py.code.word(arguments, 1)))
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


def _run_shared(py: Python, job: FilledJob, threads: Int, shares: Int) -> Int:
    """Runs the job on the pool, and gives the nanoseconds gained over one thread."""
    code, gate = py.code, _gate(py.code)
    worker = code.integer(_define_worker(code.builder.module))
    with py.without_gil():
        allowed = code.call_int(gate["get_num_threads"])
        shares = shares.min(allowed).min(job[Field.TASKS])
        team = code.choose(gate["keeps_team"] != 0, threads.min(allowed), shares)
        shared = code.words(code.word(job.handle, 0), job.address, shares, 2**62)
        loop = worker, code.words(1), code.words(shares), code.words(1), shared
        start = _nanoseconds(code)
        code.call(gate["parallel_for"], VOID, *loop, 0, 1, code.c_int(team))
        elapsed = _nanoseconds(code) - start
        # The launch overwrote what numba.get_num_threads() reports.
        code.call(gate["set_num_threads"], VOID, code.c_int(allowed))
    return code.word(shared, _Shared.QUICKEST) * shares - elapsed


def _threaded(py: Python, bound: Int, arguments: Int) -> None:
    """(parameters, operands, queue) -> None

    Bind it to (record, a function from threads to shares, the address of a Contest). With zero for
    that address the launch heeds no feedback, which is how one is measured.
    """
    code, gate = py.code, _gate(py.code)
    job = FilledJob(py, py.item(bound, 0), code.word(arguments, 0), code.word(arguments, 1))
    contest = py.as_int(py.item(bound, 2))
    with code.when(contest != 0), code.when(Fields(code, Contest, contest)["is_hopeless"] != 0):
        _run_alone(py, job)
        py.give_none()
    start = _nanoseconds(code)
    with code.when(start > gate["recheck_at"], likely=False):
        gate["recheck_at"] = start + _RECHECK
        py.call_for_int(gate["refresh"])
    threads = py.call_for_int(code.word(arguments, 2)).min(gate["limit"])
    count = py.new_int(threads)
    shares = code.variable(py.call_for_int(py.item(bound, 1), count))
    py.release(count)
    with code.when((shares.value > 1) & (gate["permit"] != 0)):
        shares.value *= py.call_for_int(gate["permit"])

    is_resting = (contest != 0) & feedback.is_resting(code, start)
    with code.when(is_resting | (gate["in_use"] != 0) | (shares.value <= 1)):
        _run_alone(py, job)
        py.give_none()
    with code.when(contest != 0), code.when(Fields(code, Contest, contest)["is_parallel"] == 0):
        _run_alone(py, job)
        feedback.note_time(code, contest, _nanoseconds(code) - start)
        py.give_none()
    gate["in_use"] = 1
    gain = _run_shared(py, job, threads, shares.value)
    gate["in_use"] = 0
    with code.when(contest != 0):
        end = _nanoseconds(code)
        feedback.note_time(code, contest, end - start)
        feedback.note_gain(code, end, gain)
    py.give_none()


serial = Builtin("serial", _serial)
threaded = Builtin("threaded", _threaded)
