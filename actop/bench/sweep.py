"""The shape sweep: each operator and shape, forward and backward, into an existing buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from actop.arrays.execute import forget_plans
from actop.arrays.numpy_library import numpy_dtype
from actop.arrays.op import as_returned, as_tuple
from actop.bench.baselines import Baseline, baselines
from actop.bench.devices import GpuArrays
from actop.bench.subjects import array_count, at_defaults, find
from actop.bench.timing import seconds_per_call, typical
from actop.kernels.cpu import Cpu
from actop.launch.cpu.tuning import settle
from actop.operator import functor_of
from actop.ops.formula.routine import Routine

OPERATORS = ("relu", "sigmoid", "tanh", "softrelu")
SHAPES = ((1, 1, 28, 28), (1, 3, 28, 28), (50, 1, 18, 32), (50, 3, 18, 32), (20, 3, 128, 128))
THREADINGS = {"one_thread": "never", "all_threads": "always", "tuned": "tuned"}
_SMOOTH_SHARE = 0.99  # of a user's results; the rest may lie at a jump or a pole
_ROUNDS, _DURATION = 9, 0.005
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    operator: str
    method: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    bytes_moved: int
    microseconds: dict[str, float]


@dataclass(frozen=True)
class Cell:
    operator: str
    method: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def routine(self) -> Routine:
        return at_defaults(self.operator, self.method).routine

    @property
    def is_builtin(self) -> bool:
        return functor_of(find(self.operator)).is_builtin

    @property
    def baseline(self) -> Baseline:
        return baselines(self.operator, self.dtype)[self.method]

    def arrays(self) -> list[Any]:
        """The method's arguments: any dy, and then the inputs or y. Inputs are uniform in ±1."""
        dtype = numpy_dtype(self.dtype)
        count = self.routine.dys + array_count(self.operator)
        arrays = list(np.random.default_rng(0).uniform(-1, 1, (count, *self.shape)))
        if self.method == "backward_from_output":
            arrays[-1] = baselines(self.operator)["forward"](arrays[-1])
        return [array.astype(dtype) for array in arrays]

    def call(self, arrays: list[Any], outs: list[Any]) -> Callable[[], Any]:
        dys = self.routine.dys
        arguments = [tuple(arrays[:dys]), *arrays[dys:]] if dys > 1 else arrays
        return partial(getattr(find(self.operator), self.method), *arguments, out=as_returned(outs))

    def checker(self, arrays: list[Any]) -> Callable[[str, Any], None]:
        exact = as_tuple(self.baseline(*(array.astype(np.float64) for array in arrays)))
        tolerance, share = _EPSILON[self.dtype] * (8 if arrays[0].itemsize > 2 else 2), 1.0

        def error(results: Any) -> float:
            pairs = zip(as_tuple(results), exact, strict=True)
            return max(np.quantile(_errors(*pair), share, method="lower") for pair in pairs)

        if not self.is_builtin:
            # A user's formula may cancel, or jump. NumPy's error in float32 shows by how much.
            share = _SMOOTH_SHARE
            single = error(self.baseline(*(array.astype(np.float32) for array in arrays)))
            scale = min(1, _EPSILON[self.dtype] / _EPSILON["float32"])
            tolerance = 8 * max(tolerance, min(1, single) * scale)

        def check(who: str, results: Any) -> None:
            if error(results) > tolerance:
                raise WrongResultError(f"{who} gave a wrong result for {self}")

        return check

    def row(self, device: str, arrays: list[Any], times: dict[str, list[float]]) -> Timing:
        medians = {name: 1e6 * seconds for name, seconds in typical(times).items()}
        moved = arrays[0].nbytes * (len(arrays) + len(self.routine.like))
        return Timing(self.operator, self.method, self.shape, self.dtype, device, moved, medians)

    def __str__(self) -> str:
        return f"{self.operator} {self.method} on {self.shape} {self.dtype}"


def _errors(result: Any, exact: Any) -> Any:
    """Each error over max(|exact|, 1). A NaN or an infinity must match the exact result."""
    result = np.asarray(result, np.float64)
    errors = np.nan_to_num(abs(result - exact) / np.maximum(abs(exact), 1), nan=np.inf)
    return np.where((result == exact) | (np.isnan(result) & np.isnan(exact)), 0, errors)


@contextmanager
def parallel(when: str) -> Iterator[None]:
    """Overrides the tuner: "never", "always" or "tuned"."""
    Cpu.parallel = when
    forget_plans()
    try:
        yield
    finally:
        Cpu.parallel = "tuned"
        forget_plans()


@np.errstate(all="ignore")  # a formula need not be defined on all of ±1
def on_cpu(cell: Cell) -> Timing:
    arrays = cell.arrays()
    check, outs = cell.checker(arrays), [np.empty_like(arrays[0]) for _ in cell.routine.like]
    naive, call = partial(cell.baseline, *arrays), cell.call(arrays, outs)
    if cell.is_builtin:
        check("NumPy", naive())
    times: dict[str, list[float]] = {name: [] for name in ("numpy", *THREADINGS)}
    for turn in range(_ROUNDS):
        settle()
        times["numpy"].append(seconds_per_call(naive, _DURATION))
        for name in ("one_thread", "tuned", "all_threads"):  # all_threads leaves workers spinning
            with parallel(THREADINGS[name]):
                for out in outs:
                    out.fill(np.nan)
                call()
                times[name].append(seconds_per_call(call, _DURATION))
            if turn == 0:
                check(f"actop ({name})", tuple(outs))
    return cell.row("cpu", arrays, times)


@np.errstate(all="ignore")
def on_gpu(cell: Cell, gpu: GpuArrays) -> Timing:
    arrays = cell.arrays()
    outs = [gpu.send(np.full_like(arrays[0], np.nan)) for _ in cell.routine.like]
    call = cell.call(list(map(gpu.send, arrays)), outs)
    call()
    times = {"actop": [seconds_per_call(call, _DURATION, gpu.wait) for _ in range(_ROUNDS)]}
    cell.checker(arrays)("actop (GPU)", tuple(map(gpu.fetch, outs)))
    return cell.row("cuda", arrays, times)
