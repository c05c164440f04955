"""Writes pickled operators, a layer and the layers' benchmarks, and what those compute:

    python tests/stored/write_operators.py FOLDER

Run it with a release installed, into a folder named after that release. Never change such a folder.
"""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import actop

TABLES = ("matmul", "conv", "embedding")


@actop.activation
def damped(x, bias=0.25, *, rate=0.5, power=2):
    return actop.silu(x + bias) * np.exp(-rate * abs(x)) ** power


@damped.derivative
def _(x, bias, *, rate):
    # Not the true slopes, so that losing them shows.
    return rate * np.cos(x), 7 * np.ones_like(bias)


def make_operators():
    gain = 1.5
    curve = actop.activation(lambda x: gain * np.log1p(np.exp(x)) / (1 + x * x))
    return {
        "lambda": curve,
        "script": damped,
        "axis": actop.activation(
            lambda x: (
                actop.log_softmax(actop.layer_norm(x) * actop.rms_norm(x), axis=-1)
                + actop.softmax(x) / x.std(axis=-1, keepdims=True)
                - actop.logsumexp(x, keepdims=True) * np.ones_like(x)
            )
        ),
        "grad": curve.grad(),
        "calls_grad": actop.activation(lambda x: x * curve.grad()(x) + actop.mish.grad()(x)),
    }


def operator_results(operator):
    x = np.linspace(-2, 3, 12).reshape(3, 4) ** 3 / 4
    return [operator(x), operator.backward(np.cos(x), x)]


def make_layer():
    activation = actop.activation(lambda z, *, k=1.0: z * np.tanh(k * z))
    weight = np.linspace(-1, 1, 20).reshape(5, 4)
    return functools.partial(
        actop.linear,
        weight=weight,
        bias=weight[:, 0],
        activation=functools.partial(activation, k=2),
    )


def layer_results(layer):
    return [layer(np.linspace(-2, 2, 12).reshape(3, 4))]


def main(folder):
    for name, operator in make_operators().items():
        np.savez(folder / f"{name}.npz", *operator_results(operator))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(operator))
    layer = make_layer()
    np.savez(folder / "layer.npz", *layer_results(layer))
    (folder / "layer.pickle").write_bytes(pickle.dumps(layer))
    names = [getattr(actop, name) for name in ("linear", "matmul", "conv2d")]
    (folder / "layers.pickle").write_bytes(pickle.dumps(names))

    for table in TABLES:
        options = ["--device", "cpu", "--json", folder / f"{table}.json"]
        subprocess.run([sys.executable, "-m", "actop", "bench", table, *options], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
