"""linear and matmul on the CPU, against NumPy, PyTorch and JAX."""

import os
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np

from perf.compare import race_peers
from perf.harness import assert_close
from perf.peers import numpy_calls
from perf.worker import started

LINEAR = [(32, 64, 64), (1, 768, 768), (16, 384, 384), (128, 256, 256), (4096, 32, 128)]
LINEAR += [(1024, 384, 1536), (256, 768, 3072)]
HEADS = [(12, 16, 32, 16), (96, 128, 32, 128), (96, 128, 128, 32), (24, 512, 64, 512)]
HEADS += [(4096, 8, 8, 8)]


class ProductCell(NamedTuple):
    """With a batch before (M, K, N), it is a scaled matmul of two batches, and has no bias."""

    activation: str | None
    shape: tuple[int, ...]
    dtype: str = "float32"

    def arrays(self):
        rng, (*batch, m, k, n) = np.random.default_rng(0), self.shape
        shapes = [(*batch, m, k), (*batch, k, n)] if batch else [(m, k), (n, k), (n,)]
        return [(rng.standard_normal(shape) / k**0.25).astype(self.dtype) for shape in shapes]

    def checker(self, arrays):
        exact = in_numpy(self, [array.astype(float) for array in arrays])[0][0]()
        tolerance = 2e-5 if self.dtype == "float32" else 0.01
        return lambda _, y: assert_close(np.array(y), exact, tolerance)


def in_actop(cell, arrays):
    import actop

    if len(arrays) == 2:
        return [partial(actop.matmul, *arrays, scale=0.125)], np.asarray
    return [partial(actop.linear, *arrays, activation=actop.get(cell.activation))], np.asarray


def in_numpy(cell, arrays):
    def scaled(a, b):
        z = a @ b
        z *= 0.125
        return z

    def linear(x, weight, bias):
        z = x @ weight.T
        z += bias
        return then(z)

    def widened(*arrays):
        return linear(*(array.astype("f4") for array in arrays)).astype(cell.dtype)

    if len(arrays) == 2:
        return [partial(scaled, *arrays)], np.asarray
    then = numpy_calls(cell.activation, "forward", [])[0][0]
    return [partial(widened if arrays[0].itemsize == 2 else linear, *arrays)], np.asarray


def in_torch(cell, arrays):
    import torch
    import torch.nn.functional as F

    tensors = [torch.from_numpy(array).clone() for array in arrays]
    if len(arrays) == 2:
        return [partial(torch.baddbmm, torch.zeros(()), *tensors, beta=0, alpha=0.125)], np.asarray
    then = getattr(torch, cell.activation, None) or getattr(F, cell.activation)
    return [lambda: then(F.linear(*tensors))], np.asarray


def in_jax(cell, arrays):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def function(a, b, bias=None):
        if bias is None:
            return a @ b * 0.125
        options = {"approximate": False} if cell.activation == "gelu" else {}
        return getattr(jax.nn, cell.activation)(a @ b.T + bias, **options)

    compiled, inputs = jax.jit(function), [jax.numpy.asarray(array) for array in arrays]
    return [lambda: compiled(*inputs).block_until_ready()], np.asarray


PEERS = {"actop": in_actop, "NumPy": in_numpy, "PyTorch": in_torch, "JAX": in_jax}


def _row(run, workers, title, activation, shapes, dtype="float32"):
    figures = []
    for shape in run.size(shapes, shapes[:1]):
        race = race_peers(run, workers, ProductCell(activation, shape, dtype), rounds=7)
        figures.append(race.record(run, f"{title}, {'×'.join(map(str, shape))}"))
    return figures


def linear(run):
    """linear with a bias and a smooth activation; then halves, and batches of small products."""
    with started(run, PEERS) as workers:
        row = partial(_row, run, workers)
        figures = [each for name in ("gelu", "silu", "tanh") for each in row(name, name, LINEAR)]
        run.summarise("float32", figures, mean=1.1, worst=0.85)
        run.summarise("float16", row("silu, float16", "silu", LINEAR[:5], "float16"))
        run.summarise("scaled matmul", row("scaled matmul", None, HEADS))


def tile_memory(run):
    """With devices=, the most host memory in use beside the result, in MB, as the operands grow."""
    import actop

    for size in run.size((4096, 8192), (64,)):
        a = np.random.default_rng(0).random((size, size), np.float32)
        out, devices = np.empty_like(a), ["cpu" if run.device == "cpu" else 0]
        actop.linear(a[:64], a[:64], a[0, :64], activation="gelu", devices=devices)
        tracemalloc.start()
        actop.linear(a, a, a[0], activation="gelu", out=out, devices=devices)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        run.memory(f"{size}³", peak, most=64)
