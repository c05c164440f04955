"""A call that has been checked and planned for one set of layouts, ready to repeat."""

from collections.abc import Sequence
from typing import Any

from actop.arrays.kind import Allocator, Array, Kind, View, working_dtype
from actop.arrays.method import Method, Shortcut
from actop.arrays.rules import domain
from actop.codegen.storage import ITEMSIZE
from actop.functor.precision import DOUBLE, SINGLE
from actop.launch.backend import Queue
from actop.launch.plan import Plan, Slot, Work


def make_plan(
    kind: Kind, method: Method, dtype: str, views: Sequence[View], accumulate: bool, may_stream: bool
) -> Plan:
    """`views` are those of the inputs and then the outputs."""
    backend, count = kind.backend(views[0].device), len(method.names)
    precision = DOUBLE if working_dtype(dtype) == "float64" else SINGLE
    is_short = method.may_approximate and ITEMSIZE[dtype] == 2
    program = method.lowered(precision, approximately=is_short and backend.has_approximate_instructions)
    slots = [Slot(place, view.layout) for place, view in enumerate(views)]
    shape = domain(method, [view.layout.shape for view in views[:count]])
    plan = Plan(backend, len(slots), may_stream)
    plan.add(Work(program, precision, shape, slots[:count], slots[count:], accumulate))
    return plan


class Call:
    """`makers` holds, for each result, its allocator and the input to give that."""

    def __init__(self, kind: Kind, plan: Plan, makers: Sequence[tuple[Allocator, int]]) -> None:
        self._kind, self._plan, self._makers = kind, plan, makers

    def run(self, parameters: tuple[float, ...], arrays: tuple[Array, ...], queue: Queue) -> None:
        kind = self._kind
        for size in self._plan.scratch:
            arrays += (kind.scratch(size, arrays[0]),)
        operands = arrays if kind.reads_natively else [kind.view(array).address for array in arrays]
        for run, places in self._plan.steps:
            run(parameters, tuple([operands[place] for place in places]), queue)

    def shortcut(self, queue: Queue, *, out_is_tuple: bool) -> Shortcut:
        """The whole call in one piece, for arrays that need no conversion."""
        mark_written, count, steps = self._kind.mark_written, len(self._makers), self._plan.steps

        def any_call(parameters: tuple[float, ...], inputs: tuple[Array, ...], out: Any) -> Any:
            if out is None:
                outputs = tuple([make(inputs[like]) for make, like in self._makers])
            else:
                outputs = out if out_is_tuple else (out,)
                if mark_written:
                    mark_written(outputs)
            self.run(parameters, inputs + outputs, queue)
            return outputs if count > 1 else outputs[0]

        if count > 1 or len(steps) > 1 or out_is_tuple:
            return any_call
        make, like = self._makers[0]
        return make, like, mark_written, steps[0].run, queue
