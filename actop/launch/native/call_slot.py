"""Lets `operator(x)` and `operator(x, out=y)` reach `replay` without a Python frame.

Entering a Python `__call__` takes as long as the rest of a small call. A class written in C would
avoid that, but torch.compile can trace only Python. So the class keeps its Python `__call__`, for
tracers to read and for every other call, and its C-level slot tries `replay` first.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_void_p, py_object

from llvmlite import ir

from actop.codegen.builder import I64, Code
from actop.launch import jit
from actop.launch.native.python import Fields, Python, c_api, share

_CALL_SLOT = 50  # Py_tp_call
_get_slot = c_api("PyType_GetSlot", c_void_p, py_object, ctypes.c_int)


class _Context(ctypes.Structure):
    _fields_ = (
        ("original", c_void_p),
        *((n, py_object) for n in ("replay", "attribute", "out")),
    )


_context = _Context(out="out")
share("actop_call_slot", _context)


def _build(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=3)
    py, (instance, inputs, keywords) = Python(code), code.arguments

    context = Fields(code, _Context, code.symbol("actop_call_slot"))
    out = code.variable(0)  # a new reference, or zero if there are other keywords
    count = code.variable(0)
    with code.when(keywords != 0):
        count.value = code.call_word("PyDict_Size", keywords)
    with code.when(count.value == 0):
        out.value = py.retain(py["None"])
    with code.when(count.value == 1):
        has_out = code.call_int("PyDict_Contains", keywords, context["out"]) == 1
        with code.when(has_out):  # a failed lookup would cost every call with a parameter
            out.value = py.lookup(keywords, context["out"])
    with code.when(out.value != 0):
        known = code.call_word("PyObject_GetAttr", instance, context["attribute"])
        with code.when(known == 0, likely=False):
            py.release(out.value)
            code.give(0)
        result = py.call(context["replay"], known, inputs, out.value, py["False"])
        py.release(known)
        py.release(out.value)
        with code.when(result != py["None"]):
            code.give(result)
        py.release(result)
    code.give(code.call_word(context["original"], instance, inputs, keywords))


def install(kind: type, attribute: str, replay: Callable[..., object]) -> None:
    """The first argument of `replay` is `getattr(instance, attribute)`."""
    if _context.original:
        return
    with jit.indivisible():
        if _context.original:  # another thread was first
            return
        address, original = jit.function("call slot", _build), _get_slot(kind, _CALL_SLOT)
        words = (c_void_p * (type.__basicsize__ // ctypes.sizeof(c_void_p))).from_address(id(kind))
        _context.original, _context.replay = original, replay
        _context.attribute = sys.intern(attribute)
        words[list(words).index(original)] = address
