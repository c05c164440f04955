"""The shapes and dtypes of a routine's results, and the shapes that it refuses."""

from collections.abc import Iterable, Sequence

from actop.arrays.library import Array, Library, Result, Shape
from actop.codegen.storage import NUMBER
from actop.functor.shapes import broadcast
from actop.launch.layout import Layout
from actop.ops.formula.routine import Routine


def dtypes(routine: Routine, library: Library, inputs: Sequence[Array]) -> tuple[str, list[str]]:
    """The dtype that the inputs promote to, and that of each one's gradient."""
    library.check_dtypes(routine.names, inputs)
    promoted = routine.types.dtype or library.promote(inputs[routine.leading :])
    working = routine.precision(promoted).name
    return promoted, [library.gradient_dtype(value, promoted, working) for value in inputs]


def domain(routine: Routine, shapes: Sequence[Shape]) -> Shape:
    """The shape that the inputs broadcast to."""
    shape = broadcast(shapes[routine.leading :])
    if shape is None:
        named = list(zip(routine.names, shapes, strict=True))[routine.leading :]
        listed = ", ".join(f"{name} {shape}" for name, shape in named)
        raise ValueError(f"{routine.title}: these shapes do not broadcast: {listed}")
    for place, own in enumerate(shapes[: routine.dys]):
        check_dy(routine.title, routine.names[place], own, input_shape(routine, place, shape))
    return shape


def check_dy(title: str, name: str, own: Shape, expected: Shape) -> None:
    if own and own != expected:
        raise ValueError(
            f"{title}: {name} must have the output's shape {expected}, or be a scalar, not {own}"
        )


def row_shape(routine: Routine, whole: Shape) -> Shape:
    """The shape with one value for each row."""
    axes = routine.along.axes if routine.along else ()
    return tuple(1 if axis in axes else n for axis, n in enumerate(whole, start=-len(whole)))


def input_shape(routine: Routine, place: int, whole: Shape) -> Shape:
    """The largest shape that an input may have."""
    is_per_row = routine.along and place in routine.along.row_inputs
    return row_shape(routine, whole) if is_per_row else whole


def first_array(layouts: Sequence[Layout]) -> int:
    """The place of the first input that is not a number, or else 0."""
    return next((place for place, layout in enumerate(layouts) if layout.dtype != NUMBER), 0)


def results(
    routine: Routine, layouts: Sequence[Layout], dtype: str, gradient_dtypes: Sequence[str]
) -> list[Result]:
    whole = domain(routine, [layout.shape for layout in layouts])

    def of(place: int, like: int | None) -> Result:
        if like is None:
            shape, own = row_shape(routine, whole) if place in routine.per_row else whole, dtype
        else:
            shape, own = layouts[like].shape, gradient_dtypes[like]
        own = "float64" if place in routine.types.unrounded else own
        candidates = range(routine.leading, len(layouts)) if like is None else [like]
        return result(shape, own, layouts, candidates)

    return [of(*pair) for pair in enumerate(routine.like)]


def result(shape: Shape, dtype: str, layouts: Sequence[Layout], models: Iterable[int]) -> Result:
    """A result in the memory order of the first of these inputs that has its shape."""
    arrays = [index for index in models if layouts[index].dtype != NUMBER]
    for index in arrays:
        layout = layouts[index]
        steps = zip(layout.shape, layout.strides, strict=True)
        if layout.shape == shape and not any(n > 1 and stride == 0 for n, stride in steps):
            return Result(shape, dtype, index, follows_prototype=True)
    return Result(shape, dtype, [*arrays, first_array(layouts)][0], follows_prototype=False)
