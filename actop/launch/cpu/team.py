"""Divides tasks among a pool's threads, in generated code.

Each thread has a share of the tasks, the same at every call, so its data stays in its cache. A long
share is taken in chunks, with work stealing, so that one slow core does not hold up the rest.
"""

import ctypes
from typing import NamedTuple

from llvmlite import ir

from actop.codegen.builder import I32, VOID, WORD, Code, Int
from actop.launch.cpu import workers
from actop.launch.cpu.clock import NEVER, nanoseconds
from actop.launch.cpu.status import DONE, OUT_OF_MEMORY
from actop.launch.native.python import Fields, Python

NUMBAS_POOL, OWN_POOL, TORCHS_POOL = range(3)
_SHARE_BYTES = 128  # keeps the shares' counters apart by two cache lines, which prefetch together
_MOST_ON_STACK = 128 * _SHARE_BYTES


class ThreadingLayer(ctypes.Structure):
    """The C functions of numba's threading layer, its threads, and whether to wake idle ones."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("parallel_for", "get_num_threads", "set_num_threads", "size", "keeps_team")
    )


class Tasks(NamedTuple):
    function: Int
    words: Int
    tasks: Int


class _Share(NamedTuple):
    """All the words that one thread reads. Each cache line from another core would be a wait."""

    next_chunk: Int  # which other threads claim too
    place: Int  # among the shares
    function: Int
    words: Int
    tasks: Int
    shares: Int
    chunks: Int  # in a share
    outcome: Int  # the address of the launch's status, and of the time that one thread would need


def _define_worker(module: ir.Module, *, is_timed: bool) -> ir.Function:
    """Defines `void work(share)`, which runs on each thread."""
    code = Code.define(module, f"{module.name}_work_{is_timed}", VOID, arguments=1)
    own = _Share(*(code.word(code.arguments[0], index) for index in range(len(_Share._fields))))
    first, shares, chunks, tasks = own.place, own.shares, own.chunks, own.tasks
    start, done, chunk = nanoseconds(code) if is_timed else 0, code.variable(0), code.variable(0)

    def claim(share: Int) -> Int:
        chunk.value = code.atomic("add", code.arguments[0] + (share - first) * _SHARE_BYTES, 1)
        return chunk.value < chunks

    def run(place: Int) -> None:
        begin, end = (tasks * edge // (shares * chunks) for edge in (place, place + 1))
        status = code.call_word(own.function, own.words, begin, end)
        with code.when(status == OUT_OF_MEMORY, likely=False):
            code.atomic("xchg", own.outcome, status)
        done.value += end - begin

    with code.either(chunks == 1) as (whole, in_chunks):
        with whole:
            run(first)
        with in_chunks, code.range(first, first + shares) as visit:
            share = code.choose(visit < shares, visit, visit - shares)
            with code.loop_while(lambda: claim(share)):
                run(share * chunks + chunk.value)
    if is_timed:
        with code.when(done.value > 0):
            taken = nanoseconds(code) - start
            code.atomic("min", own.outcome + WORD, taken * (tasks * 16 // done.value) // 16)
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


def _define_range_loop(module: ir.Module, worker: ir.Function) -> ir.Function:
    """Defines `void loop(first, last, shares)`, which torch runs on each thread."""
    code = Code.define(module, f"{module.name}_range", VOID, arguments=3)
    first, last, shares = code.arguments
    with code.range(first, last) as index:
        code.call(code.integer(worker), VOID, shares + index * _SHARE_BYTES)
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
        room = py.code.allocate((shares + 1) * _SHARE_BYTES, py.raise_no_memory, _MOST_ON_STACK)
        return cls(threads, shares, chunks, (room + _SHARE_BYTES - 1) & -_SHARE_BYTES)


def run_shared(
    code: Code, layer: Fields, torchs_for: Int, pool: Int, work: Tasks, team: Team
) -> tuple[Int, Int]:
    """Runs the tasks on a pool. Gives their status, and the time that a borrowed pool saved."""
    _, shares, chunks, first_share = team
    module, outcome = code.builder.module, code.words(DONE, NEVER)
    chunks = (chunks.min(work.tasks) // shares).max(1)
    with code.range(0, shares) as index:
        share = _Share(code.integer(0), index, *work, shares, chunks, outcome)
        for word, value in enumerate(share):
            code.set_word(first_share + index * _SHARE_BYTES, word, value)

    saved = code.variable(0)
    with code.either(pool == OWN_POOL) as (on_own, on_borrowed):
        with on_own:
            worker = code.integer(_define_worker(module, is_timed=False))
            workers.emit_run(code, shares, worker, first_share, _SHARE_BYTES, work.words)
        with on_borrowed:
            timed, start = _define_worker(module, is_timed=True), nanoseconds(code)
            with code.either(pool == TORCHS_POOL) as (on_torchs, on_numbas):
                with on_torchs:
                    loop = code.integer(_define_range_loop(module, timed))
                    code.call(torchs_for, I32, 0, shares, 1, loop, first_share)
                with on_numbas:
                    _run_on_numbas(code, layer, _define_ufunc_loop(module, timed), team)
            saved.value = code.word(outcome, 1) - (nanoseconds(code) - start)
    return code.word(outcome, 0), saved.value


def _run_on_numbas(code: Code, layer: Fields, loop: ir.Function, team: Team) -> None:
    array = code.words(team.first_share), code.words(team.shares), code.words(_SHARE_BYTES)
    woken = code.c_int(code.choose(layer["keeps_team"] != 0, team.threads, team.shares))
    # The launch overwrites what numba.get_num_threads() reports.
    allowed = code.call_int(layer["get_num_threads"])
    code.call(layer["parallel_for"], VOID, code.integer(loop), *array, 0, 0, 1, woken)
    code.call(layer["set_num_threads"], VOID, code.c_int(allowed))
