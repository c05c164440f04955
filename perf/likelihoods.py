"""Sums over data, and their derivatives for a few parameters or for many points."""

import itertools
import math
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np

from perf.compare import race_peers
from perf.harness import assert_close, peak_bytes
from perf.peers import jax_on_cpu, jitted
from perf.worker import started


def weibull(xp, t, died, p):
    """Survival times, of which some are censored."""
    shape, scale = p
    hazard = shape * (xp.log(t) - xp.log(scale))
    return (xp.exp(hazard) - died * (xp.log(shape) + hazard)).sum()


def logistic(xp, x, label, p):
    """A regression on four features, held as the rows of an array."""
    z = sum((p[d] * x[:, d] for d in range(4)), p[4])
    return (xp.logaddexp(0.0, z) - label * z).sum()


def spectrum(xp, energy, count, p):
    """Poisson counts of two Gaussian lines on a sloping background."""
    rate = p[6] + p[7] * energy
    for height, centre, width in (p[:3], p[3:6]):
        rate = rate + height * xp.exp(-0.5 * ((energy - centre) / width) ** 2)
    return (rate - count * xp.log(rate)).sum()


MODELS = {model.__name__: model for model in (weibull, logistic, spectrum)}


class Fit(NamedTuple):
    model: str
    method: str
    points: int

    def arrays(self):
        rng, n = np.random.default_rng(0), self.points
        if self.model == "weibull":
            return 3 * rng.weibull(1.5, n), rng.integers(2, size=n) * 1.0, np.array([1.3, 2.5])
        if self.model == "logistic":
            return rng.normal(size=(n, 4)), rng.integers(2, size=n) * 1.0, rng.normal(size=5)
        p = np.array([20, 3, 0.5, 12, 6.5, 0.8, 5, 0.3])
        return rng.uniform(0, 10, n), rng.poisson(10, n) * 1.0, p

    def checker(self, arrays):
        """Compares with NumPy's finite differences, along one direction."""
        *data, p = arrays
        step = np.random.default_rng(1).uniform(0.5e-4, 1e-4, len(p))
        low, middle, high = (MODELS[self.model](np, *data, p + k * step) for k in (-1, 0, 1))

        def check(_, results):
            if self.method == "hessian":
                assert math.isclose(step @ results @ step, low - 2 * middle + high, rel_tol=1e-3)
            else:
                assert math.isclose(results[0], middle, rel_tol=1e-11)
                assert math.isclose(step @ results[1], (high - low) / 2, rel_tol=1e-5)

        return check


def _as_numpy(results):
    return tuple(map(np.array, results)) if isinstance(results, tuple) else np.array(results)


def _fit_in_actop(cell, arrays):
    import actop

    operator = actop.activation(lambda x, y, p: MODELS[cell.model](np, x, y, p))
    return [partial(getattr(operator, cell.method), *arrays, wrt="p")], _as_numpy


def _fit_in_jax(cell, arrays):
    jax = jax_on_cpu()
    function = partial(MODELS[cell.model], jax.numpy)
    forward = jax.jacfwd(function, 2)
    idioms = {
        "value_and_grad": [jax.value_and_grad(function, 2), lambda *a: (function(*a), forward(*a))],
        "hessian": [jax.hessian(function, 2), jax.jacfwd(forward, 2)],
    }
    # Forward mode alone is quicker only for few parameters, and with many runs out of memory.
    tried = idioms[cell.method][: 2 if len(arrays[-1]) <= 2 else 1]
    return [jitted(idiom, arrays) for idiom in tried], _as_numpy


def likelihoods(run):
    """The value and gradient, and the Hessian, of three likelihoods in float64, against jax.jit."""
    figures = {"value_and_grad": [], "hessian": []}
    with started(run, {"actop": _fit_in_actop, "JAX": _fit_in_jax}) as workers:
        for model, method, power in itertools.product(MODELS, figures, run.size(range(3, 8), [3])):
            race = race_peers(run, workers, Fit(model, method, 10**power), rounds=3)
            figures[method].append(race.record(run, f"{model} {method}, 10^{power}"))
    for method, found in figures.items():
        run.summarise(method, found)
    run.summarise("all", [*itertools.chain(*figures.values())], mean=8, worst=1)


def gaussian_sum(xp, x, y, b):
    d2 = sum((x[:, None, d] - y[:, d]) ** 2 for d in range(3))
    return (xp.exp(-d2) * b).sum(axis=-1)


class Pairs(NamedTuple):
    method: str  # "forward", or "training" for the value and all three gradients
    dtype: str
    points: int

    def arrays(self):
        """x, y, b, and dy."""
        rng, n = np.random.default_rng(0), self.points
        return [rng.normal(size=shape).astype(self.dtype) for shape in ((n, 3), (n, 3), n, n)]

    def checker(self, arrays):
        """Checks the first rows of each result."""
        x, y, b, dy = (array.astype(float) for array in arrays)
        gaps, backwards = x[:20, None] - y, y[:20, None] - x
        terms, others = (np.exp(-(each**2).sum(-1)) for each in (gaps, backwards))
        exact = [
            terms @ b,
            -2 * dy[:20, None] * np.einsum("ij,j,ijd->id", terms, b, gaps),
            -2 * b[:20, None] * np.einsum("ji,i,jid->jd", others, dy, backwards),
            others @ dy,
        ]
        return lambda _, found: assert_close([y[:20] for y in found], exact[: len(found)], 1e-4)


_CHUNKS = (50, 200)  # rows at a time; the quicker is taken, and both stay within 50 MB in float32


def _pairs_in_actop(cell, arrays):
    import actop

    operator, (*xs, dy) = actop.activation(lambda x, y, b: gaussian_sum(np, x, y, b)), arrays
    if cell.method == "forward":
        return [lambda: (operator(*xs),)], _as_numpy
    return [lambda: (operator(*xs), *operator.backward(dy, *xs))], _as_numpy


def _pairs_in_torch(cell, arrays):
    import torch

    x, y, b, dy = map(torch.from_numpy, arrays)

    def by_product(x, y, b):
        """The squared distances from a matrix product, which cancels but is quicker."""
        d2 = torch.addmm((x * x).sum(1, keepdim=True) + (y * y).sum(1), x, y.T, alpha=-2)
        return torch.exp(-d2) @ b

    def call(function, rows):
        if cell.method == "forward":
            return (torch.cat([function(part, y, b) for part in x.split(rows)]),)
        leaves, parts = [each.detach().requires_grad_() for each in (y, b)], []
        for part, own in zip(x.split(rows), dy.split(rows), strict=True):
            value = function(part := part.detach().requires_grad_(), *leaves)
            value.backward(own)
            parts.append((value.detach(), part.grad))
        return *map(torch.cat, zip(*parts, strict=True)), *(each.grad for each in leaves)

    functions = partial(gaussian_sum, torch), by_product
    return [partial(call, *pair) for pair in itertools.product(functions, _CHUNKS)], tuple


def _pairs_in_jax(cell, arrays):
    jax = jax_on_cpu()
    function = partial(gaussian_sum, jax.numpy)

    def call(rows, x, y, b, dy):
        chunks = x.reshape(-1, rows, 3)
        if cell.method == "forward":
            return (jax.lax.map(lambda part: function(part, y, b), chunks).ravel(),)

        def step(sums, given):
            value, backward = jax.vjp(function, given[0], y, b)
            dx, *others = backward(given[1])
            return [total + each for total, each in zip(sums, others, strict=True)], (value, dx)

        sums, (value, dx) = jax.lax.scan(step, [0 * y, 0 * b], (chunks, dy.reshape(-1, rows)))
        return value.ravel(), dx.reshape(-1, 3), *sums

    return [jitted(partial(call, rows), arrays) for rows in _CHUNKS], _as_numpy


def kernel_sum(run):
    """A Gaussian kernel sum over 10,000² pairs in 3-D, against PyTorch and JAX in chunks."""
    peers = {"actop": _pairs_in_actop, "PyTorch": _pairs_in_torch, "JAX": _pairs_in_jax}
    dtypes, points, figures = (
        run.size(("float32", "float64"), ["float32"]),
        run.size(10**4, 200),
        [],
    )
    with started(run, peers) as workers:
        for dtype, method in itertools.product(dtypes, ("forward", "training")):
            race = race_peers(run, workers, Pairs(method, dtype, points), rounds=3)
            figures.append(race.record(run, f"{dtype} {method}"))
    run.summarise("all", figures, mean=4, worst=1)
    for dtype in dtypes:
        cell = Pairs("training", dtype, points)
        (call,), _ = _pairs_in_actop(cell, cell.arrays())
        call()
        tracemalloc.start()  # it counts arrays whose pages are already resident, and Linux the rest
        peak = peak_bytes(call) + tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        run.memory(f"{dtype} memory", peak, most=50)
