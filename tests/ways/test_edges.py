"""Calls at which the ways are most apt to part, with answers that can be stated outright."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import actop
from tests.support import script
from tests.ways.calls import FLOATS, Array, Conv2d, Linear, Matmul
from tests.ways.ways import WAYS, Runner, Way

HALF, BRAIN, SINGLE, DOUBLE = FLOATS


def ways(*, autocast, without=("inductor",)):
    chosen = [way for way in WAYS if way.autocast == autocast and way.tool not in without]
    return pytest.mark.parametrize("way", [way.as_parameter() for way in chosen])


def full(shape, value, dtype=SINGLE):
    return Array(np.full(shape, value, dtype))


def assert_gives(call, way, shape, dtype, value, rtol=0.0, **gradients):
    """Every element is `value`. With a `dy` of ones, so is each of a gradient that is named."""
    call = dataclasses.replace(call, trains=bool(gradients))
    outcome = Runner(call, way, [np.ones(shape, dtype)], [np.full(shape, 7, dtype)])()
    (y,) = outcome.results
    assert (y.dtype, y.shape) == (dtype, shape)
    np.testing.assert_allclose(y.astype(float), value, rtol)
    for name in gradients.keys() & outcome.gradients.keys():
        gradient, values = outcome.gradients[name], call.arrays[name]
        assert (gradient.dtype, gradient.shape) == (values.dtype, values.shape)
        np.testing.assert_allclose(gradient.astype(float), gradients[name], rtol, err_msg=name)


@pytest.fixture(params=["linear", "conv2d"])
def layer(request):
    """Makes a call in which every sum is 4 * x * weight, and gives it with the result's shape."""

    def make(x=(0.5, SINGLE), weight=(0.5, SINGLE), more=None, **rest):
        pixels = (1, 1) if request.param == "conv2d" else ()
        shape = 2, 3, *pixels
        inputs = {"x": full((2, 4, *pixels), *x), "weight": full((3, 4, *pixels), *weight)}
        for name, each in (more or {}).items():
            own = (3,) if name == "bias" else shape
            inputs[name] = full(own, *each) if type(each) is tuple else each
        return (Conv2d if pixels else Linear)(inputs, **rest), shape

    return make


@ways(autocast=True)
def test_autocast_keeps_a_float32_residual(layer, way):
    call, shape = layer(more={"residual": (1000, SINGLE)})
    assert_gives(call, way, shape, SINGLE, 1001, x=1.5, weight=1, residual=1)


@ways(autocast=True, without=("inductor", "again", "backward", "out"))
def test_autocast_keeps_a_float32_further_input(layer, way):
    call, shape = layer(more={"activation.up": (1001, SINGLE)}, formula="reglu")
    assert_gives(call, way, shape, SINGLE, 1001)


@pytest.mark.parametrize("tool", ["eager", "autograd", "compiled"])
@pytest.mark.parametrize(
    ("more", "dtype"),
    [
        ({"bias": (2, SINGLE)}, BRAIN),
        ({"residual": 2.0}, BRAIN),
        ({"residual": full((), 2, DOUBLE)}, BRAIN),
        ({"residual": (2, np.int64)}, BRAIN),
        ({"residual": (2, HALF)}, SINGLE),
        ({"residual": (2, DOUBLE)}, DOUBLE),
    ],
    ids=["bias", "number", "no axes", "integers", "float16", "float64"],
)
def test_autocast_promotes_as_the_stock_expression_does(layer, more, dtype, tool, device):
    call, shape = layer(more=more)
    assert_gives(call, Way(device, tool, autocast=True), shape, dtype, 3)


FINE = 1 + 2.0**-40  # which only float64 holds


@ways(autocast=True)
def test_autocast_leaves_a_float64_weight_alone(layer, way):
    call, shape = layer(weight=(FINE / 2, DOUBLE))
    assert_gives(call, way, shape, DOUBLE, FINE, x=1.5, weight=1)


@pytest.mark.parametrize("tool", ["eager", "autograd", "compiled", "exported"])
def test_autocast_leaves_a_float64_bias_alone(layer, tool, device):
    call, shape = layer(x=(1 + 2.0**-20, SINGLE), more={"bias": (FINE, DOUBLE)})
    assert_gives(call, Way(device, tool, autocast=True), shape, DOUBLE, 2 + 2.0**-19 + FINE)


@pytest.mark.parametrize("tool", ["eager", "autograd", "compiled", "exported"])
def test_autocast_leaves_a_float64_matmul_alone(tool, device):
    call = Matmul({"a": full((2, 4), 0.5), "b": full((4, 3), FINE / 2, DOUBLE)})
    assert_gives(call, Way(device, tool, autocast=True), (2, 3), DOUBLE, FINE)


@ways(autocast=True, without=("inductor", "again", "backward", "autograd"))
def test_autocast_leaves_integers_exact(layer, way):
    call, shape = layer(x=(101, np.int8), weight=(103, np.int8))
    assert_gives(call, way, shape, DOUBLE, 4 * 101 * 103)


def test_devices_under_autocast_in_a_fresh_process():
    script("""
        import sys, torch, actop

        assert "ml_dtypes" not in sys.modules
        x, weight, dtype = torch.full((2, 4), 0.5), torch.full((3, 4), 0.5), torch.bfloat16
        on = dict(devices=["cpu", "cpu"])
        with torch.autocast("cpu", dtype):
            found = [
                actop.linear(x, weight, **on),
                actop.matmul(x, weight.T, **on),
                actop.conv2d(x[..., None, None], weight[..., None, None], **on)[..., 0, 0],
            ]
        for y in found:
            torch.testing.assert_close(y, torch.ones(2, 3, dtype=dtype), rtol=0, atol=0)
    """)


@ways(autocast=False, without=())
def test_a_scale_comes_before_float16_overflows(way):
    """Each sum is 3,000,000."""
    inputs = {
        "a": full((2, 300), 100, HALF),
        "b": Array(np.full((300, 2), 100, HALF), "transposed"),
    }
    call = Matmul(inputs, options={"scale": 1e-3})
    assert_gives(call, way, (2, 2), HALF, 3000, rtol=2.0**-10, a=0.2, b=0.2)


@ways(autocast=True)
def test_a_scale_comes_before_float16_overflows_under_autocast(way):
    inputs = {"a": full((5, 2, 300), 100), "b": full((5, 300, 2), 100)}
    call = Matmul(inputs, options={"scale": 1e-3}, autocast=HALF)
    assert_gives(call, way, (5, 2, 2), HALF, 3000, rtol=2.0**-10, a=0.2, b=0.2)


@pytest.mark.parametrize("tool", ["vjp", "autograd", "compiled", "exported"])
def test_a_scale_comes_before_a_float16_gradient_overflows(tool, device):
    """Each sum of the gradient of `a` is 300,000."""
    inputs = {"a": full((2, 2), 1, HALF), "b": full((2, 300), 1000, HALF)}
    call = Matmul(inputs, options={"scale": 1e-3})
    assert_gives(call, Way(device, tool), (2, 300), HALF, 2, rtol=2.0**-10, a=300)


@ways(autocast=False)
@pytest.mark.parametrize(
    ("element", "dtype", "batch", "value"),
    [
        (np.nan, SINGLE, (), np.nan),
        (np.inf, SINGLE, (3,), np.nan),
        (np.nan, HALF, (3,), np.nan),
        (100, SINGLE, (), 0),
        (100, HALF, (), 0),
    ],
    ids=["NaN", "infinity", "float16 NaN", "finite", "float16 sums that overflow"],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_scale_of_zero_still_multiplies(way, element, dtype, batch, value):
    inputs = {
        "a": full((*batch, 20, 300), element, dtype),
        "b": full((*batch, 300, 20), 100, dtype),
    }
    call = Matmul(inputs, options={"scale": 0.0})
    assert_gives(call, way, (*batch, 20, 20), dtype, value, b=value)


@ways(autocast=False)
def test_a_residual_beyond_float32_is_scaled_back(layer, way):
    slope = {"negative_slope": 1e-30}
    call, shape = layer(more={"residual": -1e39}, formula="leaky_relu", parameters=slope)
    assert_gives(call, way, shape, SINGLE, -1e9, rtol=1e-6, x=1.5e-30, weight=1e-30)


shrink = actop.activation(lambda z: z * 1e-30)


@pytest.mark.parametrize("residual", [1e39, 10**39], ids=["float", "int"])
def test_a_residual_beyond_float32_after_an_ordinary_one(kind, residual):
    """The first calls leave plans behind, which must not serve the later ones."""
    x = kind.send(np.ones((2, 4), SINGLE))
    for each in (1e30, 1e30, residual, residual, 1e30):
        y = kind.fetch(actop.linear(x, x, residual=each, activation=shrink))
        assert y.dtype == SINGLE
        np.testing.assert_allclose(y, each * 1e-30, 1e-6)


class LargestTensor(TorchDispatchMode):
    """Sees the copies that `torch.matmul` makes, since it reaches a mode in its parts."""

    nbytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **(keywords or {}))
        tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        self.nbytes = max([self.nbytes, *[each.untyped_storage().nbytes() for each in tensors]])
        return results


# A gradient for each batch, before their sum, would take over 70 MB. That is 40 times the room of
# the arrays, and more than actop keeps of freed results, which tracemalloc would not see again.
BROADCASTS = pytest.mark.parametrize(
    "shapes",
    [
        ((300, 300), (200, 300, 2)),
        ((200, 2, 300), (300, 300)),
        ((200, 2, 300), (1, 300, 300)),
        ((5, 1, 200, 200), (1, 100, 200, 2)),
        ((1, 100, 2, 200), (5, 1, 200, 200)),
    ],
    ids=str,
)


def operands(rng, shapes):
    """`(dy, a, b)`, and the gradients of `a @ b`, in whole numbers so that every sum is exact."""
    a, b = [rng.integers(-2, 3, shape).astype(SINGLE) for shape in shapes]
    dy = rng.integers(-2, 3, (a @ b).shape).astype(SINGLE)
    leaves = [torch.from_numpy(each).requires_grad_() for each in (a, b)]
    y = torch.einsum("...mk,...kn->...mn", *leaves)
    gradients = torch.autograd.grad(y, leaves, torch.from_numpy(dy))
    return (dy, a, b), [each.numpy() for each in gradients]


def room_for(arrays):
    return 4 * sum(each.nbytes for each in arrays)


@BROADCASTS
def test_the_gradient_of_a_broadcast_operand_takes_little_memory(shapes, rng):
    arrays, expected = operands(rng, shapes)
    actop.matmul.backward(*arrays)  # imports and compiles
    tracemalloc.start()
    try:
        found = actop.matmul.backward(*arrays)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= room_for(arrays)
    for gradient, exact in zip(found, expected, strict=True):
        np.testing.assert_array_equal(gradient, exact, strict=True)


@BROADCASTS
@pytest.mark.parametrize("tool", ["backward", "autograd"])
def test_the_gradient_of_a_broadcast_tensor_takes_little_memory(shapes, tool, rng, device):
    arrays, expected = operands(rng, shapes)
    dy, *leaves = [torch.from_numpy(each).to(device) for each in arrays]
    with LargestTensor() as largest:
        if tool == "backward":
            found = actop.matmul.backward(dy, *leaves, scale=0.5)
        else:
            y = actop.matmul(*[each.requires_grad_() for each in leaves], scale=0.5)
            found = torch.autograd.grad(y, leaves, dy)
    assert 0 < largest.nbytes <= room_for(arrays)
    for gradient, exact in zip(found, expected, strict=True):
        np.testing.assert_array_equal(gradient.numpy(force=True), exact / 2, strict=True)
