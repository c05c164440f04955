"""Plans that run actop's own kernels, through the operators' short path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from actop.arrays.library import CPU, Array, Library, Result, View
from actop.arrays.planning import keep_apart, whole_plan
from actop.arrays.routine import Bound
from actop.kernels.convolution.cpu_steps import CpuSteps
from actop.kernels.convolution.geometry import Geometry
from actop.kernels.convolution.gpu_steps import GpuSteps
from actop.kernels.convolution.steps import MOST_SCRATCH, Steps
from actop.launch.layout import Layout
from actop.launch.native.short_path import short_path
from actop.launch.plan import Plan
from actop.launch.planner import Buffer, Planner
from actop.layers.convolution.checks import Convolution, order_of
from actop.layers.convolution.convolver import OwnConvolver
from actop.layers.convolution.options import Options
from actop.layers.epilogue import Epilogue, Shortcuts, epilogue_of
from actop.layers.shortcuts import remember

AddSteps = Callable[[Planner, list[Buffer]], None]


def repeat(options: Options, epilogue: Epilogue, arrays: tuple[Any, ...], out: Any) -> Any:
    """None for a call that needs a closer look."""
    if (plans := epilogue.shortcuts.by_library.get(options)) is None:
        return None
    return short_path.call(
        Shortcuts(epilogue.bound.parameters, plans, None), arrays, out, False, None
    )


def fused(convolution: Convolution, out: Any) -> Array:
    """The sums and the epilogue in one kernel."""
    algebra, epilogue, dtype = convolution.algebra, convolution.epilogue, convolution.dtype
    bound = epilogue.bound.for_inputs(epilogue.inputs)

    def add_steps(planner: Planner, buffers: list[Buffer]) -> None:
        if "bias" in epilogue.addends:
            place, (own, shape, strides) = buffers[2]
            buffers[2] = Buffer(place, Layout(own, (*shape, 1, 1), (*strides, 0, 0)))
        steps = _steps(planner, algebra.device(convolution.x), convolution.geometry, bound, dtype)
        steps.forward(bound.routine.lowered(dtype), list(map(_with_four_axes, buffers)))

    result = Result(convolution.shape, dtype, 0, False, order_of(algebra, convolution.x))
    key = convolution.options if bound is epilogue.bound else (convolution.options, "in float64")
    return _run(algebra.library, epilogue, key, convolution.arrays, out, add_steps, result)


@dataclass
class Direct(OwnConvolver):
    scratch: int = MOST_SCRATCH

    def convolve(
        self, x: Array, weight: Array, geometry: Geometry, out: Array, *, adds: bool = False
    ) -> None:
        epilogue = epilogue_of("conv2d", None, ("residual",) * adds)

        def add_steps(planner: Planner, buffers: list[Buffer]) -> None:
            program = epilogue.bound.routine.lowered(self.summed_in)
            self._steps(planner, x, geometry, epilogue).forward(program, buffers)

        key, arrays = (geometry, self.summed_in, self.scratch), (x, weight, *[out] * adds)
        _run(self.algebra.library, epilogue, key, arrays, out, add_steps)

    def correlate(self, x: Array, dz: Array, geometry: Geometry, out: Array) -> None:
        epilogue = epilogue_of("conv2d", None)

        def add_steps(planner: Planner, buffers: list[Buffer]) -> None:
            self._steps(planner, x, geometry, epilogue).weight_gradient(*buffers)

        key = geometry, self.summed_in, "weight"
        _run(self.algebra.library, epilogue, key, (x, dz), out, add_steps)

    def _steps(self, planner: Planner, x: Array, geometry: Geometry, epilogue: Epilogue) -> Steps:
        steps = _steps(
            planner, self.algebra.library.location(x)[1], geometry, epilogue.bound, self.summed_in
        )
        steps.scratch = self.scratch
        return steps


def _steps(planner: Planner, device: int, geometry: Geometry, bound: Bound, dtype: str) -> Steps:
    kind = CpuSteps if device == CPU else GpuSteps
    return kind(planner, geometry, bound.routine.precision(dtype), len(bound.parameters))


def _with_four_axes(buffer: Buffer) -> Buffer:
    dtype, shape, strides = buffer.layout
    lacking = 4 - len(shape)
    return Buffer(buffer.place, Layout(dtype, (1,) * lacking + shape, (0,) * lacking + strides))


def _run(
    library: Library,
    epilogue: Epilogue,
    key: object,
    given: Sequence[Any],
    out: Any,
    add_steps: AddSteps,
    result: Result | None = None,
) -> Array:
    """`key` is all that the steps depend on, beside the epilogue and the arrays' fingerprint."""
    arrays = tuple([library.admit("conv2d: each input", value) for value in given])
    staged = out if out is None else library.stage("conv2d: out", out)
    plans = remember(epilogue.shortcuts.by_library, key, {})

    def planner(_: bytes | None, exact: bytes) -> Plan:
        made = library.allocator(result, arrays[0]) if result and out is None else None
        views, target = (
            list(map(library.view, arrays)),
            View(0, made[0], None) if made else library.view(staged),
        )
        buffers = [Buffer(place, view.layout) for place, view in enumerate([*views, target])]
        own = Planner(library.backend(arrays), len(buffers))
        if not made:
            keep_apart(own, buffers, views, target, len(epilogue.bound.parameters), summed=2)
        add_steps(own, buffers)
        return remember(
            plans, exact, whole_plan(library, own, arrays, made and made[1], made and result)
        )

    y = short_path.call(
        Shortcuts(epilogue.bound.parameters, plans, None), arrays, staged, False, planner
    )
    if y is None:
        raise ValueError("conv2d: each array must have memory of its own")
    return y if out is None else library.deliver(out, y)
