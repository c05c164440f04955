"""A call that has been checked for one set of layouts, and is planned when it first runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actop.arrays import rules
from actop.arrays.kind import Allocator, Array, Kind, Result, View
from actop.arrays.method import Method, Shortcut
from actop.launch.backend import Queue
from actop.launch.plan import Plan, Slot, Step, Work


class Launches(NamedTuple):
    """A plan, ready to run on arrays of one kind."""

    kind: Kind
    steps: Sequence[Step]
    scratch: Sequence[Allocator]

    def run(
        self, parameters: tuple[float, ...], arrays: tuple[Array, ...], columns: int, queue: Queue
    ) -> None:
        kind = self.kind
        arrays += tuple([make(arrays[-1]) for make in self.scratch])
        operands = arrays if kind.reads_natively else [kind.address(array) for array in arrays]
        for run, places in self.steps:
            run(parameters, tuple([operands[place] for place in places]), columns, queue)


class Call:
    def __init__(
        self,
        kind: Kind,
        method: Method,
        dtype: str,
        inputs: Sequence[Array],
        views: Sequence[View],
        targets: Sequence[View | None],
        *,
        accumulate: bool,
    ) -> None:
        """Raises if the call is wrong. `views` describe the inputs, `targets` what `out` holds."""
        rules.check_devices(method, [*views, *targets])
        layouts = [view.layout for view in views]
        results = rules.results(method, layouts, dtype)
        for name, target, result in zip(rules.out_names(method), targets, results, strict=True):
            if target:
                rules.check_out(method.title, name, target.layout, result)
        self.shape = rules.domain(method, [layout.shape for layout in layouts])
        self._kind, self._backend = kind, kind.backend(views[0].device)
        self._makers = [(kind.allocator(r, inputs[r.prototype]), r.prototype) for r in results]

        precision = method.precision(dtype)
        is_short = dtype in method.approximate_in
        approximately = is_short and self._backend.has_approximate_instructions
        program = method.lowered(precision, approximately=approximately)
        slots = [Slot(*pair) for pair in enumerate(layouts)]
        self._work = Work(program, precision, self.shape, slots, [], accumulate)
        self._plans: dict[bool, Launches] = {}

    def outputs(self, inputs: tuple[Array, ...], outs: Sequence[Array | None]) -> tuple[Array, ...]:
        """`outs`, with new arrays in place of None."""
        pairs = zip(outs, self._makers, strict=True)
        return tuple([make(inputs[like]) if out is None else out for out, (make, like) in pairs])

    def plan(self, outputs: Sequence[Array], *, may_stream: bool) -> Launches:
        if may_stream not in self._plans:
            kind, first = self._kind, len(self._work.inputs)
            slots = [Slot(first + j, kind.layout(out)) for j, out in enumerate(outputs)]
            plan = Plan(self._backend, first + len(slots), may_stream)
            plan.add(self._work._replace(outputs=slots))
            buffers = (Result(each.shape, each.dtype, 0, False) for each in plan.scratch)
            scratch = [kind.allocator(buffer, outputs[-1]) for buffer in buffers]
            self._plans[may_stream] = Launches(kind, plan.steps, scratch)
        return self._plans[may_stream]

    def shortcut(self, launches: Launches, queue: Queue, *, out_is_tuple: bool) -> Shortcut:
        """The whole call in one piece, for arrays that need no conversion."""
        mark_written, count = self._kind.mark_written, len(self._makers)
        if count == len(launches.steps) == 1 and not out_is_tuple:
            return *self._makers[0], mark_written, launches.steps[0].run, queue

        def repeat(
            parameters: tuple[float, ...], inputs: tuple[Array, ...], out: Any, columns: int
        ) -> Any:
            if out is None:
                outputs = tuple([make(inputs[like]) for make, like in self._makers])
            else:
                outputs = out if out_is_tuple else (out,)
                if mark_written:
                    mark_written(outputs)
            launches.run(parameters, inputs + outputs, columns, queue)
            return outputs if count > 1 else outputs[0]

        return repeat
