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
from tests.support import python
from tests.tools import subjects
from tests.tools.subjects import guarded, images, pair, straight_through

ON_TWO_PROCESSES = """
import sys, torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
import actop
from tests.tools.subjects import guarded, rounded_weights, straight_through

def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x, w = torch.randn(5, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    kept = [lambda x, w: actop.gelu(x) * w, lambda x, w: straight_through(x * w), guarded, actop.snake]
    others = [rounded_weights, actop.layer_norm]
    others += [lambda x, w: actop.linear(x, w[None], w[:1], activation=guarded)]
    for placement in (Shard(0), Shard(1), Replicate()):
        for function in kept + others:
            leaves = [distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in [(x, placement), (w, Replicate())]]
            y, whole = function(*leaves), function(x, w)
            assert function in others or y.placements == (placement,), y.placements
            found = y, *torch.autograd.grad(y.full_tensor().square().sum(), leaves)
            expected = whole, *torch.autograd.grad(whole.square().sum(), (x, w))
            assert_close([t.full_tensor() for t in found], expected, rtol=1e-4, atol=1e-4)
    halves = DTensor.from_local(x.detach() / 2, mesh, [Partial()])
    assert_close(guarded(halves).full_tensor(), guarded(x))

    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.SiLU(True), torch.nn.Linear(8, 6))
    expected = model(x)
    actop.nn.patch(model)
    parallelize_module(model, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    assert_close(model(x), expected)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""


def test_distributed_tensors(tmp_path):
    (tmp_path / "work.py").write_text(ON_TWO_PROCESSES)
    python(tmp_path / "work.py", tmp_path / "store")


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


@pytest.mark.parametrize("kind", [nn.GELU, nn.ReLU])
def test_a_padded_transformer_encoder_in_inference(kind, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=kind(), batch_first=True)
    stock = nn.TransformerEncoder(layer, 2).to(device).eval()
    assert actop.nn.patch(patched := copy.deepcopy(stock))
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
        (nn.Sigmoid, torch.Tensor.to_mkldnn),
        (nn.ReLU, lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)),
    ],
)
def test_what_only_the_stock_module_takes(kind, make):
    actop.nn.patch(model := nn.Sequential(kind()))
    x = make(torch.randn(3, 3))
    dense = (y.dequantize() if y.is_quantized else y.to_dense() for y in (model(x), kind()(x)))
    assert torch.equal(*dense)
