"""New arrays and views without the argument parsing, which takes longer than a small kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actop.codegen.builder import WORD, Int
from actop.launch import jit
from actop.launch.job import to_bytes
from actop.launch.layout import Layout
from actop.launch.native import recycle
from actop.launch.native.arrays import (
    WRITEABLE,
    NdArray,
    numpy_api,
    read_ndarray,
    read_tensor,
    registered,
)
from actop.launch.native.python import Builtin, Python
from actop.launch.plan import Allocator

_NEW_FROM_DESCR, _SET_BASE = 94, 282  # their places in NumPy's table of C functions

jit.provide("actop_new_array", numpy_api(_NEW_FROM_DESCR))
jit.provide("actop_set_base", numpy_api(_SET_BASE))


def _new_ndarray(py: Python, bound: Int, arguments: Int) -> None:
    """(prototype) -> ndarray. Bind it to (dtype, itemsize, layout).

    `layout` is the words of the shape and then of the strides. None means the prototype's shape.
    """
    code, (dtype, itemsize, layout) = py.code, (py.item(bound, place) for place in range(3))
    ndim, shape, strides = (code.variable(0) for _ in range(3))
    with code.either(layout == py["None"]) as (like_prototype, given):
        with like_prototype:
            prototype = read_ndarray(py, code.word(arguments, 0))
            ndim.value, shape.value = prototype.ndim, prototype.shape
        with given:
            ndim.value, shape.value = py.length(layout) // (2 * WORD), py.content(layout)
            strides.value = shape.value + ndim.value * WORD
    size = code.variable(py.as_int(itemsize))
    with code.range(0, ndim.value) as axis:
        size.value *= code.word(shape.value, axis)

    def create(data: Int) -> Int:
        """NumPy allocates if `data` is zero, and would then take any flag to mean F order."""
        kind, flags = registered(py, "ndarray"), code.c_int(code.choose(data == 0, 0, WRITEABLE))
        geometry = code.c_int(ndim.value), shape.value, strides.value
        return code.call_word("actop_new_array", kind, py.retain(dtype), *geometry, data, flags, 0)

    code.give(recycle.allocate(py, size.value, create))


def _ndarray_view(py: Python, bound: Int, arguments: Int) -> None:
    """(ndarray) -> a view of it. Bind it to the words of an offset, a shape and strides."""
    code, array, words = py.code, py.code.word(arguments, 0), py.content(bound)
    ndim, header = py.length(bound) // (2 * WORD), read_ndarray(py, array)
    kind, dtype = registered(py, "ndarray"), py.retain(code.read(array, NdArray.dtype.offset))
    geometry = code.c_int(ndim), words + WORD, words + (ndim + 1) * WORD
    data, flags = header.data + code.word(words, 0), code.c_int(header.element & WRITEABLE)
    view = code.call_word("actop_new_array", kind, dtype, *geometry, data, flags, 0)
    py.raise_if(view == 0)
    code.call_int("actop_set_base", view, py.retain(array))  # which a new view cannot refuse
    code.give(view)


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


_ndarrays = Builtin("new_ndarray", _new_ndarray)
_views = Builtin("ndarray_view", _ndarray_view)
tensor_like = Builtin("tensor_like", _tensor_like)


def ndarray_allocator(dtype: np.dtype[Any], layout: Layout | None) -> Allocator:
    """An allocator of ndarrays. Without a layout, they are C-ordered in the prototype's shape."""
    with jit.lock:
        recycle.install()
    words = layout and to_bytes([*layout.shape, *layout.strides])
    return _ndarrays.bind((dtype, dtype.itemsize, words))


def ndarray_viewer(layout: Layout, offset: int) -> Callable[[Any], Any]:
    """A function that views any ndarray with this shape and these strides. It checks nothing."""
    return _views.bind(to_bytes([offset, *layout.shape, *layout.strides]))
