"""Every built-in and some formulas of a user's, each beside the same in PyTorch's own terms."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import actop


class Formula(NamedTuple):
    operator: Any
    reference: Any  # takes float64 tensors of one shape, and the operator's parameters
    inputs: tuple[str, ...] = ("x",)
    parameters: dict[str, list] = {}  # noqa: RUF012  (the values to choose from)


@actop.activation
def wave(x, *, gain=1.0):
    return x + gain * np.sin(x)


@actop.activation
def blend(x, other, share=0.25, *, power=1):
    return share * torch.tanh(x) + (1 - share) * other**power


@actop.activation
def cell(gate, x, state):
    state = actop.sigmoid(gate) * state + np.tanh(x)
    return x * np.tanh(state), state


@actop.activation
def masked_softmax(x, mask, *, gain=1.0, axis=-1):
    return actop.softmax(x * gain + mask, axis=axis)


@actop.activation
def centred(x, *, axis=-1):
    x = x - x.mean(axis=axis, keepdims=True)
    return x, np.tanh(x)


def _cell(gate, x, state):
    state = gate.sigmoid() * state + x.tanh()
    return x * state.tanh(), state


def _centred(x, axis):
    x = x - x.mean(axis, keepdim=True)
    return x, x.tanh()


def _rms_norm(x, weight, eps, axis):
    return x * (x.square().mean(axis, keepdim=True) + eps).rsqrt() * weight


def _layer_norm(x, weight, bias, eps, axis):
    return _rms_norm(x - x.mean(axis, keepdim=True), weight, eps, axis) + bias


def _snake(x, alpha):
    return x + alpha * (x * torch.sinc(alpha * x / np.pi)) ** 2


def _quantized(x, low, high, start, width, slope_below):
    """On 15 steps from `low` to `high`, with the manual's slopes for x, `start` and `width`."""
    with torch.no_grad():
        step = (high - low) / 15
        y = (x.clamp(low, high) / step).round() * step
        below, above = x < low, x > high
        for_width = torch.where(below, slope_below, torch.where(above, 1, (y - x) / (high - low)))
    sloped = torch.where(below | above, start, x) + for_width * width.abs()
    return y + (sloped - sloped.detach())


def _symmetric(x, scale, bits):
    high = scale.abs() + 1e-16
    return _quantized(x, high * -8 / 7, high, 0.0, scale, -8 / 7)


def _asymmetric(x, input_low, input_range, bits):
    low, high = input_low.clamp(max=0), (input_low + (input_range.abs() + 1e-16)).clamp(min=0)
    zero = (-low * 15 / (high - low)).round()
    lower = torch.where(zero < 15, zero / (zero - 15) * high, low)
    higher = torch.where(zero > 0, (zero - 15) / zero * low, high)
    moves_low = high - lower > higher - low
    low, high = torch.where(moves_low, lower, low), torch.where(moves_low, high, higher)
    return _quantized(x, low, high, input_low, input_range, 0.0)


def _builtin(name, reference=None, inputs=("x",), **parameters):
    return Formula(actop.get(name), reference or getattr(F, name), inputs, parameters)


def _gated(name, function, **parameters):
    return _builtin(name, lambda g, up, **kw: function(g, **kw) * up, ("gate", "up"), **parameters)


def _named(*formulas):
    return {formula.operator.__name__: formula for formula in formulas}


_PLAIN = "hardswish mish relu relu6 selu sigmoid silu softsign tanh tanhshrink"
_AXES, _FORMS = [-1, -1, 0], ["none", "tanh"]

ONE_INPUT = _named(
    *map(_builtin, _PLAIN.split()),
    _builtin("celu", alpha=[1.0, 0.5]),
    _builtin("elu", alpha=[1.0, 0.5]),
    _builtin("gelu", approximate=_FORMS),
    _builtin("hardshrink", lambd=[0.5, 0.25]),
    _builtin("hardsigmoid", lambda x: F.relu6(x + 3) / 6),  # torch's slope has a float32 sixth
    _builtin("hardtanh", min_val=[-1.0, -0.5], max_val=[1.0, 2.0]),
    _builtin("leaky_relu", negative_slope=[0.01, -0.3]),
    _builtin("log_sigmoid", F.logsigmoid),
    _builtin("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    _builtin("softplus", partial(F.softplus, threshold=500), beta=[1.0, 2.5]),
    _builtin("softshrink", lambd=[0.5, 0.25]),
    _builtin("squared_relu", lambda x: x.relu() ** 2),
    _builtin("threshold", threshold=[0.25], value=[-2.0]),
    Formula(wave, lambda x, gain: x + gain * x.sin(), parameters={"gain": [1.0, -0.7]}),
)
SEVERAL_INPUTS = _named(
    _gated("swiglu", F.silu),
    Formula(
        blend,
        lambda x, other, share, power: share * x.tanh() + (1 - share) * other**power,
        ("x", "other", "share"),
        {"power": [1, 2]},
    ),
    _builtin("prelu", lambda x, weight: torch.where(x > 0, x, weight * x), ("x", "weight")),
    _gated("geglu", F.gelu, approximate=_FORMS),
    _builtin("snake", _snake, ("x", "alpha")),
    _gated("glu", torch.sigmoid),
    _gated("reglu", torch.relu),
    _builtin("fake_quantize_symmetric", _symmetric, ("x", "scale"), bits=[4]),
    _builtin("fake_quantize_asymmetric", _asymmetric, ("x", "input_low", "input_range"), bits=[4]),
)
SEVERAL_OUTPUTS = _named(Formula(cell, _cell, ("gate", "x", "state")))
# A large `eps` keeps the norms well conditioned in a short row, and shows if it is lost.
ALONG = _named(
    _builtin("layer_norm", _layer_norm, ("x", "weight", "bias"), eps=[0.5], axis=_AXES),
    Formula(
        masked_softmax,
        lambda x, mask, gain, axis: (x * gain + mask).softmax(axis),
        ("x", "mask"),
        {"gain": [0.5], "axis": _AXES},
    ),
    _builtin(
        "logsumexp",
        lambda x, axis, keepdims: x.logsumexp(axis, keepdims),
        axis=_AXES,
        keepdims=[False, True],
    ),
    _builtin("rms_norm", _rms_norm, ("x", "weight"), eps=[0.5], axis=_AXES),
    _builtin("softmax", lambda x, axis: x.softmax(axis), axis=_AXES),
    _builtin("log_softmax", lambda x, axis: x.log_softmax(axis), axis=_AXES),
    Formula(centred, _centred, parameters={"axis": _AXES}),
)
FORMULAS = ONE_INPUT | SEVERAL_INPUTS | SEVERAL_OUTPUTS | ALONG
