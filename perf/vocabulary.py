"""The functions of formulas one by one, a cell with two outputs, and activations from papers."""

from contextlib import suppress
from functools import partial

import numpy as np
import scipy.special
import torch

import actop
from actop.functor.records import NUMPY
from perf.accuracy.functions import library
from perf.harness import assert_close

rng = np.random.default_rng(0)

# Each function, under the interval that its inputs are drawn from.
ONE_INPUT = {
    (-4, 4): "tan arctan sinh cosh arcsinh exp2 cbrt trunc round reciprocal deg2rad sinc spacing "
    "modf frexp nan_to_num zeros_like log_expit ndtr log_ndtr erfcx exprel",
    (-1, 1): "arcsin arccos arctanh erfinv isnan isinf isfinite signbit logical_not",
    (1, 20): "arccosh",
    (0, 20): "log2 log10 gammaln digamma",
    (0, 1): "logit ndtri",
}
TWO_INPUTS = {
    (-4, 4): "arctan2 hypot remainder fmod floor_divide divmod heaviside fmax logaddexp2 nextafter "
    "logical_and logical_xor",
    (0, 20): "xlogy xlog1py float_power betaln",
}
WRITTEN_OUT = {
    "polyval": lambda x: np.polyval(np.float32([0.1, -0.5, 1, 2, 3]), x),
    "select": lambda x: np.select([x < -1, x < 1], [-x, x * x], x),
}


def _peers(name, function, xs):
    """NumPy's or SciPy's function, and PyTorch's: allocating, and into a buffer if they can."""
    calls, tensors = {"NumPy": partial(function, *xs)}, list(map(torch.from_numpy, xs))
    for alias in {"log_expit": "logsigmoid"}.get(name, NUMPY[name].torch).split()[:1]:
        owner = next(m for m in (torch, torch.special, torch.nn.functional) if hasattr(m, alias))
        calls["PyTorch"] = partial(getattr(owner, alias), *tensors)
    for who, call in list(calls.items()):
        with suppress(TypeError):
            call(out=(out := call()))
            calls[f"{who}, out="] = partial(call, out=out)
    return calls


def _race_function(run, name, function, count, interval):
    xs = rng.uniform(*interval, (count, run.size(10**6, 1000))).astype(np.float32).clip(*interval)
    xs[xs == 0] = 0.5
    operator = actop.activation(
        (lambda x: function(x)) if count == 1 else lambda a, b: function(a, b)
    )
    y = operator(*xs)
    np.testing.assert_allclose(y, np.float32(function(*xs)), rtol=1e-5, atol=1e-6)
    ours = {"actop": partial(operator, *xs), "actop, out=": partial(operator, *xs, out=y)}
    peers = _peers(name, function, xs)
    times = run.race(ours | peers, rounds=5, duration=0.01, ours=ours)
    own, peer = (min(side, key=times.get) for side in (ours, peers))
    return run.speedup(name, times, peer, ours=own, least=0.9)


def functions(run):
    """Each function alone on 10^6 float32, against the faster of NumPy or SciPy and PyTorch."""
    cases = [
        (name, library(name), count, interval)
        for count, table in ((1, ONE_INPUT), (2, TWO_INPUTS))
        for interval, names in table.items()
        for name in names.split()
    ]
    cases += [(name, function, 1, (-4, 4)) for name, function in WRITTEN_OUT.items()]
    figures = [_race_function(run, *case) for case in run.size(cases, cases[::9])]
    run.summarise("all", figures, mean=2)


def _cell(i, f, g, o, c):
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def lstm(run):
    """An LSTM cell on 10^6 elements through autograd, forward and backward, against eager."""
    tensors = torch.randn(7, *run.size((1000, 1000), (8, 64)), device=run.device)
    dys, inputs = tensors[:2].unbind(), [x.clone().requires_grad_() for x in tensors[2:]]

    def step(cell, inputs=inputs, dys=dys):
        ys = cell(*inputs)
        return *ys, *torch.autograd.grad(ys, inputs, dys)

    steps = {"actop": partial(step, actop.activation(_cell)), "eager": partial(step, _cell)}
    assert_close(steps["actop"](), steps["eager"]())
    run.speedup("LSTM cell", run.race(steps, duration=0.05), "eager", least=2)


# Each takes NumPy or jax.numpy, and their special functions. The text is for numexpr.
LITERATURE = {
    "xATLU": (
        lambda m, _, x: x * ((m.arctan(x) / np.pi + 0.5) * 1.5 - 0.25),
        "x * ((arctan(x) / pi + half) * (one + half) - half * half)",
    ),
    "log-cosh": (lambda m, _, x: m.log(m.cosh(x)), "log(cosh(x))"),
    "sinh-arcsinh": (
        lambda m, _, x: m.sinh(1.5 * m.arcsinh(x) - 0.5),
        "sinh((one + half) * arcsinh(x) - half)",
    ),
    "SSU": (
        lambda m, _, x: np.pi * m.sinc((x - np.pi) / np.pi),
        "where(x == pi, pi, pi * sin(x - pi) / (x - pi))",
    ),
    "GELU, as x * ndtr(x)": (lambda _, special, x: x * special.ndtr(x), None),
}


def literature(run):
    """Five published activations on 10^6 float32, against jax.jit; numexpr is shown beside."""
    import jax
    import jax.scipy.special
    import numexpr

    x = rng.standard_normal(run.size(10**6, 1000), np.float32) * 2
    figures = {"jax.jit": [], "numexpr": []}
    names = {"x": x, "pi": np.float32(np.pi), "one": np.float32(1), "half": np.float32(0.5)}
    held = jax.device_put(x, jax.devices("cpu")[0])
    for name, (formula, text) in LITERATURE.items():
        compiled = jax.jit(partial(formula, jax.numpy, jax.scipy.special))
        calls = {
            "actop": partial(actop.activation(partial(formula, np, scipy.special)), x),
            "jax.jit": lambda compiled=compiled: compiled(held).block_until_ready(),
        }
        calls |= {"numexpr": partial(numexpr.evaluate, text, names)} if text else {}
        for call in calls.values():
            assert_close(np.array(call()), formula(np, scipy.special, x.astype(float)))
        times = run.race(calls, duration=0.1)  # long enough for the last pool to stop spinning
        for peer in list(calls)[1:]:
            least = 1 if peer == "jax.jit" else None
            figures[peer].append(run.speedup(f"{name}, {peer}", times, peer, least=least))
    run.summarise("jax.jit", figures["jax.jit"], mean=2)
    run.summarise("numexpr", figures["numexpr"])
