"""Keeps the memory of freed NumPy results, for later ones of the same sizes.

glibc gives freed memory back to the system once there is twice the largest array's worth of it. A
training step frees several such arrays at a time, and so would fault in every page of them again,
which can take longer than its products. NumPy lets an array carry its own allocator, so only
actop's results are affected. The room for them grows only by what was given up for lack of it and
then asked for again, so a program that frees much once keeps little.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p, py_object

import numpy as np
from llvmlite import ir

from actop.codegen.builder import I32, I64, VOID, WORD, Code, Int
from actop.launch import jit
from actop.launch.native.arrays import NdArray, numpy_api
from actop.launch.native.python import Fields, Python, c_api, capsule_address, keep_forever, share

_LEAST_BYTES = 2**18  # of a block; glibc recycles smaller ones
_FIRST_ROOM, _MOST_ROOM = 2**26, 2**29  # bytes in all
_MOST_BLOCKS, _MOST_SIZES = 256, 32
_GET_HANDLER, _DEFAULT_HANDLER = 305, 306  # places in NumPy's table of C functions
_OWNS_DATA = 0x4


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler."""

    _fields_ = (
        *(("name", ctypes.c_char * 127), ("version", ctypes.c_uint8)),
        *((name, c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


class _State(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("lock", "count", "bytes", "misses")),
        ("grown", c_int64),  # bytes of room beyond the first
        ("spilt", c_int64),  # bytes that found no room, and have not been asked for since
        ("kept", c_int64 * _MOST_BLOCKS),  # the oldest first. A block's first word holds its size.
        ("missed", c_int64 * _MOST_SIZES),  # a ring of the sizes that were last asked for in vain
        *((name, c_void_p) for name in ("context", "malloc", "free", "get_handler")),  # NumPy's
        *((name, py_object) for name in ("default", "handler")),  # capsules
    )


class _Blocks:
    """Emits the work on the kept blocks."""

    def __init__(self, code: Code) -> None:
        self._code, self._start = code, code.symbol("actop_recycling")
        self.state, self._kept = Fields(code, _State, self._start), self._start + _State.kept.offset

    @contextmanager
    def if_free(self) -> Iterator[None]:
        """Nobody waits for the lock: a thread that finds it taken goes to NumPy's allocator."""
        lock = self._code.pointer(self._start, I64, _State.lock.offset)
        exchange = functools.partial(self._code.builder.atomic_rmw, "xchg", lock)
        with self._code.when(self._code.integer(exchange(I64(1), "acquire")) == 0):
            yield
            exchange(I64(0), "release")

    def keep(self, block: Int, size: Int) -> None:
        code, state = self._code, self.state
        before, room = state["bytes"], state["grown"] + _FIRST_ROOM
        self._free_while(lambda: (state["count"] == _MOST_BLOCKS) | (state["bytes"] + size > room))
        state["spilt"] += before - state["bytes"]
        code.set_word(block, 0, size)
        code.set_word(self._kept, state["count"], block)
        state["count"] += 1
        state["bytes"] += size

    def take(self, size: Int) -> Int:
        """The last one kept of this size, which is the likeliest to be in a cache, or zero."""
        code, block = self._code, self._code.variable(0)
        found, place = code.variable(-1), code.variable(self.state["count"])
        with code.loop_while(lambda: (found.value < 0) & (place.value > 0)):
            place.value -= 1
            with code.when(code.word(code.word(self._kept, place.value), 0) == size):
                found.value = place.value
        with code.either(found.value >= 0) as (hit, miss):
            with hit:
                block.value = self._remove(found.value)
            with miss:
                self._note_miss(size)
        return block.value

    def _note_miss(self, size: Int) -> None:
        """A new size frees them all: where sizes keep changing, they would only pile up."""
        code, state, missed = self._code, self.state, self._start + _State.missed.offset
        times = code.variable(0)
        with code.range(0, _MOST_SIZES) as place:
            times.value += code.flag(code.word(missed, place) == size)
        with code.either(times.value == 0) as (new, again):
            with new:
                code.set_word(missed, state["misses"] & (_MOST_SIZES - 1), size)
                state["misses"] += 1
                state["grown"], state["spilt"] = 0, 0
                self._free_while(lambda: state["count"] > 0)
            with again:
                missing = state["spilt"].min(size)
                state["spilt"] -= missing
                state["grown"] = (state["grown"] + missing).min(_MOST_ROOM - _FIRST_ROOM)

    def _remove(self, place: Int) -> Int:
        code, state, block = self._code, self.state, self._code.word(self._kept, place)
        state["count"] -= 1
        state["bytes"] -= code.word(block, 0)
        with code.range(place, state["count"]) as later:
            code.set_word(self._kept, later, code.word(self._kept, later + 1))
        return block

    def _free_while(self, condition: Callable[[], Int]) -> None:
        with self._code.loop_while(condition):
            oldest = self._remove(self._code.integer(0))
            self.free(oldest, self._code.word(oldest, 0))

    def free(self, block: Int, size: Int) -> None:
        self._code.call(self.state["free"], VOID, self.state["context"], block, size)


def _is_in_range(size: Int) -> Int:
    return (size >= _LEAST_BYTES) & (size <= _FIRST_ROOM)


def _build_free(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, VOID, arguments=3)
    (_, block, size), blocks, is_kept = code.arguments, _Blocks(code), code.variable(0)
    with code.when(_is_in_range(size)), blocks.if_free():  # it may have been resized
        blocks.keep(block, size)
        is_kept.value = code.integer(1)
    with code.when(is_kept.value == 0):
        blocks.free(block, size)
    code.builder.ret_void()


def allocate(py: Python, size: Int, create: Callable[[Int], Int]) -> Int:
    """Emits the making of an ndarray of `size` bytes. `create` gets its memory, or else zero."""
    code, blocks = py.code, _Blocks(py.code)
    state, block = blocks.state, code.variable(0)
    with code.when(_is_in_range(size)):
        current = code.call_word(state["get_handler"])
        py.release(current)
        with code.when(current == state["default"]):  # a user's own allocator is left to work
            with blocks.if_free():
                block.value = blocks.take(size)
            with code.when(block.value == 0):
                block.value = code.call_word(state["malloc"], state["context"], size)
    array = create(block.value)
    with code.when(block.value != 0), code.either(array == 0) as (failed, made):
        with failed:
            blocks.free(block.value, size)
        with made:  # PyDataMem_SetHandler would do all this, in a microsecond more
            flags = code.read(array, NdArray.flags.offset, I32) | _OWNS_DATA
            code.builder.store(code.c_int(flags), code.pointer(array, I32, NdArray.flags.offset))
            code.set_word(array, NdArray.memory_handler.offset // WORD, py.retain(state["handler"]))
            code.call_int("PyTraceMalloc_Track", I32(np.lib.tracemalloc_domain), block.value, size)
    return array


@functools.cache
@jit.indivisible()
def install() -> None:
    """Must come before the first code that `allocate` emitted is loaded."""
    default = py_object.from_address(numpy_api(_DEFAULT_HANDLER)).value
    handler = _Handler.from_buffer_copy(
        _Handler.from_address(capsule_address(default, b"mem_handler"))
    )
    name = c_api("PyCapsule_GetName", c_void_p, py_object)(default)  # a capsule does not copy it
    capsule = c_api("PyCapsule_New", py_object, *[c_void_p] * 3)(keep_forever(handler), name, None)
    state = _State(default=default, handler=capsule, get_handler=numpy_api(_GET_HANDLER))
    state.context, state.malloc, state.free = handler.context, handler.malloc, handler.free
    share("actop_recycling", state)
    handler.name, handler.free = b"actop", jit.function("recycling free", _build_free)
