"""Plans for actop's own kernels that make sums. The operators' short path runs them."""

from collections.abc import Callable, Sequence
from typing import Any

from actop.arrays.execute import plan_and_run
from actop.arrays.library import Array, Library, Result, View, is_number
from actop.arrays.planning import copy_step, is_at_risk
from actop.launch.native.short_path import Runnable
from actop.launch.plan import Allocator, Plan
from actop.launch.planner import Buffer, Planner


class Draft:
    """A plan in the making, with one result. Whatever it allocates is made beside input 0."""

    def __init__(
        self, library: Library, inputs: Sequence[Array], out: Any, result: Result | None
    ) -> None:
        """`result` is what to allocate if there is no `out`."""
        self._library, self._result = library, result if out is None else None
        self.arrays = [each for each in (*inputs, out) if each is not None and not is_number(each)]
        self.allocate: Allocator | None = None
        if self._result:
            layout, self.allocate = library.allocator(self._result, inputs[0])
        target = View(0, layout, None) if self._result else library.view(out)
        self._views = [*map(library.view, inputs), target]
        self.buffers = [Buffer(place, view.layout) for place, view in enumerate(self._views)]
        self.planner = Planner(library.backend(self.arrays), len(self.buffers))

    def keep_apart(self, parameters: int, summed: int) -> None:
        """Replaces by a copy each input that writing `out` could change before its last read.

        The first `summed` inputs make the kernel's sums, so they cannot be `out` itself either.
        """
        *inputs, out = self._views
        for place, view in enumerate(() if self._result else inputs):
            if is_at_risk(view, [out], out.layout.shape if place >= summed else (-1,)):
                self.buffers[place] = copy_step(self.planner, self.buffers[place], parameters)

    def plan(self) -> Plan:
        library, allocate = self._library, self.allocate
        scratch = [Result(each.shape, each.dtype, 0, False) for each in self.planner.scratch]
        allocators = [(library.allocator(each, self.arrays[0])[1], 0) for each in scratch]
        before = None if allocate else library.before_writing
        after = library.after(self.arrays, [self._result])
        steps = tuple(self.planner.steps)
        return Plan(steps, (allocate and (allocate, 0), *allocators), 1, before, after)


def run_planned(
    title: str,
    library: Library,
    runnable: Runnable,
    inputs: Sequence[Array],
    out: Any,
    planner: Callable[[Any], tuple[Plan, bool]],
) -> Array:
    """`plan_and_run` for admitted inputs. `planner` gets the array to write in place of `out`."""
    staged = out if out is None else library.stage(f"{title}: out", out)
    y = plan_and_run(title, runnable, tuple(inputs), staged, False, lambda: planner(staged))
    return y if out is None else library.deliver(out, y)
