"""actop's own pool of threads, which runs wherever CPython does, and starts anew after a fork.

The caller offers a share to each worker, does its own, and then takes back any share that has not
been started. So it never waits for a thread that is asleep or has no core. An idle worker spins
briefly, yielding its core to any other thread that wants it, and then sleeps on a lock.

A worker that has yielded to a busy thread, such as one of OpenBLAS's, is gone for a time slice,
whereas one that is woken takes the core at once. So on a contested core it rests from spinning.
"""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from ctypes import c_int64, c_ulong, c_void_p

from llvmlite import ir
from numba.core import config

from actop.codegen.builder import I32, I64, VOID, WORD, Code, Int, IntLike
from actop.launch import jit
from actop.launch.cpu.clock import nanoseconds
from actop.launch.cpu.processor import CACHE_LINE, processor
from actop.launch.native.python import Fields, Python, c_api, keep_forever, share
from actop.launch.system import system

MOST_THREADS = max(os.cpu_count() or 1, config.NUMBA_NUM_THREADS)

_IDLE, _OFFERED, _RUNNING = range(3)
# In nanoseconds:
_SPIN = 1_000_000  # before an idle worker sleeps: longer than the Python between two calls
_YIELD_EVERY = 5_000
_PATIENCE = 50_000  # before a waiting caller yields, which may cost it a time slice
_DISPLACED = 200_000  # a yield that takes this long gave the core to a busy thread
_LEAST_REST, _MOST_REST = 2_000_000, 256_000_000  # from spinning, after that

_SPINS_PER_YIELD = 16  # in time, since a sandbox makes a system call dear
_WAKES = 4  # sleepers that each thread wakes. That takes microseconds, so the woken wake the rest.
_STACK_BYTES = 2**20
_SEAT_BYTES = 2 * CACHE_LINE  # since lines are prefetched in pairs

new_lock = c_api("PyThread_allocate_lock", c_void_p)
_acquire = c_api("PyThread_acquire_lock", ctypes.c_int, c_void_p, ctypes.c_int)
_start_thread = c_api("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
_NO_THREAD = c_ulong(-1).value


class _Seat(ctypes.Structure):
    """One worker's mailbox. `count` is the number of threads in the launch that it is offered."""

    _fields_ = tuple(
        (name, c_int64) for name in ("state", "function", "argument", "hint", "count", "lock")
    )


class _Crew(ctypes.Structure):
    """The pool. Its threads are numbered from 1, and the caller of a launch counts as 0."""

    _fields_ = (
        ("hire", ctypes.py_object),  # starts threads, up to a total
        ("asked", c_int64),  # the greatest total that `hire` was given
        ("threads", c_int64),
        ("seats", c_int64),  # the address of an array
        ("alarms", c_int64),  # the same, with each sleeper's lock, and zero for the others
    )


def _crew(code: Code) -> Fields:
    return Fields(code, _Crew, code.symbol("actop_crew"))


class _Worker:
    """The seat and the alarm of a worker, in generated code."""

    def __init__(self, code: Code, index: Int) -> None:
        address, self.code = _crew(code)["seats"] + index * _SEAT_BYTES, code
        self.seat, self.state = Fields(code, _Seat, address), code.pointer(address, I64)
        self.alarm = code.pointer(_crew(code)["alarms"], I64, index * WORD)

    def read(self, word: ir.Value) -> Int:
        return self.code.integer(self.code.builder.load_atomic(word, "seq_cst", WORD))

    def enter(self, state: int) -> None:
        self.code.builder.store_atomic(I64(state), self.state, "release", WORD)

    def take(self, state: int) -> Int:
        """Tries to claim the share that is on offer, and tells whether this thread won it."""
        builder = self.code.builder
        outcome = builder.cmpxchg(self.state, I64(_OFFERED), I64(state), "acquire")
        return Int(builder, builder.extract_value(outcome, 1))

    def swap_alarm(self, lock: IntLike) -> Int:
        code = self.code
        old = code.builder.atomic_rmw("xchg", self.alarm, code.integer(lock).ir, "seq_cst")
        return code.integer(old)

    def sleep(self) -> None:
        """Sleeps unless there is an offer. Whoever clears the alarm releases the lock, once."""
        code, lock = self.code, self.seat["lock"]
        self.swap_alarm(lock)
        must_wait = code.variable(1)
        with code.when(self.read(self.state) == _OFFERED):
            must_wait.value = code.flag(self.swap_alarm(0) == 0)
        with code.when(must_wait.value != 0):
            code.call_int("PyThread_acquire_lock", lock, I32(1))


def _wake_some(code: Code, count: Int) -> None:
    left = code.variable(_WAKES)
    with code.range(1, count) as index:
        worker = _Worker(code, index)
        with code.when((left.value > 0) & (worker.read(worker.alarm) != 0), likely=False):
            lock = worker.swap_alarm(0)
            with code.when(lock != 0):
                code.call("PyThread_release_lock", VOID, lock)
                left.value -= 1


def _spin(code: Code, goes_on: Callable[[], Int], patience: int) -> Int:
    """Spins while a condition holds, and after `patience` yields now and then.

    It tells whether the last yield left this thread without its core for long.
    """
    away = code.variable(0)
    with code.when(goes_on()):
        yield_at = code.variable(nanoseconds(code) + patience)
        with code.loop_while(goes_on):
            processor().pause(code)
            with code.when((now := nanoseconds(code)) > yield_at.value):
                code.call_int("actop_yield")
                away.value = nanoseconds(code) - now
                pause = (away.value * _SPINS_PER_YIELD).max(_YIELD_EVERY).min(_PATIENCE)
                yield_at.value = now + away.value + pause
    return away.value > _DISPLACED


def _build_thread(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=1)
    (index,) = code.arguments
    own, rest, resting_until = _Worker(code, index), code.variable(0), code.variable(0)
    with code.loop_while(lambda: index != 0):  # for ever
        now = nanoseconds(code)
        sleep_at = code.choose(now < resting_until.value, now, now + _SPIN)
        was_displaced = _spin(
            code,
            lambda: (own.read(own.state) != _OFFERED) & (nanoseconds(code) < sleep_at),
            _YIELD_EVERY,
        )
        with code.when(was_displaced, likely=False):
            is_again = now < resting_until.value + rest.value
            rest.value = code.choose(is_again, (rest.value * 2).min(_MOST_REST), _LEAST_REST)
            resting_until.value = nanoseconds(code) + rest.value
        for address in (
            own.seat["argument"],
            *(own.seat["hint"] + n * CACHE_LINE for n in range(4)),
        ):
            code.prefetch(address)  # so that these waits overlap
        with code.either(own.take(_RUNNING)) as (taken, otherwise):
            with taken:
                _wake_some(code, own.seat["count"])
                code.call(own.seat["function"], VOID, own.seat["argument"])
                own.enter(_IDLE)
            with otherwise, code.when(nanoseconds(code) >= sleep_at):
                own.sleep()
    code.give(0)


def emit_hire(py: Python, threads: Int) -> Int:
    """Starts any threads that are missing, with the GIL, and gives how many a launch can have."""
    code, crew = py.code, _crew(py.code)
    with code.when(crew["asked"] < threads, likely=False):
        total = py.new_int(threads)
        py.call_for_int(crew["hire"], total)
        py.release(total)
    return threads.min(crew["threads"])


def emit_run(code: Code, count: Int, function: Int, first: Int, stride: int, hint: Int) -> None:
    """Calls `function(first + i * stride)` for each i below `count`. One launch runs at a time.

    `hint` is the address of other words that each call will read.
    """
    with code.range(1, count) as index:
        worker = _Worker(code, index)
        worker.seat["function"], worker.seat["argument"] = function, first + index * stride
        worker.seat["hint"], worker.seat["count"] = hint, count
        worker.enter(_OFFERED)
    code.builder.fence("seq_cst")  # so a worker either sees its offer, or has its alarm seen
    _wake_some(code, count)
    code.call(function, VOID, first)
    with code.range(1, count) as turn:
        index = count - turn  # the last to be woken is the least likely to come
        worker = _Worker(code, index)
        with code.when(worker.read(worker.state) == _OFFERED), code.when(worker.take(_IDLE)):
            code.call(function, VOID, first + index * stride)
    with code.range(1, count) as index:
        worker = _Worker(code, index)
        _spin(code, lambda: worker.read(worker.state) == _RUNNING, _PATIENCE)


def _aligned(size: int) -> int:
    address = keep_forever(ctypes.create_string_buffer(size + 2 * _SEAT_BYTES))
    return (address + _SEAT_BYTES) & -_SEAT_BYTES


def _hire(total: int) -> int:
    with jit.indivisible(), system.running_on(cores):  # which new threads inherit
        serve, most = jit.function("worker", _build_thread), MOST_THREADS
        if not crew.seats:
            crew.seats, crew.alarms = _aligned(most * _SEAT_BYTES), _aligned(most * WORD)
        usual = threading.stack_size(_STACK_BYTES)
        while crew.threads < min(total, most):
            seat = _Seat.from_address(crew.seats + crew.threads * _SEAT_BYTES)
            seat.lock = new_lock()
            _acquire(seat.lock, 0)
            if (ident := _start_thread(serve, crew.threads)) == _NO_THREAD:
                break
            idents.append(ident)
            crew.threads += 1
        threading.stack_size(usual)
        crew.asked = max(crew.asked, total)
    if crew.threads < min(total, most):
        message = f"actop uses {crew.threads} of {total} cores, because no more threads can start"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return int(crew.threads)


def _disband() -> None:
    """Forgets the threads, which a forked child does not have."""
    crew.asked, crew.threads, crew.seats = 1, 1, 0
    idents.clear()


crew = _Crew(hire=_hire, asked=1, threads=1)
idents: list[int] = []
"""The workers, as `threading.get_ident` would name them."""
cores: set[int] = set()
"""Where new workers may run, unless that is where their caller may."""
share("actop_crew", crew)
jit.provide("actop_yield", ctypes.cast(system.yield_function(), c_void_p).value or 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disband)
