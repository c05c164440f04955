"""The checks that every operation's call must pass: one library, one device, and a fit `out`."""

import numbers
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from actop.arrays.library import COMPLEX, Array, Library, Result, Shape, device_name, is_number
from actop.arrays.op import Op
from actop.arrays.overlap import overlaps, overlaps_itself
from actop.codegen.storage import FLOATS
from actop.functor.shapes import broadcast
from actop.functor.signature import SYMBOLIC_FLOATS


def outputs_of(op: Op, out: Any, accumulate: object = False) -> tuple[Array | None, ...]:
    """A call's `out` as a tuple with an entry per result."""
    if not isinstance(accumulate, bool | np.bool_):
        raise TypeError(f"accumulate must be True or False, not {type(accumulate).__name__}")
    outs = out if isinstance(out, tuple) else (None,) * op.count if out is None else (out,)
    if len(outs) != op.count:
        expected = "one array" if op.count == 1 else f"a tuple of {op.count} arrays, one per result"
        raise TypeError(f"{op.title}: out must be {expected}")
    if accumulate and any(entry is None for entry in outs):
        raise ValueError(f"{op.title}: accumulate=True needs out, an array to add to")
    return outs


def refuse_out(op: Op, out: Any, what: str) -> None:
    if out is not None:
        raise TypeError(f"{op.title}: out cannot be used with {what}")


def given(op: Op, outs: Sequence[Array | None]) -> list[tuple[int, str, Array]]:
    """The place, name and array of each entry of `out` that is not None."""
    entries = [(place, out) for place, out in enumerate(outs) if out is not None]
    return [(place, f"out[{place}]" if op.count > 1 else "out", out) for place, out in entries]


def check_inputs(op: Op, library: Library, inputs: Sequence[Any]) -> None:
    """Raises unless each input is a number or one of the library's arrays."""
    for name, value in zip(op.names, inputs, strict=True):
        if not (
            library.owns(value)
            or isinstance(value, numbers.Real | np.bool_)
            or type(value) in SYMBOLIC_FLOATS
        ):
            raise TypeError(
                f"{op.title}: {name} must be a {library.name} like the other inputs, "
                f"or a number, not {type(value).__name__}"
            )


def check_writable(op: Op, library: Library, outs: Sequence[Any]) -> None:
    """Raises unless each entry of `out` is None or an array of the library's that may change."""
    for _, name, out in given(op, outs):
        if not library.owns(out):
            kind = type(out).__name__
            raise TypeError(f"{op.title}: {name} must be a {library.name}, not {kind}")
        library.check_writable(f"{op.title}: {name}", out)


def checked_results(
    op: Op, library: Library, inputs: Sequence[Array], outs: Sequence[Array | None] = ()
) -> list[Result]:
    """The operation's results, once its arrays' devices and `out` are right. It reads no data."""
    named = [*zip(op.names, inputs, strict=True), *(entry[1:] for entry in given(op, outs))]
    devices = {library.device(value): name for name, value in named if not is_number(value)}
    if len(devices) > 1:
        listed = (f"{name} on {device_name(device)}" for device, name in devices.items())
        raise ValueError(f"{op.title}: arrays must share a device; got {', '.join(listed)}")
    results = op.results(library, inputs)
    for place, name, out in given(op, outs):
        check_out(f"{op.title}: {name}", library, out, results[place].shape, results[place].dtype)
        if overlaps_itself(library.layout(out)):
            raise ValueError(f"{op.title}: {name} must not have several elements at one address")
    return results


def check_out(name: str, library: Library, out: Array, shape: Shape, dtype: str) -> None:
    """Raises unless `out` can hold a result of this shape and dtype."""
    kind, allowed = ("complex", COMPLEX) if dtype in COMPLEX else ("float", FLOATS)
    if (own := library.dtype(out)) not in allowed:
        raise TypeError(f"{name} must have a {kind} dtype, such as {dtype}, not {own}")
    if tuple(out.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(out.shape)}")


def check_outs_apart(op: Op, library: Library, outs: Sequence[Array | None]) -> None:
    views = [library.view(out) for out in outs if out is not None]
    if any(overlaps(a, b) for a, b in combinations(views, 2)):
        raise ValueError(f"{op.title}: the arrays in out must not overlap each other")


def check_broadcast(title: str, further: dict[str, Shape], shape: Shape) -> None:
    """Raises if one of these inputs, by name, does not broadcast to a result without growing it."""
    for name, own in further.items():
        if broadcast([shape, own]) != shape:
            raise ValueError(f"{title}: {name} {own} does not broadcast to the result's {shape}")
