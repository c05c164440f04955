from functools import partial

import numpy as np
import pytest

import actop
from tests.layers.reference import SHAPES, assert_product, draw, silu

da = pytest.importorskip("dask.array")


def test_every_shape(rng):
    for shapes in SHAPES:
        a, b = draw(rng, np.float32, *shapes)
        for own in (b, da.from_array(b, chunks=3)):
            y = actop.matmul(da.from_array(a, chunks=2), own, scale=0.5, activation="silu")
            assert (y.shape, y.dtype) == ((a @ b).shape, np.float32)
            assert_product(np.asarray(y.compute()), a, b, lambda z: silu(z / 2))


def test_it_is_lazy_and_fails_early():
    x = da.ones((10, 4), chunks=5).map_blocks(lambda _: 1 / 0, meta=np.ones((0, 0)))
    assert actop.linear(x, np.ones((3, 4)), np.ones(3)).chunks == ((5, 5), (3,))
    for options, error, text in [
        ({"bias": np.ones(4)}, ValueError, "bias"),
        ({"residual": np.ones(3, complex)}, TypeError, "complex"),
        ({"out": np.ones((10, 3))}, TypeError, "lazy"),
        ({"devices": []}, ValueError, "devices"),
    ]:
        with pytest.raises(error, match=text):
            actop.linear(x, np.ones((3, 4)), **options)
    with pytest.raises(TypeError, match="Dask"):
        actop.linear.vjp(x, np.ones((3, 4)))


def test_unknown_chunks(rng):
    x, w = draw(rng, np.float32, (20, 6), (5, 6))
    lazy = da.from_array(x, chunks=(7, 6))
    assert_product(actop.linear(lazy[lazy[:, 0] > 0], w).compute(), x[x[:, 0] > 0], w.T)


def test_on_a_cluster(rng):
    distributed = pytest.importorskip("distributed")
    x, w, bias, residual, up = draw(rng, np.float32, (40, 6), (5, 6), (5,), (40, 5), (40, 1))
    gate, lazy = partial(lambda z, up: np.tanh(z) * up, up=up), da.from_array(x, chunks=(16, 4))
    y = actop.linear(lazy, w, bias, residual=residual, activation=gate, devices=["cpu"])
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        assert_product(y.compute(), x, w.T, lambda z: np.tanh(z + bias + residual) * up)
