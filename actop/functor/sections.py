"""A traced graph, for given shapes, as programs whose inputs simply broadcast together.

Such a *section* reads views of the formula's inputs, with axes of length 1 inserted so that they
line up. Nearly every formula is one section. Outputs of unlike shapes get one each. So does a
reduction that does not fit the rows around it, such as the mean of an array of another length: its
result waits in a *temporary*, which a later section reads.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from actop.functor.axis import COLLAPSING, COUNT, MARKS, POSITION, Along, Pick, is_reduction
from actop.functor.expression import Value, input_at, node, number, rewrite, substitute, walk, where
from actop.functor.shapes import Shapes, broadcast, has_axes, long_axes
from actop.functor.views import ALL, Index, Shape, View, is_view, views_in

DY = node("placeholder", payload="dy")
"""Stands for the output's gradient in a backward that is written out."""


class Section(NamedTuple):
    """Its views count the formula's inputs, then its outputs, and then the temporaries."""

    outputs: tuple[Value, ...]
    along: Along | None
    reads: tuple[View, ...]  # one for each input of `outputs`
    writes: tuple[View, ...]  # one for each output, with as many axes as the reads have together
    shape: Shape  # that the reads broadcast to
    is_total: bool  # whether each output is summed into a single number
    gradients: tuple[Value, ...] | None  # for each read, from dy and the reads, if written out


class _Frame(NamedTuple):
    """How a value and the reductions under it lie in one shape."""

    shape: Shape
    axes: tuple[int, ...]  # that are reduced
    is_dropped: bool  # whether the value's own axes skip those
    is_per_row: bool


class _Job(NamedTuple):
    root: Value
    frame: _Frame
    target: int


class _Group(NamedTuple):
    """What the jobs of one section have in common."""

    is_output: bool
    depth: int  # how many sections, one after another, make the temporaries that it reads
    is_total: bool
    shape: Shape
    axes: tuple[int, ...]


def _places(rank: int, skipped: Sequence[int]) -> list[int]:
    """Where so many axes lie, counted from the end, if they leave out the `skipped` places."""
    free = [axis for axis in range(-rank - len(skipped), 0) if axis not in skipped]
    return free[len(free) - rank :]


def _placing(rank: int, skipped: Sequence[int], whole_rank: int = 0) -> Index:
    """The index that takes so many axes to their `_places`, and gives at least `whole_rank`."""
    places = _places(rank, skipped)
    index = [ALL if axis in places else None for axis in range(min(-whole_rank, *places, 0), 0)]
    while index and index[-1] == ALL:
        index.pop()
    return tuple(index)


def _is_outer_leaf(value: Value) -> bool:
    return is_view(value) or value.op in COLLAPSING


class Sections:
    """`each` lists the sections in the order of their use. `shapes` are those of all the arrays."""

    def __init__(
        self,
        title: str,
        names: Sequence[str],
        roots: Sequence[Value],
        inputs: Sequence[Shape],
        gradients: Sequence[Value] = (),
    ) -> None:
        """`gradients` are the inputs', in terms of `DY`, for a formula with one output."""
        self.shapes, self._names = list(inputs), list(names)
        self._known = Shapes(title, self._names, self.shapes)
        self._known.check_axes(roots)
        for root in roots:
            self._add_array(self._known.of[root])
        self.inputs, self.outputs = slice(0, len(inputs)), slice(len(inputs), len(self.shapes))
        self._gradients = gradients
        self._temporaries: dict[Value, Value] = {}  # for a node that was cut out
        self._depths: dict[int, int] = {}  # the least `depth` of a section that reads a temporary
        self._groups: dict[_Group, list[_Job]] = {}
        for target, root in enumerate(roots, start=len(inputs)):
            self._solve(root, target)
        for key in [
            key for key in self._groups if not key.axes
        ]:  # which may join rows of its shape
            if host := next((k for k in self._groups if k.axes and k[:-1] == key[:-1]), None):
                self._groups[host] += self._groups.pop(key)
        self.each = [self._section(key) for key in sorted(self._groups, key=lambda key: key[:2])]

    def renamed(self, extents: Mapping[int, int]) -> "Sections":
        """These sections for other shapes, in which each of these extents has become another."""

        def new(shape: Shape) -> Shape:
            return tuple(extents.get(extent, extent) for extent in shape)

        other = copy.copy(self)
        other.shapes = list(map(new, self.shapes))
        other.each = [section._replace(shape=new(section.shape)) for section in self.each]
        return other

    def _add_array(self, shape: Shape) -> int:
        self.shapes.append(shape)
        self._names.append("a reduced value")
        return len(self.shapes) - 1

    def _solve(self, root: Value, target: int) -> None:
        """Finds a frame for a value, and first cuts out the reductions that would fit none."""
        if is_total := root.op == "total":
            is_undefined = root.payload == "mean" and 0 in self._known.of[root.args[0]]
            root = number(math.nan) if is_undefined else root.args[0]
        if not views_in([root]):  # a constant, whose section still needs an array to stand beside
            root = node("like", root, node("count", input_at(0), payload=(None, False)))
        root = self._cut(root, lambda value: value.op == "total")
        if (frame := self._frame_of(root)) is None:
            outer = root
            root = self._cut(root, lambda value: value.op in COLLAPSING and value is not outer)
            frame = self._frame_of(root)
            assert frame
        depth = max(self._depths.get(View.of(view).place, 0) for view in views_in([root]))
        self._depths[target] = depth + 1
        key = _Group(target < self.outputs.stop, depth, is_total, frame.shape, frame.axes)
        self._groups.setdefault(key, []).append(_Job(root, frame, target))

    def _cut(self, root: Value, is_cut: Callable[[Value], bool]) -> Value:
        """Replaces the outermost such nodes by temporaries."""
        self._known.add([root])
        cuts = list(filter(is_cut, walk([root], is_cut)))
        for value in cuts:
            if value not in self._temporaries:
                self._temporaries[value] = input_at(place := self._add_array(self._known.of[value]))
                self._solve(value, place)
        if cuts:
            (root,) = substitute([root], {value: self._temporaries[value] for value in cuts})
            self._known.add([root])
        return root

    def _frame_of(self, root: Value) -> _Frame | None:
        outer = walk([root], _is_outer_leaf)
        drops = any(value.op in COLLAPSING and not value.payload[1] for value in outer)
        return (drops and self._frame(root, outer, True)) or self._frame(root, outer, False)

    def _frame(self, root: Value, outer: list[Value], is_dropped: bool) -> _Frame | None:
        """`outer` are the nodes that reach the root without passing through a reduction."""
        known, rows = self._known, list(filter(has_axes, walk([root])))
        axes = sorted({axis for value in rows for axis in known.axes[value]})
        skipped = axes if is_dropped else []
        own = View(0).then(_placing(len(known.of[root]), skipped)).select(known.of[root]).shape
        spanned = [own, *{known.row_shape(value) for value in rows}]
        shape = broadcast(spanned)
        # A shape that is larger than any of the formula's arrays would repeat a reduction.
        if shape is None or long_axes(shape) not in map(long_axes, spanned):
            return None
        whole, reduced = long_axes(shape), long_axes(shape) & {*axes}
        for value in rows:
            long = long_axes(known.row_shape(value)) & reduced
            is_short = not long and value.op != "is_picked"
            if not is_short and not long == reduced <= {*known.axes[value]}:
                return None
        inner = walk(arg for value in rows for arg in value.args)
        if not (self._line_up(outer, skipped) and self._line_up(inner, [])):
            return None
        if long_axes(own) not in (whole, whole - reduced):
            return None
        reads_rows = any(is_view(value) and known.of[value] for value in outer)
        is_per_row = long_axes(own) != whole if reduced else is_dropped or not reads_rows
        return _Frame(shape, tuple(axes), is_dropped, is_per_row and bool(axes))

    def _line_up(self, nodes: Sequence[Value], skipped: Sequence[int]) -> bool:
        """Whether the reductions among these nodes leave each row's value at its row's place."""
        for value in nodes:
            if value.op in COLLAPSING:
                shape = self._known.of[value]
                before = _places(len(shape), [] if value.payload[1] else self._known.axes[value])
                after = _places(len(shape), skipped)
                if any(before[axis] != after[axis] for axis in long_axes(shape)):
                    return False
        return True

    def _section(self, group: _Group) -> Section:
        jobs = sorted(self._groups[group], key=lambda job: job.target)
        is_output, _, is_total, shape, axes = group
        settling = _Settling(self._known, shape, axes, [job[:2] for job in jobs])
        outputs, along = settling.outputs, None
        if axes:
            row_outputs = tuple(j for j, job in enumerate(jobs) if job.frame.is_per_row)
            direct = walk([outputs[j] for j in row_outputs], is_reduction)
            row_inputs = tuple(sorted(value.payload for value in direct if value.op == "input"))
            along = Along(axes, row_inputs, row_outputs, settling.picks)

        def write(job: _Job) -> View:
            rank, skipped = len(self.shapes[job.target]), axes if job.frame.is_dropped else ()
            return View(job.target).then(() if is_total else _placing(rank, skipped, len(shape)))

        gradients = None
        has_all_inputs = len(self._groups) == 1 or is_total  # a total cuts out only a count
        if self._gradients and has_all_inputs and is_output:
            totals = {old: new for old, new in self._temporaries.items() if old.op == "total"}
            gradients = settling.gradients(substitute(self._gradients, totals))
        reads, writes = settling.reads, tuple(map(write, jobs))
        ranks = [view.rank(len(self.shapes[view.place])) for view in reads]
        if max(ranks) < len(shape):  # an output has axes of length 1 that come from no array
            reads = reads[0].then(_placing(ranks[0], (), len(shape))), *reads[1:]
        return Section(outputs, along, reads, writes, shape, is_total, gradients)


class _Settling:
    """Rewrites the values of one section without the operations that tell of shapes."""

    def __init__(
        self, known: Shapes, shape: Shape, axes: Sequence[int], roots: list[tuple[Value, _Frame]]
    ) -> None:
        self._known, self._axes, self._reduced = known, axes, long_axes(shape) & {*axes}
        self._has_short_row = False
        nodes = walk([root for root, _ in roots], is_view)
        inner = views_in(arg for value in filter(has_axes, nodes) for arg in value.args)
        views = [self._view(value, False) for value in inner]
        for root, frame in roots:
            outer = filter(is_view, walk([root], _is_outer_leaf))
            views += [self._view(value, frame.is_dropped) for value in outer]
        self.reads = tuple(sorted(dict.fromkeys(views), key=lambda view: view.place))
        self.picks = tuple(dict.fromkeys(self._pick(v) for v in nodes if v.op == "is_picked"))
        self._settled: dict[bool, dict[Value, Value]] = {False: {}, True: {}}
        self.outputs = tuple(self._settle(root, frame.is_dropped) for root, frame in roots)

    def _view(self, value: Value, is_dropped: bool) -> View:
        rank = len(self._known.of[value])
        return View.of(value).then(_placing(rank, self._axes if is_dropped else ()))

    def _pick(self, value: Value) -> Pick:
        (axis,), (_, wraps, ignored) = self._known.axes[value], value.payload
        return Pick(self.reads.index(View.of(value.args[1])), axis, wraps, ignored)

    def _settle(self, root: Value, is_dropped: bool) -> Value:
        """A node under a reduction has all the axes, so one node may be settled in two ways."""
        settled = self._settled[is_dropped]

        def is_leaf(value: Value) -> bool:
            return value in settled or (_is_outer_leaf(value) if is_dropped else is_view(value))

        for value in walk([root], is_leaf):
            if value in settled:
                continue
            if is_view(value):
                settled[value] = input_at(self.reads.index(self._view(value, is_dropped)))
            elif is_leaf(value):
                settled[value] = self._settle(value, False)
            else:
                is_alone = value.op in COLLAPSING and self._has_one_element(value)
                settled[value] = _plain(value, [settled[a] for a in value.args], is_alone)
        return settled[root]

    def _has_one_element(self, value: Value) -> bool:
        """Whether a reduction must be left out. Where all rows have length 1, it need not be.

        It then stays, so that a graph which was traced on such rows serves longer ones too.
        """
        if value.op == "squeeze" or not self._axes:
            return True
        if self._reduced:
            is_short = not long_axes(self._known.row_shape(value)) & self._reduced
            self._has_short_row |= is_short
            return is_short
        return not any(map(is_view, walk(value.args, _is_outer_leaf)))

    def gradients(self, written: Sequence[Value]) -> tuple[Value, ...] | None:
        """Settles gradients that are written out, unless these shapes change their meaning."""
        views = {value: View.of(value) for value in views_in(written)}
        if self._has_short_row or not set(views.values()) <= set(self.reads):
            return None
        leaves = {value: input_at(1 + self.reads.index(view)) for value, view in views.items()}
        own = substitute(written, {**leaves, DY: input_at(0)})
        settled = along_rows(own, has_axes=bool(self._axes))
        return tuple(settled[v.place] if v.place < len(written) else number(0) for v in self.reads)


def along_rows(roots: Sequence[Value], *, has_axes: bool) -> tuple[Value, ...]:
    """Settles a graph that indexes nothing, and whose reductions all span the section's rows."""
    return rewrite(roots, lambda old, args: _plain(old, args, is_alone=not has_axes))


def _plain(old: Value, args: Sequence[Value], is_alone: bool) -> Value:
    """A node with settled arguments. A reduction that `is_alone` has rows of one element."""
    if old.op in MARKS:
        return args[0]
    if old.op == "is_picked":
        index, wraps = args[1], old.payload[1]
        return (where(index < 0, index + COUNT, index) if wraps else index) == POSITION
    if old.op not in COLLAPSING:
        return node(old.op, *args, payload=old.payload)
    if is_alone:
        return {"count": number(1), "mean_error": number(0)}.get(old.op, args[0])
    return COUNT if old.op == "count" else node(old.op.replace("supremum", "amax"), *args)
