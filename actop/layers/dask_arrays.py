"""A layer on Dask arrays stays lazy: a task for each block of the batch."""

import pkgutil
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from actop.arrays.numpy_library import NUMBERS
from actop.layers.checks import shape_of
from actop.layers.convolution.options import Options
from actop.layers.devices import entries
from actop.layers.epilogue import Epilogue
from actop.layers.product.checks import check_bias, result_shape


def _block(title: str, epilogue: Any, options: dict[str, Any], a: Any, b: Any, *inputs: Any) -> Any:
    y = pkgutil.resolve_name(f"actop:{title}")(a, b, **epilogue(inputs), **options)
    return np.asarray(y) if isinstance(y, np.generic) else y


def _known_shape(array: Any) -> tuple[int, ...]:
    """An extent that Dask does not know yet is NaN, which would equal nothing."""
    return tuple(-1 if np.isnan(extent) else extent for extent in shape_of(array))


def _operands(a: Any, b: Any, epilogue: Epilogue, devices: Any, device_memory: Any) -> list[Any]:
    if devices is not None:
        entries.check(epilogue.title, devices, device_memory)
    return [
        value if type(value) in NUMBERS or isinstance(value, da.Array) else _whole(value)
        for value in (a, b, *epilogue.inputs)
    ]


def product(a: Any, b: Any, epilogue: Epilogue, devices: Any, device_memory: Any) -> Any:
    title, (a, b, *inputs) = epilogue.title, _operands(a, b, epilogue, devices, device_memory)
    further = dict(zip(epilogue.names, map(_known_shape, inputs), strict=True))
    shape = result_shape(title, _known_shape(a), _known_shape(b), further)
    check_bias(epilogue._replace(inputs=tuple(inputs)), shape)

    options = {} if epilogue.scale == 1 else {"scale": epilogue.scale}
    block = partial(_block, title, epilogue.keywords)
    # Empty stand-ins raise any other error now, and give the kind and dtype of the blocks.
    empty = [v if type(v) in NUMBERS else meta_from_array(v) for v in (a, b, *inputs)]
    meta = meta_from_array(block(options, *empty), len(shape))

    axes = tuple(range(len(shape)))
    columns = axes[-1:] if b.ndim > 1 else ()
    rows = axes[: len(axes) - len(columns)][-1:] if a.ndim > 1 else ()
    batch = axes[: len(axes) - len(columns) - len(rows)]
    own_a, own_b = (batch[len(batch) - max(m.ndim - 2, 0) :] for m in (a, b))
    summed = len(axes)
    of_b = (*columns, summed) if title == "linear" else (*own_b, summed, *columns)
    arguments = [a.rechunk({-1: -1}), (*own_a, *rows, summed)]
    arguments += [b.rechunk({of_b.index(summed): -1}), of_b]
    for value in inputs:
        arguments += [value, None if type(value) in NUMBERS else axes[len(axes) - value.ndim :]]
    options |= {"devices": devices, "device_memory": device_memory}
    return da.blockwise(
        partial(block, options), axes, *arguments, concatenate=True, meta=meta, token=title
    )


def convolution(
    options: Options, x: Any, weight: Any, epilogue: Epilogue, devices: Any, device_memory: Any
) -> Any:
    x, weight, *inputs = _operands(x, weight, epilogue, devices, device_memory)
    if -1 in _known_shape(x)[-3:] + _known_shape(weight):
        raise ValueError("conv2d: only the batch may have unknown chunks: call compute_chunk_sizes")
    further = dict(zip(epilogue.names, map(_known_shape, inputs), strict=True))
    shape = options.geometry(_known_shape(x), _known_shape(weight), further)[1]
    block, has_bias = partial(_block, "conv2d", epilogue.keywords), "bias" in further

    # Empty stand-ins raise any other error now, and give the kind and dtype of the blocks.
    shapes = (
        [(0, 0, 1, 1)] * 2
        + [(0,)] * has_bias
        + [(1,) * len(shape_of(v)) for v in inputs[has_bias:]]
    )
    empty = [
        v if type(v) in NUMBERS else np.zeros_like(meta_from_array(v), shape=own)
        for v, own in zip((x, weight, *inputs), shapes, strict=True)
    ]
    meta = meta_from_array(block({}, *empty), len(shape))

    axes = "nkhw"[-len(shape) :]
    indices = ["ncij"[-len(shape) :], "kdrs", *"k" * has_bias]
    indices += [axes[len(axes) - len(shape_of(value)) :] for value in inputs[has_bias:]]
    arguments: list[Any] = []
    for value, own in zip((x, weight, *inputs), indices, strict=True):
        whole = {place: -1 for place, name in enumerate(own) if name != "n"}
        arguments += [value, None] if type(value) in NUMBERS else [value.rechunk(whole), own]
    keywords = options._asdict() | {"devices": devices, "device_memory": device_memory}
    new_axes = dict(zip("hw", shape[-2:], strict=True))
    return da.blockwise(
        partial(block, keywords),
        axes,
        *arguments,
        new_axes=new_axes,
        concatenate=True,
        meta=meta,
        token="conv2d",
    )


def _whole(value: Any) -> Any:
    """As one block, so that only the batch decides how the work is cut."""
    array = value if hasattr(value, "__array_function__") else np.asarray(value)
    return da.from_array(array, chunks=-1, asarray=False)
