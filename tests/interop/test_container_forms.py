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


def dense(value):
    return np.asarray(value.compute() if hasattr(value, "compute") else value)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_along_an_axis(kind, axis):
    x, w = CONTAINERS[kind](X), xr.DataArray(W, dims="column") if "xarray" in kind else W
    for call in (
        lambda x, w: (actop.softmax(x, axis=axis), actop.logsumexp(x, axis=axis)),
        lambda x, w: actop.layer_norm.backward(x, x * x, w, axis=axis),
        lambda x, w: [actop.logsumexp(x, axis=axis, keepdims=True)],
        lambda x, w: [actop.logsumexp.backward(2.0, x, axis=axis)],
    ):
        for actual, expected in zip(call(x, w), call(X, W), strict=True):
            assert type(actual) is type(x) or expected.ndim == 1
            close(dense(actual), expected, rtol=1e-5, atol=1e-6, strict=kind != "mixed columns")
    for keepdims in (False, True) if kind != "dask frame" else ():
        dy, exact = (actop.logsumexp(each, axis=axis, keepdims=keepdims) for each in (x, X))
        pairs = ((dy, x), (exact, X))
        gradients = (actop.logsumexp.backward(*p, axis=axis, keepdims=keepdims) for p in pairs)
        close(*map(dense, gradients), rtol=1e-5)


def test_a_reduced_result_keeps_the_other_labels():
    frame = pd.DataFrame(X, list("abcd"), list("xyz"))
    total = actop.logsumexp(frame)
    assert list(total.index) == list("abcd")
    assert actop.logsumexp.backward(total[::-1], frame).equals(
        actop.logsumexp.backward(total, frame)
    )
    assert actop.logsumexp(dd.from_pandas(frame["x"], 2)).compute() == actop.logsumexp(X[:, 0])
    data = xr.DataArray(frame, dims=("row", "column"))
    xr.testing.assert_identical(actop.logsumexp(data), xr.DataArray(total, dims="row"))
    xr.testing.assert_identical(
        actop.logsumexp(data.to_dataset(name="a"))["a"], actop.logsumexp(data).rename("a")
    )


def test_reductions_leave_masked_places_out():
    x = np.ma.masked_invalid([[1, np.nan, 3, 0], [np.nan] * 4])
    for operator in (actop.softmax, actop.layer_norm):
        for call in (operator, lambda x, operator=operator: operator.backward(x, x)):
            assert (call(x).mask == x.mask).all()
            close(call(x).compressed(), call(x.compressed()))
    assert actop.logsumexp(x).tolist() == [pytest.approx(actop.logsumexp([1, 3, 0])), None]
    close(actop.rms_norm.backward(1, x, 2.0)[1], actop.rms_norm(x).sum())


def _series(values):
    return pd.Series(values, index=list("abcd")[:: 1 if values[0] > 0 else -1])


@pytest.mark.parametrize(
    ("wrap", "assert_equal"),
    [
        (list, np.testing.assert_array_equal),
        (lambda values: float(values[0]), np.testing.assert_array_equal),
        (_series, pd.testing.assert_series_equal),
        (lambda values: xr.DataArray(values, dims="t"), xr.testing.assert_identical),
        (lambda values: np.ma.masked_less(values, -1), lambda a, b: a.tolist() == b.tolist()),
        (lambda values: da.from_array(values, chunks=2), np.testing.assert_array_equal),
    ],
    ids=["list", "number", "pandas", "xarray", "masked", "dask"],
)
def test_an_operators_vjp_on_containers(wrap, assert_equal):
    dy, gate, up = map(wrap, np.array([[1.0, 2, 3, 4], [0.5, -2, 1, 3], [-0.5, 1, 2, 0.25]]))
    y, backward = actop.swiglu.vjp(gate, up)
    expected = actop.swiglu(gate, up), *actop.swiglu.backward(dy, gate, up)
    for ours, theirs in zip((y, *backward(dy)), expected, strict=True):
        assert type(ours) is type(theirs)
        assert assert_equal(ours, theirs) is not False
