"""Finds whose arrays a layer has been given. What the user has not imported is never asked."""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from actop.arrays.cuda_libraries import CUPY
from actop.launch import jit
from actop.layers.algebra import NUMPY_ALGEBRA, Algebra

MISSING_EXTRA = (
    "actop needs CuPy for this, with cuBLAS: install actop with its extra "
    "[cupy13] or [cupy12], whichever matches the driver"
)
_WITH_CUPY = (
    "cublas",
    "numba_arrays",
    "devices.gpu",
    "devices.staging",
)


@cache
def load(name: str) -> Any:
    try:
        with jit.indivisible():  # a fork in the middle of an import would hang the child
            return importlib.import_module(f"actop.layers.{name}")
    except ImportError as error:
        if name not in _WITH_CUPY:
            raise
        raise RuntimeError(f"{MISSING_EXTRA} ({error})") from error


def has_instance(values: Sequence[Any], library: str, name: str) -> bool:
    kind = getattr(sys.modules.get(library), name, None)
    return kind is not None and any(isinstance(value, kind) for value in values)


def algebra_of(values: Sequence[Any]) -> Algebra:
    if has_instance(values, "torch", "Tensor"):
        return load("tensors").TENSORS
    if "cupy" in sys.modules and any(map(CUPY.owns, values)):
        return load("cublas").CUPY_ALGEBRA
    return NUMPY_ALGEBRA
