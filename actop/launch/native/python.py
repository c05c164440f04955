"""Generated functions as Python builtins, which cost a tenth of a ctypes call."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p, py_object
from typing import Any

from llvmlite import ir

from actop.codegen.builder import F64, I64, VOID, WORD, Code, Int, IntLike
from actop.launch import jit

_FASTCALL = 0x80
HEADER_SIZE = object.__basicsize__
_TYPE_OFFSET = HEADER_SIZE - ctypes.sizeof(c_void_p)
_SINGLETONS = {"None": None, "True": True, "False": False, "tuple": tuple}


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def c_api(name: str, result: type, *arguments: type) -> Callable[..., Any]:
    """A function of Python's own. Setting types on `ctypes.pythonapi` would affect other users."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_builtin = c_api("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
capsule_address = c_api("PyCapsule_GetPointer", c_void_p, py_object, ctypes.c_char_p)

for _name, _value in _SINGLETONS.items():
    jit.provide(f"actop_{_name}", id(_value))


def keep_forever(data: Any) -> int:
    """The address of a ctypes object, which stays valid even while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(py_object(data))
    return ctypes.addressof(data)


def share(symbol: str, data: Any) -> None:
    """Lets generated code use this structure by name."""
    jit.provide(symbol, keep_forever(data))


class Fields:
    """The word-sized fields of a ctypes structure at an address, in generated code."""

    def __init__(self, code: Code, layout: type[ctypes.Structure], address: Int) -> None:
        self._code, self._layout, self._address = code, layout, address

    def __getitem__(self, name: str) -> Int:
        return self._code.read(self._address, getattr(self._layout, name).offset)

    def __setitem__(self, name: str, value: IntLike) -> None:
        self._code.set_word(self._address, getattr(self._layout, name).offset // WORD, value)


class Builtin:
    """A function compiled when first bound. `body` gets `self` and the address of the arguments."""

    def __init__(self, name: str, body: Callable[["Python", Int, Int], None]) -> None:
        self._name, self._body = name, body
        self._definition: int | None = None  # the address of a _MethodDef
        self.call: Callable[..., Any] = self._first_call  # the function, bound to None

    def _first_call(self, *args: object) -> Any:
        self.call = self.bind()
        return self.call(*args)

    def address(self) -> int:
        """The address of the C function `(self, arguments, their count)`."""
        return jit.function(self._name, self._build)

    def bind(self, owner: object = None) -> Callable[..., Any]:
        if self._definition is None:
            definition = _MethodDef(self._name.encode(), self.address(), _FASTCALL)
            self._definition = keep_forever(definition)
        builtin: Callable[..., Any] = _new_builtin(self._definition, owner, None)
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
        return self.code.read(items, HEADER_SIZE)

    def item(self, items: Int, index: IntLike) -> Int:
        return self.code.word(items + tuple.__basicsize__, index)

    def item_address(self, items: Int, index: Int) -> Int:
        return items + tuple.__basicsize__ + index * WORD

    def set_item(self, items: Int, index: IntLike, value: Int) -> None:
        """Fills a place in a new tuple, which takes over the reference."""
        self.code.set_word(items + tuple.__basicsize__, index, value)

    def fields(self, instance: Int, kind: Any) -> dict[str, Int]:
        """The items of a NamedTuple of this class, by name."""
        return {name: self.item(instance, index) for index, name in enumerate(kind._fields)}

    def content(self, data: Int) -> Int:
        """The address of a bytes object's first byte."""
        return data + (bytes.__basicsize__ - 1)

    def new_bytes(self, address: Int, length: Int) -> Int:
        return self.code.call_word("PyBytes_FromStringAndSize", address, length)

    def attribute(self, instance: Int, name: Int) -> Int:
        return self.code.call_word("PyObject_GetAttr", instance, name)

    def lookup(self, table: Int, key: Int) -> Int:
        """A new reference to a dict's entry, or zero.

        Without a GIL, another thread could free a borrowed one before it was retained.
        """
        if not hasattr(ctypes.pythonapi, "PyDict_GetItemRef"):  # before 3.13, which has the GIL
            return self.retain(self.code.call_word("PyDict_GetItemWithError", table, key))
        found = self.code.stack(1)
        self.code.call_int("PyDict_GetItemRef", table, key, found)
        return self.code.word(found, 0)

    def has_raised(self) -> Int:
        return self.code.call_word("PyErr_Occurred") != 0

    def as_int(self, number: Int) -> Int:
        return self.code.call_word("PyLong_AsSsize_t", number)

    def float_bits(self, number: Int) -> Int:
        value = self.code.call("PyFloat_AsDouble", F64, number)
        return self.code.integer(self.code.builder.bitcast(value, I64))

    def call(self, function: Int, *args: Int) -> Int:
        """A new reference to the result, or zero if the call raised."""
        return self.code.call_word(
            "PyObject_Vectorcall", function, self.code.words(*args, 0), len(args), 0
        )

    def new_tuple(self, length: Int, item: Callable[[Int], Int]) -> Int:
        """`item` gives a new reference for each index."""
        items = self.code.call_word("PyTuple_New", length)
        self.raise_if(items == 0)
        with self.code.range(0, length) as index:
            self.set_item(items, index, item(index))
        return items

    def retain(self, instance: Int) -> Int:
        """Takes a new reference to an object. Like `release`, it does nothing with zero."""
        self.code.call("Py_IncRef", VOID, instance)
        return instance

    def call_for_int(self, function: Int, *args: Int) -> Int:
        """Returns with the exception if the call raises."""
        answer = self.call(function, *args)
        self.raise_if(answer == 0)
        value = self.as_int(answer)
        self.release(answer)
        return value

    def release(self, instance: Int) -> None:
        self.code.call("Py_DecRef", VOID, instance)

    def give_none(self) -> None:
        self.code.give(self.retain(self["None"]))

    def new_int(self, value: Int) -> Int:
        return self.code.call_word("PyLong_FromLongLong", value)

    @contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.code.call_word("PyEval_SaveThread")
        yield
        self.code.call("PyEval_RestoreThread", VOID, state)

    def raise_no_memory(self) -> None:
        """Returns with a MemoryError."""
        self.code.give(self.code.call_word("PyErr_NoMemory"))

    def raise_if(self, failed: Int) -> None:
        """Returns with the exception that a failed call has set."""
        with self.code.when(failed, likely=False):
            self.code.give(0)
