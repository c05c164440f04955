"""Formulas that index, gather or reduce over several axes, under torch's tools."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import actop
from tests.tools.test_onnx import in_onnx


def decay(x, p):
    height, rate, floor = p
    return (height * torch.exp(-rate * x[:, 1:]) + floor - x[:, :-1]) ** 2


def weighted(x, w):
    return w * torch.logsumexp(x, -1)


def standardized(x):
    return (x - x.mean()) / x.std()


def picked(x, labels):
    return x.tanh().gather(1, labels[:, None]).squeeze(1)


def loss(x, labels, *, function=F.cross_entropy):
    return function(x, labels, label_smoothing=0.1)


class Model(nn.Module):
    def __init__(self, is_stock=False):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([2.0, 0.5, 1]))
        formulas = decay, weighted, standardized, picked
        self.functions = formulas if is_stock else tuple(map(actop.activation, formulas))
        self.loss = F.cross_entropy if is_stock else actop.cross_entropy

    def forward(self, x, labels):
        decay, weighted, standardized, picked = self.functions
        z = standardized(decay(x, self.p))
        return weighted(z, picked(z, labels)) + loss(z, labels, function=self.loss)


def batch(rows, device="cpu"):
    return torch.randn(rows, 6, device=device), torch.randint(5, (rows,), device=device)


def assert_trains_as_stock(function, p, rows, device="cpu"):
    inputs, stock = batch(rows, device), Model(is_stock=True).to(device)
    y, expected = function(*inputs), stock(*inputs)
    assert_close(y, expected)
    gradients = torch.autograd.grad(y.sum(), p), torch.autograd.grad(expected.sum(), stock.p)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_compiled_once_for_all_batches(device):
    model, backend = Model().to(device), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_trains_as_stock(compiled, model.p, 7, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_stock(compiled, model.p, 11, device)


def test_compiled_again_for_another_length():
    polynomial = actop.activation(lambda x, p: sum(q * x**k for k, q in enumerate(p)))
    compiled = torch.compile(polynomial, backend="aot_eager", fullgraph=True, dynamic=True)
    assert [compiled(torch.tensor(2.0), torch.ones(n)).item() for n in (2, 3, 4)] == [3, 7, 15]


def test_compiled_code_checks_the_labels():
    compiled = torch.compile(actop.cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match="index 9"):
        compiled(torch.ones(2, 3), torch.tensor([0, 9]))


def test_compiled_code_stores_no_pairs(device):
    pairs, sizes = actop.activation(lambda x, y: torch.exp(-((x - y) ** 2)).sum(-1)), []

    def noting(graph, _):
        values = (node.meta.get("val") for node in graph.graph.nodes)
        sizes.extend(value.numel() for value in values if isinstance(value, torch.Tensor))
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=noting)
    x, y = (torch.randn(s, device=device, requires_grad=True) for s in ((300, 1), (200,)))
    found = torch.compile(pairs, backend=backend, fullgraph=True)(x, y).sum()
    expected = torch.exp(-((x - y) ** 2)).sum()
    assert_close(*(torch.autograd.grad(each, (x, y)) for each in (found, expected)))
    assert max(sizes) == 300


def test_exported():
    rows = {0: Dim("rows")}
    program = torch.export.export(Model(), batch(7), dynamic_shapes=(rows, rows))
    assert "aten.cross_entropy_loss" in str(program.graph)
    assert "actop" not in str(program.graph)
    module = program.module()
    assert_trains_as_stock(module, module.p, 11)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_traced_on_one_row():
    class Rows(nn.Module):
        def forward(self, x, labels):
            return actop.activation(weighted)(x, actop.activation(picked)(x, labels))

    x, labels = batch(6)
    assert_close(torch.jit.trace(Rows(), batch(1))(x, labels), weighted(x, picked(x, labels)))


def test_a_backward_is_recorded_with_its_own_slopes():
    operator = actop.activation(lambda x, w: torch.hypot(x.amax(-1, True), w).sum(-1) * x.sum(-1))

    def gradient(x, w):
        return operator.backward(1.0, x, w, wrt="x")

    inputs = [torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    found, expected = make_fx(gradient)(*inputs)(*inputs), gradient(*inputs)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))


def test_under_fx():
    graph = torch.fx.symbolic_trace(lambda x, labels: actop.cross_entropy(x, labels, axis=1))
    x, labels = batch(4)
    assert_close(graph(x, labels), F.cross_entropy(x, labels))
    with pytest.raises(TypeError, match="knows no lengths"):
        torch.fx.symbolic_trace(Model())


def test_in_onnx():
    _, run = in_onnx(Model(), *batch(7))
    inputs = batch(11)
    assert_close(run(*inputs), Model(is_stock=True)(*inputs).detach())


def test_under_autocast():
    x, labels = batch(4)
    with torch.autocast("cpu"):
        assert actop.cross_entropy(x.bfloat16(), labels).dtype == torch.bfloat16
