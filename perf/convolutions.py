"""conv2d on the CPU, against PyTorch and JAX."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np

from perf.compare import race_peers
from perf.harness import assert_close, peak_bytes
from perf.worker import started


class ConvolutionCell(NamedTuple):
    """Square images and filters, in float32 with a bias and silu."""

    batch: int
    inputs: int
    size: int
    outputs: int
    taps: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    is_last: bool = False  # whether channels are

    @property
    def title(self):
        return "{}×{}×{}² to {}, {}²/{}".format(*self)

    @property
    def options(self):
        return {"stride": self.stride, "padding": self.padding, "groups": self.groups}

    def arrays(self):
        rng, each = np.random.default_rng(0), self.inputs // self.groups
        x = rng.standard_normal((self.batch, self.size, self.size, self.inputs), np.float32)
        weight = rng.standard_normal((self.outputs, self.taps, self.taps, each), np.float32)
        weight /= self.taps * each**0.5
        x, weight = (
            a.transpose(0, 3, 1, 2).copy("K" if self.is_last else "C") for a in (x, weight)
        )
        return x, weight, rng.standard_normal(self.outputs, np.float32)

    def checker(self, arrays):
        from actop.bench.convolutions import reference

        x, weight, bias = arrays
        z = reference(x[-1:], weight, **self.options) + bias[:, None, None]
        return lambda _, y: assert_close(np.array(y[-1:]), z / (1 + np.exp(-z)), 2e-5)


RESNET = [
    ConvolutionCell(8, 3, 224, 64, 7, 2, 3),
    ConvolutionCell(8, 64, 56, 64, 3, 1, 1),
    ConvolutionCell(8, 256, 14, 256, 3, 1, 1),
    ConvolutionCell(8, 64, 56, 256, 1),
    ConvolutionCell(8, 256, 56, 64, 1),
    ConvolutionCell(1, 64, 56, 64, 3, 1, 1),
    ConvolutionCell(1, 256, 14, 256, 3, 1, 1),
    ConvolutionCell(8, 32, 32, 32, 16),
]
DEPTHWISE = [
    ConvolutionCell(8, 96, 56, 96, 3, 1, 1, 96),
    ConvolutionCell(8, 144, 56, 144, 3, 2, 1, 144),
    ConvolutionCell(8, 384, 14, 384, 7, 1, 3, 384),
]


def in_actop(cell, arrays):
    import actop

    return [partial(actop.conv2d, *arrays, activation=actop.silu, **cell.options)], np.asarray


def in_torch(cell, arrays):
    import torch
    import torch.nn.functional as F

    tensors = [torch.from_numpy(array).clone() for array in arrays]
    return [lambda: F.silu(F.conv2d(*tensors, **cell.options), inplace=True)], np.asarray


def in_jax(cell, arrays):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    (x, weight, bias), names = arrays, ("NCHW", "OIHW", "NCHW")
    if cell.is_last:
        x = x.transpose(0, 2, 3, 1)
        weight = weight.transpose(2, 3, 1, 0)
        names = ("NHWC", "HWIO", "NHWC")

    def function(x, weight, bias):
        geometry = [cell.stride] * 2, [(cell.padding,) * 2] * 2, None, None, names, cell.groups
        z = jax.lax.conv_general_dilated(x, weight, *geometry)
        return jax.nn.silu(z + (bias if cell.is_last else bias[:, None, None]))

    compiled, inputs = jax.jit(function), [jax.numpy.asarray(array) for array in (x, weight, bias)]
    axes = (0, 3, 1, 2) if cell.is_last else range(4)
    return [lambda: compiled(*inputs).block_until_ready()], lambda y: np.transpose(
        np.asarray(y), axes
    )


PEERS = {"actop": in_actop, "PyTorch": in_torch, "JAX": in_jax}


def _in_layouts(run, cells):
    """{name: cell} for each cell in both layouts. A quick run has the first, with a small image."""
    return {
        f"{cell.title}, {layout}": cell._replace(is_last=layout == "NHWC")
        for cell in run.size(cells, [cells[0]._replace(batch=1, size=9)])
        for layout in ("NCHW", "NHWC")
    }


def conv(run):
    """conv2d with a bias and silu, on ResNet's layers and a large filter; then depthwise."""
    with started(run, PEERS) as workers:
        for kind, cells, targets in (
            ("dense", RESNET, {"mean": 1.35, "worst": 1}),
            ("depthwise", DEPTHWISE, {}),
        ):
            figures = [
                race_peers(run, workers, cell, rounds=11).record(run, name)
                for name, cell in _in_layouts(run, cells).items()
            ]
            run.summarise(kind, figures, **targets)


def conv_gradients(run):
    """The gradients for x and for the weight, against conv2d's own forward and against PyTorch."""
    import torch

    import actop

    for title, cell in _in_layouts(run, RESNET + DEPTHWISE).items():
        x, weight = map(torch.from_numpy, cell.arrays()[:2])
        dy, backward = actop.conv2d.vjp(x, weight, **cell.options)
        geometry = [cell.stride] * 2, [cell.padding] * 2, [1, 1], False, [0, 0], cell.groups
        theirs = partial(torch.ops.aten.convolution_backward, dy, x, weight, None, *geometry)
        for place, (name, least) in enumerate({"x": 0.9, "weight": None}.items()):
            calls = {
                "actop": partial(backward, dy, wrt=name),
                "forward": partial(actop.conv2d, x, weight, **cell.options),
                "PyTorch": partial(theirs, [each == place for each in range(3)]),
            }
            assert_close(calls["actop"](), calls["PyTorch"]()[place], 1e-4)
            times = run.race(calls)
            run.speedup(f"{title}, d{name}", times, "forward", least=least)
            run.speedup(f"{title}, d{name}, PyTorch", times, "PyTorch", least=least)


def conv_memory(run):
    """The most memory in use beside the operands and the result, in MB, as the batch grows."""
    import actop

    for method, most in (("direct", 4), ("fft", 128)):
        for batch in run.size((8, 256), (1,)):
            arrays = RESNET[1]._replace(batch=batch).arrays()
            call = partial(actop.conv2d, *arrays, padding=1, activation="silu", method=method)
            call = partial(call, out=call())
            call()
            run.memory(f"{method}, a batch of {batch}", peak_bytes(call), most=most)
