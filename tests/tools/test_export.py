"""Tools that record a graph, or match operators by name."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close

import actop
from tests.support import script
from tests.tools import subjects
from tests.tools.subjects import SUBJECTS, Calls, assert_trains_alike, images

ANY_BATCH = ({0: Dim("batch")},)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_trains_alike(subject, strict, device):
    x, module = images(device=device), subject.to(device)
    program = export(module, (x,), dynamic_shapes=ANY_BATCH, strict=strict)
    assert "actop" not in str([node.target for node in program.graph.nodes])
    assert_trains_alike(program.module(), module, images(5, device))


def _with_second_derivatives(module, x):
    leaves = [x.clone().requires_grad_(), *module.parameters()]
    first = torch.autograd.grad(module(leaves[0]).sin().sum(), leaves, create_graph=True)
    total = sum(each.square().sum() for each in first)
    return first, torch.autograd.grad(total, leaves, materialize_grads=True)


@pytest.mark.parametrize("name", ["formulas", "axis"])
def test_an_exported_program_has_the_same_second_derivatives(name):
    module, x = SUBJECTS[name]().double(), images().double()
    exported = export(module, (x,)).module()
    assert_close(*(_with_second_derivatives(each, x) for each in (exported, module)))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.maximum(np.sqrt(abs(x)), 1),
        lambda x: np.exp(x * 300).clip(max=6),
        lambda x: x / np.where(x > 0, np.sqrt(x), 1).sum(axis=-1, keepdims=True),
        lambda x: np.where(x > 0, np.log(x), x.mean(axis=-1, keepdims=True) ** 2),
    ],
)
def test_no_nan_comes_from_a_side_that_is_not_taken(formula):
    module, x = Calls(actop.activation(formula)), torch.tensor([[-2, 0, 3, 0.001]])
    assert_trains_alike(export(module, (x,)).module(), module, x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_export_without_gradients_has_no_slopes(strict, mode):
    subjects.straight_through(x := images())  # torch 2.11 would record the modes that tracing sets
    with mode():
        program = export(Calls(subjects.straight_through), (x,), strict=strict)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.aten.round.default]
    assert torch.equal(program.module()(x), x.round())


def test_forward_mode_keeps_its_slopes_under_no_grad():
    x = torch.tensor([0.2, 3.0])
    with torch.no_grad(), BaseTorchFunctionMode():
        _, tangent = torch.func.jvp(subjects.straight_through, (x,), (x * 0 + 1,))
    assert tangent.tolist() == [1.5, 0.25]


def test_autocast_leaves_a_recorded_calls_dtype(device):
    x = images(device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16), BaseTorchFunctionMode():
        for operator in (actop.softmax, actop.softplus, actop.squared_relu, actop.layer_norm):
            assert operator(x).dtype is torch.bfloat16


class _Whole(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class _Chosen(_Whole):
    def forward(self, x):
        chosen = x[x[:, 0, 0, 0] > 0]
        torch._check(chosen.shape[0] > 1)  # torch's own convolution asks
        return self.inner(chosen)


def test_saved_programs_run_without_actop_on_data_dependent_sizes(tmp_path):
    for name, make in SUBJECTS.items():
        module, x = _Chosen(make()), images(12)
        torch.export.save(
            export(module, (images(20),), dynamic_shapes=ANY_BATCH), tmp_path / f"{name}.pt2"
        )
        torch.save((x, module(x).detach()), tmp_path / f"{name}.pt")
    script(f"""
        import sys, torch
        sys.modules["actop"] = None
        for name in {list(SUBJECTS)}:
            x, y = torch.load(f"{tmp_path.as_posix()}/{{name}}.pt")
            found = torch.export.load(f"{tmp_path.as_posix()}/{{name}}.pt2").module()(x)
            torch.testing.assert_close(found, y, rtol=1e-4, atol=1e-4)
    """)


def test_a_size_that_may_be_zero_or_one():
    module = Calls(lambda x: subjects.spread(subjects.guarded(actop.gelu(x[x[:, 0] > 0]), x[0])))
    program = export(module, (torch.randn(9, 3),)).module()
    for count in (0, 1, 4):
        x = torch.rand(9, 3) * torch.where(torch.arange(9) < count, 1, -1)[:, None]
        assert_close(program(x), module(x))


def test_jit_trace(subject):
    traced = torch.jit.trace(subject, images())  # which checks itself
    torch.jit.save(traced, file := io.BytesIO())
    assert "actop::" not in str(traced.inlined_graph)
    assert_trains_alike(torch.jit.load(io.BytesIO(file.getvalue())), subject, images(5))


def test_fx(subject):
    assert_trains_alike(torch.fx.symbolic_trace(subject), subject, images())


def test_fx_sees_torchs_operators_and_keeps_formulas_whole():
    unnamed = actop.activation(lambda x: np.sin(x))
    traced = torch.fx.symbolic_trace(Calls(lambda x: unnamed(actop.gelu(x))))
    assert list(traced.graph.nodes)[1].target is torch.nn.functional.gelu
    x = images()
    assert_close(traced(x), torch.nn.functional.gelu(x).sin())
    named = torch.fx.symbolic_trace(Calls(subjects.straight_through))
    assert_trains_alike(pickle.loads(pickle.dumps(named)), named, x)


def test_functionalize(subject):
    def total(x):
        return subject(x).square().sum()

    x = images()
    assert_close(torch.func.functionalize(subject)(x), subject(x), rtol=1e-4, atol=1e-4)
    gradients = (torch.func.grad(f)(x) for f in (torch.func.functionalize(total), total))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_nncf_quantizes_a_patched_model_as_the_stock_one(monkeypatch):
    nncf = pytest.importorskip("nncf")
    from nncf.torch.function_hook.nncf_graph.nncf_graph_builder import build_nncf_graph

    monkeypatch.setattr("torch.utils.cpp_extension.load", None)  # so it compiles no extension
    stock, batches = _Whole(subjects.stock()), [images() for _ in range(3)]
    actop.nn.patch(patched := copy.deepcopy(stock))
    patched(batches[0])  # so that the short path knows the calls
    both = [nncf.quantize(each, nncf.Dataset(batches), subset_size=3) for each in (stock, patched)]
    names = [
        [node.node_type for node in build_nncf_graph(m, batches[0]).topological_sort()]
        for m in both
    ]
    assert names[0] == names[1]
    assert "gelu" in names[1]
    assert torch.equal(*(model(batches[0]) for model in both))


def test_a_default_device_is_no_tool(kernels):
    with torch.device("cpu"):
        actop.activation(lambda x: x * 1.2345)(torch.ones(3))
    assert kernels
