"""The shape that NumPy would give each node of a traced graph, and the shapes that are refused."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from actop.functor.axis import COLLAPSING
from actop.functor.expression import Value, walk
from actop.functor.views import UNKNOWN, Shape, View, is_view

_SAME_AXES = "all reductions must share one axis, or one tuple of axes"


def broadcast(shapes: Iterable[Shape]) -> Shape | None:
    """Broadcasts shapes, or gives None if they clash. NumPy's own function stops at 32 axes."""
    result = []
    for extents in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        others = [extent for extent in extents if extent != 1]
        known = [extent for extent in others if extent != UNKNOWN] or others
        if any(extent != known[0] for extent in known):
            return None
        result.append(known[0] if known else 1)
    return tuple(result[::-1])


def may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes are equal wherever both extents are known."""
    return len(a) == len(b) and all(m == n or UNKNOWN in (m, n) for m, n in zip(a, b, strict=True))


def long_axes(shape: Shape) -> set[int]:
    """The axes whose extent is not 1, counted from the end."""
    return {axis for axis in range(-len(shape), 0) if shape[axis] != 1}


def has_axes(value: Value) -> bool:
    """Whether a traced node works along some axes of its first argument."""
    return value.op in COLLAPSING or value.op == "is_picked"


class Shapes:
    """The shapes of the nodes of a graph, for inputs of given names and shapes."""

    def __init__(self, title: str, names: Sequence[str], inputs: Sequence[Shape]) -> None:
        self._title, self._names, self._inputs = title, names, inputs
        self.of: dict[Value, Shape] = {}
        self.axes: dict[Value, list[int]] = {}  # of each node that `has_axes`, from the end

    def add(self, roots: Iterable[Value]) -> None:
        for value in walk(roots, self.of.__contains__):
            if value not in self.of:
                self.of[value] = self._shape(value)

    def row_shape(self, value: Value) -> Shape:
        """The shape of the array along whose axes a node works."""
        return self.of[value if value.op == "is_picked" else value.args[0]]

    def check_axes(self, roots: Iterable[Value]) -> None:
        """Like `add`, but raises for reductions over unlike axes before their shapes can clash."""
        seen: list[Value] = []
        nodes = walk(roots)
        # A wrong axis is the cause of any error in the index of a gather along it.
        self.add(value for value in nodes if value.op in COLLAPSING and not value.args[0].args)
        for value in nodes:
            self.add([value])
            if value.op in COLLAPSING:
                self._check_not_nested(value)
                for other in seen:
                    self._check_alike(value, other)
                if not any(self._kind(other) == self._kind(value) for other in seen):
                    seen.append(value)

    def _kind(self, value: Value) -> tuple[object, ...]:
        return self.axes[value], self.row_shape(value)

    def _check_alike(self, a: Value, b: Value) -> None:
        shapes = self.row_shape(a), self.row_shape(b)
        unlike = set(self.axes[a]) ^ set(self.axes[b])
        if len(shapes[0]) == len(shapes[1]) and unlike & long_axes(shapes[0]) & long_axes(
            shapes[1]
        ):
            raise TypeError(
                f"{self._title} reduces along axis {a.payload[0]} and {b.payload[0]}: {_SAME_AXES}"
            )

    def _check_not_nested(self, value: Value) -> None:
        for inner in walk(value.args, lambda each: each.op in COLLAPSING):
            if inner.op in COLLAPSING and long_axes(self.of[inner]) & set(self.axes[value]):
                raise TypeError(f"{self._title} reduces a reduced value: {_SAME_AXES}")

    def _shape(self, value: Value) -> Shape:
        if is_view(value):
            view = View.of(value)
            name = f"{self._title}: {self._names[view.place]}"
            return view.select(self._inputs[view.place], name).shape
        shapes = [self.of[arg] for arg in value.args]
        if has_axes(value):
            self.axes[value] = self._counted(value.payload[0], len(shapes[0]))
        if value.op in COLLAPSING:
            return self._reduced(value, shapes[0])
        if value.op == "is_picked":
            self._check_index(value, *shapes)
        if value.op == "of_length":
            self._check_length(value.payload, shapes[0])
        if (shape := broadcast(shapes)) is None:
            clash, inputs = " and ".join(map(str, filter(None, shapes))), self._listed()
            is_dropped = any(arg.op in COLLAPSING and not arg.payload[1] for arg in value.args)
            raise ValueError(
                f"{self._title}: these shapes do not broadcast: {clash}, from {inputs}"
                + "; a reduced value keeps its axis with keepdims=True" * is_dropped
            )
        return () if value.op == "total" else shape

    def _listed(self) -> str:
        return ", ".join(f"{n} {s}" for n, s in zip(self._names, self._inputs, strict=True))

    def _counted(self, axis: int | tuple[int, ...] | None, rank: int) -> list[int]:
        given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
        for each in given:
            if not -rank <= each < rank:
                raise ValueError(f"{self._title}: axis {each} is out of range for {rank} axes")
        if len(axes := {each % rank - rank for each in given}) < len(given):
            raise ValueError(f"{self._title}: axis {axis} names an axis twice")
        return sorted(axes)

    def _reduced(self, value: Value, shape: Shape) -> Shape:
        axes, keepdims = self.axes[value], value.payload[1]
        places = (axis for axis in range(-len(shape), 0) if keepdims or axis not in axes)
        result = tuple(1 if axis in axes else shape[axis] for axis in places)
        if value.op == "amax" and 0 in shape and 0 not in result:
            raise ValueError(f"{self._title}: an empty row has no largest or smallest element")
        if value.op == "squeeze" and any(shape[axis] not in (1, UNKNOWN) for axis in axes):
            raise ValueError(
                f"{self._title}: axis {value.payload[0]} of {shape} is not of length 1"
            )
        return result

    def _check_index(self, value: Value, shape: Shape, own: Shape) -> None:
        (axis,), broadcasts = self.axes[value], value.payload[1]
        rows = tuple(1 if each == axis else shape[each] for each in range(-len(shape), 0))
        if len(own) != len(shape) or own[axis] != 1 or not (broadcasts or may_equal(rows, own)):
            place = View.of(value.args[1]).place
            raise ValueError(
                f"{self._title}: {self._names[place]} has shape {self._inputs[place]}, which is "
                f"not one index for each row along axis {value.payload[0]} of {shape}"
            )

    def _check_length(self, demanded: int | Shape, shape: Shape) -> None:
        demanded = demanded if isinstance(demanded, tuple) else (demanded,)
        own = shape[-len(demanded) :]
        if len(own) != len(demanded) or any(
            extent not in (wanted, UNKNOWN) for extent, wanted in zip(own, demanded, strict=True)
        ):
            raise ValueError(
                f"{self._title}: normalized_shape is {demanded}, "
                f"but a row has {' by '.join(map(str, own)) or 'no'} elements"
            )
