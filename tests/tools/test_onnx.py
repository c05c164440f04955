"""What ONNX Runtime computes from an export."""

import copy
import io
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close

import actop
from actop.functor.element import unwrap, wrap
from actop.functor.expression import node, walk
from actop.functor.precision import DOUBLE, SINGLE, for_dtype
from actop.functor.records import RECORDS, Record
from actop.functor.sections import along_rows
from actop.interop.torch import onnx_forms
from actop.interop.torch.onnx import ROUGH
from actop.operator import functor_of
from tests.tools import subjects
from tests.tools.everything import Together, everything, misses, operands
from tests.tools.subjects import Calls, images

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def in_onnx(module, *inputs, dynamo=True, any_batch=True):
    """The model's operators, and a function that runs it."""
    names = [f"x{place}" for place in range(len(inputs))]
    if dynamo:
        batch = Dim("batch")
        shapes = tuple({0: batch} if x.ndim and any_batch else None for x in inputs)
        model = torch.onnx.export(
            module.eval(), inputs, input_names=names, dynamic_shapes=shapes, verbose=False
        ).model_proto
    else:
        axes, file = {name: [0] for name in names}, io.BytesIO()
        torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model)
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def run(*inputs):
        ys = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        return tuple(map(torch.from_numpy, ys)) if len(ys) > 1 else torch.from_numpy(ys[0])

    return [node.op_type for node in model.graph.node], run


@pytest.mark.parametrize(
    ("dtype", "dynamo"), [(torch.float32, True), (torch.float32, False), (torch.float64, False)]
)
def test_every_function_and_built_in(dtype, dynamo):
    x, y = operands(dtype)
    run = in_onnx(Together(everything().values()), x, y, dynamo=dynamo, any_batch=False)[1]
    assert not misses(run(x, y), x, y, rough=ROUGH if dtype is torch.float32 else ())


@pytest.mark.parametrize("precision", [SINGLE, DOUBLE], ids=lambda p: p.name)
def test_every_slope_has_a_form(precision):
    """Slopes hold the operations of the register that no formula can name."""
    operators = [each for each in everything().values() if isinstance(each, actop.Operator)]
    programs = [functor_of(each).variant({}).forward() for each in operators]
    programs = [replace(p, outputs=along_rows(p.outputs, has_axes=True)) for p in programs]
    slopes = [y for program in programs for y in program.pull_back([0, 1]).outputs]
    graph = onnx_forms.in_onnx(for_dtype(slopes, precision.name), precision, lambda _: False)
    assert {value.op for value in walk(graph)} <= {*onnx_forms._KEPT, *onnx_forms._KEPT_IN_SINGLE}


def test_tails_against_scipy():
    cases = [
        (lambda x: np.logaddexp(x, 0), 100, 100),
        (actop.log_sigmoid, -30, scipy.special.log_expit(-30)),
        (lambda x: np.log(actop.sigmoid(x)), -30, -30),
        (lambda x: actop.elu(x) / x, -1e-8, 1),
        (lambda x: scipy.special.log_ndtr(x), -8, scipy.special.log_ndtr(-8)),
        (lambda x: scipy.special.exprel(x), 1e-8, 1),
        (lambda x: np.arctan2(x, -1), 0, math.pi),
        (lambda x: np.copysign(2, x), -0.0, -2),
        (lambda x: np.floor(np.log2(x)), 8, 3),
    ]
    functions, xs, expected = zip(*cases, strict=True)
    operators = [f if isinstance(f, actop.Operator) else actop.activation(f) for f in functions]
    module = Calls(lambda x: torch.stack([f(x[:, i]) for i, f in enumerate(operators)]))
    x = torch.tensor([xs] * 2)
    found = in_onnx(module, x)[1](x)[:, 0]
    assert_close(found, torch.tensor(expected, dtype=x.dtype), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, (2, 4)), (torch.float64, ())])
def test_constants_are_neither_dropped_nor_rounded(dtype, shape):
    @actop.activation
    def constants(x, small, *, factor=1.000004):
        one = x + 1
        sums = (
            x / (abs(x) + 1e-10),
            x - 1e-9,
            x + small,
            x + small * small,
            np.where(x == 0, 0.1, x),
        )
        return *sums, one * factor, one / 0.999996, 1.000004 / one, one * (1 + small * 4e3)

    module = Calls(lambda x, small: (*constants(x, small), constants(x, 1e-9)[2]), ()).to(dtype)
    nn.init.constant_(module.weights[0], 1e-9)
    x = torch.zeros(shape, dtype=dtype)
    assert_close(in_onnx(module, x)[1](x), module(x), rtol=torch.finfo(dtype).eps, atol=0)


def test_a_tiny_eps_and_a_range_of_zero():
    quantizer, x = actop.nn.SymmetricQuantizer(), torch.zeros(2, 4)
    nn.init.zeros_(quantizer.scale)
    module = Calls(lambda x: (actop.rms_norm(x, eps=1e-8), quantizer(x + 1)))
    module.quantizer = quantizer
    assert_close(in_onnx(module, x)[1](x), (x, x + 1e-16), rtol=1e-6, atol=0)


def test_chains_of_bounds():
    chains = actop.activation(lambda x: (x.clip(0, 1).clip(2, 3), x.clip(0, 1), x.clip(-1, 2)))
    x = torch.linspace(-4, 4, 9)
    assert_close(in_onnx(Calls(chains), x)[1](x), (x * 0 + 2, x.clamp(0, 1), x.clamp(-1, 2)))


@pytest.mark.parametrize("dynamo", [True, False])
def test_what_onnx_cannot_express_is_refused(monkeypatch, dynamo):
    record = Record("shifted", lowering=lambda p, x: node("bitwise", x, payload=("lshr", 1)))
    monkeypatch.setitem(RECORDS, "shifted", record)
    operator = actop.activation(lambda x: wrap(node("shifted", unwrap(x))))
    with pytest.raises(Exception, match="cannot be exported to ONNX"):
        in_onnx(Calls(operator), torch.ones(3), dynamo=dynamo)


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


def test_the_usual_activations_stay_onnxs_own():
    bias_gelu = actop.activation(lambda x: actop.gelu(x + 0.5))
    module = Calls(lambda x: bias_gelu(actop.sigmoid(x)))
    operators = in_onnx(module, images())[0]
    assert {"Sigmoid", "Gelu"} <= set(operators)
    assert "Exp" not in operators


def test_a_huge_row_is_normalised():
    x = torch.tensor([[3e19, -3e19], [1e3, -1e3]])
    assert_close(in_onnx(Calls(actop.layer_norm), x)[1](x), x.sign())


def test_few_bits_leave_the_next_layers_bias_alone():
    linear, x = nn.Linear(6, 6), torch.randn(200, 6)
    register_parametrization(linear, "weight", actop.nn.SymmetricQuantizer(3, (6, 1)))
    model = nn.Sequential(actop.nn.AsymmetricQuantizer(3), linear, actop.nn.AsymmetricQuantizer(3))
    actop.nn.calibrate(model, [x])
    assert_close(in_onnx(model, x)[1](x), model(x))


def test_a_patched_log_sigmoid_keeps_its_tail():
    actop.nn.patch(model := nn.Sequential(nn.LogSigmoid()))
    x = torch.tensor([-200.0, -30, 0, 30])
    assert_close(in_onnx(model, x, dynamo=False)[1](x), nn.LogSigmoid()(x), rtol=1e-6, atol=0)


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
