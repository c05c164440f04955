"""Finds who handles a call's arrays. A library that the user has not imported is never asked."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays import rules
from actop.arrays.cuda_kinds import CUPY, NUMBA
from actop.arrays.execute import execute
from actop.arrays.numpy_kind import NUMPY
from actop.interop import subclasses
from actop.interop.request import Request
from actop.launch import jit

# (library, its classes, the module that handles them). One may wrap any that come after it.
_CONTAINERS = (
    ("xarray", ("DataArray", "Dataset", "Variable"), "xarray_objects"),
    ("dask.dataframe", ("Series", "DataFrame"), "dask_frames"),
    ("pandas", ("Series", "DataFrame", "Index"), "pandas_objects"),
    ("dask.array", ("Array",), "dask_arrays"),
    ("numpy.ma", ("MaskedArray",), "masked_arrays"),
)
_loaded: dict[str, Any] = {}


def load(name: str) -> Any:
    if name not in _loaded:
        with jit.indivisible():  # a fork in the middle of an import would hang the child
            _loaded[name] = importlib.import_module(f"actop.interop.{name}")
    return _loaded[name]


def _instances(values: Sequence[Any], library: str, names: Sequence[str]) -> bool:
    module = sys.modules.get(library)
    classes = tuple(getattr(module, name) for name in names if hasattr(module, name))
    return any(isinstance(value, classes) for value in values)


def route(request: Request, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    method, parameters = request.method.for_inputs(inputs), request.parameters
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    for value in inputs:
        if isinstance(value, tensor):
            return load("torch_autograd").call(method, parameters, inputs, out, accumulate)
    values = (*inputs, *rules.outputs_of(method, out, accumulate))
    if not all(type(value) is np.ndarray or value is None for value in values):
        for library, classes, handler in _CONTAINERS:
            if _instances(values, library, classes):
                return load(handler).call(request, inputs, out, accumulate)
        for kind in (CUPY, NUMBA):
            if any(map(kind.owns, inputs)):
                rules.check_inputs(method, kind, inputs)
                return execute(kind, method, parameters, inputs, out, accumulate)
        if subclasses.is_concerned(values, out):
            return subclasses.call(request, inputs, out, accumulate)
    return execute(NUMPY, method, parameters, inputs, out, accumulate)
