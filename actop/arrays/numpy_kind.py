"""NumPy arrays, and whatever NumPy can read."""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from actop.arrays.kind import CPU, Allocator, Array, Kind, Result, View, unsupported
from actop.arrays.method import Method
from actop.codegen.storage import ITEMSIZE
from actop.launch.backend import Backend, Queue
from actop.launch.cpu.backend import cpu
from actop.launch.layout import Layout
from actop.launch.native.allocate import ndarray_like

NUMBERS = (float, int, bool)
"""Python's own numbers, which never widen an array. NumPy's float64 is a subclass, and does."""

_HOST_MEMORY = (1, 3)  # DLPack's device types: ordinary and pinned
_NAMES: dict[type, str] = {np.float16: "float16", np.float32: "float32", np.float64: "float64"}


def float_name(dtype: np.dtype[Any]) -> str | None:
    """The name of a float type that actop computes with; `dtype.name` takes microseconds."""
    name = _NAMES.get(dtype.type) or dtype.type.__name__
    return name if name in ITEMSIZE else None


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(sys.modules["ml_dtypes"].bfloat16 if name == "bfloat16" else name)


def promote(names: Sequence[str], values: Sequence[Any], leading: int) -> str:
    """The result's dtype, for Python numbers and arrays with NumPy dtypes."""
    dtypes = []
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if type(value) not in NUMBERS:
            if value.dtype.kind not in "iub" and not float_name(value.dtype):
                raise unsupported(name, value.dtype)
            dtypes += [value.dtype] * (index >= leading)
    if not dtypes:
        return "float64"
    # As a ufunc does: np.result_type has no answer for bfloat16 with float16.
    common = reduce(lambda a, b: np.add.resolve_dtypes((a, b, None))[-1], dtypes)
    return float_name(common) or "float64"


def as_float(name: str, number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def _read(name: str, value: Any) -> Any:
    if type(value) is np.ndarray or type(value) in NUMBERS:
        return value
    if not isinstance(value, np.ndarray) and _is_on_a_device(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} on a GPU, and actop does not copy it: "
            "pass a CUDA tensor, a CuPy array or a numba device array"
        )
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def _is_on_a_device(value: Any) -> bool:
    try:
        return value.__dlpack_device__()[0] not in _HOST_MEMORY
    except (AttributeError, BufferError, TypeError):
        return hasattr(value, "__cuda_array_interface__")


class NumpyKind(Kind):
    name = "NumPy array"
    reads_natively = True

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def admit(self, method: Method, values: Sequence[Any]) -> tuple[tuple[Array, ...], str]:
        names = method.names
        values = [_read(name, value) for name, value in zip(names, values, strict=True)]
        dtype = promote(names, values, method.leading)
        return tuple(
            map(partial(self._convert, method.precision(dtype).name), names, values)
        ), dtype

    def _convert(self, working_dtype: str, name: str, value: Any) -> Array:
        if type(value) in NUMBERS:
            return np.array(as_float(name, value), working_dtype)
        if not float_name(value.dtype):
            return value.astype(np.float64)
        return value if value.dtype.isnative else value.astype(value.dtype.type)

    def layout(self, array: Array) -> Layout:
        return Layout(float_name(array.dtype) or str(array.dtype), array.shape, array.strides)

    def view(self, array: Array) -> View:
        return View(array.__array_interface__["data"][0], self.layout(array), CPU)

    def allocator(self, result: Result, prototype: Array) -> Allocator:
        dtype = numpy_dtype(result.dtype)
        if not result.follows_prototype:
            return lambda _: np.empty(result.shape, dtype)
        return (
            ndarray_like.bind() if prototype.dtype == dtype else partial(np.empty_like, dtype=dtype)
        )

    def copy(self, array: Array) -> Array:
        return array.copy(order="K")

    def backend(self, device: int) -> Backend:
        return cpu

    def queue(self, arrays: Sequence[Array]) -> Queue:
        return sys.maxsize.__int__  # NumPy has no thread limit of its own

    def check_out(self, name: str, out: Array) -> None:
        if not out.flags.writeable:
            raise ValueError(f"{name} is read-only")

    def stage(self, out: Array) -> Array:
        plain = np.asarray(out)
        return plain if plain.dtype.isnative else plain.astype(plain.dtype.type)

    def deliver(self, out: Array | None, written: Array) -> Array:
        if out is None:
            return written if written.ndim else written[()]
        if not out.dtype.isnative:
            np.asarray(out)[...] = written
        return out


NUMPY = NumpyKind()
