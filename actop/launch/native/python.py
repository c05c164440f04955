"""Generated functions as Python builtins, which cost a tenth of a ctypes call."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from actop.codegen.builder import F64, I64, VOID, Code, Int, IntLike
from actop.launch import jit

_FASTCALL = 0x80
HEADER_SIZE = object.__basicsize__
_TYPE_OFFSET = HEADER_SIZE - ctypes.sizeof(ctypes.c_void_p)
_SINGLETONS = {"None": None, "True": True, "False": False, "tuple": tuple, "int": int}


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))

for _name, _value in _SINGLETONS.items():
    jit.provide(f"actop_{_name}", id(_value))


class Builtin:
    """A function compiled when first bound. `body` gets `self` and the address of the arguments."""

    def __init__(self, name: str, body: Callable[["Python", Int, Int], None]) -> None:
        self._name, self._body = name, body
        self._definition: _MethodDef | None = None

    def bind(self, owner: object = None) -> Callable[..., Any]:
        with jit.lock:
            if self._definition is None:
                address = jit.function(self._name, self._build)
                self._definition = _MethodDef(self._name.encode(), address, _FASTCALL, None)
                # A builtin points into its definition, even while the interpreter shuts down.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._definition))
        builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(self._definition), owner, None)
        return builtin

    def _build(self, module: ir.Module, symbol: str) -> None:
        code = Code.define(module, symbol, I64, arguments=3)
        owner, arguments, _ = code.arguments
        self._body(Python(code), owner, arguments)


class Python:
    """The C interface of Python, in generated code. Objects are addresses."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def __getitem__(self, singleton: str) -> Int:
        return self.code.symbol(f"actop_{singleton}")

    def type_of(self, instance: Int) -> Int:
        return self.code.read(instance, _TYPE_OFFSET)

    def length(self, items: Int) -> Int:
        return self.code.call_word("PyTuple_Size", items)

    def item(self, items: Int, index: IntLike) -> Int:
        return self.code.call_word("PyTuple_GetItem", items, index)

    def as_int(self, number: Int) -> Int:
        return self.code.call_word("PyLong_AsLongLong", number)

    def float_bits(self, number: Int) -> Int:
        value = self.code.call("PyFloat_AsDouble", F64, number)
        return self.code.integer(self.code.builder.bitcast(value, I64))

    def call(self, function: Int, *args: Int) -> Int:
        """A new reference to the result, or zero if the call raised."""
        return self.code.call_word(
            "PyObject_Vectorcall", function, self.code.words(*args, 0), len(args), 0
        )

    def release(self, instance: Int) -> None:
        self.code.call("Py_DecRef", VOID, instance)

    def give_none(self) -> None:
        self.code.call("Py_IncRef", VOID, self["None"])
        self.code.give(self["None"])

    def new_int(self, value: Int) -> Int:
        return self.code.call_word("PyLong_FromLongLong", value)

    @contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.code.call_word("PyEval_SaveThread")
        yield
        self.code.call("PyEval_RestoreThread", VOID, state)

    def raise_if(self, failed: Int) -> None:
        """Returns with the exception that a failed call has set."""
        with self.code.when(failed, likely=False):
            self.code.give(0)
