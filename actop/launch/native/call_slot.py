"""Lets `operator(x)`, `operator.backward(dy, x, out=dx)` and the like skip Python's frames.

Entering a Python function takes as long as the rest of a small call. A class written in C would
avoid that, but torch.compile can trace only Python. So a class keeps its Python `__call__`, for
tracers to read, and its C-level `tp_call` slot tries the short path first.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_void_p, py_object
from typing import Any

from llvmlite import ir

from actop.codegen.builder import I64, Code
from actop.launch import jit
from actop.launch.native.python import HEADER_SIZE, Fields, Python, c_api, share
from actop.launch.native.short_path import short_path

_CALL_SLOT = 50  # Py_tp_call
_get_slot = c_api("PyType_GetSlot", c_void_p, py_object, ctypes.c_int)


class QuickCall:
    """What the slot reads. An instance gets all three as it is made, and keeps them."""

    __slots__ = ("_bounds", "_general", "_method")  # CPython stores them after the header, in order

    _bounds: dict[object, Any]
    _general: Callable[..., Any]  # takes any call that the short path does not
    _method: str  # the key, in `_bounds`, of a call whose only keyword is `out`


class _Context(ctypes.Structure):
    _fields_ = (("short_path", c_void_p), ("out", py_object))


_context = _Context(out="out")
share("actop_call_slot", _context)


def _build(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=3)
    py, (instance, inputs, keywords) = Python(code), code.arguments
    context = Fields(code, _Context, code.symbol("actop_call_slot"))
    bounds, general, method = (code.word(instance + HEADER_SIZE, slot) for slot in range(3))
    with code.when((bounds == 0) | (general == 0) | (method == 0), likely=False):  # half made
        code.give(code.call_int("PyErr_BadArgument"))  # which is zero
    count, out = code.variable(0), code.variable(0)  # `out` stays zero if there are other keywords
    with code.when(keywords != 0):
        count.value = code.call_word("PyDict_Size", keywords)
    with code.when(count.value == 0):
        out.value = py.retain(py["None"])
    with code.when(count.value == 1):
        out.value = py.lookup(keywords, context["out"])
    with code.when(out.value != 0):
        bound, result = py.lookup(bounds, method), code.variable(0)
        with code.either(bound == 0) as (first_call, later_call):
            with first_call:
                result.value = py.retain(py["None"])
            with later_call:
                arguments = code.words(bound, inputs, out.value, py["False"], py["None"])
                result.value = code.call_word(context["short_path"], 0, arguments, 5)
        py.release(bound)
        py.release(out.value)
        with code.when(result.value != py["None"]):
            code.give(result.value)
        py.release(result.value)
    code.give(code.call_word("PyObject_Call", general, inputs, keywords))


def install(*kinds: type[QuickCall]) -> None:
    """Installs the quick call slot in these very classes. A subclass keeps the usual slot."""
    if _context.short_path:
        return
    with jit.indivisible():
        if _context.short_path:  # another thread was first
            return
        address, _context.short_path = jit.function("call slot", _build), short_path.address()
        for kind in kinds:
            count = type.__basicsize__ // ctypes.sizeof(c_void_p)
            words = (c_void_p * count).from_address(id(kind))
            words[list(words).index(_get_slot(kind, _CALL_SLOT))] = address
