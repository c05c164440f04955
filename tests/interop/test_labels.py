"""pandas and xarray inputs meet as they do in their own arithmetic."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal

import actop

product = actop.activation(lambda x, w: x * w)
LEVELS = pd.MultiIndex.from_product([[0, 1, 2], [0, 1]], names=["a", "b"])
X = pd.Series(np.arange(1.0, 7), LEVELS, name="x")
FRAME = pd.DataFrame(np.arange(12.0).reshape(6, 2), LEVELS, ["u", "v"])


def assert_equal(actual, expected):
    (assert_series_equal if expected.ndim == 1 else assert_frame_equal)(actual, expected)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (X, (X * 10).swaplevel()),
        (X, (X * 10).swaplevel().sort_index()[1:]),
        (X, pd.Series([10.0, 100], pd.Index([1, 0], name="b"))),
        (FRAME, FRAME.swaplevel().sort_index()[["v"]]),
        (FRAME.T, X.swaplevel().sort_index()),
        (X.swaplevel().sort_index(), FRAME.T),
        (pd.Series([1.0, 2, 3], list("aab")), pd.Series([10.0, 20, 30], list("baa"))),
        (pd.Series([1, 2], list("ab")), pd.Series([3, 4], list("bc"))),
        (FRAME.astype({"u": "float32"}), FRAME.astype("float32")[::-1]),
    ],
)
def test_pandas_aligns_as_its_arithmetic_does(x, w):
    assert_equal(product(x, w), x * w)


def test_pandas_gradients_return_to_their_own_labels():
    ones = pd.Series(1.0, LEVELS)
    w = (X * 10).swaplevel().sort_index()
    dx, dw = product.backward(ones, X, w)
    assert_series_equal(dx, X * 10)
    assert_series_equal(dw, w / 10)
    by_level = pd.Series([10.0, 100], pd.Index([1, 0], name="b"))
    assert product.backward(ones, X, by_level)[1].to_dict() == {1: 12, 0: 9}
    x, w = pd.Series([1.0, 2, 3], list("aab")), pd.Series([10.0, 20, 30], list("baa"))
    dx, dw = product.backward(x * w * 0 + 1, x, w)
    assert (dx.tolist(), dw.tolist()) == ([50, 50, 10], [3, 3, 3])


def test_pandas_attrs_are_copied_from_any_input():
    plain, tagged = X.copy(), X.copy()
    tagged.attrs = {"history": ["measured"]}
    for x, w in ((plain, tagged), (tagged, plain), (FRAME.T, tagged)):
        assert product(x, w).attrs == (x * w).attrs == tagged.attrs
    actop.relu(tagged).attrs["history"].append("rectified")
    assert tagged.attrs == {"history": ["measured"]}


@pytest.mark.parametrize(
    "dtype", ["float32[pyarrow]", "float64[pyarrow]", "int8[pyarrow]", "Float32"]
)
def test_pandas_extension_dtypes_stay(dtype):
    x = pd.Series([1, None, 3], dtype=dtype)
    assert_series_equal(actop.tanh(x), np.tanh(x), check_exact=False)
    assert_frame_equal(actop.tanh(x.to_frame()), np.tanh(x).to_frame(), check_exact=False)
    assert_index_equal(actop.tanh(pd.Index(x)), pd.Index(np.tanh(x)), check_exact=False)
    assert_series_equal(product(x, pd.Series([1.0, 2, 3])), x * pd.Series([1.0, 2, 3]))


A = xr.DataArray([1.0, 2, 3], {"t": [0, 1, 2]}, attrs={"unit": "m", "by": "a"})
B = xr.DataArray([10.0, 20, 30], {"t": [3, 2, 1]}, attrs={"unit": "s", "site": "b"})


@pytest.mark.parametrize("join", ["inner", "outer", "left", "right"])
@pytest.mark.parametrize("keep_attrs", ["default", False])
def test_xarray_follows_its_options(join, keep_attrs):
    with xr.set_options(arithmetic_join=join, keep_attrs=keep_attrs):
        xr.testing.assert_identical(product(A, B), A * B)
        da, db = product.backward(xr.ones_like(A * B), A, B)
    assert (da.t.values.tolist(), db.t.values.tolist()) == ([0, 1, 2], [3, 2, 1])
    unmatched = [np.nan if join in ("outer", side) else 0 for side in ("left", "right")]
    np.testing.assert_array_equal([da, db], [[unmatched[0], 30, 20], [unmatched[1], 3, 2]])


def test_xarray_refuses_what_its_options_refuse():
    for options, other in (
        ({"arithmetic_join": "exact"}, B),
        ({"arithmetic_broadcast": False}, B.rename(t="s")),
    ):
        with xr.set_options(**options):
            for call in (
                lambda w: A * w,
                lambda w: product(A, w),
                lambda w: product.backward(A, A, w),
            ):
                with pytest.raises(ValueError, match=r"exact|broadcast"):
                    call(other)


def test_datasets_share_their_common_variables():
    first, second = xr.Dataset({"u": A, "v": A}), xr.Dataset({"v": A, "w": A})
    xr.testing.assert_equal(product(first, second), first * second)


def test_a_gradient_shared_by_a_datasets_variables_is_rounded_once():
    x = xr.Dataset(
        {"up": ("t", np.float16([40000, 40000, 8])), "down": ("t", np.float16([-40000] * 2 + [0]))}
    )
    dw = product.backward(xr.ones_like(x), x, xr.DataArray(np.float16(1)))[1]
    assert (dw.dtype, dw.item()) == (np.float16, 8)


TABLE = pd.DataFrame({"u": np.linspace(-2, 2, 9), "v": np.arange(9, dtype=np.float32)})


def test_dask_frames_stay_lazy():
    def fail(partition):
        raise AssertionError("computed too early")

    x = dd.from_pandas(TABLE, 3).map_partitions(fail, meta=TABLE)
    results = actop.tanh(x), actop.tanh(x.u), actop.tanh(x.index), *product.backward(x, x, 0.5)
    assert list(map(type, results[:4])) == [dd.DataFrame, dd.Series, dd.Index, dd.DataFrame]
    assert dask.is_dask_collection(results[4])
    assert results[0].dtypes.tolist() == [np.float64, np.float32]
    with pytest.raises(TypeError, match="x must hold real numbers"):
        actop.tanh(x.astype(str))
    with pytest.raises(TypeError, match="another like it"):
        product(x, x.u)
    with pytest.raises(TypeError, match="out cannot"):
        actop.tanh(x, out=np.empty((9, 2)))


def test_dask_frames_compute_as_pandas_does():
    x, weight = dd.from_pandas(TABLE, 3), pd.Series({"v": 2.0, "u": 3.0})
    assert_frame_equal(actop.tanh(x).compute(), np.tanh(TABLE), check_exact=False)
    assert_frame_equal(product(x, weight).compute(), TABLE * weight)
    assert_series_equal(product(x.u.max(), x.u).compute(), TABLE.u * 2)
    for other in (dd.from_pandas(TABLE.v[2:], 2), TABLE.v[2:][::-1]):
        assert_series_equal(product(x.u, other).compute(), TABLE.u * TABLE.v[2:])
    dx, dweight = dask.compute(*product.backward(x, x, weight))
    assert_frame_equal(dx, TABLE * weight)
    assert_series_equal(dweight, (TABLE**2).sum()[weight.index])
    for weight, expected in ((np.ones(2), (TABLE**2).sum()), (0.5, (TABLE**2).sum().sum())):
        np.testing.assert_allclose(product.backward(x, x, weight)[1].compute(), expected)


def test_dask_frames_with_unknown_divisions():
    x = dd.from_pandas(TABLE, 3).clear_divisions()
    assert_series_equal(product(x.u, x.v).compute(), TABLE.u * TABLE.v)
    for other in (x.repartition(npartitions=2), dd.from_pandas(TABLE[::-1], 3, sort=False)):
        with pytest.raises(ValueError, match="unknown divisions"):
            product(x.u, other.v).compute()


def test_empty_rows_keep_the_other_labels():
    x = xr.DataArray(np.ones((2, 0)), coords={"row": ["a", "b"]}, dims=("row", "column"))
    xr.testing.assert_identical(actop.logsumexp(x), x.sum("column") - np.inf)
