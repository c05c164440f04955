"""Modules with actop in them, for every tool to take. Each maps (batch, 4, 6, 6) to a tensor."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import actop
from actop.nn import Activation

SHAPE = 4, 6, 6


@actop.activation
def straight_through(x):
    return np.rint(x)


@straight_through.derivative
def _(x):
    return np.where(abs(x) < 1, 1.5, 0.25)


@actop.activation
def guarded(x, gain=2.0, *, floor=0.5):
    """torch's own `where` would give a NaN gradient."""
    return np.where(x > 0, np.sqrt(x), floor * actop.gelu(x)) * gain


@actop.activation
def pair(x, w):
    return actop.silu(x * w), np.tanh(w)


@actop.activation
def rounded_weights(scores, mask):
    return actop.softmax(straight_through(scores) + mask, axis=1)


@actop.activation
def spread(x):
    return x.std(axis=-1, ddof=1) + x.max(axis=-1)


class Calls(nn.Module):
    """A function of the input and of parameters with these shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(map(torch.randn, shapes))

    def forward(self, x):
        return self.function(x, *[self.weights[place] for place in range(len(self.weights))])


def stock():
    kinds = [nn.PReLU(4), nn.ELU(0.5), nn.ReLU6(), nn.Softplus(2), nn.GELU("tanh"), nn.SiLU(True)]
    kinds += [nn.Hardswish(), nn.LeakyReLU(0.2, True), nn.Tanh(), nn.GLU(1)]
    return nn.Sequential(*(module for kind in kinds for module in (nn.Linear(6, 6), kind)))


def patched():
    model = stock()
    assert len(actop.nn.patch(model)) == 10
    return model


def _convolutions(x, w, b):
    y = actop.conv2d(x, w, b, padding=1, groups=2, residual=x, activation=guarded)
    return actop.conv2d(y, w, padding="same", stride=2, groups=2, activation="tanh")


def _products(x, w, b):
    y = actop.linear(x, w, b, activation=partial(actop.swiglu, up=x))
    return actop.matmul(y, w, scale=0.5, activation=straight_through)


SUBJECTS = {
    "patched": patched,
    "formulas": lambda: Calls(lambda x, w: guarded(straight_through(x) + x, w, floor=0.2), (6,)),
    "outputs": lambda: Calls(lambda x, w: torch.add(*pair(x, w)) + actop.snake(x, w), (6, 1)),
    "slopes": lambda: Calls(lambda x: actop.mish.grad()(x) + actop.gelu.backward(x, x)),
    "axis": lambda: Calls(lambda x, m: spread(rounded_weights(x, m) * x), (4, 1, 1)),
    "norms": lambda: Calls(
        lambda x, w: actop.logsumexp(actop.layer_norm(x, w, w) * actop.rms_norm(x, w, axis=1)), (6,)
    ),
    "products": lambda: Calls(_products, (6, 6), (6,)),
    "convolutions": lambda: Calls(_convolutions, (4, 2, 3, 3), (4,)),
    "quantizers": lambda: nn.Sequential(
        actop.nn.SymmetricQuantizer(4, (4, 1, 1)),
        Activation("silu"),
        actop.nn.AsymmetricQuantizer(3),
    ),
}


def images(batch=3, device="cpu"):
    return torch.randn(batch, *SHAPE, device=device)


def with_gradients(module, x):
    """The result, the input's gradient, and each parameter's by name."""
    x, parameters = x.clone().requires_grad_(), dict(module.named_parameters())
    y = module(x)
    dy = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)
    dx, *rest = torch.autograd.grad(y, [x, *parameters.values()], dy)
    return (
        y,
        dx,
        dict(zip((name.removeprefix("_orig_mod.") for name in parameters), rest, strict=True)),
    )


def assert_trains_alike(module, original, x):
    assert_close(with_gradients(module, x), with_gradients(original, x), rtol=2e-4, atol=2e-4)
