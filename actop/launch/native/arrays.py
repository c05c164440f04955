"""Reads a NumPy array from its C struct, and a tensor through DLPack's table of C functions."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char, c_int, c_int32, c_uint8, c_uint16, c_void_p, py_object
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actop.codegen.builder import I8, I32, WORD, Int, Variable
from actop.launch.native.python import HEADER_SIZE, Fields, Python, capsule_address, share

_WRITEABLE = 0x400


class _Array(ctypes.Structure):
    _fields_ = (
        ("header", c_char * HEADER_SIZE),
        ("data", c_void_p),
        ("ndim", c_int),
        *((name, c_void_p) for name in ("shape", "strides", "base", "dtype")),
        ("flags", c_int),
    )


class _DType(ctypes.Structure):
    _fields_ = (
        ("header", c_char * HEADER_SIZE),
        ("scalar_type", c_void_p),
        *((name, c_char) for name in ("kind", "letter", "byte_order", "unused")),
        ("number", c_int),
        ("flags", ctypes.c_uint64),
        ("itemsize", ctypes.c_ssize_t),
    )


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", ctypes.c_int64),
        ("ndim", c_int32),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *((name, c_void_p) for name in ("shape", "strides", "byte_offset")),
    )


class _DLPackTable(ctypes.Structure):
    _fields_ = (
        *(("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("previous", c_void_p)),
        *((name, c_void_p) for name in ("allocate", "export", "wrap", "view", "stream")),
    )


class StorageOffsets(NamedTuple):
    """Bytes from the start of one C structure to a field, on the way to a tensor's storage."""

    tensor: int  # in the Python object
    storage: int  # in the tensor
    start: int  # in the storage: its first byte
    size: int  # in the storage: how many it has


_QUESTIONS = ("modes", "grad_enabled", "inference_enabled", "is_negated", "is_inference")


class Known(ctypes.Structure):
    """The array types that generated code can read. The tensor's fields start as null."""

    _fields_ = (
        *((name, py_object) for name in ("ndarray", "tensor", "parameter")),
        ("view", c_void_p),
        *((f"{name}_offset", c_void_p) for name in StorageOffsets._fields),
        *((name, py_object) for name in ("requires_grad", *_QUESTIONS)),
    )


_known = Known(np.ndarray)
share("actop_known", _known)


def register_tensors(
    types: tuple[type, type], table: object, offsets: StorageOffsets, **questions: object
) -> None:
    """Lets tensors take the short path.

    `questions` are torch's functions for the names in `_QUESTIONS`. `modes` is a tuple of them,
    each beside the answer that it must give.
    """
    functions = _DLPackTable.from_address(capsule_address(table, b"dlpack_exchange_api"))
    if functions.major != 1 or not functions.view:
        raise RuntimeError(f"actop cannot read tensors through DLPack {functions.major}")
    _known.view, _known.requires_grad = functions.view, sys.intern("requires_grad")
    for name in _QUESTIONS:
        setattr(_known, name, questions[name])
    for name, offset in offsets._asdict().items():
        setattr(_known, f"{name}_offset", offset)
    _known.tensor, _known.parameter = types  # last, since it opens the path to other threads


def known(py: Python, name: str) -> Int:
    return Fields(py.code, Known, py.code.symbol("actop_known"))[name]


@dataclass
class Array:
    data: Int
    ndim: Int
    shape: Int  # the address of the extents
    strides: Int
    stride_unit: Int  # in bytes
    itemsize: Int
    element: Int  # tells dtypes apart, and read-only arrays from others
    device: Int  # zero for NumPy


def read_array(py: Python, instance: Int, on_failure: Callable[[], None]) -> Array:
    """`instance` must be an ndarray or of a registered tensor type."""
    code = py.code
    fields = {name: code.variable(0) for name in Array.__annotations__}

    def keep(array: Array) -> None:
        for name, variable in fields.items():
            variable.value = getattr(array, name)

    with code.either(py.type_of(instance) == known(py, "ndarray")) as (numpy, tensor):
        with numpy:
            keep(_read_ndarray(py, instance))
        with tensor:
            keep(_read_tensor(py, instance, on_failure))
    return Array(**{name: variable.value for name, variable in fields.items()})


def size_of(py: Python, array: Array) -> Int:
    size: Variable = py.code.variable(1)
    with py.code.range(0, array.ndim) as axis:
        size.value *= py.code.word(array.shape, axis)
    return size.value


def storage_span(py: Python, tensor: Int) -> tuple[Int, Int]:
    """Where a tensor's storage starts and ends. `read_array` must have shown that it has one."""

    def field(address: Int, name: str) -> Int:
        return py.code.read(address, known(py, f"{name}_offset"))

    storage = field(field(tensor, "tensor"), "storage")
    return field(storage, "start"), field(storage, "start") + field(storage, "size")


def _read_ndarray(py: Python, array: Int) -> Array:
    read = py.code.read
    dtype = read(array, _Array.dtype.offset)
    number = read(dtype, _DType.number.offset, I32)
    order = read(dtype, _DType.byte_order.offset, I8)
    return Array(
        data=read(array, _Array.data.offset),
        ndim=read(array, _Array.ndim.offset, I32),
        shape=read(array, _Array.shape.offset),
        strides=read(array, _Array.strides.offset),
        stride_unit=py.code.integer(1),
        itemsize=read(dtype, _DType.itemsize.offset),
        element=number << 16 | order | read(array, _Array.flags.offset, I32) & _WRITEABLE,
        device=py.code.integer(0),
    )


def _read_tensor(py: Python, tensor: Int, on_failure: Callable[[], None]) -> Array:
    code, read = py.code, py.code.read
    view = code.stack(ctypes.sizeof(_DLTensor) // WORD)
    with code.when(code.call_int(known(py, "view"), tensor, view) != 0, likely=False):
        on_failure()
    itemsize = read(view, _DLTensor.bits.offset, I8) >> 3
    return Array(
        data=read(view, _DLTensor.data.offset) + read(view, _DLTensor.byte_offset.offset),
        ndim=read(view, _DLTensor.ndim.offset, I32),
        shape=read(view, _DLTensor.shape.offset),
        strides=read(view, _DLTensor.strides.offset),
        stride_unit=itemsize,
        itemsize=itemsize,
        element=read(view, _DLTensor.code.offset, I32),
        device=read(view, _DLTensor.device.offset),
    )
