"""Attention in torch's float64, with every score stored, and a check of any call against it."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import torch

import actop


def capped(s):
    return 5 * torch.tanh(s / 5)


def alibi(s, i, j, slope):
    return s - slope * abs(i - j)


def biased(s, bias):
    return s * torch.sigmoid(bias) + bias


def visible(queries, keys, causal=False, window=None):
    lag = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((lag >= 0) | (not causal)) & (lag.abs() < (window or math.inf))


def for_each_head(x, q):
    is_shared = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if is_shared else x


def attention(q, k, v, mask=None, causal=False, window=None, scale=None, score=None, **further):
    k, v = for_each_head(k, q), for_each_head(v, q)
    z = q @ k.mT * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    z = score(z, **further) if score else z
    if mask is not None:
        z = z.where(mask, -math.inf) if mask.dtype is torch.bool else z + mask
    z = z.where(visible(*z.shape[-2:], causal, window).to(z.device), -math.inf)
    has_key = (z > -math.inf).any(-1, keepdim=True)
    return (z.where(has_key, 0).softmax(-1) * has_key) @ v


def is_float(array):
    return array.dtype.kind not in "biu"


def exact(array):
    if not isinstance(array, np.ndarray):
        return array
    return torch.tensor(array.astype("f8") if is_float(array) else array.copy())


def normal(rng, *shapes, dtype="f4"):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_near(actual, expected, dtype=None, slack=1):
    """Within some roundings of the largest value, in the coarser of its own type and `dtype`."""
    expected = expected.numpy(force=True)
    assert actual.shape == expected.shape
    epsilon = max(float(ml_dtypes.finfo(each).eps) for each in (actual.dtype, dtype or "f8"))
    tolerance = slack * epsilon * (3 if epsilon > 1e-4 else 60) * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual.astype("f8"), expected, rtol=0, atol=tolerance)


def check(kind, arrays, wrt=("q", "k", "v"), score=None, slack=1, **options):
    """Compares the result and the gradients. `arrays` has q, k, v, and any others by name."""
    sent = {name: kind.send(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}
    operands = [sent.pop(name) for name in "qkv"]
    own = options | {"mask": sent.pop("mask", None), "score": score and partial(score, **sent)}
    wide = {name: exact(x) for name, x in arrays.items()}
    moving = [wide[name].requires_grad_() for name in wrt]
    expected = attention(**wide, score=score, **options)
    y = kind.fetch(actop.attention(*operands, **own))
    assert_near(y, expected, slack=slack)
    if wrt:
        again, backward = actop.attention.vjp(*operands, **own)
        assert_near(kind.fetch(again), expected, slack=slack)
        (dy,) = normal(np.random.default_rng(1), y.shape, dtype=y.dtype)
        gradients = torch.autograd.grad(expected, moving, exact(dy), materialize_grads=True)
        for name, *pair in zip(wrt, backward(kind.send(dy), wrt=wrt), gradients, strict=True):
            found = kind.fetch(pair[0])
            assert found.dtype == arrays[name].dtype
            assert_near(found, pair[1], y.dtype, slack)
    return y


def qkv(rng, queries, keys, head=16, value_head=None, batch=(2,), of_keys=None, dtype="f4"):
    of_keys = batch if of_keys is None else of_keys
    shapes = (
        (*batch, queries, head),
        (*of_keys, keys, head),
        (*of_keys, keys, head if value_head is None else value_head),
    )
    return dict(zip("qkv", normal(rng, *shapes, dtype=dtype), strict=True))
