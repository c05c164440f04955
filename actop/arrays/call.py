"""A call that has been checked for one set of layouts, and is planned when it first runs."""

from collections.abc import Sequence
from typing import Any

from actop.arrays import rules
from actop.arrays.kind import Array, Kind, View, working_dtype
from actop.arrays.method import Method, Shortcut
from actop.codegen.storage import ITEMSIZE
from actop.functor.precision import DOUBLE, SINGLE
from actop.launch.backend import Queue
from actop.launch.plan import Plan, Slot, Work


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

        precision = DOUBLE if working_dtype(dtype) == "float64" else SINGLE
        is_short = method.may_approximate and ITEMSIZE[dtype] == 2
        approximately = is_short and self._backend.has_approximate_instructions
        program = method.lowered(precision, approximately=approximately)
        slots = [Slot(*pair) for pair in enumerate(layouts)]
        self._work = Work(program, precision, self.shape, slots, [], accumulate)
        self._plans: dict[bool, Plan] = {}

    def outputs(self, inputs: tuple[Array, ...], outs: Sequence[Array | None]) -> tuple[Array, ...]:
        """`outs`, with new arrays in place of None."""
        pairs = zip(outs, self._makers, strict=True)
        return tuple([make(inputs[like]) if out is None else out for out, (make, like) in pairs])

    def plan(self, outputs: Sequence[Array], *, may_stream: bool) -> Plan:
        if may_stream not in self._plans:
            first = len(self._work.inputs)
            slots = [Slot(first + j, self._kind.layout(out)) for j, out in enumerate(outputs)]
            plan = Plan(self._backend, first + len(slots), may_stream)
            plan.add(self._work._replace(outputs=slots))
            self._plans[may_stream] = plan
        return self._plans[may_stream]

    def run(
        self, plan: Plan, parameters: tuple[float, ...], arrays: tuple[Array, ...], queue: Queue
    ) -> None:
        kind = self._kind
        for size in plan.scratch:
            arrays += (kind.scratch(size, arrays[0]),)
        operands = arrays if kind.reads_natively else [kind.address(array) for array in arrays]
        for run, places in plan.steps:
            run(parameters, tuple([operands[place] for place in places]), queue)

    def shortcut(self, plan: Plan, queue: Queue, *, out_is_tuple: bool) -> Shortcut:
        """The whole call in one piece, for arrays that need no conversion."""
        mark_written, count = self._kind.mark_written, len(self._makers)
        if count == len(plan.steps) == 1 and not out_is_tuple:
            return *self._makers[0], mark_written, plan.steps[0].run, queue

        def repeat(parameters: tuple[float, ...], inputs: tuple[Array, ...], out: Any) -> Any:
            if out is None:
                outputs = tuple([make(inputs[like]) for make, like in self._makers])
            else:
                outputs = out if out_is_tuple else (out,)
                if mark_written:
                    mark_written(outputs)
            self.run(plan, parameters, inputs + outputs, queue)
            return outputs if count > 1 else outputs[0]

        return repeat
