"""Tensors that actop's kernels cannot read as they are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import actop
from tests.support import ROOT, python
from tests.tools import subjects
from tests.tools.subjects import guarded, images, pair, straight_through


def test_distributed_tensors(tmp_path):
    python(ROOT / "tests/tools/on_two_processes.py", tmp_path / "store")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout, device):
    rows = [torch.randn(n, 6, device=device, requires_grad=True) for n in (3, 1, 4)]
    w = torch.randn(6, 6, device=device, requires_grad=True)
    for function in [
        lambda x: actop.mish(x @ w if not x.is_nested else F.linear(x, w.T)),
        lambda x: guarded(straight_through(x), w[0]),
        lambda x: pair(x, w[0])[0],
        lambda x: actop.swiglu(x, actop.layer_norm(x, w[0])),
        lambda x: actop.linear(x, w, w[0], activation=straight_through),
    ]:
        y = function(torch.nested.as_nested_tensor(rows, layout=layout))
        assert (y.is_nested, y.layout) == (True, layout)
        both = y.unbind(), [function(row) for row in rows]
        assert_close(*both)
        totals = (sum(each.square().sum() for each in ys) for ys in both)
        assert_close(
            *(torch.autograd.grad(total, [*rows, w]) for total in totals), rtol=1e-4, atol=1e-4
        )


def test_a_jagged_result_still_adds_to_its_input():
    x = torch.nested.nested_tensor([torch.randn(n, 2, 3) for n in (3, 4)], layout=torch.jagged)
    for own in (x, x.transpose(1, 2)):
        assert_close((actop.silu(own) + own).values(), (F.silu(own) + own).values())
        assert_close((guarded(own) + own).values(), guarded(own.values()) + own.values())


def test_a_jagged_result_pads_as_its_input_does(device):
    rows = [torch.randn(n, 3, device=device) for n in (3, 1, 4)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
    for function in (actop.gelu, guarded, actop.softmax, lambda x: pair(x, 0.5)[0]):
        expected = nn.utils.rnn.pad_sequence(list(map(function, rows)), batch_first=True)
        assert_close(function(x).to_padded_tensor(0.0), expected)


@pytest.mark.parametrize("kind", [nn.GELU, nn.ReLU])
def test_a_padded_transformer_encoder_in_inference(kind, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=kind(), batch_first=True)
    stock = nn.TransformerEncoder(layer, 2).to(device).eval()
    actop.nn.patch(patched := copy.deepcopy(stock))
    x = torch.randn(3, 5, 8, device=device)
    padding = (torch.arange(5) >= torch.tensor([[5], [2], [3]])).to(device)
    for _ in range(2):  # a hook turns off the layer's own fused path, and the activation runs
        with torch.no_grad():
            assert_close(*(m(x, src_key_padding_mask=padding) for m in (patched, stock)))
        for model in (patched, stock):
            model.layers[1].register_forward_hook(lambda *_: None)


def test_a_device_without_kernels(subject):
    shape = subject(images()).shape
    with FakeTensorMode(), torch.no_grad():
        weights = {k: torch.empty(v.shape, device="mps") for k, v in subject.named_parameters()}
        y = torch.func.functional_call(
            subject, weights, torch.empty(3, *subjects.SHAPE, device="mps")
        )
    assert (y.device.type, y.shape) == ("mps", shape)


def test_a_wrapper_subclass(subject):
    a, b = images(), images()
    y = subject(TwoTensor(a, b))
    assert_close((y.a, y.b), (subject(a), subject(b)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (nn.ReLU, torch.Tensor.to_sparse),
        (nn.Tanh, torch.Tensor.cfloat),
        pytest.param(
            nn.Sigmoid,
            torch.Tensor.to_mkldnn,
            marks=pytest.mark.skipif(
                not torch.backends.mkldnn.is_available(), reason="needs oneDNN"
            ),
        ),
        (nn.ReLU, lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)),
    ],
)
def test_what_only_the_stock_module_takes(kind, make):
    actop.nn.patch(model := nn.Sequential(kind()))
    x = make(torch.randn(3, 3))
    dense = (y.dequantize() if y.is_quantized else y.to_dense() for y in (model(x), kind()(x)))
    assert torch.equal(*dense)


@pytest.mark.parametrize("out", [torch.zeros(3, dtype=torch.int64), [0.0] * 3])
def test_out_is_checked_when_torch_computes(out):
    with pytest.raises(TypeError, match=r"out must (be a tensor|have a float dtype)"):
        actop.tanh(TwoTensor(torch.ones(3), torch.ones(3)), out=out)
