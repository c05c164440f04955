"""Formulas that reduce, index or gather, and the methods for fitting, through every container."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import actop

Z = np.random.default_rng(0).normal(size=(6, 4))
W, T, P = np.arange(1.0, 7), np.linspace(0, 2, 6), [2.0, 0.7, 0.1]
LABELS = np.array([3, 0, -100, 1, 2, 2])
ROWS, COLUMNS, NAMES = list("abcdef"), list("uvwx"), ["height", "rate", "floor"]
FRAME = pd.DataFrame(Z, ROWS, COLUMNS)
DATA = xr.DataArray(Z, {"row": ROWS, "column": COLUMNS}, name="z")


def _decay(t, p):
    height, rate, floor = p
    return height * np.exp(-rate * t) + floor


def _weighted(z, w):
    return w * actop.logsumexp(z)


def _misfit(t, y, p):
    return 0.5 * ((_decay(t, p) - y) ** 2).sum()


def _linear(x, p):
    return (x * p[1:]).sum(axis=-1) + p[0]


def _apart(x, y):
    return x.sum(axis=-1) - y.sum(axis=-1)


decay, weighted, misfit, linear, apart = map(
    actop.activation, (_decay, _weighted, _misfit, _linear, _apart)
)
steps = actop.activation(lambda x: x[1:] - x[:-1])
pick = actop.activation(lambda z, at: np.take_along_axis(z, at, axis=-1))


def _pandas(x):
    return (pd.Series if x.ndim == 1 else pd.DataFrame)(x)


def _xarray(x):
    return xr.DataArray(x, dims=("row", "column")[: x.ndim])


CONTAINERS = {
    "masked": np.ma.masked_array,
    "subclass": lambda x: x.view(type("Tagged", (np.ndarray,), {})),
    "pandas": _pandas,
    "xarray": _xarray,
    "variable": lambda x: _xarray(x).variable,
    "dask": lambda x: da.from_array(x, chunks=2),
    "dask masked": lambda x: da.ma.masked_invalid(da.from_array(x, chunks=2)),
    "dask frame": lambda x: dd.from_pandas(_pandas(x), npartitions=2),
    "lazy xarray": lambda x: _xarray(x).chunk(2),
}
CALLS = {
    "per row": lambda c: [weighted(c(Z), c(W)), *weighted.backward(c(T), c(Z), c(W))],
    "all axes": lambda c: [actop.softmax(c(Z), axis=(0, 1)), actop.logsumexp(c(Z), axis=(0, 1))],
    "unpacked": lambda c: [decay(c(T), P), *decay.backward(c(W), c(T), P)],
    "curve": lambda c: [
        *decay.value_and_grad(c(T), P, wrt="p"),
        decay.jacobian(c(T), P, wrt="p"),
        decay.hessian(c(T), P, wrt="p"),
    ],
    "likelihood": lambda c: [
        *misfit.value_and_grad(c(T), c(W), P, wrt="p"),
        misfit.backward(2.0, c(T), c(W), P, wrt="y"),
        misfit.hessian(c(T), c(W), P, wrt="p"),
    ],
    "element-wise": lambda c: [
        *actop.prelu.value_and_grad(c(Z), 0.5, wrt="weight"),
        actop.prelu.jacobian(c(Z), 0.5, wrt="weight"),
    ],
    "cross entropy": lambda c: [
        actop.cross_entropy(c(Z), c(LABELS), reduction="none"),
        *actop.cross_entropy.value_and_grad(c(Z), c(LABELS), wrt="logits"),
    ],
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("call", CALLS)
def test_containers_give_what_plain_arrays_give(call, kind):
    if (call, kind) == ("cross entropy", "dask masked"):
        with pytest.raises(TypeError, match="a gather has none"):
            CALLS[call](CONTAINERS[kind])
        return
    results = CALLS[call](CONTAINERS[kind])
    assert all(dask.is_dask_collection(y) == ("dask" in kind or "lazy" in kind) for y in results)
    for y, expected in zip(results, CALLS[call](np.asarray), strict=True):
        assert_allclose(np.asarray(*dask.compute(y)), expected, rtol=1e-12, atol=1e-14, strict=True)


def test_a_series_for_each_row_meets_the_index():
    w = pd.Series(W, ROWS)[:0:-1]
    assert_series_equal(weighted(FRAME, w), _weighted(FRAME, w))
    dz, dw = weighted.backward(pd.Series(T, ROWS)[::-1], FRAME, pd.Series(W, ROWS)[::-1])
    expected = weighted.backward(T, Z, W)
    assert_frame_equal(dz, pd.DataFrame(expected[0], ROWS, COLUMNS))
    assert_series_equal(dw, pd.Series(expected[1], ROWS)[::-1])


@pytest.mark.parametrize(
    "w",
    [
        xr.DataArray(W, {"row": ROWS})[:0:-1],
        xr.DataArray([1.0, 2], dims="other"),
        xr.DataArray(2.0, {"when": 3}),
    ],
    ids=["row", "other", "scalar"],
)
def test_an_input_for_each_row_meets_by_name(w):
    expected = _weighted(DATA, w)
    xr.testing.assert_allclose(weighted(DATA, w), expected)
    dw = weighted.backward(xr.ones_like(expected), DATA, w, wrt="w")
    total = _weighted(DATA, xr.ones_like(w)).sum(set(expected.dims) - set(w.dims))
    xr.testing.assert_allclose(dw, total)


def test_plain_arrays_meet_dimensions_by_position():
    w = xr.DataArray(W, {"row": ROWS})
    xr.testing.assert_allclose(weighted(Z, w), _weighted(Z, w))
    xr.testing.assert_allclose(weighted(DATA, W), _weighted(DATA, W))
    assert actop.cross_entropy(Z, w.copy(data=LABELS), reduction="none").dims == ("row",)
    xr.testing.assert_allclose(actop.softmax.backward(Z, DATA), actop.softmax.backward(DATA, DATA))


def test_the_axis_counts_in_the_array_that_is_reduced():
    def formula(w, z):
        return actop.softmax(z * w) + w

    for w in (DATA[0].drop_vars("row"), DATA[:, 0].drop_vars("column"), DATA.T):
        xr.testing.assert_allclose(actop.activation(formula)(w, DATA), formula(w, DATA))


def test_rows_that_are_reduced_apart_are_not_aligned():
    other = FRAME[::-1].set_axis(list("pqrs"), axis=1)
    assert_series_equal(apart(FRAME, other), FRAME.sum(axis=1) - other.sum(axis=1))
    for y in (DATA[::-1, :2], DATA.rename(column="other")):
        xr.testing.assert_allclose(apart(DATA, y), _apart(DATA, y))


def test_a_join_that_would_change_a_reduction_is_refused():
    weight = pd.Series(W[:5], [*COLUMNS, "y"])
    with pytest.raises(ValueError, match="reduces along that axis before they meet"):
        actop.layer_norm(FRAME, weight)
    with pytest.raises(ValueError, match="reduces along that axis before they meet"):
        actop.layer_norm(DATA, xr.DataArray(W[:3], {"column": COLUMNS[:3]}))
    with pytest.raises(ValueError, match="meet by name"):
        weighted(DATA[:4], DATA[0])
    with pytest.raises(ValueError, match="meet by name"):
        actop.activation(lambda x: x - x.mean(axis=-1))(DATA[:4])


def test_a_series_of_parameters_is_taken_by_position():
    t, p = pd.Series(T, ROWS, name="t"), pd.Series(P, NAMES, name="p")
    assert_series_equal(decay(t, p), _decay(t, p))
    assert type(decay(T, p)) is np.ndarray
    expected = pd.Series(decay.backward(1.0, T, P, wrt="p"), NAMES, name="p")
    assert_series_equal(decay.value_and_grad(t, p, wrt="p")[1], expected)
    jacobian = pd.DataFrame(decay.jacobian(T, P, wrt="p"), ROWS, NAMES)
    assert_frame_equal(decay.jacobian(t, p, wrt="p"), jacobian)
    hessian = pd.DataFrame(decay.hessian(T, P, wrt="p"), NAMES, NAMES)
    assert_frame_equal(decay.hessian(t, p, wrt="p"), hessian)
    lazy = dd.from_pandas(t, 2)
    assert_series_equal(decay.backward(1.0, lazy, p, wrt="p").compute(), expected)
    assert_frame_equal(decay.hessian(lazy, p, wrt="p").compute(), hessian)
    with pytest.raises(TypeError, match="partitions have no positions"):
        steps(lazy)


@pytest.mark.parametrize("dim", ["parameter", "row"])
def test_a_data_array_of_parameters_is_taken_by_position(dim):
    t, p = xr.DataArray(T, {"row": ROWS}, name="t"), xr.DataArray(P, {dim: NAMES})
    xr.testing.assert_identical(decay(t, p), t.copy(data=decay(T, P)))
    dp = decay.backward(1.0, t, p, wrt="p")
    xr.testing.assert_identical(dp, p.copy(data=decay.backward(1.0, T, P, wrt="p")))
    last = {"parameter": NAMES} if dim == "parameter" else {}
    expected = xr.DataArray(
        decay.jacobian(T, P, wrt="p"), {"row": ROWS, **last}, ("row", *(last or ["wrt"])), name="t"
    )
    xr.testing.assert_identical(decay.jacobian(t, p, wrt="p"), expected)


def test_a_datasets_variables_share_the_parameters():
    data = xr.Dataset({"a": ("row", T), "b": ("row", W)}, attrs={"by": "me"})
    y, dp = decay.value_and_grad(data, P, wrt="p")
    xr.testing.assert_allclose(y, _decay(data, P))
    assert y.attrs == data.attrs
    assert_allclose(dp, decay.backward(1.0, np.r_[T, W], P, wrt="p"))
    with pytest.raises(TypeError, match="takes no Dataset"):
        decay.hessian(data, P, wrt="p")


def test_a_slice_must_have_the_labels_that_it_meets():
    p = pd.Series(W[:5], ["offset", *COLUMNS])
    assert_allclose(linear(FRAME, p), _linear(Z, W[:5]))
    named = xr.DataArray(p, dims="column")
    assert_allclose(linear(DATA, named), _linear(Z, W[:5]))
    tail = actop.activation(lambda x: 2 * x[1:])
    assert_series_equal(tail(p), 2 * p[1:])
    xr.testing.assert_identical(tail(DATA), 2 * DATA[1:])
    for call in (
        lambda: linear(FRAME, p[::-1]),
        lambda: linear(DATA, named[::-1]),
        lambda: steps(p),
        lambda: steps(named),
    ):
        with pytest.raises(ValueError, match="slices it by position"):
            call()
    with pytest.raises(TypeError, match="might mean a column"):
        decay(T[:4], FRAME[:3])


@pytest.mark.parametrize("dtype", ["int64", "Int64", "int8[pyarrow]"])
def test_labels_align_and_stay_integers(dtype):
    labels = pd.Series(LABELS, ROWS, dtype)[::-1]
    expected = pd.Series(actop.cross_entropy(Z, LABELS, reduction="none"), ROWS)
    assert_series_equal(actop.cross_entropy(FRAME, labels, reduction="none"), expected)
    with pytest.raises(ValueError, match="an index cannot be missing"):
        actop.cross_entropy(FRAME, labels[1:])


def test_labels_meet_logits_by_name():
    logits = xr.DataArray(Z.reshape(2, 3, 4), {"t": [0, 1, 2]}, ("batch", "t", "class"))
    labels = xr.DataArray(LABELS.reshape(2, 3), {"t": [0, 1, 2]}, ("batch", "t"))
    expected = labels.copy(data=actop.cross_entropy(logits.data, labels.data, reduction="none"))
    actual = actop.cross_entropy(logits, labels.T[::-1], reduction="none")
    xr.testing.assert_allclose(actual, expected)


def test_a_gather_takes_positions():
    at = abs(LABELS[:, None]) % 4
    expected = np.take_along_axis(Z, at, axis=-1)
    assert_allclose(pick(FRAME, pd.DataFrame(at, ROWS)[::-1]), expected)
    assert_allclose(pick(DATA, xr.DataArray(at, {"row": ROWS}, ("row", "k"))[::-1]), expected)
    assert_allclose(pick(da.from_array(Z, 2), at).compute(), expected)
    with pytest.raises(TypeError, match="z has a mask, and a gather has none"):
        pick(np.ma.masked_less(Z, 0), at)


@pytest.mark.parametrize("wrap", [np.ma.asarray, CONTAINERS["dask"]], ids=["masked", "dask"])
def test_masked_places_are_left_out_of_a_fit(wrap):
    kept = np.array([1, 1, 0, 0, 1, 0], bool)
    t = wrap(np.ma.masked_invalid(np.where(kept, T, np.nan)))
    for call in (
        lambda t, y: misfit.value_and_grad(t, y, P, wrt="p"),
        lambda t, y: [misfit.hessian(t, y, P, wrt="p"), decay.hessian(t, P, wrt="p")],
        lambda t, y: [decay.backward(y, t, P, wrt="p")],
    ):
        for actual, expected in zip(dask.compute(*call(t, W)), call(T[kept], W[kept]), strict=True):
            assert_allclose(np.ma.filled(actual, np.nan), expected)
    (jacobian,) = dask.compute(decay.jacobian(t, P, wrt="p"))
    assert (jacobian.mask == ~kept[:, None]).all()
    assert_allclose(jacobian[kept], decay.jacobian(T[kept], P, wrt="p"))


def test_masks_follow_slices_and_rows():
    x = np.ma.masked_equal(W**2, 9)
    assert steps(x).tolist() == (x[1:] - x[:-1]).tolist()
    assert steps.backward(1.0, x).tolist() == [-1, 1, None, -1, 0, 1]
    z = np.ma.masked_less(Z, -0.5)
    out = np.ma.ones(6)
    assert weighted(z, x, out=out, accumulate=True) is out
    assert_allclose(out.filled(0), (1 + _weighted(z, x)).filled(0))
    assert_allclose(apart(z, 2 * z), _apart(z, 2 * z))
    with pytest.raises(
        ValueError, match="x has a mask, but one of the reductions does not read it"
    ):
        apart(z, Z)


def test_dask_joins_no_blocks_that_it_can_add_up():
    def largest_block(results):
        blocks = dask.get(graph := dict(results.__dask_graph__()), list(graph))
        return max(block.size for block in blocks if isinstance(block, np.ndarray))

    t, z = (da.random.default_rng(0).random(shape, chunks=20) for shape in (100, (100, 2)))
    for y in (*misfit.value_and_grad(t, t, P, wrt="p"), misfit.hessian(t, t, P, wrt="p")):
        assert largest_block(y) == 20
    assert largest_block(actop.cross_entropy(z, (t > 0.5).astype(int))) == 40
    assert largest_block(actop.softmax(t)) == 100


def test_dask_with_slices_and_unknown_lengths():
    x = da.from_array(W**2, 2)
    assert_allclose(steps.backward(T[1:], x).compute(), steps.backward(T[1:], W**2))
    some, known = x[x > 2], W[1:] ** 2
    results = dask.compute(*misfit.value_and_grad(some, some, da.from_array(P, 1), wrt="p"))
    for actual, expected in zip(
        results, misfit.value_and_grad(known, known, P, wrt="p"), strict=True
    ):
        assert_allclose(actual, expected)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        decay.jacobian(some, P, wrt="p")
