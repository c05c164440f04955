import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from actop.nn import AsymmetricQuantizer, QuantizedLinear, SymmetricQuantizer, quantize_linears
from tests.needs import INDUCTOR


def as_float(module):
    weight = torch.tensor(module.weight.dequantize(), device=module.rows.device)
    return lambda x: nn.functional.linear(x, weight, module.bias)


def trained(function, x, *parameters):
    y = function(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y.square().sum(), (x, *parameters))


def test_from_float(device):
    linear, x = nn.Linear(70, 9, device=device), torch.randn(2, 5, 70, device=device)
    module = QuantizedLinear.from_float(linear, 8)
    assert_close(module(x), linear(x), rtol=0, atol=0.01)
    assert_close(trained(module, x, module.bias), trained(as_float(module), x, module.bias))
    assert_close(nn.functional.linear(x, module.weight, bias=module.bias), module(x))
    values = module.weight.dequantize()
    assert module.half()(x.half()).dtype is torch.float16
    assert (module.cpu().weight.dequantize() == values).all()
    assert linear.bias.dtype is torch.float32


@pytest.mark.parametrize(
    "quantizer",
    [
        SymmetricQuantizer(4, (9, 1)),
        SymmetricQuantizer(3, narrow_range=True),
        SymmetricQuantizer(8, signed=False),
        AsymmetricQuantizer(4, (9, 1)),
        AsymmetricQuantizer(6),
    ],
    ids=str,
)
def test_from_quantizer_keeps_its_levels(quantizer):
    linear = nn.Linear(40, 9)
    expected = quantizer.calibrate(linear.weight, 90)(linear.weight).detach()
    module = QuantizedLinear.from_quantizer(linear, quantizer)
    found = torch.tensor(module.weight.dequantize())
    assert module.bits == (4 if quantizer.bits <= 4 else 8)
    assert_close(found, expected, rtol=0, atol=4e-8)
    assert torch.equal(found == 0, expected == 0)


@pytest.mark.parametrize(
    ("quantizer", "message"),
    [(SymmetricQuantizer(9), "512 levels"), (SymmetricQuantizer(4, (4,)), "one for each output")],
)
def test_from_quantizer_refuses(quantizer, message):
    with pytest.raises(ValueError, match=message):
        QuantizedLinear.from_quantizer(nn.Linear(4, 4), quantizer)


def test_state_dicts():
    x, linear = torch.randn(3, 200), nn.Linear(200, 5)
    for factor in (1, 1e-9):  # which needs float32 scales
        linear.weight.data *= factor
        module, empty, file = (
            QuantizedLinear.from_float(linear),
            QuantizedLinear(200, 5),
            io.BytesIO(),
        )
        torch.save(module.state_dict(), file)
        empty.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(empty(x), module(x))
        assert torch.equal(copy.deepcopy(module)(x), module(x))
    with pytest.raises(RuntimeError, match="stored bits, inputs and group size"):
        QuantizedLinear(199, 5).load_state_dict(module.state_dict())


def test_quantize_linears_keeps_what_is_shared():
    class Own(nn.Linear):
        pass

    model, calls = (
        nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "b", "head", "cut")}),
        [],
    )
    model.update({"again": model.a, "table": nn.Embedding(32, 32), "own": Own(32, 32)})
    model.b.weight, model.head.weight = model.a.weight, model.table.weight
    prune.identity(model.cut, "weight")
    model.a.register_forward_hook(lambda *_: calls.append(None))
    table, bias, x = model.table.weight.clone(), model.b.bias, torch.randn(32)
    expected = {name: model[name](x) for name in ("a", "b", "head")}
    assert quantize_linears(model.eval(), 8) == ["a", "b", "head", "again"]
    assert (model.a is model.again, model.a.rows is model.b.rows, model.b.bias is bias) == (1, 1, 1)
    assert torch.equal(model.table.weight, table)
    assert_close({name: model[name](x) for name in expected}, expected, rtol=0, atol=0.1)
    assert (len(calls), model.a.training) == (2, False)


def test_after_an_error_nothing_has_changed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data[2, 0] = torch.nan
    with pytest.raises(ValueError, match="1: row 2 of the weight holds NaN"):
        quantize_linears(model)
    assert type(model[0]) is nn.Linear


@torch.no_grad()
def test_torchs_own_transformer_leaves_its_fused_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x, src_key_padding_mask=padding)
    assert len(quantize_linears(model, 8)) == 4
    assert_close(model(x, src_key_padding_mask=padding), expected, rtol=0, atol=0.02)


def network(device="cpu"):
    model = nn.Sequential(nn.Linear(40, 33), nn.Tanh(), nn.Linear(33, 5, bias=False)).to(device)
    model[2].weight.data *= 1e-9
    quantize_linears(model, 4, 16)
    return model


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_compile(device, backend):
    torch.compiler.reset()
    model = network(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    for rows in (3, 20):
        x = torch.randn(rows, 40, device=device)
        assert_close(
            trained(compiled, x, model[0].bias),
            trained(model, x, model[0].bias),
            rtol=1e-3,
            atol=1e-15,
        )
    with torch.profiler.profile() as profile:
        compiled(x.requires_grad_())
    assert "actop::quantized_product" in {event.name for event in profile.events()}


def test_exports():
    from tests.tools.test_onnx import in_onnx

    model, x, other = network(), torch.randn(3, 40), torch.randn(7, 40)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "actop" not in program.graph_module.code
    assert program.state_dict["0.rows"].dtype is torch.uint8
    ways = program.module(), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
    for way in (*ways, in_onnx(model, x)[1]):
        assert_close(way(other), model(other), rtol=1e-4, atol=1e-14)
