"""Reads the address, shape and dtype of an array, in generated code.

A NumPy array is read from its C structure, and a tensor through DLPack's table of C functions.
Any other type needs a Python function that describes it.
"""

import ctypes
import importlib
import sys
from collections.abc import Callable
from ctypes import c_char, c_int, c_int32, c_uint8, c_uint16, c_void_p, py_object
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actop.codegen.builder import I8, I32, WORD, Int
from actop.launch.native.python import HEADER_SIZE, Builtin, Fields, Python, capsule_address, share

MOST_AXES = 64
WRITEABLE = 0x400


class NdArray(ctypes.Structure):
    _fields_ = (
        ("header", c_char * HEADER_SIZE),
        ("data", c_void_p),
        ("ndim", c_int),
        *((name, c_void_p) for name in ("shape", "strides", "base", "dtype")),
        ("flags", c_int),
        *((name, c_void_p) for name in ("weak_references", "buffer_info", "memory_handler")),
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

    in_object: int  # to the tensor
    in_tensor: int  # to the storage
    to_start: int  # in the storage
    to_size: int


class Watcher(NamedTuple):
    """A way in which torch can watch a call."""

    question: Any  # a function, or a dict that holds the answer
    key: str | None  # in that dict
    when_off: object  # the very object that the answer is then
    matters: Callable[[], bool] = partial(bool, True)  # asked after any other answer


class TorchFunctions(NamedTuple):
    """What generated code calls to ask about a tensor."""

    modes: tuple[Watcher, ...]
    grad_enabled: Callable[[], bool]
    inference_enabled: Callable[[], bool]
    default_dtype: Callable[[], object]
    is_negated: Callable[..., bool]
    is_inference: Callable[..., bool]
    is_autocasting: Callable[[], bool]  # on any device that has kernels
    autocast_dtype: Callable[..., object]  # on a tensor's device


class _Registry(ctypes.Structure):
    """All that generated code knows of the array libraries. torch's fields start as null."""

    _fields_ = (
        *(
            (name, py_object)
            for name in ("ndarray", "readers", "requires_grad", "tensor", "parameter")
        ),
        *((name, py_object) for name in TorchFunctions._fields),
        *((name, c_void_p) for name in ("view", *StorageOffsets._fields)),
    )


readers: dict[type, Callable[[Any], tuple[Any, ...]] | None] = dict.fromkeys((float, int, bool))
"""None for a type of number. For a type of array, a function that describes one.

It gives (address, dtype's number, itemsize, a number for its device, shape, strides in bytes).
"""

_registry = _Registry(np.ndarray, readers, sys.intern("requires_grad"))
share("actop_registry", _registry)


def numpy_api(place: int) -> int:
    """An entry of NumPy's table of C functions, whose places never change."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return c_void_p.from_address(capsule_address(capsule, None) + place * WORD).value or 0


def register_tensors(
    types: tuple[type, type], table: object, offsets: StorageOffsets, functions: TorchFunctions
) -> None:
    """Opens the short path to tensors of these two types."""
    dlpack = _DLPackTable.from_address(capsule_address(table, b"dlpack_exchange_api"))
    if dlpack.major != 1 or not dlpack.view:
        raise RuntimeError(f"actop cannot read tensors through DLPack {dlpack.major}")
    for name, value in {"view": dlpack.view, **offsets._asdict(), **functions._asdict()}.items():
        setattr(_registry, name, value)
    _registry.tensor, _registry.parameter = types  # last, since other threads may be calling


def registered(py: Python, name: str) -> Int:
    return Fields(py.code, _Registry, py.code.symbol("actop_registry"))[name]


@dataclass
class Header:
    """An array as generated code sees it."""

    data: Int
    ndim: Int
    shape: Int  # the address of the extents
    strides: Int
    stride_unit: Int  # in bytes
    itemsize: Int
    element: Int  # tells dtypes apart, and read-only arrays from others
    device: Int


def reader_of(py: Python, kind: Int) -> Int:
    """A type's entry in `readers`, or zero. Entries stay for ever, so it needs no reference."""
    reader = py.lookup(registered(py, "readers"), kind)
    py.release(reader)
    return reader


def read_array(py: Python, instance: Int, reader: Int, on_failure: Callable[[], None]) -> Header:
    """Reads an ndarray, or through its `reader`, or if that is zero as a tensor."""
    code = py.code
    fields = {name: code.variable(0) for name in Header.__annotations__}

    def keep(header: Header) -> None:
        for name, variable in fields.items():
            variable.value = getattr(header, name)

    with code.either(py.type_of(instance) == registered(py, "ndarray")) as (numpy, other):
        with numpy:
            keep(read_ndarray(py, instance))
        with other, code.either(reader == 0) as (tensor, described):
            with tensor:
                keep(read_tensor(py, instance, on_failure))
            with described:
                keep(_read_description(py, py.call(reader, instance), on_failure))
    return Header(**{name: variable.value for name, variable in fields.items()})


def read_ndarray(py: Python, array: Int) -> Header:
    read = py.code.read
    dtype = read(array, NdArray.dtype.offset)
    number = read(dtype, _DType.number.offset, I32)
    order = read(dtype, _DType.byte_order.offset, I8)
    return Header(
        data=read(array, NdArray.data.offset),
        ndim=read(array, NdArray.ndim.offset, I32),
        shape=read(array, NdArray.shape.offset),
        strides=read(array, NdArray.strides.offset),
        stride_unit=py.code.integer(1),
        itemsize=read(dtype, _DType.itemsize.offset),
        element=number << 16 | order | read(array, NdArray.flags.offset, I32) & WRITEABLE,
        device=py.code.integer(0),
    )


def read_tensor(py: Python, tensor: Int, on_failure: Callable[[], None]) -> Header:
    code, read = py.code, py.code.read
    view = code.stack(ctypes.sizeof(_DLTensor) // WORD)
    with code.when(code.call_int(registered(py, "view"), tensor, view) != 0, likely=False):
        on_failure()
    itemsize = read(view, _DLTensor.bits.offset, I8) >> 3
    return Header(
        data=read(view, _DLTensor.data.offset) + read(view, _DLTensor.byte_offset.offset),
        ndim=read(view, _DLTensor.ndim.offset, I32),
        shape=read(view, _DLTensor.shape.offset),
        strides=read(view, _DLTensor.strides.offset),
        stride_unit=itemsize,
        itemsize=itemsize,
        element=read(view, _DLTensor.code.offset, I32),  # its lowest byte is DLPack's type code
        device=read(view, _DLTensor.device.offset),
    )


def _read_description(py: Python, description: Int, on_failure: Callable[[], None]) -> Header:
    code = py.code
    with code.when(description == 0, likely=False):
        on_failure()
    *numbers, shape, strides = (py.item(description, place) for place in range(6))
    data, element, itemsize, device = map(py.as_int, numbers)
    ndim = py.length(shape)

    def integers(items: Int) -> Int:
        address = code.stack(MOST_AXES)
        with code.range(0, ndim.min(MOST_AXES)) as axis:
            code.set_word(address, axis, py.as_int(py.item(items, axis)))
        return address

    one = code.integer(1)
    header = Header(data, ndim, integers(shape), integers(strides), one, itemsize, element, device)
    py.release(description)
    return header


def storage_span(py: Python, tensor: Int) -> tuple[Int, Int]:
    """Where a tensor's storage starts and ends. `read_tensor` must have shown that it has one."""

    def field(address: Int, name: str) -> Int:
        return py.code.read(address, registered(py, name))

    storage = field(field(tensor, "in_object"), "in_tensor")
    return field(storage, "to_start"), field(storage, "to_start") + field(storage, "to_size")


def _storage_spans(py: Python, _: Int, arguments: Int) -> None:
    """(a tuple of tensors that have storage) -> bytes, with the `storage_span` of each as words."""
    code, tensors = py.code, py.code.word(arguments, 0)
    spans = py.new_bytes(code.integer(0), py.length(tensors) * 2 * WORD)
    py.raise_if(spans == 0)
    with code.range(0, py.length(tensors)) as index:
        for side, address in enumerate(storage_span(py, py.item(tensors, index))):
            code.set_word(py.content(spans), index * 2 + side, address)
    code.give(spans)


storage_spans = Builtin("storage_spans", _storage_spans)
