"""vjp, backward and autograd, against PyTorch's own operators in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.ops.product import steps
from tests.layers.reference import FLOATS, SHAPES, draw, eps, wide


def exact(function, dy, *arrays):
    leaves = [torch.tensor(wide(array), requires_grad=True) for array in arrays]
    return [
        g.numpy() for g in torch.autograd.grad(function(*leaves), leaves, torch.tensor(wide(dy)))
    ]


def assert_gradients(kind, actual, expected, dtype):
    for own, theirs in zip(actual, expected, strict=True):
        own = kind.fetch(own)
        assert (own.dtype, own.shape) == (dtype, theirs.shape)
        np.testing.assert_allclose(
            wide(own), theirs, 0, 16 * eps(dtype) * abs(theirs).max(initial=1)
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear(kind, rng, dtype):
    dy, *arrays = draw(rng, dtype, (2, 9, 12), (2, 9, 7), (12, 7), (12,), (9, 1))
    expected = exact(lambda x, w, b, r: F.silu(F.linear(x, w, b) + r), dy, *arrays)
    own_dy, *own, residual = map(kind.send, (dy, *arrays))
    _, backward = actop.linear.vjp(*own, residual=residual, activation="silu")
    assert_gradients(kind, backward(own_dy), expected[:3], dtype)
    assert_gradients(kind, backward(own_dy, wrt=("residual", "weight")), expected[:0:-2], dtype)
    assert_gradients(kind, [backward(own_dy, wrt="x")], expected[:1], dtype)
    assert (kind.fetch(own_dy) == dy).all()


def test_matmul_of_every_shape(kind, rng):
    for shapes in SHAPES:
        a, b = draw(rng, np.float64, *shapes)
        (dy,) = draw(rng, np.float64, (a @ b).shape)
        for name, then in ((None, torch.clone), ("tanh", torch.tanh)):
            expected = exact(lambda a, b, then=then: then(a @ b / 2), dy, a, b)
            found = actop.matmul.backward(*map(kind.send, (dy, a, b)), scale=0.5, activation=name)
            assert_gradients(kind, found, expected, np.float64)


def test_without_an_activation_or_a_bias(kind, rng):
    dy, x, w, bias = draw(rng, np.float32, (9, 12), (9, 7), (12, 7), (12,))
    own = list(map(kind.send, (dy, x, w, bias)))
    assert_gradients(kind, actop.linear.backward(*own), exact(F.linear, dy, x, w, bias), "f4")
    *found, dbias = actop.linear.backward(1.0, *own[1:3])
    assert dbias is None
    assert_gradients(kind, found, exact(F.linear, np.ones_like(dy), x, w), "f4")


def test_each_gradient_has_its_inputs_dtype():
    x, w, bias = np.ones((2, 3), np.int8), np.ones((4, 3), np.float16), np.ones(4, np.float32)
    found = actop.linear.backward(1.0, x, w, bias, activation="relu")
    assert [each.dtype for each in found] == [np.float64, np.float16, np.float32]
    assert [each.flat[0] for each in found] == [4, 2, 2]


def test_the_result_may_be_overwritten(rng):
    x, w = draw(rng, np.float64, (3, 5), (4, 5))
    y, backward = actop.linear.vjp(x, w, activation="tanh")
    y[:] = np.nan
    np.testing.assert_allclose(backward(1.0, wrt="x"), (1 - np.tanh(x @ w.T) ** 2) @ w)


def test_three_products_and_one_pass_each_way(monkeypatch, kernels):
    products, add = [], steps.add_kernel
    monkeypatch.setattr(steps, "add_kernel", lambda *xs: products.append(1) or add(*xs))
    x, w = np.ones((30, 60)), np.ones((60, 60))
    actop.linear.backward(x, x, w, w[0], activation=lambda z: np.tanh(z / 61))
    assert len(products) == 3
    assert [len(kernel.outputs) for kernel in kernels] == [1, 2]


def test_a_custom_derivative_is_used():
    step = actop.activation(lambda z: np.round(z))
    step.derivative(lambda z: 1.0)
    x = np.full((2, 2), 0.3)
    assert (actop.linear.backward(1.0, x, x, activation=step, wrt="x") == 0.6).all()
    assert (actop.linear.backward(1.0, x, x, activation=lambda z: np.round(z), wrt="x") == 0).all()


def test_bad_calls():
    x = np.ones((3, 3))
    for wrt in ("up", (), ("x", "x"), 4, 1.0):
        with pytest.raises(ValueError, match="x, weight, bias, residual"):
            actop.linear.backward(x, x, x, wrt=wrt)
    with pytest.raises(ValueError, match=r"dy must have the output's shape \(3, 3\)"):
        actop.linear.backward(x[0], x, x)
    with pytest.raises(TypeError, match="real"):
        actop.matmul.vjp(x * 1j, x)
    with pytest.raises(TypeError, match="real"):
        actop.matmul.backward(x * 1j, x, x)


def _gated(x, weight, bias, residual, up):
    gate = partial(actop.swiglu, up=up)
    return actop.linear(x, weight, bias, residual=residual, activation=gate)


def _plain(x, weight, bias, residual, up):
    return F.silu(F.linear(x, weight, bias) + residual) * up


def _leaves(device, dtype=torch.float64):
    shapes = (2, 3, 4), (5, 4), (5,), (3, 5), (2, 3, 5)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def test_autograd(device):
    leaves = _leaves(device)
    torch.testing.assert_close(_gated(*leaves), _plain(*leaves))
    assert torch.autograd.gradcheck(_gated, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(_gated, leaves, fast_mode=True)
    assert torch.autograd.gradcheck(actop.linear, leaves[:3], fast_mode=True)
    scaled = partial(actop.matmul, scale=0.3, activation="tanh")
    assert torch.autograd.gradcheck(scaled, [leaves[3], leaves[1]], fast_mode=True)
    with pytest.raises(ValueError, match="requires grad"):
        actop.linear(*leaves[:2], out=torch.empty_like(leaves[4]))


def test_autograd_of_halves(device):
    leaves = _leaves(device, torch.bfloat16)
    y = _gated(*leaves)
    assert y.dtype == torch.bfloat16
    found, expected = (
        torch.autograd.grad(each.sum(), leaves)
        for each in (y, _plain(*map(torch.Tensor.float, leaves)))
    )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.03)


def test_autocast(device):
    leaves = _leaves(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = _gated(*leaves)
        with torch.no_grad():
            assert torch.equal(_gated(*leaves), y)
        assert y.dtype == _plain(*leaves).dtype == torch.float32  # which the residual decides
        assert actop.linear(*leaves[:3], activation="silu").dtype == torch.bfloat16
    torch.testing.assert_close(y, _plain(*leaves), atol=0.1, rtol=0.03)


def test_transforms_and_tensors_without_data():
    x, *rest = _leaves("cpu")
    batch = torch.stack([x, 2 * x])
    mapped = torch.func.vmap(lambda x: _gated(x, *rest))(batch)
    torch.testing.assert_close(mapped, _plain(batch, *rest))
    assert _gated(*_leaves("meta")).shape == (2, 3, 5)


def test_a_backward_is_the_same_in_another_setting_than_its_forward():
    x, weight = torch.randn(5, 4), torch.randn(3, 4, requires_grad=True)
    vjp = partial(actop.linear.vjp, x, weight, activation="tanh")

    def derivatives(backward):
        dx = backward(1.0, wrt="x")
        with torch.autocast("cpu", enabled=False):
            return dx, torch.autograd.grad(dx.square().sum(), weight)

    expected, backward = derivatives(vjp()[1]), vjp()[1]
    with torch.autocast("cpu"):
        torch.testing.assert_close(derivatives(backward), expected)
    torch.testing.assert_close(derivatives(torch.no_grad()(vjp)()[1]), expected)


def test_a_compiled_product_of_halves_does_not_round_integers():
    x, weight = torch.tensor([[1, -1]], dtype=torch.bfloat16), torch.tensor([[257, 256]])
    y = torch.compile(lambda: actop.linear(x, weight), backend="aot_eager", fullgraph=True)()
    assert (y.item(), y.dtype) == (1, torch.bfloat16)


def test_under_torch_compile():
    leaves = _leaves("cpu")
    y = torch.compile(lambda *xs: _gated(*xs) * 2, backend="aot_eager")(*leaves)
    found, expected = (torch.autograd.grad(e.sum(), leaves) for e in (y, _plain(*leaves) * 2))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("layer", "shape"), [(actop.linear, (2, 2)), (actop.conv2d, (2, 2, 1, 1))])
def test_a_tensor_that_has_changed_since_vjp_is_refused(layer, shape):
    for changed in range(3):
        inputs = torch.ones(shape), torch.ones(shape), torch.ones(2)
        y, backward = layer.vjp(*inputs, activation="tanh")
        backward(y.zero_())
        inputs[changed].mul_(2)
        with pytest.raises(ValueError, match="changed in place"):
            backward(y)
