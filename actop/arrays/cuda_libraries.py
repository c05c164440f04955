"""CuPy arrays and numba device arrays. Neither library is imported before the user has."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from actop.arrays.imports import lazy, needing_cupy
from actop.arrays.library import Array, Result, Scope
from actop.arrays.numpy_library import NumpyLike, as_number, numpy_dtype
from actop.kernels.cuda import Cuda
from actop.launch.cuda import compiler, driver
from actop.launch.cuda.devices import gpu
from actop.launch.layout import Layout
from actop.launch.native.arrays import readers
from actop.launch.plan import Allocator, Backend


@lazy
def _cupy() -> Any:
    with needing_cupy():
        import cupy
    return cupy


class _OnGpu(NumpyLike):
    describe: Callable[[Array], tuple[Any, ...]]  # its entry in `readers`

    @property
    def namespace(self) -> Any:
        return _cupy()

    def admit(self, name: str, value: Any) -> Array:
        return self.stage(value) if self.owns(value) else as_number(name, value)

    def stage(self, out: Array) -> Array:
        readers.setdefault(type(out), self.describe)
        return out


class _Cupy(_OnGpu):
    name = "CuPy array"
    describe = attrgetter("data.ptr", "dtype.num", "itemsize", "data.device_id", "shape", "strides")

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def stage(self, out: Array) -> Array:
        _cupy()  # which refuses a build for ROCm, whose addresses mean nothing to NVIDIA's driver
        return super().stage(out)

    def location(self, array: Array) -> tuple[int, int]:
        return array.data.ptr, array.data.device_id

    def viewer(self, layout: Layout, offset: int) -> Callable[[Array], Array]:
        make, dtype = _cupy().ndarray, numpy_dtype(layout.dtype)
        return lambda array: make(layout.shape, dtype, array.data + offset, layout.strides)

    def scope(self, arrays: Sequence[Array]) -> Scope:
        cuda, ordinal, stay = _cupy().cuda, self.device(arrays[0]), nullcontext()
        return lambda: stay if cuda.runtime.getDevice() == ordinal else cuda.Device(ordinal)

    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        cupy, dtype, device = sys.modules["cupy"], numpy_dtype(result.dtype), prototype.device
        layout = self.result_layout(result, prototype)
        is_like = result.follows_prototype and prototype.flags.c_contiguous
        readers.setdefault(cupy.ndarray, self.describe)  # the input may be of a subclass

        def allocate(like: Array) -> Array:
            if cupy.cuda.runtime.getDevice() != device.id:
                with cupy.cuda.Device(device.id):
                    return allocate(like)
            if is_like:
                return cupy.ndarray(like.shape, dtype)
            memory = cupy.cuda.alloc(layout.size * layout.itemsize)
            return cupy.ndarray(layout.shape, dtype, memory, layout.strides)

        return layout, allocate

    def backend(self, arrays: Sequence[Array]) -> Backend:
        current, ordinal = sys.modules["cupy"].cuda.get_current_stream, arrays[0].device.id
        return Cuda(ordinal, lambda: current(ordinal).ptr)


class _Numba(_OnGpu):
    """numba has no current stream; each array carries one.

    The kernel runs on the first input's, after what the others hold and before what they get next.
    """

    name = "numba device array"

    def owns(self, value: object) -> bool:
        return getattr(type(value), "__cuda_ndarray__", False) is True

    def describe(self, array: Array) -> tuple[Any, ...]:
        address, ordinal = self.location(array)
        place = _handle(array.stream) << 8 | ordinal  # a plan is for one stream
        return address, array.dtype.num, array.dtype.itemsize, place, array.shape, array.strides

    def location(self, array: Array) -> tuple[int, int]:
        if address := array.device_ctypes_pointer.value:
            return address, driver.ordinal_of(address)
        return 0, compiler.load_numba_cuda().get_current_device().id

    def allocator(self, result: Result, prototype: Array) -> tuple[Layout, Allocator]:
        cuda, dtype = compiler.load_numba_cuda(), numpy_dtype(result.dtype)
        layout, ordinal = self.result_layout(result, prototype), self.location(prototype)[1]
        is_like = result.follows_prototype and prototype.flags["C_CONTIGUOUS"]
        readers.setdefault(cuda.devicearray.DeviceNDArray, self.describe)

        def allocate(like: Array) -> Array:
            shape, strides = (like.shape, None) if is_like else layout[1:]
            with cuda.gpus[ordinal]:  # numba allocates on the current GPU
                return cuda.device_array(shape, dtype, strides, stream=like.stream)

        return layout, allocate

    def viewer(self, layout: Layout, offset: int) -> Callable[[Array], Array]:
        """Gives CuPy's views of the memory, since numba has no functions on arrays."""
        cupy, dtype = _cupy(), numpy_dtype(layout.dtype)
        steps = zip(layout.shape, layout.strides, strict=True)
        size = sum((n - 1) * max(step, 0) for n, step in steps) + dtype.itemsize

        def view(array: Array) -> Array:
            address, ordinal = self.location(array)
            memory = cupy.cuda.UnownedMemory(address + offset, size, array, ordinal)
            start = cupy.cuda.MemoryPointer(memory, 0)
            return cupy.ndarray(layout.shape, dtype, start, layout.strides)

        return view

    def scope(self, arrays: Sequence[Array]) -> Scope:
        cuda, ordinal, stream = _cupy().cuda, self.device(arrays[0]), self._stream(arrays)

        @contextmanager
        def on_stream() -> Iterator[None]:
            external = SimpleNamespace(__cuda_stream__=lambda: (0, stream()))
            with cuda.Device(ordinal), cuda.Stream.from_external(external):
                yield

        return on_stream

    def backend(self, arrays: Sequence[Array]) -> Backend:
        return Cuda(self.device(arrays[0]), self._stream(arrays))

    def _stream(self, arrays: Sequence[Array]) -> Callable[[], int]:
        """A function that makes the first array's stream wait for the others', and returns it."""
        ordinal, (first, *others) = self.location(arrays[0])[1], streams_of(arrays)

        def after_the_others() -> int:
            gpu(ordinal).order(others, [first])
            return first

        return after_the_others if others else first.__int__

    def after(
        self, arrays: Sequence[Array], new: Sequence[Result | None]
    ) -> Callable[..., Any] | None:
        ordinal, (first, *others) = self.location(arrays[0])[1], streams_of(arrays)

        def before_the_others(results: Any) -> Any:
            gpu(ordinal).order([first], others)
            return results

        return before_the_others if others else None


def _handle(stream: Any) -> int:
    return int(getattr(stream, "handle", stream))


def streams_of(arrays: Sequence[Array]) -> list[int]:
    """The handles of the arrays' streams, once each."""
    is_per_thread = compiler.load_numba_cuda().config.CUDA_PER_THREAD_DEFAULT_STREAM
    default = driver.PER_THREAD_STREAM if is_per_thread else driver.LEGACY_STREAM
    return list(dict.fromkeys(_handle(array.stream) or default for array in arrays))


CUPY, NUMBA = _Cupy(), _Numba()
