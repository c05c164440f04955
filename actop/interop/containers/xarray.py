"""xarray's objects: broadcast by the names of their dimensions, and labelled coming out."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from actop.arrays import checks
from actop.arrays.numpy_library import float_name
from actop.arrays.op import as_returned
from actop.functor.views import UNKNOWN
from actop.interop.containers import labels
from actop.ops.formula.base import FormulaOp, Pairing
from actop.ops.formula.bound import Bound

_NAMED = (xr.DataArray, xr.Variable)
_Dims: TypeAlias = Sequence[Hashable]
"""The name of each axis of an array, or None for an axis that was inserted."""


def _join() -> Any:
    return xr.get_options()["arithmetic_join"]


def _keep_attrs() -> Any:
    return xr.get_options()["keep_attrs"] is not False and "drop_conflicts"


def _attrs(sources: Iterable[Any]) -> dict[Any, Any]:
    empty = [xr.Dataset(attrs=value.attrs) for value in sources]
    return xr.merge(empty, combine_attrs=_keep_attrs() or "drop").attrs


def call(op: FormulaOp, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    checks.refuse_out(op, out, "xarray objects; pass their .data")
    if isinstance(op, Bound) and not op.dys:
        _check_broadcast(op, [value.dims for value in inputs if isinstance(value, _NAMED)])
        return xr.apply_ufunc(
            op.again,
            *inputs,
            output_core_dims=[()] * op.count,
            dask="allowed",
            join=_join(),
            dataset_join="inner",
            keep_attrs=_keep_attrs(),
        )
    has_datasets = any(isinstance(value, xr.Dataset) for value in inputs)
    return as_returned(_by_variable(op, inputs) if has_datasets else _Call(op, inputs).results())


def _check_broadcast(op: FormulaOp, dims: Iterable[Iterable[Hashable]]) -> None:
    if len(set(map(frozenset, dims))) > 1 and not xr.get_options().get(
        "arithmetic_broadcast", True
    ):
        raise ValueError(f"{op.title}: xarray's arithmetic_broadcast is switched off")


def _spread(value: Any, dims: _Dims) -> Any:
    """An array's data, with an axis for each of these dimensions."""
    data = value.transpose(*(dim for dim in dims if dim in value.dims)).data
    return data[tuple(slice(None) if dim in value.dims else None for dim in dims)] if dims else data


class _Call:
    """Lays the inputs out so that NumPy's rules make the dimensions of one name meet."""

    def __init__(self, op: FormulaOp, inputs: tuple[Any, ...]) -> None:
        self._op, self._inputs = op, inputs
        named = (place for place, value in enumerate(inputs) if isinstance(value, _NAMED))
        self._given = {place: inputs[place].dims for place in named if place >= op.dys}
        for layout in self._layouts():
            self._layout, self._pairing = layout, self._paired(layout)
            if self._name_axes():
                return
        listed = ", ".join(f"{op.names[place]} {dims}" for place, dims in self._given.items())
        raise ValueError(
            f"{op.title}: no order of these dimensions lets the formula's axes meet by name: "
            f"{listed}. Keep a reduced axis with keepdims=True, or pass plain arrays"
        )

    def _paired(self, layout: dict[int, _Dims]) -> Pairing:
        shapes = [() if place in layout else np.shape(v) for place, v in enumerate(self._inputs)]
        for place, dims in layout.items():
            shapes[place] = tuple(1 if dim is None else UNKNOWN for dim in dims)
        return self._op.pairing(shapes)

    def _in_order(self, places: Iterable[int]) -> list[Hashable]:
        """The dimensions of these inputs, in the order that xarray's arithmetic gives them."""
        return list(dict.fromkeys(dim for place in places for dim in self._given.get(place, ())))

    def _layouts(self) -> Iterator[dict[int, _Dims]]:
        pairing, given = self._paired(self._given), self._given
        if not pairing.order:  # the formula lines its inputs up itself
            yield given
        fixed = {place for place, _ in pairing.indexed}
        meeting = [
            dim
            for place in pairing.order or given
            for dim, number in zip(given.get(place, ()), pairing.inputs[place], strict=False)
            if number is not None
        ]
        rows = [[d for d in self._in_order(r.places) if d in meeting] for r in pairing.reductions]
        row = max(rows, key=len, default=[])
        order = [dim for dim in dict.fromkeys(meeting) if dim not in row] + row

        def laid(place: int, reduced: set[Hashable]) -> _Dims:
            own = given[place]
            if place in fixed or not own or not set(own) <= set(order):
                return own
            dims = [d for d in order if d not in reduced or not reduced.isdisjoint(own)]
            return [d if d in own else None for d in dims[min(map(dims.index, own)) :]]

        yield (layout := {place: laid(place, set()) for place in given})
        # An input without the reduced dimensions may instead meet a value that has lost them.
        along = {axis for each in self._paired(layout).reductions for axis in each.along}
        reduced = {dim for axis, dim in enumerate(row, start=-len(row)) if axis in along}
        yield {place: laid(place, reduced) for place in given}
        yield given

    def _name_axes(self) -> bool:
        """Names the numbers of the pairing. Returns whether the layout means what the names do."""
        pairing, layout = self._pairing, self._layout
        pairs = [pair for p in layout for pair in zip(pairing.inputs[p], layout[p], strict=True)]
        self._slices = [
            (place, axis, number, self._inputs[place].isel({layout[place][axis]: positions}))
            for place, axis, number, positions in labels.sliced(self._op, pairing, self._inputs)
            if place in layout
        ]
        pairs += [(number, layout[place][axis]) for place, axis, number, _ in self._slices]
        pairs = [pair for pair in pairs if None not in pair]
        self._names = names = dict(pairs)
        for axes, along, places in pairing.reductions if pairing.order else ():
            # An axis counts in the reduced array's own dimensions, which must lie as they do in it.
            own, laid = self._in_order(places), [d for p in places for d in layout.get(p, ())]
            found = [dim for dim in map(names.get, axes) if dim in laid]
            if len(along) < len(axes) and found != [dim for dim in own if dim in found]:
                return False
        for output, axes in enumerate(pairing.outputs):
            dims = self._dims(output)
            known = [dim for dim in dims if dim is not None]
            if len(set(known)) < len(known) or (
                known and (None, None) in zip(axes, dims, strict=True)
            ):
                return False
        return len(set(pairs)) == len(names)

    def _dims(self, output: int) -> list[Hashable]:
        """The names of an output's axes, as the formula computes it."""
        axes, name = self._pairing.outputs[output], self._names.get
        kept = self._pairing.kept[output] if self._pairing.kept else axes
        return [name(number, name(other)) for number, other in zip(axes, kept, strict=True)]

    def _shown(self, dims: _Dims) -> list[Hashable]:
        """These dimensions in the order that the caller sees."""
        return [
            d for d in dict.fromkeys([*self._in_order(self._pairing.order), *dims]) if d in dims
        ]

    def _aligned(self) -> list[Any]:
        """The inputs on joined labels. A dy only follows those, with zeros where it has none."""
        op, pairing, values = self._op, self._pairing, list(self._inputs)
        read = dict.fromkeys([*pairing.order, *self._layout])  # a join has the first one's order
        arrays = [place for place in read if isinstance(values[place], xr.DataArray)]
        shown = {number for axes in pairing.outputs for number in axes} & self._names.keys()
        meeting = (pairing.inputs[p] for p in self._layout if not self._is_parameter(p))
        _check_broadcast(op, map(shown.intersection, meeting))
        for number, dim in self._names.items():
            if not (places := [place for place in arrays if number in pairing.inputs[place]]):
                continue
            others = {d for value in values for d in getattr(value, "dims", ())} - {dim}
            joined = xr.align(
                *(values[p] for p in places), join=_join(), copy=False, exclude=others
            )
            for place, value in zip(places, joined, strict=True):
                if dim in values[place].indexes and _join() != "override":
                    at = place, self._layout[place].index(dim)
                    labels.check_join(
                        op, pairing, at, values[place].indexes[dim], value.indexes[dim]
                    )
                values[place] = value
            for place, dy in enumerate(values[: op.dys]):
                if isinstance(dy, xr.DataArray) and number in pairing.inputs[place]:
                    join: Any = "exact" if _join() == "exact" else "left"
                    values[place] = xr.align(
                        joined[0], dy, join=join, copy=False, exclude=others, fill_value=0
                    )[1]
        for place, axis, number, _ in self._slices:
            dim, met = (
                self._names[number],
                [values[p] for p in arrays if number in pairing.inputs[p]],
            )
            met += [other for _, _, own, other in self._slices if own == number]
            indexes = [v.indexes[dim] for v in met if dim in getattr(v, "indexes", ())]
            if not all(index.equals(indexes[0]) for index in indexes):
                raise labels.mismatch(op, place, axis, "the formula slices it by position")
        return values

    def _dy(self, place: int, dy: Any) -> Any:
        dims = self._dims(min(place, len(self._pairing.outputs) - 1))
        if not isinstance(dy, _NAMED):
            if None in dims or np.ndim(dy) != len(dims) or self._shown(dims) == dims:
                return dy
            dy = xr.Variable(self._shown(dims), dy)
        if not dy.dims or None in dims:
            return dy.transpose(..., *(dim for dim in dims if dim in dy.dims)).data
        if not set(dy.dims) <= set(dims):
            title, name = self._op.title, self._op.names[place]
            raise ValueError(f"{title}: {name} must have the dimensions {dims}, not {dy.dims}")
        return _spread(dy, dims)

    def results(self) -> list[Any]:
        op, values = self._op, self._aligned()
        arrays = [self._dy(place, dy) for place, dy in enumerate(values[: op.dys])]
        for place, value in list(enumerate(values))[op.dys :]:
            arrays.append(_spread(value, self._layout[place]) if place in self._layout else value)
        return [
            self._result(place, y, values)
            if like is None
            else self._gradient(like, y, values[like])
            for place, (y, like) in enumerate(zip(op.on(*arrays), op.like, strict=True))
        ]

    def _result(self, output: int, data: Any, values: Sequence[Any]) -> Any:
        op, pairing, dims = self._op, self._pairing, self._dims(output)
        method, numbers = labels.method_of(op), pairing.results[output]
        pieces = [(values[p], pairing.inputs[p], self._layout[p]) for p in self._layout]
        pieces += [(piece, (n,), [self._names[n]]) for _, _, n, piece in self._slices]
        places = [place for place in self._layout if not self._is_parameter(place)]
        sources = [values[place] for place in places if not labels.is_index(op, place)]
        if method == "hessian" or not places or set(dims) == {None}:
            return data
        if None in dims:
            raise ValueError(f"{op.title}: an axis of the result {data.shape} has no dimension")
        shown = self._shown(dims)
        if method == "jacobian":
            last = self._names.get(numbers[-1])
            numbers = numbers[:-1] if last in dims else numbers
            dims.append("wrt" if last is None or last in dims else last)
            shown.append(dims[-1])
        variable = xr.Variable(dims, data, _attrs(sources)).transpose(*shown)
        if not any(isinstance(values[place], xr.DataArray) for place in places):
            return variable
        coords = []
        for value, axes, own in pieces:
            left = {d for d, n in zip(own, axes, strict=True) if n is not None and n in numbers}
            found = getattr(value, "coords", {}).items()
            coords.append(xr.Dataset(coords={k: c for k, c in found if set(c.dims) <= left}))
        merged = xr.merge(coords, compat="minimal", join="override", combine_attrs="drop_conflicts")
        names = {value.name for value in sources if isinstance(value, xr.DataArray)}
        name = names.pop() if len(names) == 1 else None
        return xr.DataArray(variable, merged.coords, name=name, attrs=variable.attrs)

    def _is_parameter(self, place: int) -> bool:
        """Whether the formula takes all of an input's axes by position, and returns none."""
        pairing = self._pairing
        return set(pairing.inputs[place]) == {None} and not labels.of_outputs(pairing, place)

    def _gradient(self, place: int, data: Any, own: Any) -> Any:
        if place not in self._layout:
            return data
        given, dims = self._inputs[place], self._layout[place]
        if None in dims:
            data = data[tuple(0 if dim is None else slice(None) for dim in dims)]
        own = own.transpose(*(dim for dim in dims if dim is not None))
        gradient = own.copy(deep=False, data=data).transpose(*given.dims)
        if not isinstance(given, xr.DataArray):
            return gradient
        if _join() == "override":  # which replaced the labels and moved nothing
            return gradient.assign_coords(given.coords)
        # The join may have added, dropped or moved labels.
        return gradient.reindex_like(given, copy=False, fill_value=gradient.dtype.type(0))


def _by_variable(op: FormulaOp, inputs: tuple[Any, ...]) -> list[Any]:
    """An input that is shared by all the variables gets the sum of its gradients."""
    if labels.method_of(op) == "hessian":
        raise TypeError(f"{op.title} takes no Dataset: pass one of its variables")
    datasets = [value for value in inputs if isinstance(value, xr.Dataset)]
    names = [name for name in datasets[0].data_vars if all(name in d.data_vars for d in datasets)]
    owners = [None if like is None else inputs[like] for like in op.like]
    shared = [j for j, own in enumerate(owners) if not isinstance(own, xr.Dataset | None)]
    on = op.retyped(unrounded=tuple(shared)).on
    each = {n: on(*(v[n] if isinstance(v, xr.Dataset) else v for v in inputs)) for n in names}
    results = []
    for place, own in enumerate(owners):
        parts = {name: found[place] for name, found in each.items()}
        if own is None:
            results.append(xr.Dataset(parts, attrs=_attrs(datasets)))
        elif place not in shared:
            results.append(own.assign(parts)[names])
        else:  # summed in float64, and only then rounded
            dtype = getattr(own, "dtype", np.dtype(np.float64))
            total: Any = sum(parts.values())
            results.append(total.astype(dtype if float_name(dtype) else np.float64))
    return results
