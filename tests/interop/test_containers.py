import astropy.units
import dask.array as da
import numpy as np
import pandas as pd
import pint
import pytest
import torch.nn.functional as F
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import actop
from tests.support import script

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(4, 3)
WEIGHT = np.array([0.5, 2, -1], np.float32)
DX, DWEIGHT = np.where(X > 0, X, X * WEIGHT), (X.clip(None, 0) ** 2).sum(0)  # of prelu, with dy = X


def test_masked_arrays_keep_their_mask():
    x = np.ma.masked_array(X, X > 1, fill_value=-9)
    actop.tanh(X)  # its shortcut must not take a masked array
    y = actop.tanh(x)
    assert_array_equal(y.mask, X > 1)
    assert not np.shares_memory(y.mask, x.mask)
    assert_allclose(y.filled(), np.tanh(x).filled(), rtol=1e-6)
    assert_array_equal(actop.glu(x, np.ma.masked_less(X, -1)).mask, abs(X) > 1)
    assert actop.tanh(np.ma.masked) is np.ma.masked
    out = np.ma.masked_all_like(X)
    assert actop.tanh(x, out=out) is out
    assert_array_equal(out.mask, X > 1)
    with pytest.raises(TypeError, match="out must be a masked array"):
        actop.tanh(x, out=X.copy())


def test_a_sum_leaves_out_what_is_masked():
    x = np.ma.masked_invalid([[-1, np.nan, np.nan], [-2, -3, np.nan]])
    dx, dweight = actop.prelu.backward(np.ones((2, 3)), x, np.ones(3))
    assert_array_equal(dx.mask, x.mask)
    assert dweight.tolist() == [-3, -3, None]


def test_subclasses_wrap_the_result():
    class Tagged(np.ndarray):
        def __array_finalize__(self, source):
            self.tag = getattr(source, "tag", None)

    x = X.view(Tagged)
    x.tag = "metres"
    assert actop.relu(x).tag == actop.relu.backward(X, x).tag == "metres"


def test_a_quantity_is_not_stripped_of_its_unit():
    grow = actop.activation(lambda x: np.exp(x))
    for half in ([50.0] * astropy.units.percent, pint.Quantity(np.array([50.0]), "percent")):
        for call in (
            grow,
            lambda x: grow(x, out=np.empty(1)),
            lambda x: grow(np.ones(1), out=x),
            lambda x: grow.backward(np.ones(1), x),
            lambda x: grow(xr.DataArray(x)),
        ):
            with pytest.raises(
                TypeError, match=r"Quantity has its own __array_ufunc__|out must be"
            ):
                call(half)


def test_a_subclass_with_its_own_ufuncs_gets_the_call():
    class Percent(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
            plain = [np.asarray(v) / 100 if isinstance(v, Percent) else v for v in inputs]
            return super().__array_ufunc__(ufunc, method, *plain, **keywords)

    x, out = np.array([-50.0, 50]).view(Percent), np.ones(2)
    assert_allclose(actop.tanh(x), np.tanh(x))
    assert_allclose(actop.prelu.backward(out, x, out), [[1, 1], [-0.5, 0]])
    assert actop.relu(x, out=out, accumulate=True).tolist() == [1, 1.5]
    with pytest.raises(ValueError, match="do not broadcast"):
        actop.prelu(x, np.ones(3))


FRAME = pd.DataFrame(X, index=list("abcd"), columns=["u", "v", "w"])


@pytest.mark.parametrize(
    "x",
    [
        FRAME,
        FRAME.astype({"u": "float64", "v": "int64"}),
        FRAME["u"],
        pd.Series([1.5, None], dtype="Float64", name="gaps"),
        pd.Series([1, None], dtype="Int64"),
        pd.Index([0.5, 1], name="at"),
    ],
    ids=["frame", "mixed frame", "series", "nullable", "nullable integers", "index"],
)
def test_pandas_keeps_its_labels(x):
    assert_equal = getattr(
        pd.testing, f"assert_{type(x).__name__.lower().removeprefix('data')}_equal"
    )
    assert_equal(actop.tanh(x), np.tanh(x), check_exact=False)
    assert_equal(actop.tanh.backward(x, x), x / np.cosh(x) ** 2, check_exact=False)


def test_pandas_aligns_by_label():
    a, b = pd.Series({"p": 1.0, "q": 2.0}), pd.Series({"q": 10.0, "r": 5.0, "p": 3.0})
    pd.testing.assert_series_equal(actop.reglu(a, b), a * b)
    weight = pd.Series(WEIGHT, FRAME.columns)[::-1]
    dx, dweight = actop.prelu.backward(FRAME, FRAME, weight)
    assert_allclose(dx, DX)
    pd.testing.assert_series_equal(dweight, pd.Series(DWEIGHT, FRAME.columns)[::-1])
    with pytest.raises(TypeError, match="x must hold real numbers"):
        actop.tanh(pd.Series(["1.0"]))


LABELLED = xr.DataArray(
    X, {"time": [5, 6, 7, 8], "site": list("uvw")}, name="flow", attrs={"unit": "m"}
)


def test_xarray_keeps_its_labels():
    for x in (LABELLED, LABELLED.variable, LABELLED.to_dataset()):
        with xr.set_options(keep_attrs=True):
            xr.testing.assert_identical(actop.relu(x), x.clip(0))
        xr.testing.assert_equal(actop.relu.backward(x, x), x.clip(0))


def test_xarray_broadcasts_by_name_and_stays_lazy():
    x, weight = LABELLED.T.chunk(time=3), xr.DataArray(WEIGHT, {"site": list("uvw")})
    y, (dx, dweight) = actop.prelu(x, weight), actop.prelu.backward(LABELLED, x, weight)
    assert all(isinstance(result.data, da.Array) for result in (y, dx, dweight))
    xr.testing.assert_allclose(y, xr.where(x > 0, x, x * weight))
    xr.testing.assert_allclose(dx, x.copy(data=DX.T))
    xr.testing.assert_allclose(dweight, weight.copy(data=DWEIGHT))


def test_dask_stays_lazy():
    def fail(block):
        raise AssertionError("computed too early")

    x = da.from_array(X, 2).map_blocks(fail, meta=X[:0])
    for result in (
        actop.elu(x, alpha=2),
        actop.tanh.backward(x, x),
        *actop.prelu.backward(x, x, WEIGHT),
    ):
        assert (type(result), result.dtype) == (da.Array, np.float32)
    with pytest.raises(ValueError, match="do not broadcast"):
        actop.prelu(x, np.ones(2))
    with pytest.raises(TypeError, match="x must hold real numbers"):
        actop.tanh(x.astype(complex))
    with pytest.raises(TypeError, match="out cannot"):
        actop.tanh(x, out=X.copy())


@pytest.mark.parametrize(
    "weight", [WEIGHT, da.from_array(WEIGHT[None], 1), 0.5], ids=["numpy", "dask", "number"]
)
def test_dask_sums_gradients_over_blocks(weight):
    x = da.from_array(X, (3, 2))
    expected = actop.prelu.backward(
        X, X, weight.compute() if isinstance(weight, da.Array) else weight
    )
    for actual, wanted in zip(actop.prelu.backward(x.rechunk(2), x, weight), expected, strict=True):
        assert actual.shape == wanted.shape
        assert_allclose(actual.compute(), wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 40000), (np.float32, 3e38)])
def test_dask_rounds_a_sum_once(dtype, large):
    x = np.array([large, large, -large, -large, 0.5, 0], dtype)
    product = actop.activation(lambda x, weight: x * weight)
    for lazy in (da.from_array(x, 2), da.ma.masked_equal(da.from_array(x, 2), 0)):
        dx, dweight = product.backward(np.ones_like(x), lazy, np.ones(1, dtype))
        assert dx.dtype == dweight.dtype == dweight.compute().dtype == dtype
        assert dweight.compute().tolist() == [0.5]


def test_dask_with_query_planning():
    script(
        """
        import dask.array as da, numpy as np, actop
        x = np.linspace(-2, 2, 12).reshape(4, 3)
        lazy, own = da.from_array(x, 2), actop.activation(lambda x, w: x * w)
        assert "expr" in type(lazy).__module__
        assert type(actop.elu(lazy, alpha=2)) is type(lazy)
        assert np.array_equal(actop.elu(lazy, alpha=2).compute(), actop.elu(x, alpha=2))
        for weight in (x[0], x[:, :1], 0.5):
            both = own.backward(lazy, lazy, weight), own.backward(x, x, weight)
            for actual, expected in zip(*both):
                np.testing.assert_allclose(actual.compute(), expected, strict=True)
        """,
        DASK_ARRAY__QUERY_PLANNING="True",
    )


def test_dask_with_unknown_lengths_and_no_axes():
    x = da.from_array(X.ravel(), 5)
    assert_array_equal(actop.relu(x[x > 1]).compute(), X[X > 1])
    assert actop.relu(x.max()).compute() == 2
    assert actop.relu.backward(3.0, x.max()).compute() == 3


def test_jax_and_other_readable_arrays_give_numpy():
    import jax.numpy as jnp

    for x in (jnp.asarray(X), memoryview(X), range(3), (1, 2.5)):
        assert type(actop.tanh(x)) is np.ndarray
        assert_allclose(actop.tanh(x), np.tanh(np.asarray(x)), rtol=1e-6)


def test_importing_and_calling_load_no_other_library():
    script("""
        import sys, actop
        actop.tanh([1.0, 2.0])
        heavy = {"torch", "pandas", "xarray", "dask", "jax", "cupy", "ml_dtypes", "numba.cuda"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """)


def test_normalized_shape_on_dask_arrays(rng):
    operator, x = actop.activation(lambda x: F.layer_norm(x, (4,))), rng.normal(size=(6, 4))
    np.testing.assert_allclose(operator(da.from_array(x, 2)).compute(), actop.layer_norm(x))
    with pytest.raises(ValueError, match="a row has 3 elements"):
        operator(da.ones((6, 3)))
