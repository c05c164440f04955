import gc
import itertools
import weakref
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch

import actop
from actop.kernels.embedding import gpu_steps
from actop.kernels.embedding.steps import Features
from actop.launch.cuda.memory import Memory
from actop.ops import lookup
from tests.embedding import emulated
from tests.embedding.reference import Model, assert_close
from tests.support import assert_same_bits, python_frames

MIXED = [(50, 128, 4), (7, 3, 8), (300, 34, 4), (1, 1, 8), (20, 77, 8), (9, 2, 4)]
SAME = [(50, 20, 4), (7, 20, 8), (30, 20, 4)]


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_mixed_tables(place, mode, rng):
    model = Model(rng, MIXED)
    tables = model.tables(place.device)
    for batch in (1, 37):
        indices, offsets = model.bags(rng.integers(0, 9, (len(MIXED), batch)))
        weights = rng.standard_normal(len(indices), np.float32) if mode == "weighted" else None
        options = {"mode": "sum" if mode == "weighted" else mode}
        for check in (True, False):
            y = place.look_up(tables, indices, offsets, weights, check=check, **options)
            assert y.dtype == np.float32
            assert_close(y, model.expected(indices, offsets, weights, **options))


def test_a_worked_example(place):
    affine = np.array([[2, -1], [0.5, 10]], "<f2").view("u1")
    packed = np.hstack([affine, np.array([[0x21], [0xF0]], "u1")])  # rows (1, 3) and (10, 17.5)
    tables = actop.EmbeddingTables.from_packed([packed], bits=4).to(place.device)
    indices, offsets = np.array([0, 1, 1, -1]), np.array([0, 2, 2, 4])
    call = partial(place.look_up, tables, indices, offsets)
    assert call().tolist() == [[11, 20.5], [0, 0], [10, 17.5]]
    assert call(mode="mean").tolist() == [[5.5, 10.25], [0, 0], [5, 8.75]]
    assert call(mode="none").tolist() == [[1, 3], [10, 17.5], [10, 17.5], [0, 0]]
    assert call(activation="sigmoid")[1].tolist() == [0.5, 0.5]
    weights = np.array([2, -1, 1, np.nan], "f4")
    assert call(weights).tolist() == [[-8, -11.5], [0, 0], [10, 17.5]]


@pytest.mark.parametrize("bits", [4, 8])
def test_widths_around_every_step(backend, bits, rng):
    for widths in ([2, 6, 8, 14, 16, 18, 30, 62, 66, 126, 130, 258], [32, 64, 96], [4160]):
        model = Model(rng, [(11, width - (bits == 8) * (width % 4 > 0), bits) for width in widths])
        lengths = rng.integers(0, 6, (len(widths), 3))
        lengths[:, 1] = 131  # which a GPU's block shares
        bags = model.bags(lengths, dtype=np.int32)
        assert_close(backend.look_up(model.tables(backend.device), *bags), model.expected(*bags))


def test_shared_tables(place, rng):
    model, features = Model(rng, MIXED), [2, 0, 0, 4, 2]
    bags, tables = model.bags(rng.integers(0, 5, (5, 6)), features), model.tables(place.device)
    for given in (features, np.array(features), torch.tensor(features)):
        y = place.look_up(tables, *bags, features=given)
        assert_close(y, model.expected(*bags, features=features))


def _alive(*kinds):
    gc.collect()
    return [each for each in gc.get_objects() if type(each) in kinds]


def test_new_lists_of_features_do_not_pile_up(backend, rng, monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_CHOICES", 4)
    monkeypatch.setattr(gpu_steps, "_MOST_KEPT", 2)
    model, kinds = Model(rng, SAME), (Features, emulated.HostMemory, Memory)
    tables = model.tables(backend.device)
    before = len(_alive(*kinds))
    for features in itertools.product(range(3), repeat=3):
        bags = model.bags([[1], [2], [1]], features)
        y = backend.look_up(tables, *bags, features=features, check=False)
        assert_close(y, model.expected(*bags, features=features))
    assert len(_alive(*kinds)) - before <= 2 * 4 + 2


def test_what_a_graph_captured_outlives_its_plan(rng, monkeypatch):
    emulated.install(monkeypatch)
    monkeypatch.setattr(lookup, "_MOST_CHOICES", 1)
    monkeypatch.setattr(gpu_steps, "_MOST_KEPT", 0)
    call = partial(Model(rng, SAME).tables("cuda:0"), [0], [0, 1], check=False)
    before = _alive(emulated.HostMemory)
    call(features=[0])
    (words,) = [weakref.ref(each) for each in _alive(emulated.HostMemory) if each not in before]
    with monkeypatch.context() as capture:
        capture.setattr(emulated.EmulatedGpu, "is_capturing", lambda *_: True)
        call(features=[0])
    call(features=[1])
    assert words() in _alive(emulated.HostMemory)


def test_unpooled_rows_are_the_dequantized_ones(place, rng):
    model = Model(rng, SAME)
    indices, offsets = model.bags(rng.integers(0, 70, (3, 4)))
    indices, offsets = np.concatenate([[10**9] * 3, indices, [-7] * 2]), offsets + 3
    tables = model.tables(place.device)
    y = place.look_up(tables, indices, offsets, mode="none", check=False)
    assert_same_bits(y + 0, model.expected(indices, offsets, mode="none")[0].astype("f4") + 0)
    first = indices[3 : offsets[4]]
    assert np.array_equal(y[3 : offsets[4]][first >= 0], tables.dequantize(0)[first[first >= 0]])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_result_types(place, dtype, rng):
    model = Model(rng, MIXED[:3])
    bags, tables = model.bags([[3, 0, 140], [2, 2, 2], [5, 1, 0]]), model.tables(place.device)
    name, expected = np.dtype(dtype).name, model.expected(*bags)
    for spelling in (name, dtype, np.dtype(dtype), getattr(torch, name)):
        y = place.look_up(tables, *bags, dtype=spelling)
        assert y.dtype == dtype
        assert_close(y, expected, ulps=1e-6 if name == "float64" else 8)
    out = place.send(np.zeros_like(y))
    assert tables(*map(place.send, bags), out=out) is out
    assert_same_bits(place.fetch(out), y)


def test_activations(backend, rng):
    model = Model(rng, MIXED[:3])
    bags, tables = model.bags([[3, 0, 140], [2, 150, 2], [5, 1, 0]]), model.tables(backend.device)
    z = backend.look_up(tables, *bags).astype(float)
    up, slopes = rng.standard_normal(z.shape, np.float32), rng.standard_normal(z.shape[1])
    gains = rng.standard_normal((len(z), 1), np.float32)
    cases = [
        ("gelu", z * scipy.special.ndtr(z)),
        (lambda x: x * np.sin(x) + 1, z * np.sin(z) + 1),
        (partial(actop.leaky_relu, negative_slope=0.3), np.where(z > 0, z, 0.3 * z)),
        (partial(actop.leaky_relu, negative_slope=0.7), np.where(z > 0, z, 0.7 * z)),
        (partial(actop.swiglu, up=backend.send(up)), z * scipy.special.expit(z) * up),
        (partial(actop.prelu, weight=backend.send(slopes)), np.where(z > 0, z, slopes * z)),
        (partial(actop.prelu, weight=backend.send(gains)), np.where(z > 0, z, gains * z)),
        (partial(actop.prelu, weight=0.25), np.where(z > 0, z, 0.25 * z)),
    ]
    for activation, expected in cases:
        y = backend.look_up(tables, *bags, activation=activation)
        np.testing.assert_allclose(y, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_very_uneven_bags(backend, mode, rng):
    model = Model(rng, [(500, 24, 4), (40, 70, 8)])
    indices, offsets = model.bags([[1, 9000, 0, 2049, 5], [1024, 3, 65, 64, 600]])
    weights = rng.standard_normal(len(indices), np.float32) if mode == "weighted" else None
    options = {"mode": "sum" if mode == "weighted" else mode}
    tables = model.tables(backend.device)
    for check, dtype in [(True, "float32"), (False, "float64")]:
        y = backend.look_up(tables, indices, offsets, weights, check=check, dtype=dtype, **options)
        assert_close(y, model.expected(indices, offsets, weights, **options))


def test_a_long_bag_goes_to_the_threads_and_they_change_no_bit(rng, parallel_launches):
    model = Model(rng, [(5000, 64, 8)])
    bags, tables = model.bags([[400_000]]), model.tables()
    y = tables(*bags, check=False)
    assert parallel_launches
    actop.set_num_threads(1)
    assert_same_bits(tables(*bags), y)


def test_a_sum_of_many_rows_does_not_stall(device):
    tables = actop.EmbeddingTables.quantize([torch.tensor([[1.0, 4.0]], device=device)], bits=4)
    indices = torch.zeros(1, dtype=torch.int32, device=device).expand(2**25)
    y = tables(indices, torch.tensor([0, 2**25], device=device), mode="mean")
    np.testing.assert_allclose(y.cpu(), tables.dequantize(0), rtol=1e-3)


@pytest.mark.parametrize("mode", ["sum", "none"])
@pytest.mark.parametrize("check", [True, False])
def test_nothing_to_look_up(place, mode, check, rng):
    tables = Model(rng, [(0, 6, 4), (3, 6, 8)]).tables(place.device)
    call = partial(place.look_up, tables, mode=mode, check=check, activation="sigmoid")
    for count, offsets in [(0, [0]), (0, [0] * 5), (2, [0, 1, 2, 2, 2]), *[(2, [0])] * (not check)]:
        y = call(np.full(count, -1), np.array(offsets))
        assert y.shape == ((count, 6) if mode == "none" else (len(offsets) // 2, 12))
        assert (y == 0.5).all()


@pytest.mark.parametrize("mode", ["sum", "mean", "none"])
def test_a_plan_serves_other_counts_of_indices(place, mode, rng):
    model = Model(rng, SAME)
    tables, slopes = model.tables(place.device), rng.standard_normal(60, np.float32)
    # Some counts are also the length of the offsets, or of the activation's further input.
    for count, batch in [(61, 20), (58, 19), (62, 20), (60, 20), (59, 20), (57, 20), (63, 19)]:
        lengths = rng.multinomial(count, np.full(3 * batch, 1 / (3 * batch))).reshape(3, batch)
        arrays = *model.bags(lengths), rng.random(count, np.float32) if mode == "sum" else None
        y = place.look_up(tables, *arrays, mode=mode)
        assert_close(y, model.expected(*arrays, mode=mode))
        if mode == "mean":
            leaky = partial(actop.prelu, weight=place.send(slopes))
            sloped = place.look_up(tables, *arrays, mode=mode, activation=leaky)
            assert np.array_equal(sloped, np.where(y > 0, y, y * slopes))


def test_a_new_count_of_indices_is_not_planned_again(rng):
    tables, offsets = partial(Model(rng, SAME).tables(), check=False), np.arange(4)
    tables(np.zeros(1000, int), offsets)
    assert "plan_and_run" not in python_frames(lambda: tables(np.zeros(990, int), offsets))
    out, slopes = np.zeros((1000, 20)), np.ones((1000, 1))
    for options in ({"out": out}, {"activation": partial(actop.prelu, weight=slopes)}):
        tables(np.zeros(1000, int), offsets, mode="none", **options)
        with pytest.raises(ValueError, match=r"\(1001, 20\)"):
            tables(np.zeros(1001, int), offsets, mode="none", **options)
    tables(np.zeros(1000, int), offsets, np.ones(1000))
    with pytest.raises(ValueError, match="one per index"):
        tables(np.zeros(1001, int), offsets, np.ones(1000))


def test_two_calls_that_plan_at_once_each_get_their_own_plan(monkeypatch, rng):
    """Their counts of indices differ so little that one plan, stretched, will serve both later."""
    tables = actop.EmbeddingTables.quantize([rng.normal(size=(50, 4))], bits=8)
    rows, plan = tables.dequantize(0), lookup.Lookup.add_steps

    def check(count):
        indices = np.arange(count)
        y = tables(indices, np.array([0, count]), mode="none")
        np.testing.assert_allclose(y, rows[indices], atol=1e-6)

    def overtaken(*arguments):
        monkeypatch.setattr(lookup.Lookup, "add_steps", plan)
        check(41)
        return plan(*arguments)

    monkeypatch.setattr(lookup.Lookup, "add_steps", overtaken)
    check(44)
