"""A shaped call in a library's own indexing, for arrays whose memory no plan can view."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

from actop.arrays.library import Array, Library, Shape, shape_of
from actop.arrays.op import as_returned, as_tuple
from actop.functor.views import Index, View, in_python, spread
from actop.ops.formula.bound import Bound
from actop.ops.formula.shaped import Shaped


class Kit(Protocol):
    """The few operations that libraries spell differently."""

    library: Library

    def run(self, bound: Bound, inputs: tuple[Any, ...]) -> Any: ...

    def array(self, number: Any, like: Array) -> Array:
        """A number as an array without axes."""

    def zeros(self, like: Array, shape: Sequence[Any], dtype: str) -> Array: ...

    def converted(self, array: Array, dtype: str) -> Array: ...

    def squeezed(self, array: Array, axes: tuple[int, ...]) -> Array:
        """Drops axes of length 1 by indexing, which Dask takes even under query planning."""
        return array[tuple(0 if axis in axes else slice(None) for axis in range(array.ndim))]

    def term(self, gradient: Array) -> Array:
        """A share of a gradient, fit to be added to others: with zeros where it is masked."""
        return gradient


def is_direct(op: Shaped, shapes: Sequence[Shape]) -> bool:
    """Whether the call is one part, which takes the inputs and gives the results as they are."""
    schedule = op.schedule(shapes)
    views = tuple(map(View, range(schedule.results.stop)))
    parts = [(part.reads + part.writes, part.is_total) for part in schedule.parts]
    return parts == [(views, False)]


def compose(kit: Kit, op: Shaped, inputs: Sequence[Any], shapes: Sequence[Shape]) -> Any:
    """`shapes` are those of the inputs, as plain numbers."""
    (dtype, dtypes), schedule = op.dtypes(kit.library, inputs), op.schedule(shapes)
    arrays, results = dict(enumerate(inputs)), schedule.results
    first = next(value for value in inputs if hasattr(value, "ndim"))
    places = [view.place for part in schedule.parts for view in part.writes]
    kinds = dict(zip(results, dtypes, strict=True))
    # A gradient takes its input's own shape, in which a size may be symbolic.
    likes = {j: shape_of(inputs[i]) for j, i in zip(results, op.like, strict=True) if i is not None}

    def read(view: View) -> Any:
        array = arrays[view.place]
        array = array if hasattr(array, "ndim") or not view.chain else kit.array(array, first)
        return reduce(lambda each, index: each[in_python(index)], view.chain, array)

    def zeros(place: int, like: Array, dtype: str) -> Array:
        return kit.zeros(like, likes.get(place, schedule.shapes[place]), dtype)

    for number, part in enumerate(schedule.parts):
        are_summed = [part.is_total and like is None for like in part.routine.like]
        unrounded = tuple(
            j
            for j, (place, _) in enumerate(part.writes)
            if kinds.get(place, "float64") != dtype or are_summed[j] or places.count(place) > 1
        )
        bound, views = op.part(shapes, number), tuple(map(read, part.reads))
        values = as_tuple(kit.run(bound.retyped(dtype=dtype, unrounded=unrounded), views))
        for j, ((place, chain), value) in enumerate(zip(part.writes, values, strict=True)):
            value = value.sum() if are_summed[j] else value
            if places.count(place) == 1 and View(place, chain).is_whole:
                arrays[place] = _without_new_axes(kit, value, chain, len(schedule.shapes[place]))
                continue
            if part.routine.like[j] is not None:
                value = kit.term(value)
            if place not in arrays:
                arrays[place] = zeros(place, value, kit.library.dtype(value))
            arrays[place] = _added(kit, arrays[place], chain, value)
    found = (arrays[j] if j in arrays else zeros(j, first, kinds[j]) for j in results)
    return as_returned([kit.converted(*pair) for pair in zip(found, dtypes, strict=True)])


def _without_new_axes(kit: Kit, value: Array, chain: Sequence[Index], rank: int) -> Array:
    """Undoes the indices that took an array of this rank to the value's, by inserting axes."""
    if not chain:
        return value
    entries = spread(chain[0], rank)
    value = _without_new_axes(kit, value, chain[1:], View(0, (chain[0],)).rank(rank))
    axes = (entry for entry in entries if not isinstance(entry, int))
    new = tuple(axis for axis, entry in enumerate(axes) if entry is None)
    return kit.squeezed(value, new) if new else value


def _added(kit: Kit, whole: Array, chain: Sequence[Index], value: Array) -> Array:
    """Adds a value to a view of an array, by assignments, since Dask's views are copies."""
    if not chain:
        return whole + value
    part = _added(kit, whole[in_python(chain[0])], chain[1:], value)
    index = tuple(entry for entry in spread(chain[0], whole.ndim) if entry is not None)
    part = _without_new_axes(kit, part, chain[:1], whole.ndim)
    if not index:
        return part
    whole[in_python(index)] = part
    return whole
