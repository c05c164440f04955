"""conv2d as users call it: libraries, layouts, options, gradients and errors."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from tests.convolution.reference import Case, is_last, last
from tests.layers.reference import FLOATS, draw, silu, wide
from tests.support import assert_same_bits

SMALL = Case((2, 4, 9, 8), (6, 2, 3, 2), stride=(2, 1), padding=(1, 2), groups=2)


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_a_worked_example(kind):
    x, weight = np.arange(9, dtype="f4").reshape(1, 3, 3), np.array([[[[1, 0], [0, -2]]]], "f4")
    call = partial(actop.conv2d, *map(kind.send, (x, weight, np.array([9], "f4"))))
    assert kind.fetch(call()).tolist() == [[[1, 0], [-2, -3]]]
    assert kind.fetch(call(activation="relu", padding="valid")).tolist() == [[[1, 0], [0, 0]]]
    assert kind.fetch(call(padding="same", stride=2, residual=0.5)).tolist() == [
        [[1.5, 11.5], [15.5, 17.5]]
    ]
    assert kind.fetch(call(dilation=2)).tolist() == [[[-7]]]


def test_random_geometries_against_pytorch(kind, rng):
    for _ in range(12 if kind.name in ("numpy", "cpu", "cuda") else 3):
        case = Case.random(rng, (1, 2, 9))
        arrays = case.arrays(rng, float)
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        (rows, columns), options = case.pads(), case.options | {"padding": 0}
        z = F.conv2d(F.pad(leaves[0], (*columns, *rows)), *leaves[1:], **options)
        residual, dy = draw(rng, float, z.shape[1:], z.shape)
        leaves.append(torch.tensor(residual, requires_grad=True))
        y = F.gelu(z + leaves[3])
        expected = y, y, *torch.autograd.grad(y, leaves, torch.tensor(dy))
        given = list(map(kind.send, arrays))
        options = case.options | {"residual": kind.send(residual), "activation": "gelu"}
        same, backward = actop.conv2d.vjp(*given, **options)
        gradients = backward(kind.send(dy), wrt=("x", "weight", "bias", "residual"))
        for actual, exact in zip(
            (actop.conv2d(*given, **options), same, *gradients), expected, strict=True
        ):
            assert type(actual) is type(given[0])
            np.testing.assert_allclose(
                kind.fetch(actual), exact.detach(), 1e-10, 1e-10, strict=True
            )


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_four_types(kind, rng, dtype):
    x, weight, bias = arrays = SMALL.arrays(rng, dtype)
    call = partial(actop.conv2d, *map(kind.send, arrays), activation="silu", **SMALL.options)
    y = kind.fetch(call())
    assert y.dtype == dtype
    SMALL.assert_result(y, x, weight, lambda z: silu(z + wide(bias)[:, None, None]))
    out = kind.send(np.zeros(y.shape))
    assert call(out=out) is out
    np.testing.assert_allclose(kind.fetch(out), wide(y), rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_the_result_and_dx_follow_the_images_layout(device, rng, method):
    x, weight, _ = SMALL.arrays(rng)
    for send in (np.asarray, lambda array: torch.from_numpy(array).to(device)):
        for own, other in [(last(x), weight), (last(x[0]), weight), (x, last(weight))]:
            arrays, options = (send(own), send(other)), SMALL.options | {"method": method}
            y, backward = actop.conv2d.vjp(*arrays, activation="tanh", **options)
            results = [actop.conv2d(*arrays, **options) for _ in range(2)]
            for result in (y, *results, backward(y, wrt="x")):
                result = torch.as_tensor(result).cpu().numpy()
                assert result.flags.c_contiguous if own is x else is_last(result)


def _unaligned(array):
    copy = np.zeros(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


HELD = [
    np.asfortranarray,
    _unaligned,
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: a.repeat(2, -1)[..., ::2],
    lambda a: a.repeat(3, -1)[..., ::3],
    lambda a: a.swapaxes(-1, 0).copy().swapaxes(-1, 0),
]


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_arrays_as_users_hold_them(rng, method):
    arrays, options = SMALL.arrays(rng), SMALL.options | {"activation": "relu", "method": method}
    y = actop.conv2d(*arrays, **options)
    gradients = actop.conv2d.backward(y, *arrays, **options)
    for held in HELD:
        own, out = list(map(held, arrays)), held(np.zeros_like(y))
        assert actop.conv2d(*own, out=out, **options) is out
        assert np.array_equal(out, y)
        for pair in zip(actop.conv2d.backward(held(y), *own, **options), gradients, strict=True):
            np.testing.assert_allclose(*pair, 1e-5, 1e-5)
    np.testing.assert_allclose(
        actop.conv2d(*(a.tolist() for a in arrays), **options), y, 1e-5, 1e-5
    )
    repeated = np.broadcast_to(arrays[0][:1, :1], SMALL.x)
    call = partial(actop.conv2d, weight=arrays[1], **options)
    assert np.array_equal(call(repeated), call(repeated.copy()))


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_mixed_types_promote(kind, rng, method):
    pixels, weight = rng.integers(256, size=SMALL.x, dtype="u1"), SMALL.arrays(rng)[1]
    y = actop.conv2d(kind.send(pixels), kind.send(weight), method=method, **SMALL.options)
    assert kind.fetch(y).dtype == np.float32
    SMALL.assert_result(kind.fetch(y), pixels, weight, is_spectral=method == "fft")
    arrays = map(kind.send, (pixels.astype("f2"), weight.astype("f8")))
    y, backward = actop.conv2d.vjp(*arrays, method=method, **SMALL.options)
    assert [kind.fetch(each).itemsize for each in (y, *backward(1.0)[:2])] == [8, 2, 8]


def test_a_number_beyond_float32(rng):
    x, weight, _ = SMALL.arrays(rng)
    call = partial(actop.conv2d, x * 1e-30, weight, **SMALL.options)
    for up in (2.0, 1e50, 2.0):
        y = call(activation=partial(actop.reglu, up=up))
        np.testing.assert_allclose(y, wide(call()).clip(0) * up, 1e-4, 1e-35 * up)


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_out_may_overlap_any_input(kind, rng, method):
    case = Case((3, 3, 3, 3), (3, 3, 3, 3), padding=(1, 1))
    x, weight, residual = arrays = draw(rng, np.float32, *[case.x] * 3)
    for place in range(3):
        own = list(map(kind.send, arrays))
        actop.conv2d(*own[:2], residual=own[2], padding=1, out=own[place], method=method)
        case.assert_result(kind.fetch(own[place]), x, weight, lambda z: z + residual)


@pytest.mark.parametrize("method", ["direct", "fft"])
@pytest.mark.parametrize(
    ("x", "weight", "shape"),
    [
        ((0, 2, 4, 4), (3, 2, 1, 1), (0, 3, 6, 6)),
        ((2, 0, 4, 4), (3, 0, 1, 1), (2, 3, 6, 6)),
        ((2, 2, 4, 4), (0, 2, 1, 1), (2, 0, 6, 6)),
        ((2, 2, 0, 4), (3, 2, 1, 1), (2, 3, 2, 6)),
    ],
)
def test_empty_arrays(kind, method, x, weight, shape):
    arrays = [kind.send(np.ones(each, "f4")) for each in (x, weight, weight[:1])]
    assert_same_bits(
        kind.fetch(actop.conv2d(*arrays, padding=1, method=method)), np.ones(shape, "f4")
    )
    dx, dweight, dbias = map(
        kind.fetch, actop.conv2d.backward(1.0, *arrays, padding=1, method=method)
    )
    assert (dx.shape, dweight.shape, dx.any(), dweight.any()) == (x, weight, False, False)
    assert (dbias == shape[0] * shape[2] * shape[3]).all()


def test_backward_gives_what_is_asked_and_may_be_called_again(rng):
    x, weight, _ = SMALL.arrays(rng)
    y, backward = actop.conv2d.vjp(x[0], weight, activation=np.tanh, **SMALL.options)
    dy = y.copy()
    dx, dweight, dbias = backward(dy)
    assert (dx.shape, dbias) == (x.shape[1:], None)
    assert_same_bits(backward(dy, wrt="weight"), dweight)
    assert_same_bits(dy, y)
    with pytest.raises(ValueError, match="dy must have"):
        backward(dy[1:])
    with pytest.raises(ValueError, match="wrt must name"):
        actop.conv2d.backward(dy, x, weight, wrt="stride")
    with pytest.raises(TypeError, match="devices"):
        actop.conv2d.backward(dy, x, weight, devices=["cpu"])


def test_options_in_other_forms(rng):
    call = partial(actop.conv2d, *SMALL.arrays(rng), groups=np.int8(2))
    for stride in ([2], np.array([2, 2]), np.int64(2), torch.Size([2, 2]), torch.tensor(2)):
        assert_same_bits(call(stride=stride), call(stride=2))
    assert call(stride=2**31 - 1).shape == (2, 6, 1, 1)
    assert call(stride=2**30, padding=2**30, dilation=2**29).shape == (2, 6, 2, 2)
    assert pickle.loads(pickle.dumps(actop.conv2d)) is actop.conv2d


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"x": np.ones((5, 5))}, ValueError, r"x must be \(batch"),
        ({"x": np.ones((1, 3, 5, 5))}, ValueError, "has 3 channels, but weight .* takes 2"),
        ({"x": np.ones((1, 2, 5, 5), complex)}, TypeError, "complex"),
        ({"x": np.ma.ones((1, 2, 5, 5))}, TypeError, "masked"),
        ({"x": torch.ones(1, 2, 5, 5)}, TypeError, "must be a tensor"),
        ({"weight": np.ones((4, 2, 3))}, ValueError, "weight must be"),
        ({"weight": np.ones((4, 2, 0, 3))}, ValueError, "at least 1"),
        ({"weight": np.ones((3, 1, 3, 3)), "groups": 2}, ValueError, "do not divide into 2"),
        ({"weight": np.ones((4, 2, 3, 6))}, ValueError, r"width .* \(5 \+ 2 \* 0 .* = 0"),
        ({"bias": np.ones((4, 1, 1))}, ValueError, r"bias must have shape \(4,\)"),
        ({"bias": 1.0}, ValueError, "bias must have shape"),
        ({"residual": np.ones((2, 4, 3, 3))}, ValueError, "residual .* does not broadcast"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"stride": 1.0}, TypeError, "stride takes whole numbers"),
        ({"stride": (1, 1, 1)}, ValueError, "a number or a pair"),
        ({"dilation": (1, True)}, TypeError, "dilation takes whole numbers"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": "full"}, ValueError, '"valid" or "same"'),
        ({"padding": 2**30}, ValueError, "no array can hold"),
        ({"padding": 1}, ValueError, r"out must have shape \(1, 4, 5, 5\)"),
        ({"groups": None}, TypeError, "groups takes whole numbers"),
        ({"method": "auto"}, ValueError, '"direct" or "fft"'),
        ({"activation": actop.softmax}, TypeError, "element-wise"),
        ({"device_memory": 10**6}, ValueError, "with devices"),
        ({"devices": ["cpu"], "device_memory": 300}, ValueError, r"device_memory of \d+ bytes"),
    ],
)
def test_errors_name_the_mismatch_and_nothing_is_written(changes, error, text):
    arguments = {"x": np.ones((1, 2, 5, 5)), "weight": np.ones((4, 2, 3, 3))}
    out = actop.conv2d(**arguments, out=np.empty((1, 4, 3, 3)))
    out[...] = 0
    with pytest.raises(error, match=text):
        actop.conv2d(**arguments | changes, out=out)
    assert not out.any()


def test_the_logs_negative_output_is_refused():
    x, weight = np.empty((3, 3, 256, 256), "f4"), np.empty((3, 3, 128, 128), "f4")
    with pytest.raises(
        ValueError, match=r"\(256 \+ 2 \* 5 - 4 \* \(128 - 1\) - 1\) // 1 \+ 1 = -242"
    ):
        actop.conv2d(x, weight, padding=5, dilation=4)
