"""What a call's results are, and what makes a call wrong."""

import numbers
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from actop.arrays.library import COMPLEX, Array, Library, Result, View, device_name
from actop.arrays.overlap import overlaps, overlaps_itself
from actop.arrays.routine import Routine
from actop.codegen.storage import FLOATS, NUMBER
from actop.functor.axis import Along, Extent
from actop.functor.signature import SYMBOLIC_FLOATS
from actop.launch.layout import Layout, broadcast


def outputs_of(routine: Routine, out: Any, accumulate: object) -> tuple[Array | None, ...]:
    """`out` as a tuple with an entry per result."""
    count = len(routine.like)
    if not isinstance(accumulate, bool | np.bool_):
        raise TypeError(f"accumulate must be True or False, not {type(accumulate).__name__}")
    outs = out if isinstance(out, tuple) else (None,) * count if out is None else (out,)
    if len(outs) != count:
        expected = "one array" if count == 1 else f"a tuple of {count} arrays, one per result"
        raise TypeError(f"{routine.title}: out must be {expected}")
    if accumulate and any(entry is None for entry in outs):
        raise ValueError(f"{routine.title}: accumulate=True needs out, an array to add to")
    return outs


def refuse_out(routine: Routine, out: Any, what: str) -> None:
    if out is not None:
        raise TypeError(f"{routine.title}: out cannot be used with {what}")


def out_names(routine: Routine) -> list[str]:
    return ["out"] if len(routine.like) == 1 else [f"out[{j}]" for j in range(len(routine.like))]


def check_inputs(routine: Routine, library: Library, inputs: Sequence[Any]) -> None:
    """Beside a tensor or a GPU array, only a number may come from elsewhere."""
    for name, value in zip(routine.names, inputs, strict=True):
        if not (
            library.owns(value)
            or isinstance(value, numbers.Real | np.bool_)
            or type(value) in SYMBOLIC_FLOATS
        ):
            raise TypeError(
                f"{routine.title}: {name} must be a {library.name} like the other inputs, "
                f"or a number, not {type(value).__name__}"
            )


def staged(routine: Routine, library: Library, outs: Sequence[Any]) -> tuple[Array | None, ...]:
    """What to write to for each entry of `out`."""

    def stage(name: str, out: Any) -> Array:
        if not library.owns(out):
            raise TypeError(
                f"{routine.title}: {name} must be a {library.name}, not {type(out).__name__}"
            )
        return library.stage(f"{routine.title}: {name}", out)

    pairs = zip(out_names(routine), outs, strict=True)
    targets = tuple([None if out is None else stage(name, out) for name, out in pairs])
    if any(target is not out for target, out in zip(targets, outs, strict=True)):
        # The plan sees only the copies, which overlap nothing.
        views = [None if out is None else library.view(out) for out in outs]
        for name, view in zip(out_names(routine), views, strict=True):
            if view:
                _check_elements_apart(f"{routine.title}: {name}", view.layout)
        check_outs_apart(routine, [view for view in views if view])
    return targets


def domain(routine: Routine, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that the inputs broadcast to."""
    shape = broadcast(shapes[routine.leading :])
    if shape is None:
        named = list(zip(routine.names, shapes, strict=True))[routine.leading :]
        listed = ", ".join(f"{name} {shape}" for name, shape in named)
        raise ValueError(f"{routine.title}: these shapes do not broadcast: {listed}")
    if routine.along:
        _check_rows(routine, routine.along, shape)
    for place, own in enumerate(shapes[: routine.dys]):
        expected = shape_of(routine, extents(routine)[0][place], shape)
        if own and own != expected:
            raise ValueError(
                f"{routine.title}: {routine.names[place]} must have the output's shape {expected}, "
                f"or be a scalar, not {own}"
            )
    return shape


def _check_rows(routine: Routine, along: Along, shape: tuple[int, ...]) -> None:
    length = shape[axis_of(routine, len(shape)) or 0]
    if along.needs_elements and length == 0 and shape.count(0) == 1:
        raise ValueError(f"{routine.title}: an empty row has no largest or smallest element")
    for expected in along.lengths:
        # Dask does not know every length, and tries a call on no rows of one element.
        if length not in (expected, -1) and shape.count(0) == (length == 0):
            raise ValueError(
                f"{routine.title}: normalized_shape is ({expected},), "
                f"but a row has {length} elements"
            )


def axis_of(routine: Routine, rank: int) -> int | None:
    """The axis that a routine reduces along, if any, counted from the first of so many."""
    if not routine.along:
        return None
    axes = routine.along.axes if routine.types.axis is None else (routine.types.axis,)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"{routine.title}: axis {axis} is out of range for {rank} axes")
    if len({axis % rank for axis in axes}) > 1:
        raise TypeError(
            f"{routine.title} reduces along the axes {list(axes)}: they must be one axis"
        )
    return axes[0] % rank


def extents(routine: Routine) -> tuple[list[Extent], list[Extent]]:
    """What the inputs and the outputs have along that axis."""
    if not routine.along:
        return [Extent.FULL] * len(routine.names), [Extent.FULL] * len(routine.like)
    put_back = {Extent.DROPPED: Extent.KEPT} if routine.types.keepdims else {}
    sides = routine.along.inputs, routine.along.outputs
    inputs, outputs = ([put_back.get(extent, extent) for extent in side] for side in sides)
    return inputs, outputs


def shape_of(routine: Routine, extent: Extent, whole: tuple[int, ...]) -> tuple[int, ...]:
    if extent is Extent.FULL or (axis := axis_of(routine, len(whole))) is None:
        return whole
    return (*whole[:axis], *[1] * (extent is Extent.KEPT), *whole[axis + 1 :])


def first_array(layouts: Sequence[Layout]) -> int:
    """The place of the first input that is not a number, or else 0."""
    return next((place for place, layout in enumerate(layouts) if layout.dtype != NUMBER), 0)


def results(
    routine: Routine, layouts: Sequence[Layout], dtype: str, gradient_dtypes: Sequence[str]
) -> list[Result]:
    whole = domain(routine, [layout.shape for layout in layouts])

    def result(place: int, like: int | None) -> Result:
        if like is None:
            shape, own = shape_of(routine, extents(routine)[1][place], whole), dtype
        else:
            shape, own = layouts[like].shape, gradient_dtypes[like]
        own = "float64" if place in routine.types.unrounded else own
        candidates = range(routine.leading, len(layouts)) if like is None else [like]
        arrays = [index for index in candidates if layouts[index].dtype != NUMBER]
        for index in arrays:
            layout = layouts[index]
            steps = zip(layout.shape, layout.strides, strict=True)
            if layout.shape == shape and not any(n > 1 and stride == 0 for n, stride in steps):
                return Result(shape, own, index, follows_prototype=True)
        return Result(shape, own, [*arrays, first_array(layouts)][0], follows_prototype=False)

    return [result(*pair) for pair in enumerate(routine.like)]


def check_outs(
    routine: Routine, layouts: Sequence[Layout | None], results: Sequence[Result]
) -> None:
    for name, layout, result in zip(out_names(routine), layouts, results, strict=True):
        if layout is not None:
            check_out(f"{routine.title}: {name}", layout, result.shape, result.dtype)


def check_out(name: str, layout: Layout, shape: tuple[int, ...], dtype: str) -> None:
    """For a result of this shape and dtype."""
    kind, allowed = ("complex", COMPLEX) if dtype in COMPLEX else ("float", FLOATS)
    if layout.dtype not in allowed:
        raise TypeError(f"{name} must have a {kind} dtype, such as {dtype}, not {layout.dtype}")
    if layout.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {layout.shape}")
    _check_elements_apart(name, layout)


def _check_elements_apart(name: str, layout: Layout) -> None:
    if overlaps_itself(layout):
        raise ValueError(f"{name} must not have several elements at one address")


def check_outs_apart(routine: Routine, outs: Sequence[View]) -> None:
    if any(overlaps(a, b) for a, b in combinations(outs, 2)):
        raise ValueError(f"{routine.title}: the arrays in out must not overlap each other")


def check_devices(routine: Routine, views: Sequence[View | None]) -> None:
    named = zip((*routine.names, *out_names(routine)), views, strict=True)
    check_one_device(routine.title, {name: view.device for name, view in named if view})


def check_one_device(title: str, devices: Mapping[str, int | None]) -> None:
    """By the name of each array. A number has None."""
    names = {device: name for name, device in devices.items() if device is not None}
    if len(names) > 1:
        listed = (f"{name} on {device_name(device)}" for device, name in names.items())
        raise ValueError(f"{title}: arrays must share a device; got {', '.join(listed)}")
