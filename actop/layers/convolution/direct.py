"""Plans that run actop's own kernels, through the operators' short path."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from actop.arrays.library import CPU, Array, Library, Result
from actop.arrays.routine import Bound
from actop.kernels.convolution.cpu_steps import CpuSteps
from actop.kernels.convolution.geometry import Geometry, Phase
from actop.kernels.convolution.gpu_steps import GpuSteps
from actop.kernels.convolution.steps import MOST_SCRATCH, Steps
from actop.launch.layout import Layout
from actop.launch.memo import remember
from actop.launch.native.short_path import Runnable, short_path
from actop.launch.plan import Plan
from actop.launch.planner import Buffer, Planner
from actop.layers.convolution.checks import Convolution
from actop.layers.convolution.convolver import OwnConvolver
from actop.layers.convolution.options import Options
from actop.layers.epilogue import Epilogue, epilogue_of
from actop.layers.planning import Draft, run_planned

AddSteps = Callable[[Planner, list[Buffer]], None]
_BANDS = 4, 8  # the fewest rows and columns in a band of the image's gradient
_LEAST_PART = 2**24  # multiply-adds, to repay a launch
_GPU_FACTOR = 64  # on an H200, parts of 2^28 took twice as long as the whole, and 2^31 gained


def repeat(options: Options, epilogue: Epilogue, arrays: tuple[Any, ...], out: Any) -> Any:
    """None for a call that needs a closer look."""
    if (plans := epilogue.shortcuts.by_library.get(options)) is None:
        return None
    return short_path.call(Runnable(epilogue.bound.parameters, plans), arrays, out, False, None)


def fused(convolution: Convolution, out: Any) -> Array:
    """The sums and the epilogue in one kernel."""
    algebra, epilogue, dtype = convolution.algebra, convolution.epilogue, convolution.dtype
    bound = epilogue.bound.for_inputs(epilogue.inputs)

    def add_steps(planner: Planner, buffers: list[Buffer]) -> None:
        if "bias" in epilogue.addends:
            place, (own, shape, strides), _ = buffers[2]
            buffers[2] = Buffer(place, Layout(own, (*shape, 1, 1), (*strides, 0, 0)))
        steps = _steps(planner, algebra.device(convolution.x), convolution.geometry, bound, dtype)
        steps.forward(bound.routine.lowered(dtype), list(map(_with_four_axes, buffers)))

    result = Result(convolution.shape, dtype, 0, False, convolution.order)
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

    def _parts(
        self, x: Array, weight: Array, rows: Phase, columns: Phase
    ) -> Iterable[tuple[Phase, ...]]:
        """Without padding, most of a large filter's taps meet zeros near the image's edges."""
        parts = list(product(*map(_banded, (rows, columns), _BANDS)))
        whole = rows.products * columns.products * len(x) * weight.shape[0] * weight.shape[1]
        least = _LEAST_PART * (1 if self.algebra.device(x) == CPU else _GPU_FACTOR)
        return parts if whole >= least * len(parts) else [(rows, columns)]

    def _steps(self, planner: Planner, x: Array, geometry: Geometry, epilogue: Epilogue) -> Steps:
        steps = _steps(
            planner, self.algebra.library.location(x)[1], geometry, epilogue.bound, self.summed_in
        )
        steps.scratch = self.scratch
        return steps


def _steps(planner: Planner, device: int, geometry: Geometry, bound: Bound, dtype: str) -> Steps:
    kind = CpuSteps if device == CPU else GpuSteps
    return kind(planner, geometry, bound.routine.precision(dtype), len(bound.parameters))


def _banded(phase: Phase, length: int) -> list[Phase]:
    """In bands, if that saves a fifth of the products."""
    if len(phase.taps) <= length:
        return [phase]
    bands = list(phase.bands(max(length, len(phase.taps) // 4)))
    return bands if sum(band.products for band in bands) < 0.8 * phase.products else [phase]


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
    arrays = [library.admit("conv2d: each input", value) for value in given]
    parameters, plans = epilogue.bound.parameters, remember(epilogue.shortcuts.by_library, key, {})

    def planner(staged: Any) -> tuple[Plan, bool]:
        draft = Draft(library, arrays, staged, result)
        draft.keep_apart(len(parameters), summed=2)
        add_steps(draft.planner, draft.buffers)
        return draft.plan(), False

    return run_planned("conv2d", library, Runnable(parameters, plans), arrays, out, planner)
