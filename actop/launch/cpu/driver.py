"""Runs a C function `status f(words, first_task, last_task)`, alone or on a pool.

Each builtin is a `Launch`, once bound. They know nothing of what the function computes.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from actop.codegen.builder import I32, VOID, Int
from actop.launch.cpu import feedback, workers
from actop.launch.cpu.clock import nanoseconds
from actop.launch.cpu.feedback import Contest
from actop.launch.cpu.status import OUT_OF_MEMORY
from actop.launch.cpu.team import (
    NUMBAS_POOL,
    OWN_POOL,
    TORCHS_POOL,
    Tasks,
    Team,
    ThreadingLayer,
    run_shared,
)
from actop.launch.native.python import Builtin, Fields, Python, share

RECHECK = 50_000_000  # nanoseconds between readings of the limits, for the CPU affinity's sake


class Gate(ctypes.Structure):
    """What every parallel launch in the process consults."""

    _fields_ = (
        ("refresh", ctypes.py_object),  # brings `limit` up to date
        ("own_limit", ctypes.py_object),  # unless None, gives the calling thread's limit
        ("lock", ctypes.c_void_p),  # held by the launch that is using the pools
        ("choose_pool", ctypes.py_object),  # may change `chosen_pool`; sets `choose_at`
        *((name, ctypes.c_int64) for name in ("limit", "refresh_at", "choose_at")),
        ("layer", ctypes.c_int64),  # the address of numba's ThreadingLayer, once it has started
        ("find_layer", ctypes.py_object),  # sets that and gives it, or else zero
        ("shares_layer", ctypes.c_int64),  # whether launches may run on it
        ("torchs_for", ctypes.c_int64),  # the address of `torch_parallel_for`, if it may be used
        ("count_torchs", ctypes.py_object),  # then gives the threads that it runs on
        ("has_borrowed", ctypes.c_int64),  # whether any launch has run on either
        ("chosen_pool", ctypes.c_int64),
        ("launches", ctypes.c_int64),  # how many have gone to a pool
    )


def _after_fork() -> None:
    gate.lock, gate.refresh_at = workers.new_lock(), 0


gate = Gate(own_limit=None, limit=1, lock=workers.new_lock(), chosen_pool=OWN_POOL)
share("actop_gate", gate)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Threaded(NamedTuple):
    """The function and the settings that a `threaded` launch is bound to."""

    function: int
    chunks: int  # how many chunks the work may be cut into, for work stealing
    shares_for: Callable[[int], int]  # how many threads get work, under a limit
    contest: int  # the address of its Contest, which `shares_for` keeps alive
    limit: Callable[[], int] | None  # the array library's own limit on threads
    pool: int  # one of `team`'s, which the own pool replaces where need be, or CHOSEN_POOL


CHOSEN_POOL = -1


def _work(py: Python, function: Int, arguments: Int) -> Tasks:
    words, tasks = (py.code.word(arguments, index) for index in range(2))
    return Tasks(py.as_int(function), py.content(words), py.as_int(tasks))


def _raise_if_failed(py: Python, status: Int) -> None:
    with py.code.when(status == OUT_OF_MEMORY, likely=False):
        py.raise_no_memory()


def _run_alone(py: Python, work: Tasks) -> None:
    with py.without_gil():
        status = py.code.call_word(work.function, work.words, 0, work.tasks)
    _raise_if_failed(py, status)


def _brief(py: Python, function: Int, arguments: Int) -> None:
    work = _work(py, function, arguments)
    _raise_if_failed(py, py.code.call_word(work.function, work.words, 0, work.tasks))
    py.give_none()


def _serial(py: Python, function: Int, arguments: Int) -> None:
    _run_alone(py, _work(py, function, arguments))
    py.give_none()


def _limit(py: Python, function: Int) -> Int:
    limit = py.code.variable(sys.maxsize)
    with py.code.when(function != py["None"]):
        limit.value = py.call_for_int(function)
    return limit.value


def _borrowable(py: Python, gate: Fields, layer: Fields, pool: Int, most: Int) -> Int:
    """Gives the threads that a launch may have of another's pool, or zero."""
    code, threads = py.code, py.code.variable(0)
    with code.when((pool == NUMBAS_POOL) & (gate["shares_layer"] != 0)):
        threads.value = most.min(layer["size"])
    with code.when((pool == TORCHS_POOL) & (gate["torchs_for"] != 0)):
        # torch wakes all its threads, so they cannot serve under a lower limit than its own.
        count = py.call_for_int(gate["count_torchs"])
        threads.value = code.choose(count <= most, count, 0)
    return threads.value


def _threaded(py: Python, bound_to: Int, arguments: Int) -> None:
    code, own = py.code, py.fields(bound_to, Threaded)
    gate = Fields(code, Gate, code.symbol("actop_gate"))
    work = _work(py, own["function"], arguments)
    contest = Fields(code, Contest, py.as_int(own["contest"]))
    pool, start = code.variable(py.as_int(own["pool"])), code.variable(nanoseconds(code))

    with code.when(pool.value == CHOSEN_POOL):
        with code.when(start.value > gate["choose_at"], likely=False):
            py.call_for_int(gate["choose_pool"])
            start.value = nanoseconds(code)
        pool.value = gate["chosen_pool"]
        feedback.note_pool(code, contest, pool.value)
    with code.when(contest["is_parallel"] == 0):
        _run_alone(py, work)
        feedback.note_time(code, contest, nanoseconds(code) - start.value)
        py.give_none()

    with code.when(start.value > gate["refresh_at"], likely=False):
        gate["refresh_at"] = start.value + RECHECK
        py.call_for_int(gate["refresh"])
    of_library, of_thread = (_limit(py, each) for each in (own["limit"], gate["own_limit"]))
    allowed = code.variable(gate["limit"].min(of_library).min(of_thread))
    count = py.new_int(allowed.value)
    shares = py.call_for_int(own["shares_for"], count)  # which may change the contest
    py.release(count)
    with code.when(gate["layer"] == 0):
        py.call_for_int(gate["find_layer"])
    layer = Fields(code, ThreadingLayer, gate["layer"])
    with code.when(gate["layer"] != 0):
        of_numba = code.call_int(layer["get_num_threads"])
        with code.when(of_numba < layer["size"]):  # else it is only numba's count of the cores
            allowed.value = allowed.value.min(of_numba)
    threads, shares = allowed.value, shares.min(allowed.value).min(work.tasks)
    with code.when((shares < 2) | (contest["is_parallel"] == 0)):
        _run_alone(py, work)
        py.give_none()

    allowed.value = _borrowable(py, gate, layer, pool.value, threads)
    with code.when((allowed.value < 2) | feedback.is_resting(code, start.value)):
        pool.value, allowed.value = code.integer(OWN_POOL), workers.emit_hire(py, shares)
    team = Team.allocate(py, allowed.value, shares.min(allowed.value), py.as_int(own["chunks"]))
    with code.when(code.call_int("PyThread_acquire_lock", gate["lock"], I32(0)) == 0):  # no waiting
        _run_alone(py, work)
        py.give_none()

    gate["launches"] += 1
    gate["has_borrowed"] |= code.flag(pool.value != OWN_POOL)
    with py.without_gil():
        status, gain = run_shared(code, layer, gate["torchs_for"], pool.value, work, team)
        code.call("PyThread_release_lock", VOID, gate["lock"])
    _raise_if_failed(py, status)
    end = nanoseconds(code)
    feedback.note_time(code, contest, end - start.value)
    with code.when(pool.value != OWN_POOL):
        feedback.note_gain(code, contest, end, gain)
    py.give_none()


# Bind these two to the function's address. Only `brief` keeps the GIL.
brief, serial = Builtin("brief", _brief), Builtin("serial", _serial)
threaded = Builtin("threaded", _threaded)
