"""A pool whose threads never spin, for use beside busy threads that actop cannot borrow.

Waking a thread takes tens of microseconds, and longer if its core is taken. So the caller works
too, and takes back the share of any thread that has not started when it is done. POSIX only.
"""

import ctypes
from ctypes import c_int64, c_void_p

from llvmlite import ir

from actop.codegen.builder import I64, VOID, Code, Int
from actop.launch import jit
from actop.launch.cpu.team import Pool
from actop.launch.native.python import Fields, keep_forever, share

_IDLE, _OFFERED, _RUNNING = range(3)


class _Seat(ctypes.Structure):
    """One thread's mailbox, in cache lines of its own."""

    _fields_ = (
        *((name, c_int64) for name in ("state", "function", "argument")),
        ("semaphore", c_int64 * 13),
    )


def _take(code: Code, seat: Int, state: int) -> Int:
    """Tries to claim the work offered at a seat, and tells whether this thread won it."""
    outcome = code.builder.cmpxchg(code.pointer(seat, I64), I64(_OFFERED), I64(state), "acquire")
    return Int(code.builder, code.builder.extract_value(outcome, 1))


def _set_state(code: Code, seat: Int, state: int) -> None:
    code.builder.atomic_rmw("xchg", code.pointer(seat, I64), I64(state), "release")


def _build_thread(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=1)
    seat, fields = code.arguments[0], Fields(code, _Seat, code.arguments[0])
    with code.loop_while(lambda: seat != 0):  # for ever
        code.call_int("sem_wait", seat + _Seat.semaphore.offset)
        with code.when(_take(code, seat, _RUNNING)):
            code.call(fields["function"], VOID, fields["argument"])
            _set_state(code, seat, _IDLE)
    code.give(0)


def _build_run(module: ir.Module, symbol: str) -> None:
    """Defines this pool's `Pool.run`."""
    code = Code.define(module, symbol, I64, arguments=4)
    count, function, first, stride = code.arguments
    count, stride = (code.integer(code.c_int(value)) for value in (count, stride))

    def seat(index: Int) -> Int:
        return code.symbol("actop_seats") + index * ctypes.sizeof(_Seat)

    def is_running(index: Int) -> Int:
        state = code.builder.load_atomic(code.pointer(seat(index), I64), "acquire", align=8)
        return code.integer(state) == _RUNNING

    with code.range(1, count) as index:
        fields = Fields(code, _Seat, seat(index))
        fields["function"], fields["argument"] = function, first + index * stride
        _set_state(code, seat(index), _OFFERED)
        code.call_int("sem_post", seat(index) + _Seat.semaphore.offset)
    code.call(function, VOID, first)
    with code.range(1, count) as index, code.when(_take(code, seat(index), _IDLE)):
        code.call(function, VOID, first + index * stride)
    with code.range(1, count) as index, code.loop_while(lambda: is_running(index)):
        code.call_int("sched_yield")
    code.give(0)


def start(threads: int) -> Pool:
    """Starts the pool, once. The caller of a launch counts as one of its `threads`."""
    libc, seats, width = ctypes.CDLL(None), (_Seat * threads)(), ctypes.c_int(1)
    share("actop_seats", seats)
    serve = c_void_p(jit.function("sleeper", _build_thread))
    for seat in seats[1:]:
        libc.sem_init(ctypes.byref(seat, _Seat.semaphore.offset), 0, 0)
        if libc.pthread_create(ctypes.byref(c_void_p()), None, serve, ctypes.byref(seat)):
            break  # the system allows no more
        width.value += 1
    return Pool(run=jit.function("sleepers", _build_run), width=keep_forever(width))
