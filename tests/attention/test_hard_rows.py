import math
from functools import partial

import numpy as np
import pytest

import actop
from actop.interop.route import run
from actop.ops.attention.op import Attention
from actop.ops.attention.vendors import _Menders
from tests.attention import reference
from tests.attention.reference import assert_near, check, exact, normal, qkv


def results(kind, arrays, mask=None, **options):
    """The result of a plain call, and the three gradients."""
    operands, mask = list(map(kind.send, arrays.values())), mask is not None and kind.send(mask)
    options["mask"] = None if mask is False else mask
    y = actop.attention(*operands, **options)
    dy = kind.send(*normal(np.random.default_rng(1), y.shape, dtype=arrays["q"].dtype))
    return list(map(kind.fetch, (y, *actop.attention.backward(dy, *operands, **options))))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_huge_scores(kind, rng, offset, queries):
    """Integers make the scores exact, so the weights must keep all their digits."""
    arrays = qkv(rng, queries, 600, 8)
    arrays["q"], arrays["k"] = arrays["q"].round(), arrays["k"].round()
    arrays["q"][..., 0], arrays["k"][..., 0] = 1, offset
    arrays["k"][:, :300, 0] *= -1
    y, _, _, dv = results(kind, arrays, scale=1.0)
    q, k, v = (exact(x).requires_grad_() for x in arrays.values())
    expected = reference.attention(q, k, v, scale=1.0)
    expected.backward(exact(*normal(np.random.default_rng(1), y.shape)))
    assert_near(y, expected, slack=1 if kind.name != "cuda" else 100)  # torch's has base 2
    assert_near(dv, v.grad)


@pytest.mark.parametrize("queries", [1, 40])
def test_products_that_overflow_float16_before_the_scale(kind, rng, queries):
    arrays = qkv(rng, queries, 40, 64, dtype="f2")
    arrays["q"], arrays["k"] = arrays["q"] + 100, arrays["k"] + 100
    check(kind, arrays, ("v",), scale=1e-3, causal=True)


def test_a_row_whose_first_blocks_are_masked(kind, rng):
    firsts = np.r_[0, 1099, rng.integers(500, 1100, 18)][:, None]
    arrays = qkv(rng, 20, 1100) | {"mask": np.where(np.arange(1100) >= firsts, -50, -np.inf)}
    check(kind, arrays, slack=4)


def test_a_row_of_the_lowest_finite_mask_is_an_even_mean(kind, rng):
    arrays, mask = qkv(rng, 20, 30), np.full((20, 30), np.finfo("f4").min)
    y, _, _, dv = results(kind, arrays, mask)
    np.testing.assert_allclose(y, arrays["v"].mean(1, keepdims=True).repeat(20, 1), atol=1e-6)
    (dy,) = normal(np.random.default_rng(1), y.shape)
    np.testing.assert_allclose(dv, dy.sum(1, keepdims=True).repeat(30, 1) / 30, atol=1e-6)


def test_a_query_that_sees_no_key(backend, rng):
    arrays, mask = qkv(rng, 12, 8), np.ones((12, 8), bool)
    mask[7], empty = False, [0, 1, 2, 3, 7]
    clean = results(backend, arrays, mask, causal=True)
    arrays["q"][:, empty] = np.nan
    y, dq, *_ = found = results(backend, arrays, mask, causal=True)
    assert not y[:, empty].any()
    assert not dq[:, empty].any()
    np.testing.assert_equal(found, clean)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("queries", [1, 12])
def test_padding_that_holds_no_numbers(backend, rng, queries, bad):
    arrays, is_real = qkv(rng, queries, 8), np.arange(8) % 3 != 1
    clean = results(backend, arrays, is_real, causal=True)
    arrays["k"][:, ~is_real] = arrays["v"][:, ~is_real] = bad
    masks = is_real, np.where(is_real, 0, -np.inf).astype("f4")
    for mask in masks[: 1 if backend.name == "emulated" else 2]:
        y, *gradients = results(backend, arrays, mask, causal=True)
        np.testing.assert_allclose(y, clean[0], rtol=0, atol=1e-6 * (backend.name != "numpy"))
        np.testing.assert_equal(gradients, clean[1:])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_reaches_just_the_queries_that_see_it(kind, rng, name, window, dtype):
    arrays = qkv(rng, 300, 300, 40, batch=(1, 2), dtype=dtype)
    expected = reference.attention(*map(exact, arrays.values()), causal=True, window=window)
    arrays[name][0, 1, 101, 35] = np.nan
    expected[0, 1, 101 : 101 + (window or 300), slice(None) if name == "k" else 35] = math.nan
    y = kind.fetch(actop.attention(*map(kind.send, arrays.values()), causal=True, window=window))
    np.testing.assert_allclose(y, expected, atol=3e-3 if dtype == "f2" else 1e-5)


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_gpu_mends_the_rows_of_dq_that_cannot_see_a_nan(emulated, rng, name):
    arrays = qkv(rng, 40, 40, 36, 5, batch=(1, 2), of_keys=(1, 1))
    (dy,), (q, k, v) = normal(rng, (1, 2, 40, 5)), map(exact, arrays.values())
    reference.attention(q.requires_grad_(), k, v, causal=True).backward(exact(dy))
    arrays[name][0, 0, 35, 3] = q.grad[..., 35:, :] = math.nan
    dq = np.full_like(arrays["q"], np.nan)
    run(
        _Menders.of(Attention.of(None, True, None, False, None, None)).dq,
        (dy, *arrays.values(), 0.0),
        dq,
    )
    np.testing.assert_allclose(dq, q.grad, atol=1e-5)


def test_a_score_may_hide_a_pair(kind, rng):
    arrays, j = qkv(rng, 20, 30), np.arange(30, dtype="f4")
    expected = reference.attention(*(exact(x[:, :25]) for x in arrays.values()))
    arrays["k"][:, 25:] = arrays["v"][:, 25:] = np.nan
    score = actop.activation(lambda s, j: np.where(j < 25, s, -np.inf))
    y, *gradients = results(kind, arrays, score=partial(score, j=kind.send(j)))
    assert_near(y, expected)
    assert np.isfinite(np.concatenate(gradients, 1)).all()


def test_a_nan_whose_weight_underflows_is_still_seen(kind):
    q, k = np.ones((9, 1), "f4"), np.array([[0], [-500]], "f4")
    arrays = {"q": q, "k": k, "v": np.array([[1], [np.nan]], "f4")}
    assert np.isnan(results(kind, arrays, window=99)[0]).all()


@pytest.mark.parametrize(
    "sizes",
    [
        (0, 5, 4, 4, (2,)),
        (5, 0, 4, 4, (2,)),
        (0, 0, 4, 4, ()),
        (3, 5, 4, 0, ()),
        (3, 5, 4, 4, (0,)),
    ],
)
def test_empty_arrays(kind, rng, sizes):
    check(kind, qkv(rng, *sizes), causal=True)
