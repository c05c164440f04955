"""numba's device arrays take part in a layer as CuPy's views of their memory."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np

from actop.arrays.cuda_libraries import NUMBA, streams_of
from actop.arrays.library import Array
from actop.launch.cuda import compiler
from actop.launch.cuda.devices import gpu
from actop.layers.cublas import CUPY_ALGEBRA
from actop.layers.dispatch import Producer, Pullback
from actop.layers.epilogue import Epilogue


def forward(producer: Producer, a: Any, b: Any, epilogue: Epilogue, out: Any) -> Any:
    bridge = _Bridge([a, b, *epilogue.inputs, out])
    arguments = *bridge.arguments(a, b, epilogue), bridge.to_cupy(out)
    with bridge.ordered():
        y = producer.forward(CUPY_ALGEBRA, *arguments)
    return bridge.to_numba(y) if out is None else out


def vjp(producer: Producer, a: Any, b: Any, epilogue: Epilogue) -> tuple[Any, Pullback]:
    bridge = _Bridge(values := (a, b, *epilogue.inputs))
    arguments = bridge.arguments(a, b, epilogue)
    with bridge.ordered():
        y, backward = producer.vjp(CUPY_ALGEBRA, *arguments)
    return bridge.to_numba(y), partial(_backward, backward, values)


def _backward(backward: Pullback, values: tuple[Any, ...], dy: Any, *, wrt: Any = None) -> Any:
    bridge = _Bridge([*values, dy])
    with bridge.ordered():
        found = backward(bridge.to_cupy(dy), wrt=wrt)
    if isinstance(found, tuple):
        return tuple(map(bridge.to_numba, found))
    return bridge.to_numba(found)


class _Bridge:
    def __init__(self, values: Sequence[Any]) -> None:
        arrays = list(filter(NUMBA.owns, values))
        self._ordinal, self._stream = NUMBA.location(arrays[0])[1], arrays[0].stream
        self._first, *self._others = streams_of(arrays)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._first

    @contextmanager
    def ordered(self) -> Iterator[None]:
        """Work goes to the first array's stream, ordered against the others' on both sides."""
        with cupy.cuda.Device(self._ordinal), cupy.cuda.Stream.from_external(self):
            if self._others:
                gpu(self._ordinal).order(self._others, [self._first])
            yield
            if self._others:
                gpu(self._ordinal).order([self._first], self._others)

    def arguments(self, a: Any, b: Any, epilogue: Epilogue) -> tuple[Any, Any, Epilogue]:
        a, b, *inputs = map(self.to_cupy, (a, b, *epilogue.inputs))
        return a, b, epilogue._replace(inputs=tuple(inputs))

    def to_cupy(self, value: Any) -> Any:
        if value is None or isinstance(value, numbers.Real | np.bool_):
            return value
        if not NUMBA.owns(value):
            raise TypeError(f"a {type(value).__name__} cannot be mixed with a {NUMBA.name}")
        address, ordinal = NUMBA.location(value)
        reach = sum(
            (n - 1) * max(step, 0) for n, step in zip(value.shape, value.strides, strict=True)
        )
        size = (reach + value.dtype.itemsize) * bool(value.size)
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, value, ordinal), 0)
        return cupy.ndarray(value.shape, value.dtype, memory, value.strides)

    def to_numba(self, array: Array | None) -> Array | None:
        """For a dense result, whose memory stays CuPy's. It crosses as bytes, for bfloat16."""
        if array is None:
            return None
        cuda = compiler.load_numba_cuda()
        memory = cuda.as_cuda_array(
            cupy.ndarray(array.nbytes, "u1", array.data), sync=False
        ).gpu_data
        geometry = array.shape, array.strides, array.dtype
        return cuda.devicearray.DeviceNDArray(*geometry, stream=self._stream, gpu_data=memory)
