import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import actop.nn
from perf.fused import saved_bytes

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def model_of(family, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def _fused(stock):
    patched = copy.deepcopy(stock)
    assert "0" in actop.nn.patch(patched, gated=True)
    return patched


def _step(model, tokens):
    loss = model(tokens, labels=tokens).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3"]
)
def test_it_fuses_with_the_same_state_and_results(family, device):
    stock, tokens = model_of(family).to(device), torch.randint(20, (2, 7), device=device)
    assert "model.layers.0.mlp" not in actop.nn.patch(copy.deepcopy(stock))
    patched = copy.deepcopy(stock)
    assert "model.layers.0.mlp" in actop.nn.patch(patched, gated=True)
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert_close(_step(patched, tokens), _step(stock, tokens))
    assert_close(_step(pickle.loads(pickle.dumps(patched)), tokens), _step(stock, tokens))
    x = torch.randn(64, 16, device=device, requires_grad=True)
    theirs, ours = (saved_bytes(model.model.layers[0].mlp, x) for model in (stock, patched))
    assert theirs - ours == 64 * 48 * 4  # one of the four intermediates
    assert actop.nn.patch(patched, gated=True) == []


def test_after_a_plain_patch_and_under_tools():
    stock, x = nn.Sequential(model_of("phi3").model.layers[0].mlp), torch.randn(3, 16)
    actop.nn.patch(patched := copy.deepcopy(stock))
    assert actop.nn.patch(patched, gated=True) == ["0"]
    assert_close(torch.compile(patched, fullgraph=True, backend="aot_eager")(x), stock(x))
    assert_close(torch.fx.symbolic_trace(patched)(x), stock(x))
    graphs = (torch.export.export(model, (x,)).graph for model in (stock, patched))
    theirs, ours = ([n.target for n in graph.nodes if n.op == "call_function"] for graph in graphs)
    assert ours == theirs


def test_a_later_hook_on_the_activation_still_runs():
    model, x = nn.Sequential(model_of("llama").model.layers[0].mlp), torch.randn(3, 16)
    actop.nn.patch(model, gated=True)
    model[0].act_fn.register_forward_hook(lambda module, args, y: y * 0)
    assert not model(x).any()


def test_a_hook_on_every_module_and_a_later_forward_still_run():
    model, x = _fused(nn.Sequential(model_of("llama").model.layers[0].mlp)), torch.randn(3, 16)
    act = model[0].act_fn
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 0 if m is act else y):
        assert not model(x).any()
    assert model(x).any()
    act.forward = torch.zeros_like
    assert not model(x).any()


def _with_forward(forward):
    mlp = model_of("llama").model.layers[0].mlp
    mlp.__class__ = type(
        "Other", (type(mlp),), {"forward": forward, "__module__": "transformers.x"}
    )
    return mlp


@pytest.mark.parametrize(("family", "name"), [("llama", "x"), ("phi3", "hidden_states")])
def test_it_takes_its_input_by_the_same_name(family, name):
    stock, x = model_of(family).model.layers[0].mlp, torch.randn(3, 16)
    patched = _fused(nn.Sequential(stock))
    assert_close(patched[0](**{name: x}), stock(x))
    assert_close(torch.fx.symbolic_trace(patched[0])(x), stock(x))
    with pytest.raises(TypeError, match=f"one tensor, {name}"):
        patched[0](x, other=x)


def _limited(self, x):
    gate = self.act_fn(self.gate_proj(x))
    gate = gate if self.limit is None else gate.clamp(max=self.limit)
    return self.down_proj(gate * self.up_proj(x))


def test_a_limit_that_is_set_afterwards():
    stock, x = nn.Sequential(_with_forward(_limited)), torch.randn(3, 16) * 100
    stock[0].limit = None
    patched = _fused(stock)
    patched[0].limit, patched[0].unrelated = None, 1
    assert type(patched[0]) is not type(stock[0])
    unlimited = patched(x)
    stock[0].limit = patched[0].limit = 0.01
    assert_close(patched(x), stock(x))
    assert not torch.allclose(patched(x), unlimited)


def test_a_widening_activation_widens_when_fused(device):
    stock = nn.Sequential(model_of("llama", hidden_act="gelu_new").model.layers[0].mlp).to(device)
    stock[0].down_proj, x = nn.Identity(), torch.randn(3, 16, device=device)
    patched = _fused(stock)
    with torch.autocast(device, torch.bfloat16):
        assert_close(patched(x), stock(x), rtol=0.03, atol=1e-4)


def _noting(self, x):
    self.last = x
    return self.down_proj(self.up_proj(x) * self.act_fn(self.gate_proj(x)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of("llama", hidden_act="mish").model.layers[0].mlp,
        lambda: _with_forward(_noting),
        lambda: _with_forward(
            lambda s, x: s.config.mlp_bias or s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x))
        ),
        lambda: _with_forward(
            lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * (s.up_proj(x) + 1))
        ),
        lambda: _with_forward(lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) + s.up_proj(x))),
        lambda: _with_forward(lambda s, x: x if x.sum() > 0 else -x),
        lambda: _with_forward(
            lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x)) if s.training else x
        ),
    ],
)
def test_what_it_cannot_match_is_left_alone(make):
    model = nn.Sequential(mlp := make())
    assert actop.nn.patch(model, gated=True) == ["0.act_fn"]
    assert model[0] is mlp
    assert not hasattr(mlp, "last")
