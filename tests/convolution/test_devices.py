"""Convolutions of host arrays cut into tiles, and of Dask's."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch

import actop
from actop.ops.devices import entries, scheduler
from tests.convolution.reference import Case, is_last, last
from tests.layers.reference import FLOATS, draw, silu, wide


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_random_geometries_keep_their_halos(devices, rng, method):
    for _ in range(10):
        case = Case.random(rng, (1, 3, 9), (0, 6, 25))
        x, weight, bias = case.arrays(rng)
        own, memory = rng.choice([np.asarray, last])(x), 30_000 if method == "direct" else 400_000
        options = case.options | {"method": method, "devices": devices, "device_memory": memory}
        y = actop.conv2d(own, weight, bias, activation="silu", **options)
        assert y.flags.c_contiguous if own is x or x.shape[2:] == (1, 1) else is_last(y)
        then = partial(lambda z, bias: silu(z + bias), bias=bias[:, None, None])
        case.assert_result(y, x, weight, then, is_spectral=method == "fft")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_filter_bank_that_does_not_fit(devices, rng, dtype):
    case = Case((1, 60, 7, 7), (50, 60, 3, 3), padding=(4, 1))
    (x, weight, bias), (residual,) = case.arrays(rng, dtype), draw(rng, dtype, (13, 7))
    options = case.options | {"devices": devices, "device_memory": 40_000}
    y = actop.conv2d(x, weight, bias, residual=residual, activation="silu", **options)
    assert y.dtype == dtype
    added = wide(bias)[:, None, None] + wide(residual)
    case.assert_result(y, x, weight, lambda z: silu(z + added), 4 if x.itemsize > 2 else 1)


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_any_batch_divides_among_four(rng, batch, monkeypatch):
    case, boxes, share = Case((batch, 4, 96, 96), (8, 4, 32, 32)), [], scheduler.share
    monkeypatch.setattr(
        scheduler, "share", lambda ts, es: share((boxes.append(t.box) or t for t in ts), es)
    )
    x, weight, _ = case.arrays(rng)
    y = actop.conv2d(x, weight, devices=["cpu"] * 4)
    assert np.array_equal(y, actop.conv2d(x, weight))
    sizes = [np.prod(list(map(len, box))) for box in boxes]
    assert sum(sizes) == y.size >= 3.5 * max(sizes)


def test_out_may_overlap_any_input(devices, rng):
    case = Case((12, 12, 12, 12), (12, 12, 12, 12), padding="same")
    x, weight, residual = arrays = draw(rng, np.float32, *[case.x] * 3)
    for place in range(3):
        own = [array.copy() for array in arrays]
        options = {"padding": "same", "out": own[place], "devices": devices}
        actop.conv2d(*own[:2], residual=own[2], device_memory=200_000, **options)
        case.assert_result(own[place], x, weight, lambda z: z + residual)


def test_a_memory_mapped_image_is_never_copied_whole(devices, rng, tmp_path):
    case = Case((1, 2, 600, 600), (2, 2, 3, 3))
    x, weight, _ = case.arrays(rng)
    np.save(tmp_path / "x.npy", x[0].astype(">f4"))
    options = {"out": np.empty((2, 598, 598), "f4"), "devices": devices, "device_memory": 300_000}
    call = partial(actop.conv2d, np.load(tmp_path / "x.npy", mmap_mode="r"), weight, **options)
    call(devices=["cpu"])  # compiles
    call()
    tracemalloc.start()
    y = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000 * (len(devices) + 1) < x.nbytes
    case.assert_result(y[None], x, weight)


def test_tensors_and_empty_arrays(devices):
    x, weight = torch.randn(3, 2, 8, 8), torch.randn(4, 2, 3, 3)
    y = actop.conv2d(x, weight, devices=devices)
    torch.testing.assert_close(y, torch.conv2d(x, weight), atol=1e-4, rtol=1e-4)
    assert actop.conv2d(x[:0], weight, devices=devices).shape == (0, 4, 6, 6)
    with pytest.raises(ValueError, match="forward only"):
        actop.conv2d(x, weight.requires_grad_(), devices=devices)


def test_a_failed_tile_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(entries.CpuSlot, "finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        actop.conv2d(np.ones((9, 1, 40, 40)), np.ones((1, 1, 3, 3)), devices=["cpu"] * 2)


def test_dask(rng):
    da, case = (
        pytest.importorskip("dask.array"),
        Case((7, 4, 9, 8), (6, 2, 3, 2), (2, 1), "same", groups=2),
    )
    (x, weight, bias), (residual, up) = case.arrays(rng), draw(rng, np.float32, (7, 6, 5, 8), (8,))
    lazy = [da.from_array(array, chunks=3) for array in (x, weight, bias, residual)]
    options = case.options | {"activation": partial(actop.glu, up=up), "devices": ["cpu"]}
    added = wide(bias)[:, None, None] + residual
    for own in (lazy[1:], (weight, bias, residual)):
        y = actop.conv2d(lazy[0], *own[:2], residual=own[2], **options)
        assert (y.chunks, y.dtype) == (((3, 3, 1), (6,), (5,), (8,)), np.float32)
        case.assert_result(y.compute(), x, weight, lambda z: up / (1 + np.exp(-z - added)), 8)
    one = actop.conv2d(lazy[0][0], weight, residual=1.0, method="fft", **case.options).compute()
    np.testing.assert_allclose(one, case.sums(x, weight)[0] + 1, atol=1e-5)
    chosen = actop.conv2d(lazy[0][lazy[0][:, 0, 0, 0] > 0], weight, **case.options)
    case.assert_result(chosen.compute(), x[x[:, 0, 0, 0] > 0], weight)


def test_dask_stays_lazy_and_fails_early():
    da = pytest.importorskip("dask.array")
    x = da.ones((10, 2, 5, 5), chunks=5).map_blocks(lambda _: 1 / 0, meta=np.ones((0,) * 4))
    call = partial(actop.conv2d, x, np.ones((3, 2, 3, 3)))
    assert call().chunks[0] == (5, 5)
    for options, error, text in [
        ({"dilation": 3}, ValueError, "= -1"),
        ({"residual": np.ones(3, complex)}, TypeError, "complex"),
        ({"out": np.ones((10, 3, 3, 3))}, TypeError, "lazy"),
        ({"devices": []}, ValueError, "devices"),
    ]:
        with pytest.raises(error, match=text):
            call(**options)
