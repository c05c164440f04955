"""The time of single kernels. They have no peer and no target: they are for comparing commits."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import erf, expit

import actop
from perf.harness import assert_close, one_thread

# On the CPU the arrays fit the cache, where an added instruction shows most.
ELEMENTS = {"cpu": 2**15, "cuda": 2**25}
SETS = 5  # of arrays. Where they lie can cost a third, so the best set counts.

FORMULAS = {
    "log(exp(x))": lambda x: np.log(np.exp(x)),
    "log(x * x)": lambda x: np.log(x * x),
    "1 / (1 + exp(-x))": lambda x: 1 / (1 + np.exp(-x)),
    "log1p(exp(x))": lambda x: np.log1p(np.exp(x)),
    "x * exp(-x * x)": lambda x: x * np.exp(-x * x),
    "x * exp(x)": lambda x: x * np.exp(x),
    "x * expit(x)": lambda x: x * expit(x),
    "x * tanh(log1p(exp(x)))": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "x * (1 + erf(x))": lambda x: x * (1 + erf(x)),
    "x + sqrt(x * x + 4)": lambda x: x + np.sqrt(x * x + 4),
    "x + sin(x) ** 2": lambda x: x + np.sin(x) ** 2,
    "abs(x / y) ** 0.7": lambda x, y: abs(x / y) ** 0.7,
    "gelu(x + y)": lambda x, y: actop.gelu(x + y),
}
ALONG = {
    "own rms_norm": lambda x: x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6),
    "softmax(0.3 * x)": lambda x: actop.softmax(0.3 * x),
    "gelu(layer_norm(x))": lambda x: actop.gelu(actop.layer_norm(x)),
}
INPUTS = {"softmax": 1, "log_softmax": 1, "logsumexp": 1, "rms_norm": 2, "layer_norm": 3}


class Case(NamedTuple):
    title: str
    operator: actop.Operator
    inputs: int
    columns: int | None = None  # with these, the inputs after the first are weights
    axis: int | None = None

    def shape(self, run):
        if self.axis == 0 and run.device == "cpu":
            return run.size(4096, 4), self.columns  # too long for one kernel
        elements = run.size(ELEMENTS[run.device], 2**10)
        return (max(elements // self.columns, 1), self.columns) if self.columns else (elements,)


def _cases():
    for title, formula in FORMULAS.items():
        yield Case(title, actop.activation(formula), formula.__code__.co_argcount)
    for name in ("glu", "geglu", "swiglu"):
        yield Case(name, actop.get(name), 2)
    for title, formula in ALONG.items():
        yield Case(title, actop.activation(formula), 1, 1024)
    for name, count in INPUTS.items():
        for columns, axis in ((16, -1), (1024, -1), (2**20, -1), (256, 0)):
            title = f"{name}, {columns} columns, axis {axis}"
            yield Case(title, actop.get(name), count, columns, axis)


def _calls(run, case):
    """The forward and the backward into existing results, on new tensors."""
    shape, keywords = case.shape(run), {} if case.axis is None else {"axis": case.axis}
    shapes = [shape, *[shape[-1:] if case.columns else shape] * (case.inputs - 1)]
    xs = [torch.randn(each, device=run.device) for each in shapes]
    forward = partial(case.operator, *xs, **keywords)
    y = forward()
    if formula := (FORMULAS | ALONG).get(case.title):
        assert_close(y[:64].cpu(), formula(*(x[:64].cpu().numpy() for x in xs)), 1e-4)
    backward = partial(case.operator.backward, torch.randn_like(y), *xs, **keywords)
    return {"forward": partial(forward, out=y), "backward": partial(backward, out=backward())}


def kernels(run):
    """Microseconds for formulas, gates and row kernels, with out=. The CPU uses one thread."""
    cases = list(_cases())
    with one_thread():
        for case in run.size(cases, cases[::13]):
            sets = [_calls(run, case) for _ in range(run.size(SETS, 1))]
            times = [run.race(calls, 3, 0.003, ours=calls) for calls in sets]
            for method in times[0]:
                run.microseconds(f"{case.title}, {method}", min(each[method] for each in times))
