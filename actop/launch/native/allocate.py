"""`empty_like` without the argument parsing, which takes longer than a small kernel."""

import importlib
from ctypes import c_void_p

from actop.codegen.builder import I32, WORD, Int
from actop.launch import jit
from actop.launch.native.arrays import read_tensor
from actop.launch.native.python import Builtin, Python, capsule_address

_NEW_LIKE_ARRAY = 277  # its place in NumPy's table of C functions, which never changes
_KEEP_ORDER = 2


def numpy_api(place: int) -> int:
    """An entry of NumPy's table of C functions."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return c_void_p.from_address(capsule_address(capsule, None) + place * WORD).value or 0


jit.provide("actop_new_like_array", numpy_api(_NEW_LIKE_ARRAY))


def _ndarray_like(py: Python, _: Int, arguments: Int) -> None:
    """(prototype) -> ndarray"""
    prototype = py.code.word(arguments, 0)
    py.code.give(py.code.call_word("actop_new_like_array", prototype, I32(_KEEP_ORDER), 0, I32(0)))


def _tensor_like(py: Python, bound: Int, arguments: Int) -> None:
    """(prototype) -> make(its shape, its strides, dtype). Bind it to (make, dtype)."""
    code = py.code
    array = read_tensor(py, code.word(arguments, 0), on_failure=lambda: code.give(0))

    def integers(address: Int) -> Int:
        return py.new_tuple(array.ndim, lambda axis: py.new_int(code.word(address, axis)))

    shape, strides = integers(array.shape), integers(array.strides)
    result = py.call(py.item(bound, 0), shape, strides, py.item(bound, 1))
    py.release(shape)
    py.release(strides)
    code.give(result)


ndarray_like = Builtin("ndarray_like", _ndarray_like)
tensor_like = Builtin("tensor_like", _tensor_like)
