"""Takes a product to where it is computed."""

from collections.abc import Callable
from functools import partial
from sys import modules
from typing import Any

import numpy as np

from actop.arrays.cuda_libraries import NUMBA
from actop.layers import shortcuts
from actop.layers.algebra import COMPLEX, NUMPY_ALGEBRA
from actop.layers.checks import check
from actop.layers.epilogue import Epilogue, epilogue_of
from actop.layers.forward import finish, forward, sums_of
from actop.layers.gradients import Backward
from actop.layers.libraries import algebra_of, has_instance, load


def call(
    given: tuple[Any, ...], arrays: tuple[Any, ...], out: Any, devices: Any, device_memory: Any
) -> Any:
    """`given` are the arguments of `epilogue_of`, and `arrays` the operands and the addends."""
    torch = None if type(arrays[0]) is np.ndarray else modules.get("torch")
    if torch and torch.compiler.is_dynamo_compiling():
        from actop.interop.torch.dynamo import outside_graph

        return outside_graph(call, given, arrays, out, devices, device_memory)
    epilogue = epilogue_of(*given)
    arrays += epilogue.inputs
    if devices is None and device_memory is None:
        y = shortcuts.take(epilogue, arrays, out)
        if y is not None:
            return y
    a, b, *inputs = arrays
    epilogue = epilogue._replace(inputs=tuple(inputs))
    return _route(epilogue.title, a, b, epilogue, out, devices, device_memory)


def _route(
    title: str, a: Any, b: Any, epilogue: Epilogue, out: Any, devices: Any, device_memory: Any
) -> Any:
    values = a, b, *epilogue.inputs
    if devices is None and device_memory is not None:
        raise ValueError(f"{title}: device_memory is for a call with devices")
    if has_instance(values, "dask.array", "Array"):
        return load("dask_arrays").call(title, a, b, epilogue, out, devices, device_memory)
    if devices is not None:
        return load("devices.products").call(title, a, b, epilogue, out, devices, device_memory)
    if (algebra := algebra_of(values)) is NUMPY_ALGEBRA and any(map(NUMBA.owns, values)):
        bridge = load("numba_arrays").Bridge([*values, out])
        a, b, own, *inputs = map(bridge.to_cupy, (a, b, out, *epilogue.inputs))
        with bridge.ordered():
            y = _route(title, a, b, epilogue._replace(inputs=tuple(inputs)), own, None, None)
        return bridge.to_numba(y) if out is None else out
    product = check(title, algebra, a, b, epilogue, out)
    y = forward(product, out)
    shortcuts.learn(product, values)
    return y if out is not None else as_returned(y)


def vjp(given: tuple[Any, ...], arrays: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
    (a, b, *addends), epilogue = arrays, epilogue_of(*given)
    return _vjp(epilogue.title, a, b, epilogue._replace(inputs=(*addends, *epilogue.inputs)))


def _vjp(title: str, a: Any, b: Any, epilogue: Epilogue) -> tuple[Any, Callable[..., Any]]:
    values = a, b, *epilogue.inputs
    if has_instance(values, "dask.array", "Array"):
        raise TypeError(f"{title}: gradients take no Dask arrays; map them over the blocks")
    if (algebra := algebra_of(values)) is NUMPY_ALGEBRA and any(map(NUMBA.owns, values)):
        bridge = load("numba_arrays").Bridge(values)
        a, b, *inputs = map(bridge.to_cupy, values)
        with bridge.ordered():
            y, backward = _vjp(title, a, b, epilogue._replace(inputs=tuple(inputs)))
        return bridge.to_numba(y), partial(_through_bridge, backward, values)
    product = check(title, algebra, a, b, epilogue, None)
    if product.dtype in COMPLEX:
        raise TypeError(f"{title}: gradients are for real numbers")
    sums = sums_of(product)
    y = finish(product, sums, keeps_sums=epilogue.has_activation)
    return as_returned(y), Backward(product, sums)


def _through_bridge(backward: Any, values: tuple[Any, ...], dy: Any, *, wrt: Any = None) -> Any:
    bridge = load("numba_arrays").Bridge([*values, dy])
    with bridge.ordered():
        found = backward(bridge.to_cupy(dy), wrt=wrt)
    if isinstance(found, tuple):
        return tuple(map(bridge.to_numba, found))
    return bridge.to_numba(found)


def as_returned(y: Any) -> Any:
    """NumPy's product of two vectors is a scalar."""
    return y[()] if type(y) is np.ndarray and not y.ndim else y
