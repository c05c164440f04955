"""Finds who handles a call's arrays. A library that the user has not imported is never asked."""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from actop.arrays import rules
from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.execute import execute
from actop.arrays.numpy_library import NUMPY
from actop.arrays.routine import Bound
from actop.interop.containers import subclasses
from actop.launch import jit

# (library, its classes, the module that handles them). One may wrap any that come after it.
_CONTAINERS = (
    ("xarray", ("DataArray", "Dataset", "Variable"), "xarray"),
    ("dask.dataframe", ("Series", "DataFrame"), "dask_frames"),
    ("pandas", ("Series", "DataFrame", "Index"), "pandas"),
    ("dask.array", ("Array",), "dask_arrays"),
    ("numpy.ma", ("MaskedArray",), "masked_arrays"),
)


@cache
def load(name: str) -> Any:
    with jit.indivisible():  # a fork in the middle of an import would hang the child
        return importlib.import_module(f"actop.interop.{name}")


def _instances(values: Sequence[Any], library: str, names: Sequence[str]) -> bool:
    module = sys.modules.get(library)
    classes = tuple(getattr(module, name) for name in names if hasattr(module, name))
    return any(isinstance(value, classes) for value in values)


def has_proxy(values: Sequence[Any]) -> bool:
    """Whether `torch.fx` is tracing the call."""
    return _instances(values, "torch.fx", ("Proxy",))


def route(bound: Bound, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    bound = bound.for_inputs(inputs)
    if _instances(inputs, "torch", ("Tensor",)):
        return load("torch.autograd").call(bound, inputs, out, accumulate)
    values = (*inputs, *rules.outputs_of(bound.routine, out, accumulate))
    if not all(type(value) is np.ndarray or value is None for value in values):
        for library, classes, handler in _CONTAINERS:
            if _instances(values, library, classes):
                return load(f"containers.{handler}").call(bound, inputs, out, accumulate)
        for gpu_library in (CUPY, NUMBA):
            if any(map(gpu_library.owns, inputs)):
                rules.check_inputs(bound.routine, gpu_library, inputs)
                return execute(gpu_library, bound, inputs, out, accumulate)
        if subclasses.is_concerned(values, out):
            return subclasses.call(bound, inputs, out, accumulate)
    return execute(NUMPY, bound, inputs, out, accumulate)
