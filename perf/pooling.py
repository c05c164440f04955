"""Pooling on the CPU, against PyTorch."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from perf.compare import race_peers
from perf.harness import assert_close, training_step
from perf.worker import started


class PoolCell(NamedTuple):
    name: str
    shape: tuple[int, int, int]  # the batch, the channels and a side
    window: tuple[int, int, int]  # the kernel, the stride and the padding
    layout: str = "NCHW"
    way: str = "forward"

    @property
    def title(self):
        sizes = "{}×{}×{}², {}²/{}".format(*self.shape, *self.window)
        return f"{self.name}, {sizes}, {self.layout}, {self.way}"

    def arrays(self):
        """x and dy."""
        (batch, channels, side), (taps, stride, padding) = self.shape, self.window
        sides, rng = (side, (side + 2 * padding - taps) // stride + 1), np.random.default_rng(0)
        arrays = (rng.standard_normal((batch, n, n, channels), np.float32) for n in sides)
        return [a.transpose(0, 3, 1, 2).copy("K" if self.layout == "NHWC" else "C") for a in arrays]

    def checker(self, arrays):
        exact = in_torch(self, [each.astype(float) for each in arrays])[0][0]()
        return lambda _, results: assert_close(results, exact)


CELLS = [
    PoolCell("max_pool2d", (16, 64, 112), (3, 2, 1)),
    PoolCell("max_pool2d", (1, 64, 112), (3, 2, 1)),
    PoolCell("max_pool2d", (8, 128, 56), (2, 2, 0)),
    PoolCell("max_pool2d", (8, 512, 14), (2, 2, 0)),
    PoolCell("max_pool2d", (8, 256, 20), (5, 1, 2)),
    PoolCell("max_pool2d", (32, 24, 36), (3, 3, 0)),
    PoolCell("avg_pool2d", (8, 128, 56), (2, 2, 0)),
    PoolCell("avg_pool2d", (8, 192, 35), (3, 1, 1)),
    PoolCell("avg_pool2d", (16, 512, 7), (7, 7, 0)),
    PoolCell("avg_pool2d", (8, 3, 224), (4, 4, 0)),
]


def in_actop(cell, arrays):
    import actop

    (x, dy), function = arrays, getattr(actop, cell.name)

    def training():
        y, backward = function.vjp(x, *cell.window)
        return y, backward(dy)

    return [partial(function, x, *cell.window) if cell.way == "forward" else training], _as_it_is


def in_torch(cell, arrays):
    x, dy = (torch.from_numpy(array).clone() for array in arrays)

    def function(x):
        return getattr(F, cell.name)(x, *cell.window)

    if cell.way == "forward":
        return [partial(function, x)], _as_it_is
    return [training_step(function, dy, x.requires_grad_())], _as_it_is


def _as_it_is(results):
    return results


def pooling(run):
    """float32 in both layouts: forward, and with backward."""
    figures = {"forward": [], "training": []}
    cells = run.size(CELLS, [CELLS[at]._replace(shape=(1, 3, 8)) for at in (0, -1)])
    with started(run, {"actop": in_actop, "PyTorch": in_torch}) as workers:
        for cell, layout, way in itertools.product(cells, ("NCHW", "NHWC"), figures):
            own = cell._replace(layout=layout, way=way)
            figures[way].append(race_peers(run, workers, own, rounds=7).record(run, own.title))
    for way, found in figures.items():
        run.summarise(way, found, mean=3, worst=1)
