"""Results and gradients against the reference."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch

import actop
from actop.kernels.attention import cpu_steps
from actop.ops.attention import blocks
from tests.attention import reference
from tests.attention.reference import alibi, biased, capped, check, exact, normal, qkv
from tests.support import assert_same_bits

BANDS = [{}, {"causal": True}, {"window": 70}, {"causal": True, "window": 9}]
SEEDS = int(os.environ.get("ACTOP_TEST_SEEDS", "1"))


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize("lengths", [(1, 1), (1, 1100), (5, 2100), (37, 37), (410, 600), (300, 70)])
def test_lengths(kind, rng, lengths, band):
    check(kind, qkv(rng, *lengths), **band)


@pytest.mark.parametrize("queries", [1, 3, 50])
@pytest.mark.parametrize("heads", [(1, 1), (3, 5), (24, 72), (80, 17), (600, 130), (0, 4)])
def test_head_sizes(kind, rng, queries, heads):
    check(kind, qkv(rng, queries, 150, *heads), causal=True)


@pytest.mark.parametrize("queries", [2, 130])
@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f8"])
def test_float_types(kind, rng, dtype, queries):
    assert check(kind, qkv(rng, queries, 130, 24, dtype=dtype), causal=True).dtype == dtype


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    "batches",
    [
        ((), (), ()),
        ((2, 6), (2, 2), (2, 2)),
        ((2, 6), (1,), (2, 1)),
        ((8,), (2,), (4,)),
        ((1,), (3, 2), (2,)),
        ((3, 2), (), ()),
        ((), (), (3,)),
        ((2, 1, 3, 2, 4), (2, 1, 2, 2), (1,)),
        ((130,), (), ()),
    ],
    ids=str,
)
def test_shared_and_broadcast_heads(kind, rng, batches, queries):
    shapes = [(*batch, n, 8) for batch, n in zip(batches, (queries, 70, 70), strict=True)]
    check(kind, dict(zip("qkv", normal(rng, *shapes), strict=True)), causal=True)


@pytest.mark.parametrize("shape", [(), (300,), (2, 1, 1, 300), (60, 1), (60, 300), (4, 60, 300)])
def test_masks(kind, rng, shape):
    arrays, is_shown = qkv(rng, 60, 300, batch=(2, 4), of_keys=(2, 2)), rng.random(shape) < 0.7
    check(kind, arrays | {"mask": np.asarray(is_shown)}, (), causal=True)
    added = np.where(is_shown, rng.standard_normal(shape), -np.inf).astype("f4")
    check(kind, arrays | {"mask": added}, ("q", "k", "v", "mask"), causal=True)


def test_masks_that_hide_whole_blocks(kind, rng):
    documents = np.repeat(np.arange(6), [1, 300, 7, 33, 270, 90])
    is_same = documents[:, None] == documents
    for mask in (
        is_same,
        is_same[::-1].copy(),
        (documents % 3 == 2),
        np.asfortranarray(is_same[:, ::-1]),
    ):
        check(kind, qkv(rng, 701, 701) | {"mask": mask}, (), causal=True)
    check(kind, qkv(rng, 701, 701) | {"mask": np.where(is_same, 0, -np.inf).astype("f4")})


@pytest.mark.parametrize("scale", [0.0, -0.3, 2])
def test_scales(kind, rng, scale):
    check(kind, qkv(rng, 40, 40), causal=True, scale=scale, slack=4)


def test_a_soft_cap(kind, rng):
    check(kind, qkv(rng, 100, 300), score=capped, scale=2.0, causal=True, slack=4)


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16])
def test_alibi_keeps_its_positions_exact(kind, rng, dtype):
    further = {
        "i": np.arange(2960, 3000)[:, None],
        "j": np.arange(3000),
        "slope": np.array([0.9, 0.01], "f4")[:, None, None],
    }
    arrays = qkv(rng, 40, 3000, dtype=dtype) | further
    assert check(kind, arrays, ("q", "v", "slope"), score=alibi, slack=8).dtype == dtype


@pytest.mark.parametrize("shape", [(), (2, 1, 1), (400, 1), (3, 1, 1, 520), (400, 520)], ids=str)
@pytest.mark.parametrize("partials", [0, 2**22])
def test_the_gradient_of_a_further_input(kind, rng, monkeypatch, shape, partials):
    monkeypatch.setattr(cpu_steps, "_MOST_PARTIALS", partials)
    arrays = qkv(rng, 400, 520, 8 + bool(partials), batch=(3, 2))
    arrays["bias"] = np.asarray(*normal(rng, shape))
    check(kind, arrays, ("bias", "k"), score=biased, causal=True, slack=4)


@pytest.mark.parametrize("wrt", [("q",), ("v", "k")])
def test_some_gradients(kind, rng, wrt):
    check(kind, qkv(rng, 30, 50), wrt)


def test_the_gpus_blocks(emulated, rng, monkeypatch):
    check(emulated, qkv(rng, 24, 24, 5, 3, batch=(3, 4), of_keys=(3, 2)))
    check(emulated, qkv(rng, 48, 24, 5, 3, batch=(1,), of_keys=(2,)), causal=True)
    monkeypatch.setattr(blocks, "_MOST_SCORES", 500)
    monkeypatch.setattr(blocks, "_ENOUGH_QUERIES", 8)
    arrays = qkv(rng, 27, 24, 5, 3, batch=(3, 4), of_keys=(1, 2))
    arrays |= {"bias": normal(rng, (4, 1, 24))[0], "mask": rng.random((3, 1, 27, 24)) < 0.8}
    check(emulated, arrays, ("q", "k", "v", "bias"), score=biased, causal=True, window=6)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls(kind, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        queries, keys = (int(rng.choice([1, 2, 9, 70, 700]) * rng.random()) + 1 for _ in range(2))
        heads, group = rng.integers(1, 4, 2)
        batch = int(rng.integers(1, 3)), int(heads * group)
        of_keys = int(rng.choice([1, batch[0]])), int(heads)
        arrays = qkv(rng, queries, keys, *rng.integers(1, 70, 2), batch, of_keys)
        shape = np.where(rng.random(4) < 0.5, 1, (*batch, queries, keys))
        if has_mask := rng.random() < 0.5:
            runs = np.cumsum(rng.random(shape) < rng.choice([0.01, 0.5]), -1) % 2
            arrays["mask"] = np.where(runs == rng.integers(2), -np.inf, rng.random(shape)).astype(
                "f4"
            )
        window = int(rng.integers(1, 400)) if rng.random() < 0.5 else None
        wrt = ("q", "k", "v", "mask")[: 3 + has_mask]
        check(kind, arrays, wrt, causal=rng.random() < 0.5, window=window, slack=4)


@pytest.mark.parametrize("size", [1, 30, 1e4])
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (64, 3), (64, 5000)])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_stated_bound(kind, rng, dtype, size, queries, keys):
    """docs/attention.md states it."""
    arrays = qkv(rng, queries, keys, 32, dtype=dtype)
    arrays["q"] *= size
    y = kind.fetch(actop.attention(*map(kind.send, arrays.values()))).astype("f8")
    q, k, v = map(exact, arrays.values())
    reach = (q.abs() @ k.abs().mT).amax(-1, keepdim=True) / 32**0.5
    relative = 2.0**-24 * (2 * (32 + 4) * reach + 2 * keys + 32)
    relative += 2.0**-11 * (dtype == "f2") * (1 if kind.name == "numpy" else 2)
    error = (exact(y) - reference.attention(q, k, v)).abs()
    assert (error <= relative * reference.attention(q, k, v.abs()) + 2.0**-25).all()


def test_a_long_row_of_equal_terms_keeps_its_digits():
    q, k, v = np.zeros((9, 4), "f4"), np.zeros((10**6, 4), "f4"), np.full((10**6, 4), 0.1, "f4")
    np.testing.assert_allclose(actop.attention(q, k, v), v[:9], rtol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(2, 4000), (900, 900)])
def test_no_bit_depends_on_the_threads(rng, parallel_launches, queries, keys):
    arrays = qkv(rng, queries, keys, batch=(2,), of_keys=(1,))
    mask, dy = normal(rng, (keys,), (2, queries, 16))
    found = []
    for threads in (1, 2):
        actop.set_num_threads(threads)
        actop.arrays.execute.forget_plans()
        y, backward = actop.attention.vjp(*arrays.values(), mask=mask, causal=True)
        found.append((y, *backward(dy, wrt=("q", "k", "v", "mask"))))
        assert_same_bits(y, actop.attention(*arrays.values(), mask=mask, causal=True))
    assert parallel_launches
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)


def test_a_rows_bits_do_not_depend_on_the_other_queries(rng):
    q, k, v = map(torch.tensor, qkv(rng, 700, 700).values())
    whole = actop.attention(q, k, v, causal=True)
    assert_same_bits(actop.attention(q[:1, 611:], k[:1], v[:1], causal=True), whole[:1, 611:])
