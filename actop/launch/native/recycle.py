"""Keeps the memory of the last NumPy result that was freed, for the next of the same size.

glibc gives freed memory back to the system once there is twice the largest array's worth of it. A
loop of `gelu(x @ w)` frees two such arrays at a time, and so would fault in every page of both
again, which can take longer than the product. NumPy lets an array carry its own allocator, so only
actop's results are affected.
"""

import ctypes
import functools
from ctypes import c_void_p, py_object

from llvmlite import ir

from actop.codegen.builder import I64, VOID, Code, Int
from actop.launch import jit
from actop.launch.native.allocate import numpy_api
from actop.launch.native.python import (
    Builtin,
    Fields,
    Python,
    c_api,
    capsule_address,
    keep_forever,
    share,
)
from actop.launch.plan import Allocator

_LEAST_BYTES, _MOST_BYTES = 2**18, 2**25  # the range in which glibc recycles memory, or fails to
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # places in NumPy's table of C functions


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler."""

    _fields_ = (
        *(("name", ctypes.c_char * 127), ("version", ctypes.c_uint8)),
        *((name, c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


class _State(ctypes.Structure):
    _fields_ = (
        ("kept", c_void_p),  # a block, whose first word holds its size
        *((name, c_void_p) for name in ("malloc", "free", "set_handler")),  # NumPy's own
        *((name, py_object) for name in ("default", "handler")),  # capsules
    )


def _state(code: Code) -> Fields:
    return Fields(code, _State, code.symbol("actop_recycling"))


def _swap_kept(code: Code, block: Int | int) -> Int:
    place = code.pointer(code.symbol("actop_recycling"), I64, _State.kept.offset)
    return code.integer(code.builder.atomic_rmw("xchg", place, code.integer(block).ir, "acq_rel"))


def _free_kept(code: Code, context: Int, block: Int) -> None:
    with code.when(block != 0):
        code.call(_state(code)["free"], VOID, context, block, code.word(block, 0))


def _build_malloc(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=2)
    (context, size), kept = code.arguments, _swap_kept(code, 0)
    with code.when(kept != 0), code.when(code.word(kept, 0) == size):
        code.give(kept)
    _free_kept(code, context, kept)
    code.give(code.call_word(_state(code)["malloc"], context, size))


def _build_free(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, VOID, arguments=3)
    context, block, size = code.arguments
    with code.either((size >= _LEAST_BYTES) & (size <= _MOST_BYTES)) as (in_range, resized):
        with in_range:
            code.set_word(block, 0, size)
            _free_kept(code, context, _swap_kept(code, block))
        with resized:
            code.call(_state(code)["free"], VOID, context, block, size)
    code.builder.ret_void()


def _allocate(py: Python, allocator: Int, arguments: Int) -> None:
    """Calls the allocator under actop's handler, unless the user has set one."""
    code, state = py.code, _state(py.code)
    before = code.call_word(state["set_handler"], state["handler"])
    py.raise_if(before == 0)
    with code.when(before != state["default"], likely=False):
        py.release(code.call_word(state["set_handler"], before))
    array = py.call(allocator, code.word(arguments, 0))
    py.release(code.call_word(state["set_handler"], before))
    py.release(before)
    code.give(array)


_recycling = Builtin("recycling", _allocate)


@functools.cache
@jit.indivisible()
def _install() -> None:
    default = py_object.from_address(numpy_api(_DEFAULT_HANDLER)).value
    handler = _Handler.from_buffer_copy(
        _Handler.from_address(capsule_address(default, b"mem_handler"))
    )
    name = c_api("PyCapsule_GetName", c_void_p, py_object)(default)  # a capsule does not copy it
    capsule = c_api("PyCapsule_New", py_object, *[c_void_p] * 3)(keep_forever(handler), name, None)
    share(
        "actop_recycling",
        _State(None, handler.malloc, handler.free, numpy_api(_SET_HANDLER), default, capsule),
    )
    handler.name = b"actop"
    handler.malloc = jit.function("recycling malloc", _build_malloc)
    handler.free = jit.function("recycling free", _build_free)


def recycled(allocator: Allocator, size: int) -> Allocator:
    """`allocator`, for arrays of about `size` bytes."""
    if not _LEAST_BYTES <= size <= _MOST_BYTES:
        return allocator
    with jit.lock:
        _install()
    return _recycling.bind(allocator)
