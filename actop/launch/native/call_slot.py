"""Lets `operator(x)` and `operator(x, out=y)` reach the short path without a Python frame.

Entering a Python `__call__` takes as long as the rest of a small call. A class written in C would
avoid that, but torch.compile can trace only Python. So the class keeps its Python `__call__`, for
tracers to read and for every other call, and its C-level `tp_call` slot tries the short path first.
"""

import ctypes
import sys
from ctypes import c_void_p, py_object

from llvmlite import ir

from actop.codegen.builder import I64, Code
from actop.launch import jit
from actop.launch.native.python import Fields, Python, c_api, share
from actop.launch.native.short_path import short_path

_CALL_SLOT = 50  # Py_tp_call
_get_slot = c_api("PyType_GetSlot", c_void_p, py_object, ctypes.c_int)


class _Context(ctypes.Structure):
    _fields_ = (
        ("original", c_void_p),
        *((n, py_object) for n in ("short_path", "attribute", "key", "out")),
    )


_context = _Context(out="out")
share("actop_call_slot", _context)


def _build(module: ir.Module, symbol: str) -> None:
    code = Code.define(module, symbol, I64, arguments=3)
    py, (instance, inputs, keywords) = Python(code), code.arguments

    context = Fields(code, _Context, code.symbol("actop_call_slot"))
    count, out = code.variable(0), code.variable(0)  # `out` stays zero if there are other keywords
    with code.when(keywords != 0):
        count.value = code.call_word("PyDict_Size", keywords)
    with code.when(count.value == 0):
        out.value = py.retain(py["None"])
    with code.when(count.value == 1):
        out.value = py.lookup(keywords, context["out"])
    with code.when(out.value != 0):
        table, result = py.attribute(instance, context["attribute"]), code.variable(0)
        with code.when(table != 0):
            bound = py.lookup(table, context["key"])
            with code.either(bound == 0) as (first_call, later_call):
                with first_call:
                    result.value = py.retain(py["None"])
                with later_call:
                    arguments = bound, inputs, out.value, py["False"], py["None"]
                    result.value = py.call(context["short_path"], *arguments)
            py.release(bound)
        py.release(table)
        py.release(out.value)
        with code.when(result.value != py["None"]):
            code.give(result.value)
        py.release(result.value)
    code.give(code.call_word(context["original"], instance, inputs, keywords))


def install(kind: type, attribute: str, key: str) -> None:
    """An instance's `Bound`, once it has one, is `getattr(instance, attribute)[key]`."""
    if _context.original:
        return
    with jit.indivisible():
        if _context.original:  # another thread was first
            return
        address, original = jit.function("call slot", _build), _get_slot(kind, _CALL_SLOT)
        words = (c_void_p * (type.__basicsize__ // ctypes.sizeof(c_void_p))).from_address(id(kind))
        _context.original, _context.short_path = original, short_path.bind()
        _context.attribute, _context.key = sys.intern(attribute), key
        words[list(words).index(original)] = address
