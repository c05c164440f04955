"""What a layer needs from an array library, and NumPy's answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce
from operator import attrgetter
from typing import Any

import numpy as np

from actop.arrays.library import COMPLEX, CPU, Array, Library, Result, unsupported
from actop.arrays.numpy_library import NUMBERS, NUMPY, as_number, float_name, numpy_dtype
from actop.codegen.storage import FLOATS
from actop.interop.containers import subclasses
from actop.launch.layout import Layout, broadcast
from actop.launch.native.allocate import ndarray_allocator
from actop.launch.plan import Allocator
from actop.layers.epilogue import identity

HALVES = "float16", "bfloat16"


class Algebra(ABC):
    library: Library
    module: Any  # numpy, or its like
    has_alpha = True  # whether `multiply` takes a scale
    plain_types: tuple[type, ...]
    # For `key_of`: all about an array that the checks and a `repeater` depend on.
    describe: Callable[[Array], object]
    has_mode: Callable[[], bool] = bool  # whether a setting changes what a call means just now
    is_watched: Callable[[], bool] = bool  # whether a tool or a profiler must see each call
    records: Callable[[], bool] = bool  # whether gradients are on

    @abstractmethod
    def admit(self, name: str, value: Any) -> Array:
        """An input as an array of this library, or as a number. It copies no array."""

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    @abstractmethod
    def promote(self, values: Sequence[Array]) -> str: ...

    @abstractmethod
    def device(self, array: Array) -> int: ...

    @abstractmethod
    def convert(self, array: Array, dtype: str) -> Array:
        """In a form that `multiply` takes; itself, if it can be."""

    @abstractmethod
    def multiply(self, a: Array, b: Array, out: Array | None = None, scale: Any = 1.0) -> Array:
        """Converted matrices or batches of them, into a C-ordered result."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array: ...

    @abstractmethod
    def check_writable(self, name: str, out: Array, inputs: Sequence[Array]) -> None: ...

    @abstractmethod
    def is_free(self, out: Array, inputs: Sequence[Array]) -> bool:
        """Whether `multiply` can write here, and not change the inputs."""

    def ordered(
        self, shape: Sequence[int], dtype: str, like: Array, order: tuple[int, ...] = ()
    ) -> Array:
        """`empty`, with the axes in the `order` of a `Result`."""
        if not order:
            return self.empty(tuple(shape), dtype, like)
        result = Result(tuple(shape), dtype, 0, follows_prototype=False, order=order)
        return self.library.allocator(result, like)[1](like)

    def key_of(self, arrays: Sequence[Any]) -> object:
        """Equal for two calls if the second may repeat the first without its checks."""
        try:
            return self.records(), *map(self.describe, arrays)
        except (AttributeError, RuntimeError):  # a number, or a nested tensor
            return None

    def layout(self, array: Array) -> Layout:
        return self.library.layout(array)

    def gradient_dtype(self, array: Array) -> str:
        return own if (own := self.dtype(array)) in FLOATS else self.promote([array])

    def extremes(self, array: Array) -> tuple[Any, Any]:
        """The least and the greatest element of an array that is not empty."""
        return array.min(), array.max()

    def beside(self, array: Array) -> AbstractContextManager[object]:
        """Lets the library's own functions work on this array's device."""
        return nullcontext()

    def multiplied_in(self, dtype: str, like: Array) -> str:
        """Few CPUs multiply halves, so there they are widened."""
        return "float32" if dtype in HALVES and self.device(like) == CPU else dtype

    def adds_bias(self, like: Array) -> bool:
        """Whether `with_bias` saves a pass."""
        return False

    def with_bias(self, x: Array, weight: Array, bias: Array) -> Array:
        raise NotImplementedError

    def repeater(self, title: str, a: Array, b: Array) -> Callable[[Array, Array, Any], Any] | None:
        """A quick `multiply` for arrays like these. It takes linear's weight as the user has it."""
        return None

    def is_plain(self, values: Sequence[Array]) -> bool:
        """Whether the short path can read all these as they are, and nothing follows the call."""
        return False

    def is_recorded(self, values: Sequence[Array]) -> bool:
        """Whether something follows what is done to these arrays, as autograd does."""
        return False


class NumpyLikeAlgebra(Algebra):
    """For a library with NumPy's dtypes and flags."""

    def dtype(self, array: Array) -> str:
        return _name_of(array.dtype)

    def promote(self, values: Sequence[Array]) -> str:
        return _promoted(*[value.dtype for value in values if type(value) not in NUMBERS])

    def _checked(self, name: str, array: Array) -> Array:
        if array.dtype.kind not in "iub" and not (float_name(array.dtype) or _is_complex(array)):
            raise unsupported(name, array.dtype)
        return array

    def convert(self, array: Array, dtype: str) -> Array:
        is_own = self.dtype(array) == dtype and array.dtype.isnative
        if is_own and (array.flags.c_contiguous or leading_dimension(array)):
            return array
        is_transposed = runs_down(array)
        source = array.swapaxes(-1, -2) if is_transposed else array
        copy = self.empty(source.shape, dtype, array)
        if dtype in COMPLEX:
            copy[...] = source
        else:
            identity(source, out=copy)  # several times NumPy's speed on halves
        return copy.swapaxes(-1, -2) if is_transposed else copy


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return float_name(dtype) or dtype.name


def _is_complex(array: Array) -> bool:
    return array.dtype.type in (np.complex64, np.complex128)


@lru_cache
def _promoted(*dtypes: np.dtype[Any]) -> str:
    common = reduce(lambda a, b: np.add.resolve_dtypes((a, b, None))[-1], dtypes)
    return float_name(common) or (common.name if common.kind == "c" else "float64")


def matrix_shape(a: Array, b: Array) -> tuple[int, ...]:
    """Of a @ b, for matrices or batches of them that fit."""
    batch = broadcast([a.shape[:-2], b.shape[:-2]]) if b.ndim > 2 else a.shape[:-2]
    return *(batch or ()), a.shape[-2], b.shape[-1]


def runs_down(array: Array) -> bool:
    """Whether a matrix lies column by column."""
    if array.ndim < 2 or array.shape[-2] == 1:
        return False
    return bool(array.shape[-1] == 1 or abs(array.strides[-2]) < abs(array.strides[-1]))


def leading_dimension(array: Array) -> int:
    """Elements from one row, or column if it `runs_down`, to the next; 0 if BLAS cannot read it."""
    if array.ndim < 2 or any(stride % array.itemsize for stride in array.strides):
        return 0
    outer, inner = (-1, -2) if runs_down(array) else (-2, -1)
    length, step = array.shape[inner], array.strides[outer] // array.itemsize
    if length > 1 and array.strides[inner] != array.itemsize:
        return 0
    return int(length if array.shape[outer] == 1 else step if step >= length else 0)


class _Numpy(NumpyLikeAlgebra):
    library, module, has_alpha, plain_types = NUMPY, np, False, (np.ndarray,)
    describe = attrgetter("__class__", "shape", "dtype")

    def admit(self, name: str, value: Any) -> Array:
        if type(value) is np.ndarray:
            return self._checked(name, value)
        if type(value) in NUMBERS:
            return as_number(name, value)
        self._check_plain(name, value)
        if isinstance(value, np.ndarray):  # which may be byte-swapped, and must stay so
            return self._checked(name, np.asarray(value))
        read = f"{name}, a {type(value).__name__} as NumPy reads it,"
        return self._checked(read, np.asarray(NUMPY.admit(name, value)))

    def _check_plain(self, name: str, value: Any) -> None:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and a layer has no masks: fill it first")
        if subclasses.takes_over(value):
            raise TypeError(f"{name} is a {type(value).__name__}: pass a layer plain numbers")

    def device(self, array: Array) -> int:
        return CPU

    def is_plain(self, values: Sequence[Array]) -> bool:
        return all(
            type(v) in NUMBERS or (type(v) is np.ndarray and v.dtype.isnative) for v in values
        )

    def multiply(self, a: Array, b: Array, out: Array | None = None, scale: Any = 1.0) -> Array:
        if out is None:
            out = self.empty(matrix_shape(a, b), self.dtype(a), a)
        return np.matmul(a, b, out=out)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return _allocator(shape, dtype)(like)

    def check_writable(self, name: str, out: Array, inputs: Sequence[Array]) -> None:
        self._check_plain(name, out)
        if not out.flags.writeable:
            raise ValueError(f"{name} is read-only")

    def is_free(self, out: Array, inputs: Sequence[Array]) -> bool:
        is_plain = out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative
        return is_plain and not any(np.may_share_memory(out, each) for each in inputs)


@lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: str) -> Allocator:
    """The operators' own, which reuses the pages of the last result."""
    return ndarray_allocator(numpy_dtype(dtype), Layout.dense(dtype, shape))


NUMPY_ALGEBRA = _Numpy()
