"""The table of `actop bench conv`: a published log of convolutions over four RTX 3090s, rerun."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import actop
from actop.bench.sweep import WrongResultError
from actop.bench.timing import first_and_later

MOST_FOR_THE_CPU = 2e10  # operations
_CHECKED_PIXELS = 8  # in each image


class Case(NamedTuple):
    """A logged float32 NCHW convolution. Its padding, stride and dilation are inferred."""

    logged: float  # GFLOPS
    batch: int
    inputs: int
    height: int
    width: int
    outputs: int
    taps: int
    padding: int = 0
    stride: int = 1
    dilation: int = 1

    @property
    def options(self) -> dict[str, Any]:
        return {"padding": self.padding, "stride": self.stride, "dilation": self.dilation}

    @property
    def plane(self) -> tuple[int, ...]:
        """The output's height and width, which are below 1 for a case that has no output."""
        spare = 2 * self.padding - self.dilation * (self.taps - 1) - 1
        return tuple((size + spare) // self.stride + 1 for size in (self.height, self.width))

    @property
    def operations(self) -> int:
        """The count of floating-point operations, which is 0 for a case that has no output."""
        pixels = math.prod(max(extent, 0) for extent in self.plane)
        return 2 * self.batch * self.outputs * self.inputs * pixels * self.taps**2

    @property
    def title(self) -> str:
        others = [f", {k} {v}" for k, v in self.options.items() if v != self._field_defaults[k]]
        return "{1}×{2}×{3}×{4}, {5} of {6}×{6}".format(*self) + "".join(others)

    def operands(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        shapes = (self[1:5], (self.outputs, self.inputs, *[self.taps] * 2))
        x, weight = (rng.random(shape, np.float32) - 0.5 for shape in shapes)
        return x, weight


LOG = (
    Case(26.2, 32, 32, 64, 32, 32, 16),
    Case(82.8, 64, 64, 64, 32, 32, 16),
    Case(366, 256, 64, 64, 32, 32, 16),
    Case(199, 128, 64, 64, 32, 32, 16),
    Case(47.1, 32, 32, 128, 32, 32, 16),
    Case(62.4, 64, 32, 32, 32, 128, 16),
    Case(410, 256, 32, 32, 128, 32, 16),
    Case(62.6, 128, 32, 32, 32, 64, 16),
    Case(42.6, 32, 128, 32, 32, 32, 16),
    Case(29, 64, 64, 32, 32, 32, 16),
    Case(70.2, 64, 64, 32, 32, 64, 16),
    Case(448, 128, 64, 32, 128, 32, 16),
    Case(9.29, 32, 32, 32, 32, 32, 16),
    Case(20.8, 64, 32, 32, 32, 32, 16),
    Case(26.2, 96, 32, 32, 32, 32, 16),
    Case(33.4, 128, 32, 32, 32, 32, 16),
    Case(0.000536, 8, 8, 8, 8, 8, 3),
    Case(1e-06, 1, 1, 8, 8, 1, 4),
    Case(29.4, 3, 3, 256, 256, 3, 128),
    Case(34, 3, 3, 256, 256, 3, 128, padding=2),
    Case(0.0225, 3, 3, 256, 256, 3, 128, padding=1, dilation=2),
    Case(93.2, 3, 3, 256, 256, 3, 128, padding=5, dilation=4),  # its output is -242 × -242
    Case(0.217, 128, 128, 8, 8, 64, 8),
    Case(7.06, 128, 128, 8, 8, 64, 8, padding=2),
    Case(7.57, 128, 128, 8, 8, 64, 8, padding=5, stride=2),
    Case(0.223, 7, 4, 64, 64, 4, 16),
)


@dataclass(frozen=True)
class Rerun:
    title: str
    case: dict[str, Any]
    devices: list[int | str] | str | None  # as `conv2d` got them
    refusal: str | None = None  # the error of a refused case, which has no times
    first_milliseconds: float | None = None
    milliseconds: float | None = None  # the median of the later calls
    gflops: float | None = None  # of the later calls


def _windows(x: Any, taps: tuple[int, ...], padding: int, stride: int, dilation: int) -> Any:
    """Each output's window of x, as (image, channel, row, column, filter row, filter column)."""
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
    reach = [dilation * (count - 1) + 1 for count in taps]
    every = sliding_window_view(padded, reach, (2, 3))
    return every[:, :, ::stride, ::stride, ::dilation, ::dilation]


@np.errstate(all="ignore")  # Apple's Accelerate raises flags for ordinary values
def reference(x: Any, weight: Any, padding: int, stride: int, groups: int) -> Any:
    """The convolution in float64, by NumPy."""
    windows = _windows(x.astype(float), weight.shape[2:], padding, stride, 1)
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.hstack([np.einsum("nchwrs,kcrs->nkhw", *pair, optimize=True) for pair in pairs])


@np.errstate(all="ignore")
def checker(case: Case, x: Any, weight: Any) -> Callable[[Any], None]:
    """A check of a result against float64 sums, at two corners and some random pixels."""
    rng, windows = np.random.default_rng(0), _windows(x, weight.shape[2:], **case.options)
    rows, columns = ([0, n - 1, *rng.integers(n, size=_CHECKED_PIXELS - 2)] for n in case.plane)
    picked = windows[:, :, rows, columns].astype(float)
    expected = np.einsum("ncprs,kcrs->nkp", picked, weight, optimize=True)
    allowed = 4 * np.sqrt(weight[0].size) * np.finfo(x.dtype).eps * abs(expected).max()

    def check(y: Any) -> None:
        if np.isnan(y.sum()) or abs(y[..., rows, columns] - expected).max() > allowed:
            raise WrongResultError(f"the convolution of {case.title} is wrong")

    return check


def measure(case: Case, devices: Any) -> Rerun:
    x, weight = case.operands()
    call = partial(actop.conv2d, x, weight, devices=devices, **case.options)
    row = partial(Rerun, case.title, case._asdict(), devices)
    if not case.operations:
        try:
            call()
        except ValueError as error:
            return row(str(error))
        raise WrongResultError(f"{case.title} has no output, and was not refused")
    check, out = checker(case, x, weight), np.empty((case.batch, case.outputs, *case.plane), "f4")
    first, later = first_and_later(call, out, check)
    return row(None, first * 1e3, later * 1e3, case.operations / later / 1e9)
