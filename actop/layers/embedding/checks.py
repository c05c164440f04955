"""A lookup's arguments, checked. The kernels check what the indices and offsets hold."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from actop.arrays import rules
from actop.arrays.cuda_libraries import NUMBA
from actop.arrays.library import Array, Library, View, device_name, unsupported
from actop.arrays.numpy_library import NUMPY
from actop.arrays.overlap import overlaps
from actop.codegen.storage import FLOATS, NUMBER, STORED
from actop.kernels.embedding.work import INDICES, OFFSETS, WEIGHTS
from actop.launch.layout import Layout
from actop.layers.algebra import NUMPY_ALGEBRA
from actop.layers.libraries import algebra_of

NO_WEIGHTS = 1.0  # in their place among the inputs


def dtype_name(title: str, dtype: Any) -> str:
    """From a name, or from NumPy's or torch's own."""
    if (name := str(dtype).removeprefix("torch.")) not in FLOATS:
        name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else name
    if name not in FLOATS:
        raise TypeError(f"{title}: dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    return name


def table_numbers(title: str, features: Sequence[int] | None, count: int) -> tuple[int, ...]:
    numbers = tuple(range(count) if features is None else features)
    if not numbers or not all(0 <= number < count for number in numbers):
        raise ValueError(
            f"{title}: features must list tables from 0 to {count - 1}, not {features}"
        )
    return numbers


def admit(
    title: str, names: Sequence[str], values: Sequence[Any], out: Any
) -> tuple[Library, list[Array]]:
    """The library of the indices, and the inputs as its kernels can read them."""
    names, is_numba = [f"{title}: {name}" for name in names], NUMBA.owns(values[INDICES])
    algebra = algebra_of(values[:1])
    library = NUMBA if is_numba else algebra.library
    if library is NUMPY:
        values = list(map(NUMPY_ALGEBRA.admit, names, map(_as_integers_if_empty, values)))
    arrays = {
        n: v for n, v in zip(names, values, strict=True) if not isinstance(v, Real | np.bool_)
    }
    for name, value in (arrays if out is None else arrays | {f"{title}: out": out}).items():
        if not library.owns(value):
            kinds = f"a {library.name} like the indices, not {type(value).__name__}"
            raise TypeError(f"{name} must be {kinds}")
    if algebra.is_recorded([*values, out]):
        raise ValueError(
            f"{title}: a lookup has no gradient, and cannot be traced or transformed; "
            "call it eagerly, under torch.no_grad() if a tensor requires grad"
        )
    return library, list(map(library.admit, names, values))


def _as_integers_if_empty(value: Any) -> Any:
    return np.empty(0, np.int64) if isinstance(value, list | tuple) and not value else value


def check_inputs(title: str, names: Sequence[str], views: Sequence[View], device: int) -> None:
    """With `out` last among them, if there is one."""
    for name, view in zip(names, views, strict=False):
        if view.device is not None and view.device != device:
            own, theirs = map(device_name, (view.device, device))
            raise ValueError(f"{title}: {name} is on {own}, and the tables on {theirs}")
        if view.layout.dtype not in (*STORED, NUMBER):
            raise unsupported(f"{title}: {name}", view.layout.dtype)
    for place in (INDICES, OFFSETS):
        dtype, shape, _ = views[place].layout
        if dtype not in ("int32", "int64"):
            raise TypeError(f"{title}: {names[place]} must be int32 or int64, not {dtype}")
        if len(shape) != 1:
            raise ValueError(f"{title}: {names[place]} must have one axis, not shape {shape}")


def check_weights(title: str, weights: Layout, indices: Layout) -> None:
    if weights.shape != indices.shape:
        raise ValueError(
            f"{title}: weights must have shape {indices.shape}, one per index, not {weights.shape}"
        )


def batch_of(title: str, offsets: Layout, features: int, *, has_last: bool) -> int:
    batch, rest = divmod(offsets.size - has_last, features)
    if batch < 0 or rest:
        raise ValueError(
            f"{title}: for {features} features and B samples there must be {features}·B + 1 "
            f"offsets, not {offsets.size}: the last is the count of indices"
        )
    return batch


def check_out(
    title: str, out: View, inputs: Sequence[View], shape: tuple[int, int], dtype: str
) -> None:
    rules.check_out(f"{title}: out", out.layout, shape, dtype)
    if any(overlaps(view, out) for view in inputs[:WEIGHTS]):
        raise ValueError(f"{title}: out must not share memory with the indices or the offsets")
