"""Tools that record a graph, or match operators by name."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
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
            x, y = torch.load(f"{tmp_path}/{{name}}.pt")
            found = torch.export.load(f"{tmp_path}/{{name}}.pt2").module()(x)
            torch.testing.assert_close(found, y, rtol=1e-4, atol=1e-4)
    """)


def test_a_size_that_may_be_zero_or_one():
    module = Calls(lambda x: subjects.spread(subjects.guarded(actop.gelu(x[x[:, 0] > 0]), x[0])))
    program = export(module, (torch.randn(9, 3),)).module()
    for count in (0, 1, 4):
        x = torch.rand(9, 3) * torch.where(torch.arange(9) < count, 1, -1)[:, None]
        assert_close(program(x), module(x))


def in_onnx(module, x, **options):
    """The model's operators, and a function that runs it."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if options.get("dynamo", True):
        model = torch.onnx.export(
            module.eval(), (x,), dynamic_shapes=ANY_BATCH, verbose=False
        ).model_proto
    else:
        torch.onnx.export(
            module,
            (x,),
            file := io.BytesIO(),
            input_names=["x"],
            dynamic_axes={"x": [0]},
            **options,
        )
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    name = session.get_inputs()[0].name
    return [node.op_type for node in model.graph.node], lambda x: torch.from_numpy(
        session.run(None, {name: x.numpy()})[0]
    )


def test_onnx_runtime_gives_the_same(subject):
    run, x = in_onnx(subject, images())[1], images(5)
    assert_close(run(x), subject(x), rtol=1e-4, atol=1e-4)


def test_onnx_has_no_slopes_and_the_stock_models_operators():
    stock = subjects.stock()
    actop.nn.patch(patched := copy.deepcopy(stock))
    for dynamo in (True, False):
        assert (
            in_onnx(patched, images(), dynamo=dynamo)[0]
            == in_onnx(stock, images(), dynamo=dynamo)[0]
        )
    assert in_onnx(Calls(subjects.straight_through), images())[0] == ["Round"]


@pytest.mark.parametrize(
    ("kind", "bits", "shape", "options", "pairs"),
    [
        ("Symmetric", 8, (1,), {}, 1),
        ("Symmetric", 8, (4, 1, 1), {"narrow_range": True}, 1),
        ("Symmetric", 3, (6,), {"signed": False}, 1),
        ("Asymmetric", 8, (1, 4, 1, 1), {}, 1),
        ("Asymmetric", 4, (1,), {}, 1),
        ("Asymmetric", 9, (1,), {}, 0),
        ("Symmetric", 4, (4, 6, 1), {}, 0),
    ],
)
def test_quantizers_become_quantize_and_dequantize(kind, bits, shape, options, pairs):
    module = getattr(actop.nn, f"{kind}Quantizer")(bits, shape, **options).calibrate(images() + 0.3)
    x = images(50) * 2
    operators, run = in_onnx(module, images())
    assert operators.count("QuantizeLinear") == operators.count("DequantizeLinear") == pairs
    assert not pairs or set(operators) <= {"QuantizeLinear", "Clip", "DequantizeLinear"}
    for own in (run, in_onnx(module, images(), dynamo=False)[1]):
        levels = (own(x) - module(x)).abs() / module.grid().step  # a near tie may go either way
        assert levels.max() < 1.01
        assert (levels > 0.01).float().mean() < 1e-3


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
