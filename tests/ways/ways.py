"""The ways to make a call. Each gives NumPy arrays: the results, and any gradients by name."""

import contextlib
import dataclasses
import os
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.kinds import KINDS
from tests.needs import require
from tests.ways.calls import Array, Lookup

TRACED = "compiled", "inductor", "exported"


class Way(NamedTuple):
    kind: str  # of `KINDS`
    tool: str = "eager"
    autocast: bool = False

    def __str__(self):
        return f"{self.kind}-{self.tool}" + "-autocast" * self.autocast

    @property
    def is_on_gpu(self):
        return self.kind not in ("numpy", "cpu")

    @property
    def has_tensors(self):
        return self.kind in ("cpu", "cuda")

    def as_parameter(self, *before):
        name = "-".join(map(str, (*before, self)))
        return pytest.param(*before, self, id=name, marks=[pytest.mark.gpu] * self.is_on_gpu)


def _ways(kind):
    tools = ["eager", "again", "out", "backward", "vjp"] + ["devices"] * (kind in ("numpy", "cpu"))
    if kind not in ("cpu", "cuda"):
        return [Way(kind, tool) for tool in tools]
    tools += ["autograd", *TRACED]
    return [Way(kind, tool, autocast) for autocast in (False, True) for tool in tools]


WAYS = [way for kind in KINDS for way in _ways(kind)]


def seeds(default):
    """ACTOP_TEST_SEEDS=100 asks for the first hundred, and ACTOP_TEST_SEEDS=7:9 for 7 and 8."""
    return range(*map(int, os.environ.get("ACTOP_TEST_SEEDS", str(default)).split(":")))


class Outcome(NamedTuple):
    results: tuple[np.ndarray, ...]
    gradients: dict[str, np.ndarray]


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def _as_taken(values):
    return tuple(values) if len(values) > 1 else values[0]


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class Runner:
    """Each tool is a method. `dys` and `outs` are NumPy arrays, one for each result."""

    def __init__(self, call, way, dys=(), outs=()):
        self.send, self.fetch = KINDS[way.kind]()
        if isinstance(call, Lookup) and way.is_on_gpu:
            call = dataclasses.replace(call, tables=call.tables.to("cuda:0"))
        self.call, self.way, self.dys, self.outs = call, way, dys, outs
        self.inputs = {name: self._sent(each) for name, each in call.inputs.items()}

    def __call__(self):
        results, gradients = getattr(self, self.way.tool)()
        for name, values in self.call.arrays.items():
            if self.way.has_tensors or self.way.kind == "numpy":
                is_kept = self.fetch(self.inputs[name]).tobytes() == values.tobytes()
                assert is_kept, f"the call changed {name}"
        gradients = {name: self._fetched(each) for name, each in gradients.items()}
        return Outcome(tuple(map(self._fetched, as_tuple(results))), gradients)

    def _sent(self, each):
        return each.sent(self.send, self.way.kind) if isinstance(each, Array) else each

    def _fetched(self, array):
        assert isinstance(array, torch.Tensor) == self.way.has_tensors
        assert not self.way.has_tensors or array.device.type == self.way.kind
        return np.asarray(self.fetch(array))

    def _mode(self):
        if not self.way.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.way.kind, getattr(torch, self.call.autocast.name))

    def _dys(self):
        return [self._sent(Array(dy, self.call.out_layout)) for dy in self.dys]

    def eager(self, **more):
        with self._mode():
            return self.call.run(self.inputs, **more), {}

    def again(self):
        """After a call with other values, and one that differs only in whether autocast is on."""
        others = {
            name: Array(np.ones_like(each.values), each.layout)
            for name, each in self.call.inputs.items()
            if isinstance(each, Array) and name not in ("indices", "offsets")
        }
        earlier = dataclasses.replace(self.call, inputs=self.call.inputs | others)
        for autocast in (self.way.autocast, self.way.has_tensors and not self.way.autocast):
            Runner(earlier, self.way._replace(autocast=autocast)).eager()
        return self.eager()

    def out(self):
        outs = [self._sent(Array(out, self.call.out_layout)) for out in self.outs]
        results, _ = self.eager(out=_as_taken(outs), **self.call.out_keywords())
        assert list(map(id, as_tuple(results))) == list(map(id, outs))
        return results, {}

    def devices(self):
        return self.eager(devices=["cpu", "cpu"])

    def backward(self):
        operation, arguments, keywords = self.call.bound(self.inputs)
        wrt = tuple(name for name in self.call.floats if not name.startswith("activation."))
        if not wrt:
            return self.eager()
        with self._mode():
            found = operation.backward(_as_taken(self._dys()), *arguments, **keywords, wrt=wrt)
        return self.eager()[0], dict(zip(wrt, found, strict=True))

    def vjp(self):
        operation, arguments, keywords = self.call.bound(self.inputs)
        with self._mode():
            results, backward = operation.vjp(*arguments, **keywords)
        wrt = self.call.floats
        found = backward(_as_taken(self._dys()), wrt=wrt) if wrt else ()
        return results, dict(zip(wrt, found, strict=True))

    def autograd(self):
        return self._through(lambda function, _: function, trains=True)

    def compiled(self, backend="aot_eager"):
        torch.compiler.reset()
        options = {"backend": backend, "fullgraph": self.call.is_one_graph}
        return self._through(lambda f, _: torch.compile(f, **options), self.call.trains)

    def inductor(self):
        require("inductor")
        return self.compiled("inductor")

    def exported(self):
        def export(function, tensors):
            return torch.export.export(_Module(function), tuple(tensors)).module()

        return self._through(export, self.call.trains)

    def _through(self, transform, trains):
        call, names = self.call, list(self.call.arrays)
        numbers, wrt = dict(call.inputs), call.floats if trains else ()
        numbers.update(dict.fromkeys(names))
        tensors = [self.inputs[name].detach().requires_grad_(name in wrt) for name in names]

        def function(*tensors):
            return call.run({**numbers, **dict(zip(names, tensors, strict=True))})

        with self._mode(), torch.set_grad_enabled(trains):
            results = transform(function, tensors)(*tensors)
        if not wrt or any(
            y.shape != dy.shape for y, dy in zip(as_tuple(results), self.dys, strict=True)
        ):
            return results, {}
        leaves = [tensors[names.index(name)] for name in wrt]
        found = torch.autograd.grad(results, leaves, self._dys())
        return results, dict(zip(wrt, found, strict=True))
