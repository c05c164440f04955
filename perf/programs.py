"""Whole programs in NumPy and actop, against PyTorch eager. Each peer has a process of its own."""

import functools
import math
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actop.bench.timing import typical
from perf.harness import assert_close
from perf.peers import threads
from perf.worker import started

EXAMPLES = Path(__file__).parent.parent / "examples"
ENCODER = EXAMPLES / "sentence_encoder.py"


@functools.cache
def example(name):
    return runpy.run_path(EXAMPLES / f"{name}.py")


def times_of(run, workers, cell):
    rounds = range(run.size(9, 1))
    turns = [[worker(cell, run.size(0.05, 0.001)) for worker in workers.values()] for _ in rounds]
    return {"PyTorch": math.nan} | typical(
        dict(zip(workers, zip(*turns, strict=True), strict=True))
    )


def _race(run, peers, cells, least):
    figures = []
    with started(run, peers) as workers:
        for cell in cells:
            times = times_of(run, workers, cell)
            figures.append(run.speedup(f"{cell.title}, PyTorch", times, "PyTorch"))
            if "ONNX Runtime" in times:
                run.speedup(f"{cell.title}, ONNX Runtime", times, "ONNX Runtime", least=1)
    run.summarise("PyTorch", figures, mean=least, worst=0.9)


@functools.cache
def _bert(layers):
    """MiniLM's shape, with random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(num_hidden_layers=layers, vocab_size=1000, **sizes)
    return transformers.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)


class Sentences(NamedTuple):
    batch: int
    length: int

    @property
    def title(self):
        return f"{self.batch} × {self.length} tokens"

    def arrays(self):
        tokens = np.random.default_rng(0).integers(1000, size=self)
        return tokens, np.arange(self.length) < self.length - np.arange(self.batch)[:, None]

    def checker(self, arrays):
        expected = _encoder_in_torch(self, arrays)[0][0]()
        return lambda _, y: assert_close(np.array(y), expected, 1e-4)


def _encoder_in_actop(_, arrays):
    own = example("sentence_encoder")
    weights = own["prepare"]({name: each.numpy() for name, each in _bert(6).state_dict().items()})
    return [partial(own["hidden_states"], weights, *arrays)], np.asarray


def _encoder_in_torch(_, arrays):
    import torch

    tensors, model = list(map(torch.from_numpy, arrays)), torch.inference_mode()(_bert(6))
    return [lambda: model(*tensors).last_hidden_state], np.asarray


def _encoder_in_onnx_runtime(_, arrays):
    import onnxruntime
    import torch

    exported = torch.onnx.export(_bert(6), tuple(map(torch.from_numpy, arrays)), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
    return [lambda: session.run(None, feed)[0]], np.asarray


def encoder(run):
    """The example's MiniLM-L6 on random weights, against Hugging Face's and its export to ONNX."""
    peers = {"actop": _encoder_in_actop, "PyTorch": _encoder_in_torch}
    peers |= run.size({"ONNX Runtime": _encoder_in_onnx_runtime}, {})
    cells = Sentences(1, 16), Sentences(8, 128), Sentences(2, 512)
    _race(run, peers, run.size(cells, cells[:1]), least=1.1)


def first_sentence(run):
    """Seconds for the whole example once it has its model: with a cold cache, then a warm one."""
    # A quick run only imports the example, so that it needs no download.
    arguments = run.size([ENCODER], ["-c", f"import runpy; runpy.run_path({str(ENCODER)!r})"])
    start = partial(subprocess.check_output, [sys.executable, *arguments])
    if not run.quick:
        start()  # which downloads the model
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold cache", "warm cache"):
            begun = time.perf_counter()
            start(env=os.environ | {"ACTOP_CACHE_DIR": folder, "HF_HUB_OFFLINE": "1"})
            run.seconds(name, time.perf_counter() - begun)


class Network(NamedTuple):
    """GELU after each layer but the last, which is linear, and then a cross-entropy."""

    inputs: tuple[int, ...]
    weights: tuple[tuple[int, ...], ...]  # a convolution after the first has a stride of 2

    @property
    def title(self):
        kind = "CNN" if len(self.inputs) == 4 else "MLP"
        return f"{kind} {'-'.join(str(w[0]) for w in self.weights)}, batch {self.inputs[0]}"

    def arrays(self):
        rng = np.random.default_rng(0)
        shapes = [each for weight in self.weights for each in (weight, weight[:1])]
        parameters = [
            rng.standard_normal(s, np.float32) / float(np.prod(s[1:])) ** 0.5 for s in shapes
        ]
        return (
            rng.standard_normal(self.inputs, np.float32),
            rng.integers(10, size=self.inputs[0]),
            *parameters,
        )

    def checker(self, arrays):
        expected = _step_in_torch(self, arrays)[0][0]()
        return lambda _, found: assert_close(found, expected, 2e-4)


def _step_in_actop(_, arrays):
    import actop

    def step(x, labels, *parameters):
        backwards, gradients = [], []
        for place in range(0, len(parameters), 2):
            own = parameters[place : place + 2]
            activation = actop.gelu if parameters[place + 2 :] else None
            if own[0].ndim == 4:
                y, backward = actop.conv2d.vjp(
                    x, *own, stride=1 + bool(place), padding=1, activation=activation
                )
            else:
                y, backward = actop.linear.vjp(x.reshape(len(x), -1), *own, activation=activation)
            backwards.append((backward, (x := y).shape))
        dy = actop.softmax(x)
        dy[np.arange(len(dy)), labels] -= 1
        for backward, shape in backwards[:0:-1]:
            dy, *gradients[:0] = backward(dy.reshape(shape))
        return *backwards[0][0](dy.reshape(backwards[0][1]), wrt=("weight", "bias")), *gradients

    return [partial(step, *arrays)], tuple


def _step_in_torch(_, arrays):
    import torch
    import torch.nn.functional as F

    def step(x, labels, *parameters):
        for place in range(0, len(parameters), 2):
            own = parameters[place : place + 2]
            x = (
                F.conv2d(x, *own, 1 + bool(place), 1)
                if own[0].ndim == 4
                else F.linear(x.flatten(1), *own)
            )
            x = F.gelu(x) if parameters[place + 2 :] else x
        return torch.autograd.grad(F.cross_entropy(x, labels, reduction="sum"), parameters)

    x, labels, *parameters = (torch.from_numpy(array).clone() for array in arrays)
    return [partial(step, x, labels, *(each.requires_grad_() for each in parameters))], tuple


NETWORKS = [
    Network((32, 64), ((128, 64), (128, 128), (10, 128))),
    Network((256, 784), ((512, 784), (256, 512), (10, 256))),
    Network((2048, 256), ((1024, 256), (1024, 1024), (10, 1024))),
    Network((64, 3, 32, 32), ((32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3), (10, 64 * 8 * 8))),
]


def training(run):
    """A step, forward and backward, of three MLPs and a small CNN."""
    peers = {"actop": _step_in_actop, "PyTorch": _step_in_torch}
    _race(run, peers, run.size(NETWORKS, NETWORKS[:1]), least=1.25)
