"""CuPy arrays and numba device arrays. Neither library is imported before the user has."""

import functools
import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays.kind import Allocator, Array, Kind, Result, View
from actop.arrays.method import Method
from actop.arrays.numpy_kind import NUMBERS, as_float, float_name, numpy_dtype, promote
from actop.launch.backend import Backend, Queue
from actop.launch.cuda import compiler, driver
from actop.launch.cuda.backend import cuda
from actop.launch.layout import Layout


class _DeviceKind(Kind):
    """A GPU array with NumPy's dtypes, shapes and strides."""

    def admit(self, method: Method, values: Sequence[Any]) -> tuple[tuple[Array, ...], str]:
        dtype = promote(method.names, values, method.leading)
        beside = next(filter(self.owns, values))

        def convert(name: str, value: Any) -> Array:
            if type(value) in NUMBERS:
                return self._scalar(as_float(name, value), method.precision(dtype).name, beside)
            if not self.owns(value):  # a NumPy scalar
                return self._scalar(float(value), float_name(value.dtype) or "float64", beside)
            return value if float_name(value.dtype) else self._converted(value, np.dtype("float64"))

        return tuple(map(convert, method.names, values)), dtype

    def layout(self, array: Array) -> Layout:
        return Layout(float_name(array.dtype) or str(array.dtype), array.shape, array.strides)

    def copy(self, array: Array) -> Array:
        return self._converted(array, array.dtype)

    def backend(self, device: int) -> Backend:
        return cuda(device)

    @abstractmethod
    def _scalar(self, value: float, dtype: str, beside: Array) -> Array: ...

    @abstractmethod
    def _converted(self, array: Array, dtype: np.dtype[Any]) -> Array: ...


class CupyKind(_DeviceKind):
    name = "CuPy array"

    @property
    def _cupy(self) -> Any:
        return sys.modules.get("cupy")

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(self._cupy, "ndarray", ()))

    def address(self, array: Array) -> int:
        return array.data.ptr

    def view(self, array: Array) -> View:
        return View(array.data.ptr, self.layout(array), array.device.id)

    def allocator(self, result: Result, prototype: Array) -> Allocator:
        cupy, dtype = self._cupy, numpy_dtype(result.dtype)

        def allocate(like: Array) -> Array:
            with like.device:
                if result.follows_prototype:
                    return cupy.empty_like(like, dtype)
                return cupy.empty(result.shape, dtype)

        return allocate

    def queue(self, arrays: Sequence[Array]) -> Queue:
        stream: int = self._cupy.cuda.get_current_stream(arrays[0].device.id).ptr
        return lambda: stream

    def _scalar(self, value: float, dtype: str, beside: Array) -> Array:
        with beside.device:
            return self._cupy.full((), value, numpy_dtype(dtype))

    def _converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        with array.device:
            return array.astype(dtype)


class NumbaKind(_DeviceKind):
    """numba has no current stream; each array carries one.

    The kernel runs on the first input's, after what the others hold and before what they get next.
    """

    name = "numba device array"

    def owns(self, value: object) -> bool:
        return getattr(type(value), "__cuda_ndarray__", False) is True

    def view(self, array: Array) -> View:
        address = array.__cuda_array_interface__["data"][0] or 0
        current = compiler.load_numba_cuda().get_current_device
        return View(
            address, self.layout(array), driver.device_of(address) if address else current().id
        )

    def allocator(self, result: Result, prototype: Array) -> Allocator:
        strides, step = [0] * len(result.shape), numpy_dtype(result.dtype).itemsize
        order = list(range(len(strides)))
        if result.follows_prototype:
            order.sort(key=lambda axis: -abs(prototype.strides[axis]))
        for axis in reversed(order):
            strides[axis], step = step, step * max(result.shape[axis], 1)
        return lambda like: self._empty(
            result.shape, numpy_dtype(result.dtype), like, tuple(strides)
        )

    def queue(self, arrays: Sequence[Array]) -> Queue:
        first, *others = _streams(arrays)
        if others:
            self._device(arrays[0]).order(others, [first])
        return lambda: first

    def after_launch(self, arrays: Sequence[Array]) -> None:
        first, *others = _streams(arrays)
        if others:
            self._device(arrays[0]).order([first], others)

    def _device(self, array: Array) -> driver.Device:
        return cuda(self.view(array).device).device

    def _on_gpu_of(self, array: Array) -> Any:
        """numba allocates, copies and launches on the current GPU, wherever the array is."""
        return compiler.load_numba_cuda().gpus[self.view(array).device]

    def _empty(
        self, shape: tuple[int, ...], dtype: Any, beside: Array, strides: Any = None
    ) -> Array:
        with self._on_gpu_of(beside):
            return compiler.load_numba_cuda().device_array(
                shape, dtype, strides, stream=beside.stream
            )

    def _scalar(self, value: float, dtype: str, beside: Array) -> Array:
        result = self._empty((), numpy_dtype(dtype), beside)
        with self._on_gpu_of(beside):
            result.copy_to_device(np.array(value, result.dtype), stream=beside.stream)
        return result

    def _converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        result = self._empty(array.shape, dtype, array)
        if array.size:
            with self._on_gpu_of(array):
                kernel = _copy_kernel(self._device(array).generation())
                kernel.forall(array.size, stream=array.stream)(array, result)
        return result


def _streams(arrays: Sequence[Array]) -> list[int]:
    """The handles of the arrays' streams, once each."""
    handles = (getattr(array.stream, "handle", array.stream) for array in arrays)
    is_per_thread = compiler.load_numba_cuda().config.CUDA_PER_THREAD_DEFAULT_STREAM
    default = driver.PER_THREAD_STREAM if is_per_thread else 0
    return list(dict.fromkeys(int(getattr(h, "value", h) or 0) or default for h in handles))


@functools.cache
def _copy_kernel(generation: int) -> Any:
    """One for each generation of a context, because numba's handles do not outlive it."""
    numba_cuda = compiler.load_numba_cuda()
    grid = numba_cuda.grid

    def copy(source: Any, target: Any) -> None:
        index = grid(1)
        if index < source.size:
            target.flat[index] = source.flat[index]

    return numba_cuda.jit(copy)


CUPY, NUMBA = CupyKind(), NumbaKind()
