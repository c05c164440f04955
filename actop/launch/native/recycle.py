"""Keeps the memory of the last NumPy result that was freed, for the next of the same size.

glibc gives freed memory back to the system once there is twice the largest array's worth of it. A
loop of `gelu(x @ w)` frees two such arrays at a time, and so would fault in every page of both
again, which can take longer than the product. NumPy lets an array carry its own allocator, so only
actop's results are affected.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_void_p, py_object

import numpy as np
from llvmlite import ir

from actop.codegen.builder import I32, I64, VOID, WORD, Code, Int
from actop.launch import jit
from actop.launch.native.arrays import NdArray, numpy_api
from actop.launch.native.python import Fields, Python, c_api, capsule_address, keep_forever, share

_LEAST_BYTES, _MOST_BYTES = 2**18, 2**26  # glibc recycles smaller blocks; more is too much to hold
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
        ("kept", c_void_p),  # a block, whose first word holds its size
        *((name, c_void_p) for name in ("context", "malloc", "free", "get_handler")),  # NumPy's
        *((name, py_object) for name in ("default", "handler")),  # capsules
    )


def _state(code: Code) -> Fields:
    return Fields(code, _State, code.symbol("actop_recycling"))


def _swap_kept(code: Code, block: Int | int) -> Int:
    place = code.pointer(code.symbol("actop_recycling"), I64, _State.kept.offset)
    return code.integer(code.builder.atomic_rmw("xchg", place, code.integer(block).ir, "acq_rel"))


def _free_kept(code: Code, block: Int) -> None:
    with code.when(block != 0):
        code.call(_state(code)["free"], VOID, _state(code)["context"], block, code.word(block, 0))


def _is_in_range(size: Int) -> Int:
    return (size >= _LEAST_BYTES) & (size <= _MOST_BYTES)


def _build_free(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, VOID, arguments=3)
    context, block, size = code.arguments
    with code.either(_is_in_range(size)) as (in_range, resized):
        with in_range:
            code.set_word(block, 0, size)
            _free_kept(code, _swap_kept(code, block))
        with resized:
            code.call(_state(code)["free"], VOID, context, block, size)
    code.builder.ret_void()


def allocate(py: Python, size: Int, create: Callable[[Int], Int]) -> Int:
    """Emits the making of an ndarray of `size` bytes. `create` gets its memory, or else zero."""
    code, state = py.code, _state(py.code)
    block = code.variable(0)
    with code.when(_is_in_range(size)):
        current = code.call_word(state["get_handler"])
        py.release(current)
        with code.when(current == state["default"]):  # a user's own allocator is left to work
            block.value = _swap_kept(code, 0)
            with code.when(block.value != 0), code.when(code.word(block.value, 0) != size):
                _free_kept(code, block.value)
                block.value = code.integer(0)
            with code.when(block.value == 0):
                block.value = code.call_word(state["malloc"], state["context"], size)
    array = create(block.value)
    with code.when(block.value != 0), code.either(array == 0) as (failed, made):
        with failed:
            code.call(state["free"], VOID, state["context"], block.value, size)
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
    numpys = handler.context, handler.malloc, handler.free, numpy_api(_GET_HANDLER)
    share("actop_recycling", _State(None, *numpys, default, capsule))
    handler.name, handler.free = b"actop", jit.function("recycling free", _build_free)
