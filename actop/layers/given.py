"""Reads the arrays that tables and weights are made from, whichever library holds them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.library import CPU, Library, is_number
from actop.arrays.numpy_library import NUMPY
from actop.interop.containers import plain
from actop.interop.route import library_of


class Given(NamedTuple):
    """A matrix that a user has given."""

    shape: tuple[int, ...]
    dtype: str
    device: int
    read: Callable[[slice], NDArray[Any]]  # some rows; on the CPU nearly always a view


def given(name: str, array: Any, advice: str = "") -> Given:
    library = library_of([array])
    array = plain.as_array(name, array) if library is NUMPY else library.admit(name, array)
    if is_number(array):
        raise TypeError(f"{name} must be an array, not a number")
    library.check_dtypes([name], [array])
    if len(shape := tuple(array.shape)) != 2:
        raise ValueError(f"{name} must have two axes, not shape {shape}{advice}")
    return Given(shape, library.dtype(array), library.device(array), _reader(library, array))


def _reader(library: Library, array: Any) -> Callable[[slice], NDArray[Any]]:
    if library.is_torch:
        is_half = array.itemsize == 2 and array.is_floating_point()  # NumPy has no bfloat16
        return lambda rows: (array[rows].float() if is_half else array[rows]).numpy(force=True)
    if library is NUMBA:
        return lambda rows: array[rows].copy_to_host()
    return (lambda rows: array[rows].get()) if library is CUPY else array.__getitem__


def device_number(device: Any) -> int:
    if not (named := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise ValueError(f'device must be "cpu", or a GPU such as "cuda:0", not {device!r}')
    return CPU if named[0] == "cpu" else int(named[1] or 0)


def device_text(number: int) -> str:
    return "cpu" if number == CPU else f"cuda:{number}"
