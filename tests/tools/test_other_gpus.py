"""AMD's and Apple's GPUs, through stand-ins: torch computes there, and actop's kernels do not."""

import copy
import runpy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import actop
from actop.bench import devices
from actop.interop.torch import private
from tests.support import ALONG, OPERATORS, script
from tests.tools import subjects
from tests.tools.everything import built_in


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")


class _OnlyTorchs(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        assert operator.namespace != "actop"
        return operator(*args, **keywords or {})


def fake(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_rocm_tensors_are_spelled_out(rocm, subject):
    shape = subject(subjects.images()).shape
    with FakeTensorMode(), _OnlyTorchs(), torch.no_grad():
        weights = {name: fake(*each.shape) for name, each in subject.named_parameters()}
        y = torch.func.functional_call(subject, weights, fake(3, *subjects.SHAPE))
    assert (y.device.type, y.shape) == ("cuda", shape)


def test_what_needs_a_kernel_refuses_rocm_tensors(rocm):
    tables = actop.EmbeddingTables.quantize([np.ones((4, 16), "f4")])
    with FakeTensorMode():
        weight, indices = fake(4, 32), fake(2, dtype=torch.int64)
        for call in (
            lambda: actop.QuantizedWeight.quantize(weight),
            lambda: actop.EmbeddingTables.quantize([weight]),
            lambda: tables(indices, indices),
            lambda: actop.matmul(weight, weight.T, devices=["cpu"]),
        ):
            with pytest.raises(TypeError, match="on the CPU or an NVIDIA GPU, not on cuda:0"):
                call()


def test_the_benchmarks_make_no_rocm_tensors(rocm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: name == "torch")
    monkeypatch.setattr(devices.compiler, "load_numba_cuda", partial(sys.exit, "numba's turn"))
    with pytest.raises(SystemExit, match="numba's turn"):
        devices.gpu_arrays()


def test_cupy_for_rocm_is_refused():
    script("""
        import sys, pytest, actop
        from tests.layers import simulated_cupy as cupy
        sys.modules["cupy"], cupy.cuda.runtime.is_hip = cupy, True
        with pytest.raises(RuntimeError, match="this CuPy is built for ROCm"):
            actop.tanh(object.__new__(cupy.ndarray))
    """)


class OnMps(torch.Tensor):
    """A tensor that, like those on Apple's GPUs, cannot hold float64 until it is on the CPU."""

    is_mps = True

    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("MPS has no float64")
        own = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype
        )
        own.held = values
        return own

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), keywords=None):
        plain, named = tree_map_only(cls, lambda each: each.held, (args, keywords or {}))
        results = tree_map_only(torch.Tensor, cls, operator(*plain, **named))
        is_mixed = operator._schema.is_mutable and not isinstance(args[0], cls)
        return args[0] if is_mixed else return_and_correct_aliasing(operator, args, named, results)

    def cpu(self):
        return self.held


def assert_same_on_mps(function, *tensors):
    found = function(*(OnMps(each.clone()) for each in tensors))
    assert all(isinstance(each, OnMps) for each in tree_leaves(found) if each is not None)
    found = tree_map_only(OnMps, OnMps.cpu, found)
    assert_close(found, function(*tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("percentile", [100, 90])
@pytest.mark.parametrize("kind", [actop.nn.SymmetricQuantizer, actop.nn.AsymmetricQuantizer])
def test_calibration_on_mps(kind, percentile):
    batches = [torch.randn(40, 3) for _ in range(2)]
    expected = kind(8, 3).calibrate(batches, percentile)
    found = kind(8, 3).calibrate(map(OnMps, batches), percentile)
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_built_ins_need_no_float64():
    x, y = (OnMps(torch.rand(3, 4)).requires_grad_() for _ in range(2))
    for name in (*OPERATORS, *ALONG):
        (dx,) = torch.autograd.grad(built_in(name)(x, y).sum(), x)
        assert (type(dx), dx.dtype) == (OnMps, torch.float32), name


@actop.activation
def line(p, t):
    return p[0] * np.exp(p[1] * t)


@actop.activation
def misfit(p, t):
    return ((p[0] * np.exp(p[1] * t) - 1) ** 2).sum()


@actop.activation
def outer(x, y):
    return x[:, None] * y[..., None] + x[0]


def _trained(layer, *tensors, **options):
    y, backward = layer.vjp(*tensors, **options)
    return y, backward(y)


WEIGHT = actop.QuantizedWeight.quantize(np.linspace(-1, 1, 256).reshape(8, 32))
CALLS = {
    "a number with an index": (lambda x: outer(x, 2.0), (4,)),
    "a narrower out": (lambda x: outer(x, x, out=x.new_empty(4, 1, dtype=torch.half)), (4,)),
    "a number as dy": (lambda p, t: misfit.backward(1.0, p, t), (2,), (5,)),
    "jacobian": (lambda p, t: line.jacobian(p, t, wrt="p"), (2,), (5,)),
    "hessian": (lambda p, t: misfit.hessian(p, t, wrt="p"), (2,), (5,)),
    "cross_entropy": (lambda x: actop.cross_entropy(x, x.argmin(-1)), (3, 5)),
    "linear": (partial(_trained, actop.linear, activation="gelu"), (3, 4), (5, 4), (5,)),
    "matmul": (partial(_trained, actop.matmul, scale=0.5, activation="tanh"), (3, 4), (4, 5)),
    "conv2d": (partial(_trained, actop.conv2d, activation="silu"), (1, 2, 5, 5), (3, 2, 3, 3)),
    "attention": (partial(_trained, actop.attention, causal=True), *[(1, 2, 5, 8)] * 3),
    "a quantized weight": (lambda x: actop.linear(x, WEIGHT), (3, 32)),
    "max_pool2d": (lambda x: _trained(actop.max_pool2d, x, kernel_size=2), (1, 2, 4, 4)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_needs_no_float64(name):
    function, *shapes = CALLS[name]
    assert_same_on_mps(function, *map(torch.rand, shapes))


@pytest.mark.parametrize("name", ["linear", "matmul", "conv2d"])
def test_gradients_by_hand_on_rocm(rocm, name):
    function, *shapes = CALLS[name]
    expected = tree_map_only(torch.Tensor, torch.Tensor.size, function(*map(torch.rand, shapes)))
    with FakeTensorMode(), _OnlyTorchs():
        found = function(*(fake(*shape) for shape in shapes))
    assert tree_map_only(torch.Tensor, torch.Tensor.size, found) == expected


def test_attention_keeps_nothing_on_rocm(rocm):
    with FakeTensorMode(), _OnlyTorchs():
        q = fake(1, 2, 5, 8)
        assert actop.attention.vjp(q, q, q)[0].shape == q.shape


@pytest.fixture
def mps_autocast(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    as_on_a_mac = runpy.run_path(private.__file__, run_name=private.__name__)
    monkeypatch.setattr(private, "is_autocasting", as_on_a_mac["is_autocasting"])
    torch.set_autocast_enabled("mps", True)
    yield
    torch.set_autocast_enabled("mps", False)


def test_autocast_on_mps(mps_autocast):
    stock = nn.Sequential(nn.Softplus())
    actop.nn.patch(patched := copy.deepcopy(stock))
    with FakeTensorMode(), torch.no_grad():
        x = torch.empty(1, 2, 4, 4, device="mps")
        narrow = torch.get_autocast_dtype("mps")
        assert patched(x.to(narrow)).dtype == stock(x.to(narrow)).dtype == torch.float32
        assert actop.softplus(x.to(narrow)).dtype == narrow
        assert actop.attention(x, x, x, score="tanh").dtype == narrow
        assert actop.matmul(x, x, activation=subjects.guarded).dtype == narrow
    assert actop.matmul(torch.ones(2, 2), torch.ones(2, 2)).dtype == torch.float32


def test_compiling_under_mps_autocast(mps_autocast):
    actop.nn.patch(model := nn.Sequential(nn.Softplus(), nn.PReLU()))
    x = torch.randn(3, 4)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
