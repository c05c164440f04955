import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from perf.accuracy.reference import REFERENCES
from tests.support import ACTIVATIONS, OPERATORS

IN_TORCH = {name: getattr(F, name) for name in ACTIVATIONS if hasattr(F, name)}
IN_TORCH |= {"log_sigmoid": F.logsigmoid}
del IN_TORCH["glu"], IN_TORCH["prelu"]
FROM_OUTPUT = {
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "sigmoid", "tanh", "softplus"),
    *("log_sigmoid", "hardtanh", "hardsigmoid"),
}


def test_names_and_exports_agree():
    others = {"Operator", "activation", "get", "names", "get_num_threads", "set_num_threads"}
    others |= {"linear", "matmul", "conv2d", "attention", "EmbeddingTables", "QuantizedWeight"}
    others |= {"max_pool2d", "avg_pool2d"}
    assert set(actop.__all__) == set(actop.names()) | others
    assert all(actop.get(name) is getattr(actop, name) for name in actop.names())
    assert actop.softrelu is actop.softplus
    assert set(REFERENCES) == set(ACTIVATIONS)


def test_unknown_name_lists_the_nearest():
    with pytest.raises(ValueError, match=r"'sigmod'.*sigmoid"):
        actop.get("sigmod")


def test_user_operators_are_not_registered():
    actop.activation(lambda x: x)
    assert "<lambda>" not in actop.names()


@pytest.mark.parametrize("name", OPERATORS)
def test_help_shows_the_formula_and_the_arguments(name):
    assert actop.get(name).__doc__
    assert list(inspect.signature(actop.get(name)).parameters)[-2:] == ["out", "accumulate"]


@pytest.mark.parametrize("name", IN_TORCH)
def test_defaults_and_kinks_are_pytorchs(name, device):
    parameters = REFERENCES[name].required
    x = torch.tensor([-6, -3, -1, -0.5, 0, 0.5, 0.75, 1, 3, 6], device=device, requires_grad=True)
    y = IN_TORCH[name](x, **parameters)
    (dx,) = torch.autograd.grad(y.sum(), x)
    x = x.detach()
    torch.testing.assert_close(actop.get(name)(x, **parameters), y)
    torch.testing.assert_close(actop.get(name).backward(torch.ones_like(x), x, **parameters), dx)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_backward_from_output_exists_only_where_the_output_decides(name):
    assert bool(REFERENCES[name].from_output) == (name in FROM_OUTPUT)
    if name in FROM_OUTPUT:
        x = torch.linspace(-7.1, 7.1, 40, dtype=torch.float64, requires_grad=True)
        y, dy = IN_TORCH[name](x), torch.randn_like(x)
        actual = actop.get(name).backward_from_output(dy, y.detach())
        torch.testing.assert_close(actual, torch.autograd.grad(y, x, dy)[0], rtol=1e-6, atol=1e-12)
    else:
        with pytest.raises(TypeError, match="use backward"):
            actop.get(name).backward_from_output(1.0, 1.0, **REFERENCES[name].required)


@pytest.mark.parametrize(("name", "key"), [("leaky_relu", "negative_slope"), ("elu", "alpha")])
def test_a_negative_slope_hides_the_input(name, key):
    with pytest.raises(ValueError, match="use backward"):
        actop.get(name).backward_from_output(1.0, 1.0, **{key: -0.5})


@pytest.mark.parametrize(
    ("name", "x", "parameters"),
    [
        *((name, -7.0, {}) for name in ("relu", "relu6", "squared_relu", "hardtanh", "hardswish")),
        *((name, 0.25, {}) for name in ("hardshrink", "softshrink")),
        ("hardsigmoid", 4.0, {}),
        ("elu", -1.0, {"alpha": 0.0}),
        ("leaky_relu", -1.0, {"negative_slope": 0.0}),
        ("threshold", 0.0, {"threshold": 1.0, "value": 2.0}),
    ],
)
def test_a_flat_piece_gives_zero_whatever_dy_is(name, x, parameters):
    dy = np.array([math.inf, -math.inf, math.nan], np.float32)
    assert not actop.get(name).backward(dy, np.full_like(dy, x), **parameters).any()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("softplus", {"beta": 0}),
        ("softplus", {"beta": math.nan}),
        ("hardshrink", {"lambd": -1}),
        ("softshrink", {"lambd": -1}),
        ("hardtanh", {"min_val": 2}),
        ("celu", {"alpha": 0}),
        ("gelu", {"approximate": "fast"}),
    ],
)
def test_parameters_are_checked(name, parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        actop.get(name)(np.ones(3), **parameters)
