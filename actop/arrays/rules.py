"""What a call's results are, and what makes a call wrong."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays.kind import CPU, Array, Kind, Result, View
from actop.arrays.method import Method
from actop.arrays.overlap import overlaps_itself
from actop.launch.layout import Layout, broadcast


def outputs_of(method: Method, out: Any, accumulate: object) -> tuple[Array | None, ...]:
    """`out` as a tuple with an entry per result."""
    count = len(method.like)
    if not isinstance(accumulate, bool | np.bool_):
        raise TypeError(f"accumulate must be True or False, not {type(accumulate).__name__}")
    outs = out if isinstance(out, tuple) else (None,) * count if out is None else (out,)
    if len(outs) != count:
        expected = "one array" if count == 1 else f"a tuple of {count} arrays, one per input"
        raise TypeError(f"{method.title}: out must be {expected}")
    if accumulate and any(entry is None for entry in outs):
        raise ValueError(f"{method.title}: accumulate=True needs out, an array to add to")
    return outs


def out_names(method: Method) -> list[str]:
    return ["out"] if len(method.like) == 1 else [f"out[{j}]" for j in range(len(method.like))]


def check_inputs(method: Method, kind: Kind, inputs: Sequence[Any]) -> None:
    """Beside a tensor or a GPU array, only a number may be of another kind."""
    for name, value in zip(method.names, inputs, strict=True):
        if not (kind.owns(value) or isinstance(value, numbers.Real | np.bool_)):
            raise TypeError(
                f"{method.title}: {name} must be a {kind.name} like the other inputs, "
                f"or a number, not {type(value).__name__}"
            )


def check_outs(method: Method, kind: Kind, outs: Sequence[Array | None]) -> None:
    for name, out in zip(out_names(method), outs, strict=True):
        if out is None:
            continue
        if not kind.owns(out):
            got = type(out).__name__
            raise TypeError(f"{method.title}: {name} must be a {kind.name}, not {got}")
        kind.check_out(f"{method.title}: {name}", out)


def domain(method: Method, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that the inputs broadcast to."""
    shape = broadcast(shapes[method.leading :])
    if shape is None:
        named = list(zip(method.names, shapes, strict=True))[method.leading :]
        listed = ", ".join(f"{name} {shape}" for name, shape in named)
        raise ValueError(f"{method.title}: these shapes do not broadcast: {listed}")
    if method.leading and method.names[0] == "dy" and shapes[0] != shape:
        raise ValueError(
            f"{method.title}: dy must have the output's shape {shape}, not {shapes[0]}"
        )
    return shape


def results(method: Method, layouts: Sequence[Layout], dtype: str) -> list[Result]:
    shape = domain(method, [layout.shape for layout in layouts])
    deciding = range(method.leading, len(layouts))

    def result(shape: tuple[int, ...], dtype: str, candidates: Sequence[int]) -> Result:
        for index in candidates:
            layout = layouts[index]
            steps = zip(layout.shape, layout.strides, strict=True)
            if layout.shape == shape and not any(n > 1 and stride == 0 for n, stride in steps):
                return Result(shape, dtype, index, follows_prototype=True)
        return Result(shape, dtype, candidates[0], follows_prototype=False)

    described = [
        result(shape, dtype, deciding)
        if i is None
        else result(layouts[i].shape, layouts[i].dtype, [i])
        for i in method.like
    ]
    for place in method.types.unrounded:
        described[place] = described[place]._replace(dtype="float64")
    return described


def check_out(title: str, name: str, layout: Layout, result: Result) -> None:
    if layout.dtype != result.dtype:
        raise TypeError(f"{title}: {name} must have dtype {result.dtype}, not {layout.dtype}")
    if layout.shape != result.shape:
        raise ValueError(f"{title}: {name} must have shape {result.shape}, not {layout.shape}")
    if overlaps_itself(layout):
        raise ValueError(f"{title}: {name} must not have several elements at one address")


def check_devices(method: Method, views: Sequence[View | None]) -> None:
    named = zip((*method.names, *out_names(method)), views, strict=True)
    devices = {view.device: name for name, view in named if view}
    if len(devices) > 1:
        listed = (
            f"{name} on {'the CPU' if d == CPU else f'GPU {d}'}" for d, name in devices.items()
        )
        raise ValueError(f"{method.title}: arrays must share a device; got {', '.join(listed)}")
