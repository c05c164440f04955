"""Takes a layer's call to where it is computed."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from actop.arrays.cuda_libraries import NUMBA
from actop.interop.imports import imported
from actop.interop.route import has_proxy
from actop.layers.algebra import NUMPY_ALGEBRA, Algebra
from actop.layers.epilogue import Epilogue, epilogue_of
from actop.layers.libraries import algebra_of, has_instance, load

Devices: TypeAlias = Sequence[int | Literal["cpu"]] | Literal["all"] | None
Wrt: TypeAlias = str | int | tuple[str | int, ...] | None
Pullback: TypeAlias = Callable[..., Any]


class Layer:
    __name__: str

    def __repr__(self) -> str:
        return f"<actop.{self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"actop:{self.__name__}",)


class Producer(Protocol):
    """What makes a layer's sums from its two operands, and takes them through an epilogue."""

    def repeat(self, epilogue: Epilogue, arrays: tuple[Any, ...], out: Any, /) -> Any:
        """An earlier call again, without its checks. None for a call that needs a closer look."""

    def forward(self, algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any, /) -> Any: ...

    def vjp(
        self, algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, /
    ) -> tuple[Any, Pullback]: ...

    def in_torch(self, title: str, /, *, is_optional: bool = False) -> Any:
        """torch's own function for the sums. If optional, None where that would be much slower."""

    def lazily(self, a: Any, b: Any, epilogue: Epilogue, devices: Any, memory: Any, /) -> Any: ...

    def over_devices(
        self, a: Any, b: Any, epilogue: Epilogue, out: Any, devices: Any, memory: Any, /
    ) -> Any: ...


def with_addends(
    x: Any, weight: Any, bias: Any, residual: Any
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    names, arrays = ((), (x, weight)) if bias is None else (("bias",), (x, weight, bias))
    return (names, arrays) if residual is None else ((*names, "residual"), (*arrays, residual))


def call(
    producer: Producer,
    given: tuple[Any, ...],
    arrays: tuple[Any, ...],
    out: Any,
    devices: Any,
    device_memory: Any,
) -> Any:
    """`given` are the arguments of `epilogue_of`, and `arrays` the operands and the addends."""
    torch = None if type(arrays[0]) is np.ndarray else getattr(imported, "torch", None)
    if torch and torch.compiler.is_dynamo_compiling():
        from actop.interop.torch.dynamo import outside_graph
        from actop.layers import in_torch

        title, activation, names, *factors = given
        is_plain = devices is None and device_memory is None and isinstance(arrays[0], torch.Tensor)
        if (
            is_plain
            and in_torch.traceable(activation)
            and not in_torch.needs_values(arrays)
            and (sums := producer.in_torch(title, is_optional=True))
        ):
            return in_torch.layer(sums, activation, names, arrays, out, *factors)
        return outside_graph(call, producer, given, arrays, out, devices, device_memory)
    epilogue = epilogue_of(*given)
    arrays += epilogue.inputs
    if devices is None and device_memory is None:
        y = producer.repeat(epilogue, arrays, out)
        if y is not None:
            return y
    a, b, *inputs = arrays
    epilogue = epilogue._replace(inputs=tuple(inputs))
    if not (has_instance(arrays, "torch", "Tensor") or has_proxy(arrays)):
        return _route(producer, a, b, epilogue, out, devices, device_memory)
    tensors = load("tensors")
    if devices is None and device_memory is None and tensors.wants_torchs_own(*arrays):
        (operator, parameters, further), names = epilogue.activation, epilogue.addends
        activation = partial(operator, **parameters, **further) if epilogue.has_activation else None
        rest = names, arrays[: 2 + len(names)], out, epilogue.scale, epilogue.out_scale
        return load("in_torch").layer(producer.in_torch(epilogue.title), activation, *rest)
    with tensors.in_profile(epilogue.title):
        return _route(producer, a, b, epilogue, out, devices, device_memory)


def _route(
    producer: Producer,
    a: Any,
    b: Any,
    epilogue: Epilogue,
    out: Any,
    devices: Any,
    device_memory: Any,
) -> Any:
    arrays, title = (a, b, *epilogue.inputs), epilogue.title
    if devices is None and device_memory is not None:
        raise ValueError(f"{title}: device_memory is for a call with devices")
    if has_instance(arrays, "dask.array", "Array"):
        if out is not None:
            raise TypeError(f"{title}: out cannot be used with Dask arrays, which are lazy")
        return producer.lazily(a, b, epilogue, devices, device_memory)
    if devices is not None:
        return producer.over_devices(a, b, epilogue, out, devices, device_memory)
    if (algebra := algebra_of(arrays)) is NUMPY_ALGEBRA and any(map(NUMBA.owns, arrays)):
        return load("numba_arrays").forward(producer, a, b, epilogue, out)
    return producer.forward(algebra, a, b, epilogue, out)


def vjp(
    producer: Producer, given: tuple[Any, ...], arrays: tuple[Any, ...]
) -> tuple[Any, Pullback]:
    epilogue = epilogue_of(*given)
    a, b, *inputs = arrays = arrays + epilogue.inputs
    if has_instance(arrays, "dask.array", "Array"):
        raise TypeError(
            f"{epilogue.title}: gradients take no Dask arrays; map them over the blocks"
        )
    epilogue = epilogue._replace(inputs=tuple(inputs))
    if (algebra := algebra_of(arrays)) is NUMPY_ALGEBRA and any(map(NUMBA.owns, arrays)):
        return load("numba_arrays").vjp(producer, a, b, epilogue)
    return producer.vjp(algebra, a, b, epilogue)
