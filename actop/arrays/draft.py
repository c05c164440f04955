"""A plan in the making, to which an operation adds its steps."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from actop.arrays.library import COMPLEX, Array, Library, Result, is_number
from actop.arrays.overlap import is_at_risk, overlaps
from actop.codegen.storage import FLOATS
from actop.functor.precision import DOUBLE, SINGLE
from actop.functor.program import Program
from actop.launch.job import to_bytes
from actop.launch.layout import Layout
from actop.launch.plan import LibraryStep, Origin, Plan
from actop.launch.planner import Buffer, Loop, Planner

_WITHIN_SINGLE = set(FLOATS) - {"float64"}


class Draft:
    """`inputs` and `outputs` are the call's buffers, and `values` the first call's own inputs."""

    def __init__(
        self,
        library: Library,
        values: Sequence[Array],
        outs: Sequence[Array | None],
        results: Sequence[Result],
        parameters: int,
        accumulate: bool,
    ) -> None:
        self.library, self.values, self.results = library, values, results
        self.parameters, self.accumulate = parameters, accumulate  # every job has room for those
        self.arrays = [each for each in (*values, *outs) if not (each is None or is_number(each))]
        self.views = list(map(library.view, values))
        given = [(place, out) for place, out in enumerate(outs, len(values)) if out is not None]
        self._targets = {place: library.view(out) for place, out in given}
        self.written = list(self._targets.values())
        self.planner = Planner(library.backend(self.arrays), len(values) + len(outs))
        self.origins: list[Origin] = []  # of the results
        self._layouts = [view.layout for view in self.views]  # of the arrays themselves
        self._made: set[int] = set()  # the places of the arrays that steps make
        for out, result in zip(outs, results, strict=True):
            layout, origin = self._new(result) if out is None else (library.layout(out), None)
            self._layouts.append(layout)
            self.origins.append(origin)
        buffers = [Buffer(*pair) for pair in enumerate(self._layouts)]
        self.inputs, self.outputs = buffers[: len(values)], buffers[len(values) :]

    def _new(self, result: Result) -> tuple[Layout, Origin]:
        layout, allocate = self.library.allocator(result, self.values[result.prototype])
        return layout, (allocate, result.prototype)

    @property
    def device(self) -> int:
        return self.library.device(self.arrays[0])

    def keep_apart(self, read_once: Collection[int]) -> None:
        """Replaces by a copy each input that writing `out` could change before its last read."""
        for place, view in enumerate(self.views):
            if is_at_risk(view, self.written, is_read_once=place in read_once):
                own = view.layout.dtype
                dtype = own if own in (*FLOATS, *COMPLEX) else "float64"
                self.inputs[place] = self.copied(self.inputs[place], dtype)

    def is_read(self, output: Buffer) -> bool:
        """Whether an output shares memory with an input that has not been replaced by a copy."""
        target, pairs = self._targets.get(output.place), enumerate(self.inputs)
        read = [self.views[place] for place, own in pairs if own.place == place]
        return bool(target and any(overlaps(view, target) for view in read))

    def stand_in(self, output: Buffer, dtype: str, order: Sequence[int] = ()) -> Buffer:
        """A dense buffer of an output's shape: the output itself if it can be, or else scratch."""
        dense = Layout.dense(dtype, output.layout.shape, order)
        is_fit = dense.has_order_of(output.layout) and not self.is_read(output)
        return output._replace(layout=dense) if is_fit else self.planner.reserve(dense)

    def copied(self, source: Buffer, dtype: str, order: Sequence[int] = ()) -> Buffer:
        """Adds a step that converts a buffer into dense scratch, and returns the scratch."""
        copy = self.planner.reserve(Layout.dense(dtype, source.layout.shape, order))
        self.add_copy(source, copy)
        return copy

    def add_copy(self, source: Buffer, target: Buffer) -> None:
        """Adds a step that converts one buffer into another, unless they are the same memory."""
        if (source.place, source.offset) == (target.place, target.offset):
            return
        dtypes = {source.layout.dtype, target.layout.dtype}
        if dtypes & {*COMPLEX}:  # which no kernel reads
            self.add_call(lambda _, x, y: y.__setitem__(..., x), [source, target])
            return
        program = Program.identity(1, self.parameters)
        precision = SINGLE if dtypes <= _WITHIN_SINGLE else DOUBLE
        self.planner.add(Loop(program, precision, source.layout.shape, [source], [target]))

    def add_zeros(self, target: Buffer) -> None:
        if target.layout.dtype in COMPLEX:
            self.add_call(lambda _, y: y.__setitem__(..., 0), [target])
            return
        self.planner.fill(target, 0, self.parameters)

    def viewer(self, buffer: Buffer) -> Callable[[Array], Array]:
        """A function from the array at a buffer's place to the view that the buffer describes."""
        own = self._layouts[buffer.place : buffer.place + 1]
        if [buffer.layout] == own and not buffer.offset and self.library.is_torch:
            return _itself  # a view of a tensor takes a microsecond
        return self.library.viewer(buffer.layout, buffer.offset)

    def add_step(self, function: Callable[..., Any], buffers: Sequence[Buffer], *made: int) -> None:
        """Adds the library step `function(op, *arrays)`, which must view the arrays by itself."""
        places = to_bytes([buffer.place for buffer in buffers])
        self.planner.steps.append(LibraryStep(function, places, *made))

    def add_call(self, function: Callable[..., Any], buffers: Sequence[Buffer]) -> None:
        """Adds the library step `function(op, *views)`."""
        self.add_step(self.on_views(function, buffers), buffers)

    def on_views(self, function: Callable[..., Any], buffers: Sequence[Buffer]) -> Any:
        """Wraps `function(op, *views)` for a library step, on the arrays' device and stream."""
        viewers, scope = list(map(self.viewer, buffers)), self.library.scope(self.arrays)

        def step(op: object, *arrays: Array) -> Any:
            with scope():
                return function(op, *[view(x) for view, x in zip(viewers, arrays, strict=True)])

        return step

    def add_maker(
        self, function: Callable[..., Any], buffers: Sequence[Buffer], made: Layout, output: Buffer
    ) -> Buffer:
        """Adds a library step whose function returns a new array with the dense layout `made`.

        Returns that array's buffer. It is the call's result, at `output`'s place, if it can be.
        """
        own = [each for each in self.outputs if each.place == output.place and not self.written]
        is_result = own and made.has_order_of(own[0].layout)
        buffer = own[0] if is_result else self.planner.add_scratch(made)
        self.add_step(function, buffers, buffer.place, made.size * made.itemsize)
        self._made.add(buffer.place)
        return buffer

    def plan(self) -> Plan:
        library, count = self.library, len(self.outputs)
        beside = next((i for i, value in enumerate(self.values) if not is_number(value)), 0)
        scratch = [Result(each.shape, each.dtype, beside) for each in self.planner.scratch]
        origins = enumerate([*self.origins, *(self._new(s)[1] for s in scratch)], len(self.inputs))
        new = [r if origin else None for r, origin in zip(self.results, self.origins, strict=True)]
        return Plan(
            tuple(self.planner.steps),
            tuple([False if place in self._made else origin for place, origin in origins]),
            count,
            library.before_writing if self.written else None,
            library.after(self.arrays, new),
        )


def _itself(array: Array) -> Array:
    return array
