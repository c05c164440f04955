"""NumPy arrays, and whatever NumPy can read."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from actop.arrays.library import CPU, Array, Library, Result, unsupported
from actop.arrays.routine import Routine, as_returned, as_tuple
from actop.codegen.storage import FLOATS
from actop.kernels.cpu import Cpu
from actop.launch.cpu.driver import CHOSEN_POOL
from actop.launch.layout import Layout
from actop.launch.native.allocate import ndarray_allocator
from actop.launch.native.arrays import readers
from actop.launch.plan import Allocator, Backend

NUMBERS = (float, int, bool)
"""Python's own numbers, which never widen an array. NumPy's float64 is a subclass, and does."""

_HOST_MEMORY = (1, 3)  # DLPack's device types: ordinary and pinned
_NAMES: dict[type, str] = {np.float16: "float16", np.float32: "float32", np.float64: "float64"}


def float_name(dtype: np.dtype[Any]) -> str | None:
    """The name of a float type that actop computes with; `dtype.name` takes microseconds."""
    name = _NAMES.get(dtype.type) or dtype.type.__name__
    return name if name in FLOATS else None


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(sys.modules["ml_dtypes"].bfloat16 if name == "bfloat16" else name)


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" or bool(float_name(dtype))


def as_number(name: str, value: Any) -> Any:
    """A real number, of a type that the short path reads. NumPy's keep theirs, for promotion."""
    if isinstance(value, np.generic) and _is_real(value.dtype):
        readers[type(value)] = None
        return value
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    return value if type(value) in NUMBERS else number


def _is_on_a_device(value: Any) -> bool:
    try:
        return value.__dlpack_device__()[0] not in _HOST_MEMORY
    except (AttributeError, BufferError, TypeError):
        return hasattr(value, "__cuda_array_interface__")


class NumpyLike(Library):
    """A library with NumPy's dtypes, shapes and strides."""

    def dtypes(self, routine: Routine, inputs: Sequence[Array]) -> tuple[str, list[str]]:
        own = [None if type(value) in NUMBERS else value.dtype for value in inputs]
        for name, dtype in zip(routine.names, own, strict=True):
            if dtype is not None and not _is_real(dtype):
                raise unsupported(name, dtype)
        deciding = [dtype for dtype in own[routine.leading :] if dtype is not None]
        # As a ufunc does: np.result_type has no answer for bfloat16 with float16.
        common = reduce(
            lambda a, b: np.add.resolve_dtypes((a, b, None))[-1], deciding or [np.dtype(float)]
        )
        promoted = float_name(common) or "float64"
        working = routine.precision(promoted).name
        return promoted, [working if d is None else float_name(d) or "float64" for d in own]

    def layout(self, array: Array) -> Layout:
        return Layout(float_name(array.dtype) or array.dtype.name, array.shape, array.strides)

    def result_layout(self, result: Result, prototype: Array) -> Layout:
        is_reordered = result.follows_prototype and not prototype.flags["C_CONTIGUOUS"]
        order = prototype.strides if is_reordered else result.order
        return Layout.dense(result.dtype, result.shape, order)


class Numpy(NumpyLike):
    name = "NumPy array"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def admit(self, name: str, value: Any) -> Array:
        if type(value) in NUMBERS or (isinstance(value, np.generic) and _is_real(value.dtype)):
            return as_number(name, value)
        if not isinstance(value, np.ndarray) and _is_on_a_device(value):
            raise TypeError(
                f"{name} is a {type(value).__name__} on a GPU, and actop does not copy it: "
                "pass a CUDA tensor, a CuPy array or a numba device array"
            )
        try:
            return _in_native_order(np.asarray(value))
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None

    def location(self, array: Array) -> tuple[int, int]:
        return array.__array_interface__["data"][0], CPU

    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        layout = self.result_layout(result, prototype)
        is_like = result.follows_prototype and prototype.flags.c_contiguous
        return layout, ndarray_allocator(numpy_dtype(result.dtype), None if is_like else layout)

    def backend(self, arrays: Sequence[Array]) -> Backend:
        return Cpu(limit=None, pool=CHOSEN_POOL)

    def after(
        self, arrays: Sequence[Array], new: Sequence[Result | None]
    ) -> Callable[..., Any] | None:
        """A new result without axes becomes a scalar, as a ufunc's does."""
        is_scalar = [result is not None and not result.shape for result in new]

        def with_scalars(returned: Any) -> Any:
            pairs = zip(as_tuple(returned), is_scalar, strict=True)
            return as_returned([result[()] if scalar else result for result, scalar in pairs])

        return with_scalars if any(is_scalar) else None

    def stage(self, name: str, out: Array) -> Array:
        if not out.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return _in_native_order(np.asarray(out))

    def deliver(self, out: Array, written: Array) -> Array:
        if not out.dtype.isnative:
            np.asarray(out)[...] = written
        return out


def _in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


NUMPY = Numpy()
