"""A layer on integers is exact, or refuses."""

from functools import partial

import numpy as np
import pytest
import torch

import actop
from tests.support import assert_same_bits

TYPES = ["bool", *[f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]]


def _cases(a, weight):
    """(a layer, its operands), where each result is `a @ weight.T` in some shape."""
    yield actop.matmul, (a, weight.T.copy())
    yield actop.linear, (a, weight)
    yield actop.conv2d, (a[:, :, None, None], weight[:, :, None, None])


@pytest.mark.parametrize("dtype", TYPES)
def test_sums_are_exact(kind, dtype, rng):
    high = 2 if dtype == "bool" else min(np.iinfo(dtype).max, 10**6)
    a, weight = (rng.integers(high // 2, high, (n, 3000)).astype(dtype) for n in (2, 3))
    expected = (a.astype(object) @ weight.T.astype(object)).astype(float)
    for layer, operands in _cases(a, weight):
        y = kind.fetch(layer(*map(kind.send, operands)))
        assert_same_bits(y.reshape(2, 3), expected)


def test_sums_that_could_be_rounded_are_refused_at_every_call(kind):
    small, large = np.array([[5001, 6]]), np.array([[2**27 + 1, -(2**27)]])
    for (layer, fitting), (_, excessive) in zip(
        _cases(small, small), _cases(large, large), strict=True
    ):
        out = layer(*map(kind.send, fitting))
        for options in ({}, {"out": out}):
            layer(*map(kind.send, fitting), **options)
            with pytest.raises(ValueError, match=r"could reach 3.6e\+16"):
                layer(*map(kind.send, excessive), **options)
        with pytest.raises(ValueError, match="could reach"):
            layer.vjp(*map(kind.send, excessive))
        assert kind.fetch(out).item() == 25010037
    with pytest.raises(ValueError, match="could reach"):
        actop.linear(*map(kind.send, (small, small, np.array([-(2**63)]))))
    y = actop.linear(kind.send(large), kind.send(large.astype(float)))
    assert kind.fetch(y).item() == pytest.approx(2**55)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32])
def test_tensors_are_exact_on_every_path(dtype):
    a, b = torch.tensor([[5001, 6]], dtype=dtype), torch.tensor([[5001], [1]], dtype=dtype)
    ways = [
        partial(actop.matmul, devices=["cpu", "cpu"]),
        torch.autocast("cpu")(actop.matmul.__call__),
        torch.compile(lambda a, b: actop.matmul(a, b), backend="eager"),
        lambda a, b: actop.linear.vjp(a, b.T, activation="relu")[0],
    ]
    for way in ways:
        assert way(a, b).item() == 25010007
    assert actop.matmul(a.to("meta"), b.to("meta")).dtype == torch.float64
    with pytest.raises(ValueError, match="could reach"):
        ways[0](a.long() << 30, b.long())


def test_an_export_takes_only_integers_that_need_no_check():
    class Product(torch.nn.Module):
        def forward(self, a, b):
            return actop.matmul(a, b)

    a, b = torch.tensor([[5001, 6]]).short(), torch.tensor([[5001], [1]]).short()
    assert torch.export.export(Product(), (a, b)).module()(a, b).item() == 25010007
    with pytest.raises(TypeError, match="convert an operand"):
        torch.export.export(Product(), (a.int(), b))


def test_lists_and_dask_arrays():
    da = pytest.importorskip("dask.array")
    assert actop.matmul([5001, 6], [5001, 1]) == 25010007
    lazy = da.from_array(np.array([[5001, 6], [2**60, 0]]), chunks=1)
    assert actop.matmul(lazy[:1], np.array([5001, 1])).compute() == 25010007
    with pytest.raises(ValueError, match="could reach"):
        actop.matmul(lazy, np.array([5001, 1])).compute()
