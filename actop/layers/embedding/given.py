"""Reads the arrays that tables are made from, whichever library holds them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.library import COMPLEX, unsupported
from actop.layers.libraries import algebra_of, has_instance


class Given(NamedTuple):
    """A matrix."""

    shape: tuple[int, ...]
    dtype: str
    device: int
    read: Callable[[slice], NDArray[Any]]  # some rows; on the CPU nearly always a view


def given(name: str, array: Any) -> Given:
    if NUMBA.owns(array):
        layout, device = NUMBA.layout(array), NUMBA.location(array)[1]
        found = Given(layout.shape, layout.dtype, device, lambda rows: array[rows].copy_to_host())
    else:
        algebra = algebra_of([array])
        array = algebra.admit(name, array)
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array, not a number")
        read = _reader(array)
        found = Given(tuple(array.shape), algebra.dtype(array), algebra.device(array), read)
    if len(found.shape) != 2:
        raise ValueError(
            f"{name} must have two axes, not shape {found.shape}: pass a list of tables"
        )
    if found.dtype in COMPLEX:
        raise unsupported(name, found.dtype)
    return found


def _reader(array: Any) -> Callable[[slice], NDArray[Any]]:
    if has_instance([array], "torch", "Tensor"):
        is_half = array.itemsize == 2 and array.is_floating_point()  # NumPy has no bfloat16
        return lambda rows: (array[rows].float() if is_half else array[rows]).numpy(force=True)
    return (lambda rows: array[rows].get()) if CUPY.owns(array) else array.__getitem__
