"""Several outputs, wrt, a scalar dy and defaults, through containers and other libraries."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.neural_network import MLPRegressor, _base

import actop
from tests.arrays.test_forms import W, X, close, pair, rate


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_scikit_learn_in_float32(monkeypatch, rng):
    def fitted():
        return MLPRegressor(activation="tanh", max_iter=5, random_state=0).fit(x, y).predict(x)

    x, y = rng.normal(size=(50, 4)).astype(np.float32), rng.normal(size=50)
    expected = fitted()
    monkeypatch.setitem(_base.ACTIVATIONS, "tanh", lambda z: actop.tanh(z, out=z))
    backward = actop.tanh.backward_from_output
    monkeypatch.setitem(_base.DERIVATIVES, "tanh", lambda y, dy: backward(dy, y, out=dy))
    close(fitted(), expected, atol=1e-5)


CONTAINERS = {
    "masked": np.ma.masked_array,
    "pandas": pd.DataFrame,
    "mixed columns": lambda x: pd.DataFrame(x).astype({0: np.float32}),
    "xarray": lambda x: xr.DataArray(x, dims=("row", "column")),
    "dask": lambda x: da.from_array(x, chunks=2),
    "dask frame": lambda x: dd.from_pandas(pd.DataFrame(x), npartitions=2),
    "lazy xarray": lambda x: xr.DataArray(da.from_array(x, chunks=2), dims=("row", "column")),
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: pair(x, w),
        lambda x, w: pair(x, 0.5),
        lambda x, w: pair.backward((x, 2.0), x, w),
        lambda x, w: pair.backward((1, x), x, w, wrt=("w",)),
        lambda x, w: (rate(x), rate.backward(np.array(2.0), x), rate.grad("gain")(x, shift=w)),
        lambda x, w: rate.backward(1.0, x, shift=0.5),
    ],
)
def test_through_containers(call, kind):
    x, w = CONTAINERS[kind](X), xr.DataArray(W, dims="column") if "xarray" in kind else W
    for actual, expected in zip(call(x, w), call(X, W), strict=True):
        if expected.shape == X.shape:
            assert type(actual) is type(x)
        actual = actual.compute() if hasattr(actual, "compute") else actual
        assert np.shape(actual) == expected.shape
        close(np.asarray(actual), expected, rtol=1e-6)


def test_masks_leave_every_dy_out_of_a_sum():
    x = np.ma.masked_array(X, X > 2)
    close(pair.backward((1, 2), x, W, wrt="w"), (x + 2).sum(0))
    assert (pair(x, W)[1].mask == x.mask).all()


def test_several_outputs_of_a_dataset():
    data = xr.Dataset({"a": ("t", W), "b": ("t", -W)})
    product, _ = pair(data, 2.0)
    close(product["b"], -2 * W)
    close(pair.backward((data, 1), data, 2.0, wrt="w"), 2 * (W * W + 1).sum())
