"""`linear` with a quantized weight, and with few rows."""

import os
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import actop
from actop import QuantizedWeight
from actop.kernels.product import gpu_coded
from actop.ops.product import coded
from tests.emulator import CompilingGpu, fenced
from tests.support import assert_planned_once, assert_same_bits

SEEDS = int(os.environ.get("ACTOP_TEST_SEEDS", "1"))


def weight_for(kind, rng, outputs, inputs, bits=4, size=32, affine="f2"):
    """On the CPU, its last byte is the last that may be read."""
    codes = rng.integers(2**bits, size=(outputs, inputs), dtype=np.uint8)
    scale = rng.uniform(-1, 1, (outputs, -(-inputs // (size or inputs)))).astype(affine) / 2**bits
    weight = QuantizedWeight.from_codes(codes, scale, scale * -7, bits, size)
    if kind.name in ("numpy", "emulated"):
        return QuantizedWeight(weight._form, fenced(weight._rows))
    return weight.to("cuda")


def assert_product(y, a, b):
    """Within the bound of a float32 sum, and a rounding to the result's type."""
    a, b = a.astype("f8"), b.astype("f8")
    rounding = float(ml_dtypes.finfo(y.dtype).eps) / 2 * abs(a @ b) + 2.0**-25 * (y.dtype == "f2")
    assert y.shape == (a @ b).shape
    assert (
        abs(y.astype("f8") - a @ b) <= (len(b) + 64) * 2.0**-24 * (abs(a) @ abs(b)) + rounding
    ).all()


def check(kind, rng, weight, batch, dtype="f4"):
    x, dy = (rng.standard_normal((*batch, n)).astype(dtype) for n in weight.shape[::-1])
    send = fenced if kind.name in ("numpy", "emulated") else kind.send
    y, backward = actop.linear.vjp(send(x), weight)
    dx, dweight, dbias = backward(send(dy))
    assert (dweight, dbias) == (None, None)
    for found, a, b in ((y, x, weight.dequantize().T), (dx, dy, weight.dequantize())):
        assert kind.fetch(found).dtype == dtype
        assert_product(kind.fetch(found), a, b)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("form", [(4, 32, "f2"), (8, 48, "f4"), (4, 16, "f4"), (8, None, "f2")])
def test_any_size(kind, seed, form):
    rng = np.random.default_rng(seed)
    for rows in (1, 1, 3, 8, 17, 50, 50):
        outputs, inputs = rng.choice([1, 7, 33, 300]), rng.choice([1, 31, 64, 130, 1100, 4200])
        check(kind, rng, weight_for(kind, rng, outputs, inputs, *form), (rows,))


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f8"])
@pytest.mark.parametrize("batch", [(), (3, 11)])
def test_the_result_has_the_type_of_x(kind, rng, dtype, batch):
    check(kind, rng, weight_for(kind, rng, 40, 96), batch, dtype)


@pytest.mark.parametrize(
    ("rows", "inputs", "form"),
    [(1, 3200, (4, 32)), (3, 45, (8, 16, "f4")), (1, 64, (8, 32)), (10, 70, (4, None))],
)
def test_the_gpus_kernels(emulated, rng, monkeypatch, rows, inputs, form):
    monkeypatch.setattr(coded, "_MOST_DECODED", 1)
    check(emulated, rng, weight_for(emulated, rng, 11, inputs, *form), (rows,))


def test_the_gpus_kernels_compile(emulated, rng, monkeypatch):
    gpu, weight = CompilingGpu(), weight_for(emulated, rng, 8, 64)
    monkeypatch.setattr(actop.arrays.numpy_library.NUMPY, "backend", lambda arrays: gpu)
    with np.errstate(all="ignore"):  # nothing writes the scratch that NumPy multiplies
        for rows in (1, gpu_coded.FEW_ROWS + 1):
            actop.linear(np.ones((rows, 64), "f2"), weight)
    assert sum("gpu_coded" in source.key for source in gpu.sources) == 2


@pytest.mark.parametrize("rows", [2, 20])
def test_a_weight_of_zero_is_exactly_zero(kind, rng, rows):
    """Summing codes and biases apart would let a huge input through."""
    codes, scale = np.full((5, 64), 7, "u1"), rng.random((5, 2), np.float32)
    codes[:, 0] = 8
    weight = QuantizedWeight.from_codes(*map(kind.send, (codes, scale, scale * -7)))
    x = np.full((rows, 64), 1e20, "f4")
    x[:, 0] = 1
    y = kind.fetch(actop.linear(kind.send(x), weight))
    np.testing.assert_array_equal(y, weight.dequantize()[None, :, 0].repeat(rows, 0))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_ends_of_float16_as_scales(backend, rng, bits):
    codes = rng.integers(2**bits, size=(2, 32), dtype=np.uint8)
    scale = np.array([[65504], [6e-8]], "f2")
    weight = QuantizedWeight.from_codes(*map(backend.send, (codes, scale, -scale)), bits)
    x = rng.standard_normal((2, 32), np.float32) * np.float32([[1e25], [1e-20]])
    assert_product(backend.fetch(actop.linear(backend.send(x), weight)), x, weight.dequantize().T)


@pytest.mark.parametrize("rows", [1, 20])
def test_the_epilogue_and_views(kind, rng, rows):
    weight = weight_for(kind, rng, 24, 64)
    x, bias, up = (rng.standard_normal(s, np.float32) for s in ((2, rows, 64), 24, (2, rows, 24)))

    def results(send, weight):
        own = partial(actop.swiglu, up=send(up))
        y, backward = actop.linear.vjp(
            send(x), weight, send(bias), residual=send(up), activation=own
        )
        plain = actop.linear(send(x), weight, send(bias), residual=send(up), activation=own)
        return y, plain, *backward(send(up), wrt=("x", "bias", "residual", "up"))

    pairs = zip(results(kind.send, weight), results(np.array, weight.dequantize()), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(kind.fetch(found), expected, rtol=1e-4, atol=1e-4)
    if kind.name != "numba":
        sent, out = kind.send(x.repeat(2, -1)), kind.send(up.swapaxes(1, 2).copy()).swapaxes(1, 2)
        for view in (lambda x: x[..., ::2], lambda x: x[..., 1:65]):
            assert actop.linear(view(sent), weight, out=out) is out
            assert_product(kind.fetch(out), view(x.repeat(2, -1)), weight.dequantize().T)


def test_calls(kind, rng):
    weight, x = weight_for(kind, rng, 64, 64), rng.standard_normal((30, 64), np.float32)
    expected, _ = assert_planned_once(partial(actop.linear, kind.send(x), weight))
    np.testing.assert_array_equal(
        kind.fetch(actop.linear(own := kind.send(x), weight, out=own)), kind.fetch(expected)
    )
    assert actop.linear(kind.send(x[:0]), weight).shape == (0, 64)
    assert actop.linear(kind.send(x), QuantizedWeight.quantize(kind.send(x[:0]))).shape == (30, 0)
    half = kind.fetch(actop.linear(kind.send(x[:1].astype("f2")), weight, kind.send(x[0])))
    assert half.dtype == "f2"
    with pytest.raises(ValueError, match=r"\(30, 63\) and \(64, 64\)"):
        actop.linear(kind.send(x[:, 1:].copy()), weight)
    if kind.name == "numpy":
        with pytest.raises(TypeError, match="devices"):
            actop.linear(x, weight, devices=["cpu"])
        with pytest.raises(TypeError, match="dequantize"):
            actop.matmul(x, weight)
    else:
        with pytest.raises(ValueError, match="CPU"):
            actop.linear(kind.send(x), weight.to("cpu"))


def test_dask_and_threads(rng, parallel_launches):
    da = pytest.importorskip("dask.array")
    weight = QuantizedWeight.quantize(rng.standard_normal((3000, 512), np.float32))
    x = rng.standard_normal((60, 512), np.float32)
    found = [actop.linear(x[:rows], weight) for rows in (1, 60)]
    assert parallel_launches
    assert_same_bits(actop.linear(da.from_array(x, (30, 100)), weight).compute(), found[1])
    actop.set_num_threads(1)
    for y in found:
        assert_same_bits(actop.linear(x[: len(y)], weight), y)


def test_autograd_and_transforms(device, rng):
    weight = QuantizedWeight.quantize(torch.randn(12, 40, device=device), 4, 16)
    x, bias = (torch.randn(s, device=device, requires_grad=True) for s in ((3, 40), (12,)))

    def results(weight):
        def loss(x):
            return actop.linear(x, weight, bias, activation="tanh").square().sum()

        gradients = torch.autograd.grad(loss(x), (x, bias), create_graph=True)
        second = torch.autograd.grad(gradients[0].square().sum(), x)
        with torch.autocast(device, torch.bfloat16):
            dtype = actop.linear(x, weight, bias).dtype
        direct = actop.linear.backward(1.0, x, weight, wrt="x")
        return gradients, second, torch.func.vmap(torch.func.grad(loss))(x), direct, dtype.itemsize

    assert_close(
        results(weight),
        results(torch.tensor(weight.dequantize(), device=device)),
        rtol=1e-4,
        atol=1e-3,
    )
    compiled = torch.compile(lambda x: actop.linear(x, weight.to(device)).sin(), backend="eager")
    assert_close(compiled(x), actop.linear(x, weight).sin())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8"])
def test_few_rows_convert_no_weight(rng, dtype, order):
    for rows, outputs, inputs in ((1, 1100, 1024), (1, 301, 999), (7, 700, 512)):
        weight = fenced(rng.standard_normal((inputs, outputs)).astype(dtype)).T
        weight = fenced(weight.copy()) if order == "C" else weight
        x = rng.standard_normal((rows, inputs)).astype("f8" if dtype == "f8" else "f4")
        bias = rng.standard_normal(outputs).astype(x.dtype)
        actop.arrays.execute.forget_plans()
        y = actop.linear(x, weight, bias)
        assert_product(y, np.c_[x, np.ones(rows)], np.c_[weight.astype("f8"), bias].T)
        (plan,) = (
            plan for plans in actop.arrays.execute._filled.values() for plan in plans.values()
        )
        assert all(isinstance(step, actop.launch.plan.Step) for step in plan.steps)
