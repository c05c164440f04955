"""NumPy arrays, and whatever NumPy can read."""

from collections.abc import Callable, Sequence
from contextvars import Context
from functools import lru_cache, partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np

from actop.arrays.imports import lazy
from actop.arrays.library import CPU, Array, Library, Result, Scope
from actop.codegen.storage import FLOATS, NUMBER
from actop.kernels.cpu import Cpu
from actop.launch.cpu.driver import CHOSEN_POOL
from actop.launch.layout import Layout
from actop.launch.native.allocate import ndarray_allocator, ndarray_viewer
from actop.launch.native.arrays import readers
from actop.launch.plan import Allocator, Backend

NUMBERS = (float, int, bool)
"""Python's own numbers, which never widen an array. NumPy's float64 is a subclass, and does."""

QUIET = Context()
"""A context in which NumPy ignores floating-point flags, as actop's kernels do.

Apple's Accelerate raises them even for ordinary values. `QUIET.copy().run` costs a third of what
`np.errstate` does; it is copied because only one thread at a time may be in a context.
"""
QUIET.run(np.seterr, all="ignore")

_HOST_MEMORY = (1, 3)  # DLPack's device types: ordinary and pinned
_NAMES: dict[type, str] = {np.float16: "float16", np.float32: "float32", np.float64: "float64"}


def float_name(dtype: np.dtype[Any]) -> str | None:
    """The name of a float type that actop computes with; `dtype.name` takes microseconds."""
    name = _NAMES.get(dtype.type) or dtype.type.__name__
    return name if name in FLOATS else None


@lazy
def _bfloat16() -> type:
    import ml_dtypes

    return ml_dtypes.bfloat16


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(_bfloat16() if name == "bfloat16" else name)


@lru_cache
def _promoted(*dtypes: np.dtype[Any]) -> str:
    # As a ufunc does: np.result_type has no answer for bfloat16 with float16.
    common = reduce(
        lambda a, b: np.add.resolve_dtypes((a, b, None))[-1], dtypes or [np.dtype(float)]
    )
    return float_name(common) or (common.name if common.kind == "c" else "float64")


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

    def dtype(self, value: Array) -> str:
        return NUMBER if type(value) in NUMBERS else float_name(value.dtype) or value.dtype.name

    def promote(self, values: Sequence[Array]) -> str:
        return _promoted(*[value.dtype for value in values if type(value) not in NUMBERS])

    def layout(self, array: Array) -> Layout:
        return Layout(self.dtype(array), array.shape, array.strides)

    def result_layout(self, result: Result, prototype: Array) -> Layout:
        is_reordered = result.follows_prototype and not prototype.flags["C_CONTIGUOUS"]
        order = prototype.strides if is_reordered else result.order
        return Layout.dense(result.dtype, result.shape, order)


class Numpy(NumpyLike):
    name, namespace = "NumPy array", np

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def scope(self, arrays: Sequence[Array]) -> Scope:
        return partial(np.errstate, all="ignore")

    def admit(self, name: str, value: Any) -> Array:
        array = self.as_array(name, value)
        return _in_native_order(array) if isinstance(array, np.ndarray) else array

    def as_array(self, name: str, value: Any) -> Array:
        """An input as an ndarray or a number. A byte-swapped array stays so, and is not copied."""
        if type(value) in NUMBERS or (isinstance(value, np.generic) and _is_real(value.dtype)):
            return as_number(name, value)
        if not isinstance(value, np.ndarray) and _is_on_a_device(value):
            raise TypeError(
                f"{name} is a {type(value).__name__} on a GPU, and actop does not copy it: "
                "pass a CUDA tensor, a CuPy array or a numba device array"
            )
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None

    def location(self, array: Array) -> tuple[int, int]:
        return array.__array_interface__["data"][0], CPU

    def device(self, array: Array) -> int:
        return CPU

    def viewer(self, layout: Layout, offset: int) -> Callable[[Array], Array]:
        return ndarray_viewer(layout, offset)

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
        places = [j for j, result in enumerate(new) if result is not None and not result.shape]

        def with_scalars(returned: tuple[Any, ...]) -> tuple[Any, ...]:
            results = list(returned)
            for place in places:
                results[place] = results[place][()]
            return tuple(results)

        return None if not places else with_scalars if len(new) > 1 else itemgetter(())

    def check_writable(self, name: str, out: Array) -> None:
        if not out.flags.writeable:
            raise ValueError(f"{name} is read-only")

    def stage(self, out: Array) -> Array:
        return _in_native_order(np.asarray(out))

    def deliver(self, out: Array, written: Array) -> Array:
        if not out.dtype.isnative:
            np.asarray(out)[...] = written
        return out


def _in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


NUMPY = Numpy()
