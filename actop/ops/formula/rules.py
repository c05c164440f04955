"""The shapes and dtypes of a routine's results, and the shapes that it refuses."""

from collections.abc import Sequence

from actop.arrays.library import Array, Library, Result
from actop.codegen.storage import NUMBER
from actop.functor.axis import Along, Extent
from actop.launch.layout import Layout, broadcast
from actop.ops.formula.routine import Routine


def dtypes(routine: Routine, library: Library, inputs: Sequence[Array]) -> tuple[str, list[str]]:
    """The dtype that the inputs promote to, and that of each one's gradient."""
    library.check_dtypes(routine.names, inputs)
    promoted = routine.types.dtype or library.promote(inputs[routine.leading :])
    working = routine.precision(promoted).name
    return promoted, [library.gradient_dtype(value, promoted, working) for value in inputs]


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
    """The extent of each input, and of each output, along the reduced axis."""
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
