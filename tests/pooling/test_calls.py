"""Pooling's arguments, containers and tools. `tests/ways` has its dtypes, `out` and compilers."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from tests.convolution.reference import last
from tests.support import assert_planned_once

X = np.random.default_rng(0).normal(size=(2, 3, 6, 8))


@pytest.fixture(params=[actop.max_pool2d, actop.avg_pool2d], ids=repr)
def pool(request):
    return request.param


def stock(pool, x, *options):
    return getattr(F, pool.__name__)(torch.as_tensor(x), *options)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[0, 0], {}, ValueError, r"x must be \(batch, channels"),
        (3.0, {}, ValueError, r"x must be \(batch, channels"),
        (X[:, :, :0], {}, ValueError, "height must be from 1"),
        (X, {"kernel_size": (2, 9)}, ValueError, "a window of 9 does not fit x's width of 8"),
        (X, {"kernel_size": 0}, ValueError, "kernel_size must be from 1"),
        (X, {"kernel_size": 2.0}, TypeError, "kernel_size takes whole numbers"),
        (X, {"kernel_size": (2, 2.0)}, TypeError, "kernel_size takes whole numbers"),
        (X, {"kernel_size": (2, 2, 2)}, ValueError, "a number or a pair"),
        (X, {"kernel_size": 2**20, "padding": 2**19}, ValueError, r"at most 2\^30 elements"),
        (X, {"stride": True}, TypeError, "stride takes whole numbers"),
        (X, {"padding": 2}, ValueError, "at most half of kernel_size"),
        (X, {"padding": "same"}, TypeError, "padding takes whole numbers"),
        (X, {"ceil_mode": 1}, TypeError, "ceil_mode must be True or False"),
        (X, {"out": np.empty((2, 3, 3, 3))}, ValueError, r"out must have shape \(2, 3, 3, 4\)"),
        (X * 1j, {}, TypeError, "real numbers"),
        (np.ma.masked_less(X, 0), {}, TypeError, "masked array"),
    ],
)
def test_bad_calls(pool, x, options, error, message):
    pool(X, 2, 1)  # whose cached options must not answer for an equal float or bool
    with pytest.raises(error, match=message):
        pool(x, **{"kernel_size": 2} | options)


def test_dy_has_the_results_shape_or_is_a_number(pool):
    y, backward = pool.vjp(X, 2)
    assert np.array_equal(backward(2), backward(np.full_like(y, 2)))
    with pytest.raises(ValueError, match="dy must have the output's shape"):
        backward(X)


def test_the_layout_is_kept(pool):
    for x in (last(X), last(X)[0]):
        y, backward = pool.vjp(x, 2)
        assert y.strides[-3] == backward(y.copy()).strides[-3] == x.itemsize
    assert pool(X, 2).flags.c_contiguous


def test_empty_arrays_and_huge_strides(pool):
    for x in (X[:0], X[:, :0]):
        y, backward = pool.vjp(x, 2)
        assert (y.shape, backward(y).shape) == ((*x.shape[:2], 3, 4), x.shape)
    y, backward = pool.vjp(X, 2, 2**31 - 1)
    assert np.array_equal(y, pool(X, 2)[..., :1, :1])
    assert np.allclose(backward(1.0)[..., :2, :2].sum(), backward(1.0).sum())


def test_out_may_overlap(pool):
    x, expected = X.copy(), pool(X, 3, 1, 1)
    assert np.array_equal(pool(x, 3, 1, 1, out=x), expected)
    dy, x, dx = expected.copy(), X.copy(), pool.backward(expected, X, 3, 1, 1)
    assert np.array_equal(pool.backward(dy, X, 3, 1, 1, out=dy), dx)
    assert np.array_equal(pool.backward(expected, x, 3, 1, 1, out=x), dx)


def test_a_repeated_call_and_a_pickle(pool):
    assert_planned_once(partial(pool, X, [3, 2], np.int64(2)))
    assert pickle.loads(pickle.dumps(pool)) is pool


def test_containers(pool):
    lazy = pytest.importorskip("dask.array").from_array(X, chunks=(1, 2, 3, 3))
    assert pool(lazy, 3, 2).chunks == ((1, 1), (2, 1), (2,), (3,))
    for x in (lazy, X.tolist(), pytest.importorskip("xarray").DataArray(X)):
        assert np.array_equal(pool(x, 3, 2), pool(X, 3, 2))


def test_autograd_runs_actops_kernels_to_any_order(pool):
    x = torch.tensor(X[:1, :2], requires_grad=True)
    function = partial(pool, kernel_size=3, stride=2, padding=1)
    assert "actop" in function(x).grad_fn.name()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x) ** 2, x)


@pytest.mark.parametrize(("dtype", "dy"), [(torch.float64, 1e-60), (torch.bfloat16, 0.1)])
def test_a_gradient_that_torch_follows_keeps_its_digits(pool, dtype, dy):
    x, window = torch.randn(1, 40, 40, dtype=dtype), (31, 1, 15)
    expected, close = pool.backward(dy, x, *window), {"rtol": torch.finfo(dtype).eps * 4, "atol": 0}
    close["rtol"] += 1e-13
    torch.testing.assert_close(pool.backward(dy, x.requires_grad_(), *window), expected, **close)
    found = torch.func.grad(lambda x: (pool(x, *window) * dy).sum())(x)
    torch.testing.assert_close(found, expected, **close)


@pytest.mark.filterwarnings("ignore")
def test_a_gradient_can_be_exported_and_traced(pool):
    class Module(torch.nn.Module):
        def forward(self, dy, x):
            return pool.backward(dy, x, 2)

    first, later = ((torch.randn(1, 2, 2, 2), torch.randn(1, 2, 4, 4)) for _ in range(2))
    for graph in (torch.export.export(Module(), first).module(), torch.jit.trace(Module(), first)):
        assert torch.equal(graph(*later), Module()(*later))


@pytest.mark.parametrize(
    ("window", "flags"),
    [
        (((1024, 1024),), {}),
        (((7, 9), (4, 5), (3, 2)), {"ceil_mode": True}),
        (((8, 8), 3, 4), {"ceil_mode": True, "count_include_pad": False}),
    ],
)
def test_a_large_average_that_torch_follows_is_within_the_bound(window, flags):
    x = torch.full((1, 1, 1024, 1024), 0.1) + torch.rand(1024) / 1000
    found = torch.vmap(lambda x: actop.avg_pool2d(x, *window, **flags))(x)
    expected, bound = F.avg_pool2d(x.double(), *window, **flags), sum(window[0]) * torch.finfo().eps
    torch.testing.assert_close(found.double(), expected, rtol=bound, atol=0)


def test_tools_see_torchs_own(pool):
    x = torch.tensor(X)
    expected = stock(pool, x, 2)
    assert torch.equal(torch.vmap(lambda x: pool(x, 2))(x), expected)
    assert torch.allclose(torch.fx.symbolic_trace(lambda x: pool(x, 2))(x), expected)
    assert pool(x.to("meta"), 2).shape == expected.shape
    compiled = torch.compile(
        lambda x: pool(x, 2), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for each in (x, x[:, :, 1:, 3:]):
        assert torch.equal(compiled(each), stock(pool, each, 2))
