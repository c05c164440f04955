"""Writes what users store, and what it computes: python tests/stored/write.py FOLDER

Run it with a release installed, into a folder named after that release. Never change such a folder.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import actop

GAIN = {"value": 3.0}


@actop.activation
def grow(x, *, rate=1.0, power=1):
    return GAIN["value"] * np.exp(rate * x) ** power


@grow.derivative
def _(x, *, rate, power):
    return 10 * grow(x, rate=rate, power=power)  # not the true slope, so that losing it shows


@grow.derivative_from_output
def _(y):
    return 10 * y


@actop.activation
def gated(x, bias):
    return grow(x + bias, rate=0.5) * actop.gelu(x, approximate="tanh")


def make_model():
    model = nn.Sequential(
        nn.Linear(6, 8),
        nn.LeakyReLU(0.2),
        nn.SiLU(inplace=True),
        nn.Softplus(beta=2),
        nn.Linear(8, 8),
        nn.PReLU(8),
        nn.GLU(1),
        nn.Hardtanh(-2, 0.5),
        actop.nn.Activation("gelu", approximate="tanh"),
        actop.nn.Activation(actop.snake, alpha=nn.Parameter(torch.rand(4) + 0.5)),
        actop.nn.Activation("prelu", weight=torch.rand(4)),
        actop.nn.Activation("prelu", weight=0.5),
        actop.nn.SymmetricQuantizer(6, (1, 4), narrow_range=True),
        actop.nn.AsymmetricQuantizer(7),
    )
    actop.nn.patch(model)
    return model


def model_results(model):
    x = torch.linspace(-3, 3, 30).reshape(5, 6).sin().mul(3).requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


def script_results(grow, gated):
    x = np.linspace(-2, 2, 7)
    return [
        *(grow(x), grow(x, rate=0.5, power=2), grow.backward(x, x)),
        *(grow.backward_from_output(x, x), gated(x, 0.25), *gated.backward(x, x, 0.25)),
    ]


def main(folder):
    torch.manual_seed(0)
    model = make_model()
    model[-2].calibrate(torch.randn(9, 4) * 0.1)
    model[-1].calibrate(torch.randn(9, 4) * 0.1)
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    np.savez(folder / "model.npz", *model_results(model))

    public = {name: getattr(actop, name) for name in actop.__all__}
    public |= {f"nn.{name}": getattr(actop.nn, name) for name in actop.nn.__all__}
    (folder / "public.pickle").write_bytes(pickle.dumps(public))
    (folder / "method.pickle").write_bytes(pickle.dumps(actop.elu.backward))

    (folder / "script_unused.pickle").write_bytes(pickle.dumps((grow, gated)))
    np.savez(folder / "script.npz", *script_results(grow, gated))
    (folder / "script_used.pickle").write_bytes(pickle.dumps((grow, gated)))

    bench = ["bench", "--op", "tanh", "--shape", "3,50", "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "actop", *bench, "--json", folder / "bench.json"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
