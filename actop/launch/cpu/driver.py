"""The builtins that run a kernel without the GIL: on the calling thread, or on numba's pool."""

import ctypes
from ctypes import c_int64

from actop.codegen.builder import VOID, Int
from actop.launch.cpu import feedback
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.team import Handle, nanoseconds, run_shared
from actop.launch.job import Field
from actop.launch.native.python import Builtin, Fields, Python, share
from actop.launch.native.record import FilledJob

_RECHECK = 50_000_000  # nanoseconds between looks at the CPU affinity


class Gate(ctypes.Structure):
    """The thread pool, and who may use how much of it."""

    _fields_ = (
        *((name, c_int64) for name in ("parallel_for", "get_num_threads", "set_num_threads")),
        ("keeps_team", c_int64),  # wake every thread, even for fewer shares
        ("permit", ctypes.py_object),  # asked before each parallel launch, unless null
        ("refresh", ctypes.py_object),  # brings `limit` up to date
        ("own_limit", ctypes.py_object),  # gives the calling thread's
        *((name, c_int64) for name in ("limit", "recheck_at", "in_use")),
    )


gate = Gate(limit=1)
share("actop_gate", gate)


def _run_alone(py: Python, job: FilledJob) -> None:
    kernel = py.code.word(job.handle, Handle.KERNEL)
    with py.without_gil():
        py.code.call(kernel, VOID, job.address, 0, job[Field.TASKS])


def _serial(py: Python, record: Int, arguments: Int) -> None:
    """A `Run`, once bound to a record."""
    _run_alone(py, FilledJob(py, record, arguments))
    py.give_none()


def _shares(py: Python, gate: Fields, shares_for: Int, threads: Int) -> Int:
    count = py.new_int(threads)
    shares = py.code.variable(py.call_for_int(shares_for, count))
    py.release(count)
    with py.code.when((shares.value > 1) & (gate["permit"] != 0)):
        shares.value *= py.call_for_int(gate["permit"])
    return shares.value


def _threaded(py: Python, bound: Int, arguments: Int) -> None:
    """A `Run`, once bound to (record, a function from threads to shares, a Contest's address)."""
    code, gate = py.code, Fields(py.code, Gate, py.code.symbol("actop_gate"))
    record, shares_for, address = (py.item(bound, index) for index in range(3))
    job = FilledJob(py, record, arguments)
    contest, start = Fields(code, Contest, py.as_int(address)), nanoseconds(code)
    with code.when(contest["is_parallel"] == 0):
        _run_alone(py, job)
        feedback.note_time(code, contest, nanoseconds(code) - start)
        py.give_none()

    with code.when(start > gate["recheck_at"], likely=False):
        gate["recheck_at"] = start + _RECHECK
        py.call_for_int(gate["refresh"])
    threads = py.call_for_int(job.queue).min(gate["limit"]).min(py.call_for_int(gate["own_limit"]))
    shares = _shares(py, gate, shares_for, threads)  # may make a new prediction
    wants_pool = (shares > 1) & (contest["is_parallel"] != 0)
    with code.when(~wants_pool | feedback.is_resting(code, contest, start)):
        _run_alone(py, job)
        py.give_none()
    # Atomic, because there may be no GIL, and the workqueue layer aborts if two threads enter it.
    with code.when(gate.exchange("in_use", 1) != 0):
        _run_alone(py, job)
        py.give_none()

    with py.without_gil():
        gain = run_shared(code, gate, job, threads, shares)
    gate.exchange("in_use", 0)
    end = nanoseconds(code)
    feedback.note_time(code, contest, end - start)
    feedback.note_gain(code, contest, end, gain)
    py.give_none()


serial = Builtin("serial", _serial)
threaded = Builtin("threaded", _threaded)
