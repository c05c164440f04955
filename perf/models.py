"""actop under torch.compile, and inside Hugging Face's models."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

import actop
from perf.fused import leaves, saved_bytes
from perf.harness import assert_close, peak_gpu_bytes, training_step

NEIGHBOURS = {
    "silu(3x - 1) * g + x": lambda ops, x, g: ops.silu(3 * x - 1) * g + x,
    "relu(x + g)": lambda ops, x, g: ops.relu(x + g),
    "gelu(x + g)": lambda ops, x, g: ops.gelu(x + g),
    "mish(x) * g": lambda ops, x, g: ops.mish(x) * g,
    "softmax(x + g)": lambda ops, x, g: ops.softmax(x + g, **{"dim" if ops is F else "axis": -1}),
}


def _compiled(run, function):
    return torch.compile(function, backend=run.size("inductor", "aot_eager"), dynamic=False)


def compiled(run):
    """Compiled with its neighbours, against torch's own operator compiled with them."""
    shape = run.size((1024, 2048) if run.device == "cpu" else (8192, 4096), (4, 8))
    inputs = leaves(run.device, shape, shape)
    for place, (name, function) in enumerate(list(NEIGHBOURS.items())[: run.size(None, 1)]):
        torch.compiler.reset()
        both = {
            k: _compiled(run, partial(function, ops)) for k, ops in [("actop", actop), ("torch", F)]
        }
        forward = {k: partial(f, *(x.detach() for x in inputs)) for k, f in both.items()}
        training = {k: training_step(f, inputs[1].detach(), *inputs) for k, f in both.items()}
        for what, calls in (("forward", forward), ("training", training)):
            assert_close(calls["actop"](), calls["torch"](), 1e-4)
            least = 0.95 if run.device == "cuda" and not place else None
            run.speedup(f"{name}, {what}", run.race(calls), "torch", least=least)


def _llama(run, device):
    import transformers

    width, layers = run.size((2048, 2) if device == "cuda" else (512, 2), (32, 1))
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 1000}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=8, use_cache=False, **sizes
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tokens = torch.randint(
        1000, run.size((8, 1024) if device == "cuda" else (4, 256), (1, 4)), device=device
    )
    with torch.device(device):
        return transformers.LlamaModel(config).to(dtype), tokens


def _step(model, tokens):
    y = model(tokens).last_hidden_state
    return y, torch.autograd.grad(y[..., 0].float().sum(), list(model.parameters()))[0]


def llama(run):
    """A training step of two Llama layers after `patch(gated=True)`, against the stock model."""
    stock, tokens = _llama(run, run.device)
    actop.nn.patch(patched := copy.deepcopy(stock), gated=True)
    models = {"actop": patched, "stock": stock}
    x = stock.embed_tokens(tokens)
    besides = sum(each.nbytes for each in (x, *stock.layers[0].mlp.parameters()))
    ours, theirs = (saved_bytes(m.layers[0].mlp, x) - besides for m in models.values())
    run.memory("the MLP's saved intermediates", ours, theirs, against="stock", most=0.75)
    for mode in ("eager", "compiled")[: 1 + (run.device == "cuda")]:
        wrap = partial(_compiled, run) if mode == "compiled" else lambda model: model
        steps = {name: partial(_step, wrap(model), tokens) for name, model in models.items()}
        assert_close(steps["actop"](), steps["stock"](), 0.05 if run.device == "cuda" else 1e-4)
        times = run.race(steps, rounds=11, duration=0.1)
        run.speedup(mode, times, "stock", least=1 if mode == "eager" else 0.95)
        if run.device == "cuda":
            peaks = map(peak_gpu_bytes, steps.values())
            run.memory(f"{mode}, peak memory", *peaks, against="stock", most=1)


def _families(run):
    import transformers

    layers, shared = run.size(4, 1), {"vocab_size": 1000, "use_cache": False}
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": layers}
    return {
        "GPT-2": transformers.GPT2Config(n_layer=layers, **shared),
        "BERT": transformers.BertConfig(**sizes, **shared),
        "Llama": transformers.LlamaConfig(intermediate_size=2048, **sizes, **shared),
    }


def patched(run):
    """A training step of four layers in bfloat16, on 32 × 512 tokens, against the stock model."""
    import transformers

    tokens, figures = torch.randint(1000, run.size((32, 512), (1, 8)), device="cuda"), []
    for name, config in _families(run).items():
        stock = transformers.AutoModel.from_config(config).to("cuda", torch.bfloat16).eval()
        stock.pooler = None  # BERT's, whose weights get no gradient
        actop.nn.patch(own := copy.deepcopy(stock), gated=True)
        for mode, wrap in {
            "eager": lambda model: model,
            "compiled": partial(_compiled, run),
        }.items():
            steps = {
                k: partial(_step, wrap(m), tokens) for k, m in [("actop", own), ("stock", stock)]
            }
            assert_close(steps["actop"]()[0], steps["stock"]()[0], 0.05)
            times = run.race(steps, rounds=9, duration=0.06)
            figures.append(run.speedup(f"{name}, {mode}", times, "stock", least=0.98))
    run.summarise("all", figures)
