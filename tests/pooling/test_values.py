"""Both poolings and their gradients, in every kernel, against PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.arrays import execute
from actop.interop.containers import plain
from actop.kernels.convolution.geometry import CHANNEL, COLUMN
from actop.kernels.pooling.steps import Steps
from tests.convolution.reference import last
from tests.embedding.reference import fenced
from tests.emulator import CompilingGpu, EmulatedGpu, NumpyOn
from tests.kinds import KINDS, marked
from tests.layers.reference import FLOATS
from tests.support import assert_same_bits

NAMES = "max_pool2d", "avg_pool2d"


def _on(monkeypatch, gpu):
    monkeypatch.setattr(plain, "NUMPY", NumpyOn(gpu))
    _without_plans(monkeypatch)


def _without_plans(monkeypatch):
    monkeypatch.setattr(execute, "remember", lambda *_: None)
    execute.forget_plans()


@pytest.fixture(params=marked([*KINDS, "by channels", "by columns", "emulated"]))
def transfers(request, monkeypatch):
    """The ways to an array of each kernel's, and back."""
    if request.param == "emulated":
        _on(monkeypatch, EmulatedGpu())
    elif request.param.startswith("by"):
        shunned, cycles = COLUMN if "channels" in request.param else CHANNEL, Steps._cycles
        monkeypatch.setattr(Steps, "_cycles", lambda *a: cycles(*a) * 1e9 ** (a[-1] == shunned))
        _without_plans(monkeypatch)
    elif request.param != "numpy":
        return KINDS[request.param]()
    return np.asarray, np.asarray


def _expected(name, x, dy, **options):
    x = torch.tensor(x.astype(float), requires_grad=True)
    y = getattr(F, name)(x, **options)
    dy = dy(y.shape)
    return y.detach().numpy(), dy, torch.autograd.grad(y, x, torch.tensor(dy.astype(float)))[0]


def _check(transfers, name, x, rng, form=np.asarray, **options):
    send, fetch = transfers
    y, dy, dx = _expected(name, x, lambda shape: rng.normal(size=shape).astype(x.dtype), **options)
    function, sent = getattr(actop, name), send(form(x))
    own, backward = function.vjp(sent, **options)
    assert_same_bits(fetch(own), fetch(function(sent, **options)))
    eps = max(float(np.spacing(x.dtype.type(1))), 2**-7 * (x.dtype.name == "bfloat16"))
    bound = {"rtol": eps, "atol": 16 * min(eps, 2**-23)}
    found = backward(send(form(dy)))
    assert fetch(own).dtype == fetch(found).dtype == x.dtype
    exact = {"rtol": 0} if name == "max_pool2d" else bound
    np.testing.assert_allclose(fetch(own).astype(float), y, **exact, strict=True)
    np.testing.assert_allclose(fetch(found).astype(float), dx.numpy(), **bound, strict=True)


def _fenced_last(array):
    return np.moveaxis(fenced(np.moveaxis(array, 1, 3).copy()), 3, 1)


# Each is compiled apart, so they are few. They have gaps, overlaps and more taps than unroll.
WINDOWS = [
    {"kernel_size": (3, 3), "stride": (2, 2), "padding": (1, 1)},
    {"kernel_size": (2, 2), "stride": (1, 1), "padding": (1, 0)},
    {"kernel_size": (1, 2), "stride": (3, 5), "padding": (0, 1)},
    {"kernel_size": (4, 19), "stride": (3, 2), "padding": (0, 3)},
]


@pytest.mark.parametrize("name", NAMES)
def test_random_images_with_ties_and_special_values(transfers, name, rng, request):
    is_slow = "emulated" in request.node.name
    for turn in range(8 if is_slow else 64):
        options = WINDOWS[turn // 2 % 4] | {"ceil_mode": bool(rng.integers(2))}
        if name == "avg_pool2d":
            options["count_include_pad"] = turn % 4 < 2
        pairs = zip(options["kernel_size"], options["padding"], strict=True)
        slack = rng.choice([0, 1, 2, 5, *[16, 37] * (not is_slow)], 2)
        plane = [max(taps - 2 * pad, 1) for taps, pad in pairs] + slack
        shape = rng.integers(1, 3), rng.choice([1, 3, *[16, 83] * (not is_slow)]), *plane
        x = rng.integers(-3, 3, shape).astype(np.float32)  # so that maxima tie
        if turn % 3 == 0:
            kinds = rng.choice([np.nan, np.inf, -np.inf], shape, p=[0.05, 0.05, 0.9])
            x = np.where(rng.random(shape) < (0.7 if name == "max_pool2d" else 0.01), kinds, x)
        form = (fenced, _fenced_last)[turn % 2]
        _check(transfers, name, x.astype(np.float32), rng, form, **options)


@pytest.mark.parametrize("dtype", [each for each in FLOATS if each != np.float32])
@pytest.mark.parametrize("name", NAMES)
def test_the_other_floats(transfers, name, dtype, rng, request):
    if "cupy" in request.node.name and np.dtype(dtype).name == "bfloat16":
        pytest.skip("CuPy has no bfloat16")
    x = rng.normal(size=(1, 18, 5, 21)).astype(dtype)
    _check(transfers, name, x, rng, kernel_size=3, stride=2, padding=1)


@pytest.mark.parametrize("name", NAMES)
def test_one_window_over_each_plane(transfers, name, rng):
    x = rng.integers(-3, 3, (2, 3, 5, 7)).astype(np.float32)
    _check(transfers, name, x, rng, fenced, kernel_size=(5, 7))


@pytest.mark.parametrize("name", NAMES)
def test_no_layout_changes_a_bit(name, rng):
    function, x = getattr(actop, name), rng.normal(size=(2, 19, 12, 40)).astype(np.float32)
    y, backward = function.vjp(x, 3, 2, 1)
    dx = backward(y)
    forms = last, np.asfortranarray, lambda a: a.repeat(2, -1)[..., ::2], lambda a: a.astype(">f4")
    for form in (*forms, lambda a: a[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1]):
        assert_same_bits(function(form(x), 3, 2, 1), y)
        assert_same_bits(function.backward(form(y), x, 3, 2, 1), dx)
        assert_same_bits(function.backward(y, form(x), 3, 2, 1), dx)


def test_a_maximum_keeps_subnormals_and_an_average_its_digits():
    tiny = np.arange(64, dtype=np.uint32).view(np.float32).reshape(1, 2, 32)
    assert_same_bits(actop.max_pool2d(tiny, 2), tiny[:, 1:, 1::2].copy())
    large = np.full((1, 500, 500), 0.1, np.float32)
    np.testing.assert_allclose(actop.avg_pool2d(large, 500), 0.1, rtol=1000 * 2**-24)


def test_a_window_with_more_taps_than_float32_counts():
    x = np.zeros((1, 4097, 4097), np.float32)
    x[0, -1, -2] = 1  # whose tap is odd
    assert np.array_equal(actop.max_pool2d.backward(1.0, x, 4097), x)


@pytest.mark.parametrize("name", NAMES)
def test_the_gpus_kernels_compile(name, monkeypatch):
    _on(monkeypatch, gpu := CompilingGpu())
    x = np.ones((1, 2, 4, 4), np.float16)
    getattr(actop, name).backward(x[..., :2, :2], x, 2)
    getattr(actop, name)(last(x.astype(float)), 2)
    assert len(gpu.sources) >= 2
