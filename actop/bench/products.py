"""The table of `actop bench matmul`: products of host arrays, each checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import actop
from actop.bench.sweep import WrongResultError
from actop.bench.timing import first_and_later

Shape = tuple[int, int, int]  # M, K, N
FOR_GPUS = ((4096, 4096, 4096), (12288, 12288, 12288), (64, 512, 285_000))
FOR_THE_CPU = ((512, 512, 512), (2048, 2048, 2048), (64, 512, 28_500))
DTYPES = ("float32", "float64")
_CHECKED_ROWS = 64


@dataclass(frozen=True)
class Rate:
    shape: Shape
    dtype: str
    devices: list[int | str] | str | None  # as `matmul` got them
    first_milliseconds: float
    milliseconds: float  # the median of the later calls
    gflops: float  # of the later calls


def operands(shape: Shape, dtype: str) -> tuple[Any, Any]:
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b = (rng.random(size, np.dtype(dtype)) for size in ((m, k), (k, n)))
    a -= 0.5
    b -= 0.5
    return a, b


@np.errstate(all="ignore")  # Apple's Accelerate raises flags for ordinary values
def checker(a: Any, b: Any) -> Callable[[Any], None]:
    """A check of a product against NumPy's, on rows that are spread to meet every tile."""
    rows = np.unique(np.linspace(0, len(a) - 1, _CHECKED_ROWS).astype(int))
    expected = a[rows] @ b
    allowed = 4 * np.sqrt(len(b)) * np.finfo(a.dtype).eps * abs(expected).max()

    def check(y: Any) -> None:
        if not abs(y[rows] - expected).max() <= allowed:
            raise WrongResultError(f"the {a.dtype} product of {a.shape} and {b.shape} is wrong")

    return check


def measure(shape: Shape, dtype: str, devices: Any) -> Rate:
    a, b = operands(shape, dtype)
    check, out = checker(a, b), np.empty((len(a), b.shape[1]), dtype)
    first, later = first_and_later(partial(actop.matmul, a, b, devices=devices), out, check)
    rate = 2 * a.size * b.shape[1] / later / 1e9
    return Rate(shape, dtype, devices, first * 1e3, later * 1e3, rate)
