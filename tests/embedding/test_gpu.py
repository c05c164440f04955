"""Streams and graphs; and without a GPU, that the kernels compile for one."""

from functools import partial

import numpy as np
import pytest
import torch

import actop
from actop.kernels.embedding import gpu_steps
from actop.ops import lookup
from tests.embedding import emulated
from tests.embedding.reference import Model, assert_close
from tests.emulator import CompilingGpu


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_the_kernels_compile(capability, rng, monkeypatch):
    emulated.install(monkeypatch, gpu := CompilingGpu(capability))
    model = Model(rng, [(5, 32, 4), (5, 32, 8)])
    call = partial(model.tables("cuda:0"), *model.bags([[1], [2]]))
    call(np.ones(3, "f2"), activation="gelu", dtype="bfloat16")
    call(mode="mean", features=[0], dtype="float16")
    call(mode="none", dtype="float64", activation=partial(actop.prelu, weight=np.ones(32)))
    model.tables("cuda:0")(*model.bags([[3000], [2]]), check=False)
    assert len(gpu.sources) == 8


@pytest.mark.gpu
def test_a_graph_captures_even_the_first_call(rng):
    model = Model(rng, [(50, 32, 4), (9, 20, 8)])
    tables, lengths = model.tables("cuda:0"), [[3, 5000], [0, 7]]
    bags = [torch.from_numpy(array).cuda() for array in model.bags(lengths)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tables(*bags, check=False)
        with pytest.raises(RuntimeError, match="pass check=False"):
            tables(*bags)
    indices, offsets = model.bags(lengths)
    bags[0].copy_(torch.from_numpy(indices))
    graph.replay()
    assert_close(y.cpu().numpy(), model.expected(indices, offsets))


@pytest.mark.gpu
def test_a_graph_survives_many_later_lists_of_features(rng, monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_CHOICES", 1)
    monkeypatch.setattr(gpu_steps, "_MOST_KEPT", 0)
    model = Model(rng, [(50, 32, 4), (50, 32, 4)])
    tables, given = model.tables("cuda:0"), model.bags([[3, 5]], [1])
    call = partial(tables, *[torch.from_numpy(array).cuda() for array in given], check=False)
    call(features=[0])  # whose words are freed during the capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = call(features=[1])
    for features in ([0], [0, 0], [0, 1]):
        call(features=features)
    graph.replay()
    assert_close(y.cpu().numpy(), model.expected(*given, features=[1]))


@pytest.mark.gpu
def test_a_graph_of_long_bags_owns_its_scratch(rng):
    cupy, model = pytest.importorskip("cupy"), Model(rng, [(50, 32, 4)])
    tables, bags = model.tables("cuda:0"), model.bags([[3, 50_000]])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        given, y = list(map(cupy.asarray, bags)), cupy.empty((2, 32), "f4")
        stream.begin_capture()
        tables(*given, check=False, out=y)
        graph = stream.end_capture()
        later = [cupy.zeros(2**power, "u1") for power in range(20)]
        for _ in range(2):
            graph.launch(stream)
        assert not any(array.any() for array in later)
        assert_close(y.get(), model.expected(*bags))


@pytest.mark.gpu
@pytest.mark.parametrize("check", [True, False])
def test_a_lookup_follows_the_current_stream(rng, check):
    model = Model(rng, [(50, 32, 4)])
    tables, (indices, offsets) = model.tables("cuda:0"), model.bags([[3, 5]])
    good, given = torch.from_numpy(indices).cuda(), torch.from_numpy(offsets).cuda()
    tables(good, given, check=check)
    late = torch.full_like(good, 999)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = tables(late.copy_(good), given, check=check)
        assert check or not stream.query()
        assert_close(y.cpu().numpy(), model.expected(indices, offsets))
