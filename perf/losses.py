"""`cross_entropy` with its gradient, from a few classes to a language model's vocabulary."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import actop
from perf.compare import race_peers
from perf.harness import assert_close, dtype_name, peak_gpu_bytes, training_step
from perf.peers import jax_on_cpu, jitted
from perf.worker import started

CLASSES, SIZES = (10, 100, 1000, 50_000), (10**3, 10**5, 10**7)
SHAPES = list(dict.fromkeys((max(1, size // n), n) for n in CLASSES for size in SIZES))


class Batch(NamedTuple):
    shape: tuple[int, int]

    def arrays(self):
        rng, (rows, classes) = np.random.default_rng(0), self.shape
        return 3 * rng.standard_normal(self.shape, np.float32), rng.integers(classes, size=rows)

    def checker(self, arrays):
        exact = _through_autograd(F.cross_entropy, torch.tensor(arrays[0]).double(), arrays[1])()
        return lambda _, results: assert_close(results, exact, 1e-4)


def _through_autograd(function, logits, labels):
    loss = partial(function, target=torch.as_tensor(labels))
    return training_step(loss, None, logits.detach().requires_grad_())


def _own(logits, target):
    return actop.cross_entropy(logits, target)


def _in_actop(cell, arrays):
    return [partial(actop.cross_entropy.value_and_grad, *arrays, wrt="logits")], tuple


def _in_torch(cell, arrays):
    return [_through_autograd(F.cross_entropy, torch.tensor(arrays[0]), arrays[1])], tuple


def _in_jax(cell, arrays):
    jax = jax_on_cpu()

    def by_gather(logits, labels):
        own = jax.numpy.take_along_axis(logits, labels[:, None], -1)[:, 0]
        return (jax.nn.logsumexp(logits, -1) - own).mean()

    def by_mask(logits, labels):
        targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
        return -(jax.nn.log_softmax(logits) * targets).sum(-1).mean()

    calls = [jitted(jax.value_and_grad(loss), arrays) for loss in (by_gather, by_mask)]
    return calls, lambda results: tuple(map(np.array, results))


def cross_entropy(run):
    """The mean loss and its gradient in float32, against the faster of PyTorch and JAX."""
    shapes = {f"{rows} × {n}": (rows, n) for rows, n in run.size(SHAPES, SHAPES[:1])}
    with started(run, {"actop": _in_actop, "PyTorch": _in_torch, "JAX": _in_jax}) as workers:
        races = (
            (name, race_peers(run, workers, Batch(shape), 5)) for name, shape in shapes.items()
        )
        run.summarise("all", [race.record(run, name) for name, race in races], mean=3, worst=1)
    figures = []
    for name, shape in shapes.items():
        logits, labels = map(torch.tensor, Batch(shape).arrays())
        ways = {"actop": _own, "PyTorch": F.cross_entropy}
        calls = {way: _through_autograd(each, logits, labels) for way, each in ways.items()}
        assert_close(calls["actop"](), calls["PyTorch"](), 1e-4)
        figures.append(run.speedup(f"{name}, autograd", run.race(calls, 5), "PyTorch"))
    run.summarise("autograd", figures)


def gpu_cross_entropy(run):
    """The same for large vocabularies against PyTorch eager: in one call, and through autograd."""
    shapes = [(rows, n) for n in (32_000, 50_257, 128_256) for rows in (512, 8192)]
    figures = {"direct": [], "autograd": []}
    for dtype, (rows, n) in itertools.product(
        (torch.float32, torch.bfloat16), run.size(shapes, [(4, 32_000)])
    ):
        logits = (3 * torch.randn(rows, n, device="cuda")).to(dtype)
        labels, title = (
            torch.randint(n, (rows,), device="cuda"),
            f"{dtype_name(dtype)}, {rows} × {n}",
        )
        calls = {
            "direct": partial(actop.cross_entropy.value_and_grad, logits, labels, wrt="logits"),
            "autograd": _through_autograd(_own, logits, labels),
            "PyTorch": _through_autograd(F.cross_entropy, logits, labels),
        }
        exact = _through_autograd(F.cross_entropy, logits.float(), labels)()
        for way in figures:
            assert_close(calls[way](), exact, 1e-4 if dtype == torch.float32 else 0.01)
        del exact
        times, theirs = run.race(calls, 3, 0.01, ours=figures), peak_gpu_bytes(calls["PyTorch"])
        for way, found in figures.items():
            found.append(run.speedup(f"{title}, {way}", times, "PyTorch", ours=way))
            own = peak_gpu_bytes(calls[way])
            run.memory(f"{title}, {way}, memory", own, theirs, against="PyTorch", most=0.5)
    run.summarise("direct", figures["direct"], mean=2, worst=1)
    run.summarise("autograd", figures["autograd"])
