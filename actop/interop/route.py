"""Takes any operation to whoever handles its arrays. Only libraries in use are ever asked."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

from actop.arrays import checks
from actop.arrays.cuda_libraries import CUPY, NUMBA
from actop.arrays.execute import execute
from actop.arrays.imports import has_instance, is_compiling, lazy
from actop.arrays.library import Library
from actop.arrays.numpy_library import NUMPY
from actop.arrays.op import Op
from actop.interop.containers import plain, subclasses
from actop.launch import jit
from actop.launch.memo import remember
from actop.launch.native.short_path import short_path
from actop.ops.formula.base import FormulaOp

P = ParamSpec("P")
T = TypeVar("T")
Handler: TypeAlias = Callable[[Any, tuple[Any, ...], Any, bool], Any]  # with `route`'s arguments

# Both depend only on the types of a call's arguments.
_handlers: dict[tuple[type, ...], Handler] = {}
_libraries: dict[tuple[type, ...], Library] = {}


def run(op: Op, inputs: tuple[Any, ...], out: Any = None, accumulate: bool = False) -> Any:
    """Runs an operation: by the plan of an earlier call like this one, or else by `route`."""
    results = short_path.call(op, inputs, out, accumulate, None)
    return route(op, inputs, out, accumulate) if results is None else results


def route(op: Op, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    op, outs = op.for_inputs(inputs), checks.outputs_of(op, out, accumulate)
    key = (type(op), *map(type, inputs), type(out), *map(type, outs))
    handler = _handlers.get(key) or remember(_handlers, key, _handler(op, inputs, outs, out))
    return handler(op, inputs, out, accumulate)


def _handler(op: Op, inputs: Sequence[Any], outs: Sequence[Any], out: Any) -> Handler:
    """A container is listed before those that it may wrap. Only a formula's result keeps it."""
    has, keeps = partial(has_instance, (*inputs, *outs)), isinstance(op, FormulaOp)
    with jit.indivisible():  # a fork in the middle of an import would hang the child
        if has_proxy(inputs):
            from actop.interop.torch import fx

            return fx.call
        if has_instance(inputs, "torch", "Tensor"):
            from actop.interop.torch import call

            return call.call
        if keeps and has("xarray", "DataArray", "Dataset", "Variable"):
            from actop.interop.containers import xarray

            return xarray.call
        if keeps and has("dask.dataframe", "Series", "DataFrame"):
            from actop.interop.containers import dask_frames

            return dask_frames.call
        if keeps and has("pandas", "Series", "DataFrame", "Index"):
            from actop.interop.containers import pandas

            return pandas.call
        if has("dask.array", "Array"):
            from actop.interop.containers import dask_arrays

            return dask_arrays.call if keeps else dask_arrays.by_axes
        if keeps and has("numpy.ma", "MaskedArray"):
            from actop.interop.containers import masked_arrays

            return masked_arrays.call
    if (library := library_of(inputs)) is not NUMPY:
        return partial(_on_gpu, library)
    if not keeps:
        return plain.call
    return subclasses.call if subclasses.is_concerned((*inputs, *outs), out) else _on_numpy


_on_numpy = partial(execute, NUMPY)


def _on_gpu(library: Library, op: Op, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.check_inputs(op, library, inputs)
    return execute(library, op, inputs, out, accumulate)


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function break torch.compile's graph, and run as it does without the compiler."""

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        if is_compiling():
            from actop.interop.torch.dynamo import outside_graph

            return outside_graph(function, *args, **keywords)
        return function(*args, **keywords)

    return call


def has_proxy(values: Sequence[Any]) -> bool:
    """Whether `torch.fx` is tracing the call."""
    return has_instance(values, "torch.fx", "Proxy")


def library_of(values: Sequence[Any]) -> Library:
    """The library of the tensors or GPU arrays among these values, or else NumPy."""
    if (library := _libraries.get(key := tuple(map(type, values)))) is None:
        owners = (each for each in (CUPY, NUMBA) if any(map(each.owns, values)))
        library = _torch() if has_instance(values, "torch", "Tensor") else next(owners, NUMPY)
        remember(_libraries, key, library)
    return library


@lazy
def _torch() -> Library:
    from actop.interop.torch.library import TORCH

    return TORCH
