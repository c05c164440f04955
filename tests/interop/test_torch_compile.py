import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import actop
from tests.support import script


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def values_and_gradients(function, *inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.square().sum(), inputs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_fullgraph(backend, device):
    unused = actop.activation(lambda x, bias, *, gain=1.0: gain * np.tanh(x + bias))

    def ours(x, bias):
        return actop.relu(actop.gelu(unused(x.T, bias, gain=2.0), approximate="tanh"))

    def theirs(x, bias):
        return F.gelu(2 * torch.tanh(x.T + bias), approximate="tanh").relu()

    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for columns in (5, 7, 9):  # the second compiles again, with a symbolic shape
        inputs = [torch.randn(s, device=device, requires_grad=True) for s in ((4, columns), (4,))]
        assert_close(values_and_gradients(compiled, *inputs), values_and_gradients(theirs, *inputs))


def test_out_numbers_and_changing_parameters():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x, out, alpha):
        actop.elu(x, alpha=alpha, out=out, accumulate=True)
        return actop.prelu(x, 0.5), actop.tanh.backward(x, x)

    x = torch.randn(8)
    for alpha in (0.5, 2.0, 3.0):
        out = torch.ones(8)
        assert_close(function(x, out, alpha), (F.leaky_relu(x, 0.5), x / x.cosh() ** 2))
        assert_close(out, 1 + F.elu(x, alpha))


def test_two_operators_do_not_share_a_graph():
    apply = torch.compile(lambda operator, x: operator(x), fullgraph=True, backend="aot_eager")
    for slope in (2, 3):
        operator, x = actop.activation(lambda x: x + 1), torch.ones(3, requires_grad=True)
        operator.derivative(lambda x, slope=slope: slope)
        apply(operator, x).sum().backward()
        assert x.grad.tolist() == [slope] * 3


def test_modules(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4),
        torch.nn.SiLU(inplace=True),
        torch.nn.PReLU(4),
        actop.nn.Activation("snake", alpha=torch.nn.Parameter(torch.ones(4))),
        actop.nn.SymmetricQuantizer(),
    ).to(device)
    actop.nn.patch(model)
    x = torch.randn(3, 4, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(values_and_gradients(compiled, x), values_and_gradients(model, x))


def test_export_and_jit_trace_record_the_operator():
    module, x = actop.nn.Activation("mish"), torch.randn(5)
    module(x)
    for traced in (torch.export.export(module, (x,)).module(), torch.jit.trace(module, x)):
        other = torch.randn(5, requires_grad=True)
        assert_close(values_and_gradients(traced, other), values_and_gradients(F.mish, other))


def test_as_the_first_use_of_actop():
    script("""
        import torch, actop
        x = torch.randn(5)
        y = torch.compile(lambda x: actop.tanh(x) + 1, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(y, x.tanh() + 1)
    """)


@pytest.mark.gpu
def test_cuda_graph_mode():
    compiled = torch.compile(lambda x: actop.silu(x * 2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(1000, device="cuda")
        assert_close(compiled(x), F.silu(x * 2))


def test_an_operator_compiled_on_its_own():
    x = torch.randn(5, requires_grad=True)
    compiled = torch.compile(actop.gelu, fullgraph=True, backend="aot_eager")
    assert_close(values_and_gradients(compiled, x), values_and_gradients(F.gelu, x))
