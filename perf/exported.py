"""Inference from exported graphs, against the same model written in torch."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import actop
from perf.harness import assert_close


def _xielu(library, x, gain, loss):
    return library.where(
        x > 0, gain * x * x + 0.5 * x, (library.expm1(x.clip(max=-1e-6)) - x) * loss + 0.5 * x
    )


class _Applies(nn.Module):
    def __init__(self, function, weights=0):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.full((1,), 0.8) for _ in range(weights))

    def forward(self, x):
        return self.function(x, *self.weights)


def _in_onnx_runtime(module, x):
    import onnxruntime

    model = torch.onnx.export(module.eval(), (x,), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


def exported(run):
    """An xIELU from `torch.export`, and built-ins in ONNX Runtime, against torch's own exported."""
    x = torch.randn(run.size((512, 2048), (4, 8)))
    formula = actop.activation(lambda x, gain, loss: _xielu(np, x, gain, loss))
    modules = {"actop": _Applies(formula, 2), "torch": _Applies(partial(_xielu, torch), 2)}
    for what, mode in (("no_grad", torch.no_grad), ("gradients", torch.enable_grad)):
        with mode():
            graphs = {k: torch.export.export(m, (x,)).module() for k, m in modules.items()}
        calls = {k: partial(graph, x) for k, graph in graphs.items()}
        with torch.no_grad():
            assert_close(calls["actop"](), calls["torch"]())
            least = 0.95 if what == "no_grad" else None
            run.speedup(f"xIELU, exported with {what}", run.race(calls), "torch", least=least)
    for name in run.size(("silu", "gelu", "softplus", "layer_norm"), ("softplus",)):
        shape = {"normalized_shape": x.shape[-1:]} if name == "layer_norm" else {}
        functions = {"actop": actop.get(name), "torch": partial(getattr(F, name), **shape)}
        calls = {k: _in_onnx_runtime(_Applies(f), x) for k, f in functions.items()}
        assert_close(calls["actop"](), calls["torch"]())
        run.speedup(f"{name} in ONNX Runtime", run.race(calls), "torch")
