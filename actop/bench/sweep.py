"""The shape sweep: each operator and shape, forward and backward, into an existing buffer."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from actop.activations.catalogue import get
from actop.arrays.execute import forget_plans
from actop.bench.baselines import baselines
from actop.bench.devices import GpuArrays
from actop.bench.timing import seconds_per_call, typical
from actop.launch.cpu.backend import Cpu
from actop.launch.cpu.tuning import settle

OPERATORS = ("relu", "sigmoid", "tanh", "softrelu")
SHAPES = ((1, 1, 28, 28), (1, 3, 28, 28), (50, 1, 18, 32), (50, 3, 18, 32), (20, 3, 128, 128))
THREADINGS = {"one_thread": "never", "all_threads": "always", "tuned": "tuned"}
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

    def arrays(self) -> list[Any]:
        """x for a forward; otherwise dy, then x or y. Values are uniform in ±1."""
        dtype = (
            importlib.import_module("ml_dtypes").bfloat16
            if self.dtype == "bfloat16"
            else self.dtype
        )
        dy, x = np.random.default_rng(0).uniform(-1, 1, (2, *self.shape))
        if self.method == "backward_from_output":
            x = baselines(self.operator)["forward"](x)
        return [array.astype(dtype) for array in ([x] if self.method == "forward" else [dy, x])]

    def checker(self, arrays: list[Any]) -> Callable[[str, Any], None]:
        exact = baselines(self.operator)[self.method](
            *(array.astype(np.float64) for array in arrays)
        )
        tolerance = (
            _EPSILON[self.dtype] * (8 if arrays[0].itemsize > 2 else 2) * np.maximum(abs(exact), 1)
        )

        def check(who: str, result: Any) -> None:
            if not (abs(np.asarray(result, np.float64) - exact) <= tolerance).all():
                raise WrongResultError(f"{who} gave a wrong result for {self}")

        return check

    def row(self, device: str, arrays: list[Any], times: dict[str, list[float]]) -> Timing:
        medians = {name: 1e6 * seconds for name, seconds in typical(times).items()}
        moved = arrays[0].nbytes * (len(arrays) + 1)
        return Timing(self.operator, self.method, self.shape, self.dtype, device, moved, medians)

    def __str__(self) -> str:
        return f"{self.operator} {self.method} on {self.shape} {self.dtype}"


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


def on_cpu(cell: Cell) -> Timing:
    arrays = cell.arrays()
    check, out = cell.checker(arrays), np.empty_like(arrays[0])
    naive = partial(baselines(cell.operator)[cell.method], *arrays)
    call = partial(getattr(get(cell.operator), cell.method), *arrays, out=out)
    check("NumPy", naive())
    times: dict[str, list[float]] = {name: [] for name in ("numpy", *THREADINGS)}
    for turn in range(_ROUNDS):
        settle()
        times["numpy"].append(seconds_per_call(naive, _DURATION))
        for name in ("one_thread", "tuned", "all_threads"):  # the last leaves workers spinning
            with parallel(THREADINGS[name]):
                out.fill(np.nan)
                call()
                times[name].append(seconds_per_call(call, _DURATION))
            if turn == 0:
                check(f"actop ({name})", out)
    return cell.row("cpu", arrays, times)


def on_gpu(cell: Cell, gpu: GpuArrays) -> Timing:
    arrays = cell.arrays()
    out = gpu.send(np.full_like(arrays[0], np.nan))
    call = partial(getattr(get(cell.operator), cell.method), *map(gpu.send, arrays), out=out)
    call()
    times = {"actop": [seconds_per_call(call, _DURATION, gpu.wait) for _ in range(_ROUNDS)]}
    cell.checker(arrays)("actop (GPU)", gpu.fetch(out))
    return cell.row("cuda", arrays, times)
