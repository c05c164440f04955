"""Which axes of a shaped call's arrays meet, for the containers that put labels on them.

This follows the traced graph, and not the sections, in which two rows of one length lie side by
side even if the formula reduces each alone.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

from actop.functor.axis import COLLAPSING
from actop.functor.expression import Value, walk
from actop.functor.views import UNKNOWN, Shape, View, is_view, views_in
from actop.ops.formula.base import Numbers, Pairing, Reduction
from actop.ops.formula.source import Method, Source

_Member: TypeAlias = tuple[View, int]
"""An axis of an input, or of a view that slices it."""


class _Axis(NamedTuple):
    """An axis of a node."""

    members: frozenset[_Member] = frozenset()  # that have met in it
    kept: frozenset[_Member] = frozenset()  # that a reduction with keepdims has taken out of it


def _met(axes: Sequence[_Axis]) -> _Axis:
    return _Axis(*(frozenset().union(*sets) for sets in zip(*axes, strict=True)))


def _along(value: Value, rank: int) -> list[int]:
    """A node's axes, counted from the end. One out of range is for the call itself to refuse."""
    axis = value.payload[0]
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return [each % rank - rank for each in given if -rank <= each < rank]


class _Meetings:
    """The axes of each node of a formula, whose inputs follow `dys` others."""

    def __init__(self, source: Source, shapes: Sequence[Shape], dys: int) -> None:
        self._source, self._shapes, self._dys = source, shapes, dys
        self.of: dict[Value, list[_Axis]] = {}
        self.indexed: set[tuple[int, int]] = set()
        self.slices: list[tuple[View, list[_Axis]]] = []
        self.inserts_axes = False
        nodes = walk(source.roots, is_view)
        gathers = {value.args[1]: value for value in nodes if value.op == "is_picked"}
        for value in nodes:
            self.of[value] = axes = self._of_view(value) if is_view(value) else self._of_node(value)
            for axis in _along(gathers[value], len(axes)) if value in gathers else ():
                axes[axis] = _Axis()  # an index has length 1 there
        self.groups: list[frozenset[_Member]] = []
        for members in dict.fromkeys(a.members for axes in self.of.values() for a in axes):
            if joined := members.union(*(group for group in self.groups if group & members)):
                self.groups = [*(group for group in self.groups if not group & members), joined]

    def _of_view(self, value: Value) -> list[_Axis]:
        place, chain = View.of(value)
        view, shape = View(place + self._dys, chain), self._shapes[place + self._dys]
        name = f"{self._source.functor.name}: {self._source.names[place]}"
        try:
            spans = view.select((UNKNOWN,) * len(shape)).spans
        except IndexError:
            raise IndexError(f"{name} has {len(shape)} axes, too few for its index") from None
        whole = {span.source for span in spans if span.is_whole}
        self.indexed |= {(view.place, axis) for axis in range(len(shape)) if axis not in whole}
        self.inserts_axes |= None in whole
        axes = [
            _Axis()
            if span.source is None or shape[span.source] == 1
            else _Axis(frozenset({(View(view.place) if span.is_whole else view, span.source)}))
            for span in spans
        ]
        if not all(span.is_whole for span in spans):
            self.slices.append((view, axes))
        return axes

    def _of_node(self, value: Value) -> list[_Axis]:
        operands = [list(self.of[arg]) for arg in value.args]
        if value.op == "total":
            return []
        if value.op in COLLAPSING:
            axes = operands[0]
            for axis in (along := _along(value, len(axes))):
                axes[axis] = _Axis(kept=axes[axis].members)
            places = range(-len(axes), 0)
            return [axes[axis] for axis in places if value.payload[1] or axis not in along]
        if value.op == "is_picked":
            for axis in _along(value, len(row := operands[0])):
                self.indexed |= {(view.place, own) for view, own in row[axis].members}
        lined_up = zip_longest(*(axes[::-1] for axes in operands), fillvalue=_Axis())
        return list(map(_met, lined_up))[::-1]

    def number(self, members: Iterable[_Member]) -> int | None:
        return next((n for n, group in enumerate(self.groups) if group.intersection(members)), None)

    def numbers(self, axes: Iterable[_Axis]) -> Numbers:
        return tuple(self.number(axis.members) for axis in axes)

    def places(self, roots: Iterable[Value]) -> list[int]:
        return list(dict.fromkeys(View.of(view).place + self._dys for view in views_in(roots)))


def pairing_of(source: Source, method: Method, shapes: tuple[Shape, ...]) -> Pairing:
    """Only the ranks count, and which extents are 1, so the inputs need not fit together yet."""
    (name, wanted), dys = method, len(shapes) - len(source.names)
    met = _Meetings(source, shapes, dys)
    outputs = [met.numbers(met.of[root]) for root in source.roots]
    inputs = [axes if dy else () for axes, dy in zip(outputs, shapes[:dys], strict=False)]
    for place, shape in list(enumerate(shapes))[dys:]:
        inputs.append(tuple(met.number({(View(place), axis)}) for axis in range(len(shape))))

    reductions, reduced, early = [], set[int](), set[int]()
    for value in (each for each in met.of if each.op in (*COLLAPSING, "total")):
        axes, is_total = met.of[value.args[0]], value.op == "total"
        along = list(range(-len(axes), 0)) if is_total else _along(value, len(axes))
        reductions.append(Reduction(met.numbers(axes), along, met.places(value.args)))
        for members in (axes[axis].members for axis in along):
            if (number := met.number(members)) is not None:
                reduced.add(number)
                if members != met.groups[number] and not is_total:
                    early.add(number)

    slices = [(view, met.numbers(axes)) for view, axes in met.slices]
    if name in ("hessian", "jacobian"):
        variables = (len(met.groups),)  # a number that no other axis has
        if len(wanted) == 1 and len(shapes[wanted[0]]) == 1:
            slices.append((View(wanted[0]), variables))
        results = [variables * 2 if name == "hessian" else outputs[0] + variables]
    else:
        results = outputs * (name != "backward") + [inputs[place + dys] for place in wanted]
    order = met.places(source.roots) if source.variant.is_shaped else range(dys, len(shapes))
    return Pairing(
        inputs,
        results,
        reduced,
        outputs,
        () if met.inserts_axes else order,
        [tuple(met.number(axis.kept) for axis in met.of[root]) for root in source.roots],
        reductions,
        early,
        met.indexed,
        slices,
    )
