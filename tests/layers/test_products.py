"""matmul and linear, where their arrays are."""

import gc
import inspect
import pickle
import weakref
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.arrays.execute import forget_plans
from actop.kernels.product import cpu_steps
from tests.layers.reference import FLOATS, SHAPES, assert_product, draw, eps, silu, wide
from tests.support import assert_planned_once, assert_same_bits, python_frames


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_shapes_of_np_matmul(kind, rng, dtype):
    for shapes in SHAPES:
        a, b = draw(rng, dtype, *shapes)
        y = kind.fetch(actop.matmul(kind.send(a), kind.send(b), scale=0.5))
        assert y.dtype == dtype
        assert_product(y, a, b, lambda z: z * 0.5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear(kind, rng, dtype):
    x, w, bias, residual = arrays = draw(rng, dtype, (3, 11, 40), (50, 40), (50,), (11, 50))
    *own, further = map(kind.send, arrays)
    y = actop.linear(*own, residual=further, activation=actop.silu)
    assert type(y) is type(further)
    assert kind.fetch(y).dtype == dtype
    assert_product(kind.fetch(y), x, w.T, lambda z: silu(z + wide(bias) + wide(residual)))
    assert_product(kind.fetch(actop.linear(*own)), x, w.T, lambda z: z + wide(bias))
    assert_product(kind.fetch(actop.linear(*own[:2])), x, w.T)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_out_scale(kind, rng, dtype):
    a, b, old = draw(rng, dtype, (2, 9, 30), (30, 17), (2, 9, 17))
    scale, out_scale = (0.5 - 0.5j, 1j) if dtype is np.complex64 else (0.5, -0.75)
    out = kind.send(old)
    assert (
        actop.matmul(kind.send(a), kind.send(b), scale=scale, out_scale=out_scale, out=out) is out
    )
    assert_product(kind.fetch(out), a, b, lambda z: scale * z + out_scale * wide(old))
    for own in (1, scale):
        out = kind.send(np.full_like(old, np.nan))
        actop.matmul(kind.send(a), kind.send(b), scale=own, out=out)
        assert_product(kind.fetch(out), a, b, partial(np.multiply, own))


@pytest.mark.parametrize("role", ["x", "weight", "residual", "up"])
def test_out_may_be_an_input(kind, rng, role):
    x, w, residual, up = arrays = draw(rng, np.float32, *[(48, 48)] * 4)
    own = dict(zip(["x", "weight", "residual", "up"], map(kind.send, arrays), strict=True))
    out, gate = own[role], partial(actop.glu, up=own.pop("up"))
    actop.linear(**own, activation=gate, out=out)
    assert_product(kind.fetch(out), x, w.T, lambda z: up / (1 + np.exp(-z - residual)))


def test_a_half_is_scaled_before_it_can_overflow(kind):
    a = kind.send(np.full((8, 64), 100, np.float16))
    b = kind.send(np.full((64, 8), 100, np.float16))
    assert (kind.fetch(actop.matmul(a, b, scale=2**-10)) == 625).all()


def test_a_scale_that_float32_cannot_hold(kind):
    a = kind.send(np.full((2, 2), 2.0**-60, np.float32))
    for _ in range(2):
        assert (kind.fetch(actop.matmul(a, a, scale=2.0**130)) == 2048).all()


def test_halves_are_summed_in_float32(kind):
    ones = kind.send(np.ones((2, 8192), ml_dtypes.bfloat16))
    assert (kind.fetch(actop.linear(ones, ones)) == 8192).all()


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_numpy_rounds_a_half_once(dtype):
    x, w = np.array([[2048, 1]], dtype), np.ones((1, 2), dtype)
    assert actop.linear(x, w, np.array([-2048], dtype), activation="relu") == 1


def test_promotion(kind):
    ints, singles = (kind.send(np.full((3, 3), 2, dtype)) for dtype in (np.int32, np.float32))
    is_torch = isinstance(ints, torch.Tensor)
    y = actop.linear(ints, singles)
    assert_same_bits(kind.fetch(y), np.full((3, 3), 12, np.float32 if is_torch else float))
    y = actop.linear(singles, singles, kind.send(np.full(3, 1e-10)), residual=-12.0)
    np.testing.assert_allclose(kind.fetch(y), 1e-10, rtol=1e-4)
    out = kind.send(np.zeros((3, 3), np.float16))
    assert (kind.fetch(actop.matmul(singles, singles, out=out)) == 12).all()
    mixed = actop.matmul(singles, kind.send(np.full((3, 3), 1j, np.complex64)))
    assert (kind.fetch(mixed) == 6j).all()


def _views(base):
    """Of 24 × 24, from 48 × 48."""
    square = base[:24, :24]
    return [square, square.T, base[::2, ::2], base[1::2, 3:27], base[::2, ::2].T]


def test_layouts(kind, rng):
    if kind.name == "numba":
        pytest.skip("numba has no transposed views")
    first, second = draw(rng, np.float32, (48, 48), (48, 48))
    pairs = (zip(_views(base), _views(kind.send(base)), strict=True) for base in (first, second))
    lefts, rights = map(list, pairs)
    for (a, own_a), out in zip(lefts, _views(kind.send(first)), strict=True):
        for b, own_b in rights:
            y = actop.matmul(own_a, own_b, activation="relu")
            assert y.is_contiguous() if isinstance(y, torch.Tensor) else y.flags.c_contiguous
            assert_product(kind.fetch(y), a, b, partial(np.maximum, 0))
            assert_product(kind.fetch(actop.matmul(own_a, own_b, out=out)), a, b)


def test_attention_heads(kind, rng):
    if kind.name == "numba":
        pytest.skip("numba has no transposed views")
    q, k = draw(rng, np.float32, (3, 20, 4, 8), (3, 20, 4, 8))
    own_q, own_k = (kind.send(m).swapaxes(1, 2) for m in (q, k))
    y = actop.matmul(own_q, own_k.swapaxes(2, 3), scale=0.25)
    assert_product(kind.fetch(y), q.swapaxes(1, 2), k.transpose(0, 2, 3, 1), lambda z: z / 4)


def test_data_as_users_hold_it(rng):
    import pandas

    x, w = draw(rng, np.float64, (6, 5), (4, 5))
    misaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    forms = [x.astype(">f8"), x.tolist(), pandas.DataFrame(x), x[::-1].copy()[::-1], misaligned]
    for form in [*forms, np.asfortranarray(x), x.view(np.matrix)]:
        y = actop.linear(form, w.astype(">f8"), [0, 1, 2, 3], activation="tanh")
        assert type(y) is np.ndarray
        assert_product(y, x, w.T, lambda z: np.tanh(z + np.arange(4)))
    assert_product(actop.linear(np.broadcast_to(x[0], (3, 5)), w), np.tile(x[0], (3, 1)), w.T)
    out = np.zeros((6, 4), ">f8")
    assert actop.linear(x, w, out=out) is out
    assert_product(out.astype(float), x, w.T)
    assert type(actop.matmul(x[0], x[1], activation="tanh")) is np.float64


@actop.activation
def _rate(z, gain=1.5, *, shift=0.0):
    return np.tanh(gain * z + shift)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("relu2", lambda z: np.maximum(z, 0) ** 2),
        (lambda z: z * np.sin(z), lambda z: z * np.sin(z)),
        (np.tanh, np.tanh),
        (torch.nn.SiLU(), silu),
        (partial(actop.elu, alpha=0.5), lambda z: np.where(z > 0, z, np.expm1(z) / 2)),
        (partial(actop.swiglu, up=np.arange(4.0)), lambda z: silu(z) * np.arange(4)),
        (partial(lambda z, *, k=1.0: np.tanh(k * z), k=2.0), lambda z: np.tanh(2 * z)),
        (partial(np.clip, a_min=0, a_max=1), lambda z: z.clip(0, 1)),
        (partial(F.leaky_relu, negative_slope=0.5), lambda z: np.maximum(z, z / 2)),
        (_rate, lambda z: np.tanh(1.5 * z)),
        (partial(_rate, gain=2, shift=1), lambda z: np.tanh(2 * z + 1)),
    ],
)
def test_kinds_of_activation(rng, given, expected):
    x, w, bias = draw(rng, np.float64, (6, 5), (4, 5), (4,))
    np.testing.assert_allclose(
        actop.linear(x, w, bias, activation=given), expected(x @ w.T + bias), atol=1e-13
    )


def test_a_lambda_in_a_loop_is_planned_once():
    x = np.ones((3, 6))

    def is_planned():
        frames = python_frames(lambda: actop.linear(x, x, activation=lambda z: z * np.cos(z + 0.1)))
        return "new_plan" in frames

    assert [is_planned() for _ in range(3)] == [True, False, False]


@pytest.mark.parametrize("by_library", [False, True])
def test_a_repeated_call_skips_the_checks_and_gives_the_same(kind, rng, by_library, monkeypatch):
    monkeypatch.setattr(cpu_steps, "wins", lambda *_: not by_library)
    a, b, bias = map(kind.send, draw(rng, np.float32, (2, 9, 12), (12, 12), (12,)))
    for call in (
        partial(actop.linear, a, b, bias, activation="silu"),
        partial(actop.linear, a, b, bias),
        partial(actop.matmul, a, b, scale=0.5),
        partial(actop.matmul, b, b, scale=0.25, activation="silu"),
    ):
        assert_same_bits(*map(kind.fetch, assert_planned_once(call)))


def test_a_function_sees_what_it_captures_now():
    x, gain = np.ones((1, 1)), [2.0]

    def scaled(z):
        return z * gain[0]

    assert actop.linear(x, x, activation=scaled) == 2
    gain[0] = 3.0
    assert actop.linear(x, x, activation=scaled) == 3


def test_the_activation_keeps_its_tail():
    y = actop.linear(np.float32([[-4, -5]]), np.float32([[1, 1]]), activation="gelu")
    assert abs(y / -1.0157295653584565e-18 - 1) < 4 * eps(np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"weight": (4, 6)}, ValueError, r"\(3, 5\) and \(4, 6\)"),
        ({"weight": (5,)}, ValueError, "weight"),
        ({"bias": (3, 1)}, ValueError, r"bias must have shape \(4,\)"),
        ({"residual": (2, 3, 4)}, ValueError, "residual .* does not broadcast"),
        ({"out": (4, 3)}, ValueError, r"out must have shape \(3, 4\)"),
        ({"activation": "softmax"}, TypeError, "element-wise"),
        ({"activation": lambda z: (z, z)}, TypeError, "one output"),
        ({"activation": "gleu"}, ValueError, "gelu"),
        ({"activation": 3}, TypeError, "activation must be"),
        ({"activation": actop.swiglu}, TypeError, "gate, up"),
        ({"activation": partial(actop.swiglu, 1.0)}, TypeError, "by keyword"),
        ({"activation": partial(actop.softplus, beta=-1)}, ValueError, "beta"),
        ({"device_memory": 2**20}, ValueError, "with devices"),
    ],
)
def test_nothing_is_written_by_a_bad_call(kind, changes, error, text):
    given = {"x": (3, 5), "weight": (4, 5), "bias": (4,), "out": (3, 4)} | changes
    own = {k: kind.send(np.full(v, 7, "f4")) if type(v) is tuple else v for k, v in given.items()}
    with pytest.raises(error, match=text):
        actop.linear(**own)
    assert (kind.fetch(own["out"]) == 7).all()


def test_more_bad_calls():
    a, z, frozen = np.ones((3, 3)), np.ones((3, 3), complex), np.broadcast_to(0.0, (3, 3))
    for call, error, text in [
        (lambda: actop.matmul(a, a[:2]), ValueError, "3 columns, but b .* 2 rows"),
        (lambda: actop.matmul(a, 2.0), ValueError, "b must have at least one axis"),
        (lambda: actop.matmul([a] * 2, [a] * 3), ValueError, "batches"),
        (lambda: actop.matmul(a, a, out_scale=1), ValueError, "needs out"),
        (lambda: actop.matmul(a, a, scale=np.nan), ValueError, "NaN"),
        (lambda: actop.matmul(a, a, scale=10**400), ValueError, "too large"),
        (lambda: actop.matmul(None, a), TypeError, "a, a NoneType as NumPy reads it"),
        (lambda: actop.matmul(a, a, scale="2"), TypeError, "scale must be a number"),
        (lambda: actop.matmul(a, a, scale=1j), TypeError, "must be real"),
        (lambda: actop.matmul(z, z, activation="relu"), TypeError, "complex"),
        (lambda: actop.linear(z, z), TypeError, "complex"),
        (lambda: actop.matmul(z, z, out=a), TypeError, "complex dtype"),
        (lambda: actop.matmul(a, a, out=a.astype(int)), TypeError, "float dtype"),
        (lambda: actop.matmul(a, a, out=frozen), ValueError, "read-only"),
        (lambda: actop.matmul(a, a, out=[]), TypeError, "out must be a NumPy array"),
        (lambda: actop.matmul(a.astype(str), a), TypeError, "a must hold"),
        (lambda: actop.matmul(np.ma.array(a), a), TypeError, "masked"),
        (lambda: actop.matmul(a, torch.ones(3, 3)), TypeError, "a must be a tensor"),
        (lambda: actop.matmul(a, torch.ones(3, 3).requires_grad_()), TypeError, "be a tensor"),
        (lambda: actop.linear(a, a, activation=partial(actop.glu, up=[a] * 2)), ValueError, "up"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_layers_are_ordinary_objects():
    assert pickle.loads(pickle.dumps(actop.linear)) is actop.linear
    assert list(inspect.signature(actop.matmul).parameters)[:3] == ["a", "b", "scale"]


def test_labels_in_another_order_are_refused():
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    x = pd.DataFrame([[1.0, 2], [3, 4]], ["p", "q"], ["u", "v"])
    weight = pd.DataFrame([[1.0, 10], [100, 1000]], ["y", "z"], ["u", "v"])
    bias, y = pd.Series([5.0, 6], ["y", "z"]), x @ weight.T
    assert np.array_equal(actop.linear(x, weight, bias, residual=y), 2 * y + bias)
    assert np.array_equal(actop.matmul(x, pd.DataFrame(weight.T.to_numpy())), y)
    for call in [
        lambda: actop.matmul(x, weight.T[::-1]),
        lambda: actop.matmul(x.iloc[0], weight.iloc[0][::-1], devices=["cpu"]),
        lambda: actop.matmul.vjp(xr.DataArray(x), xr.DataArray(weight.T[::-1])),
        lambda: actop.linear(x, weight[["v", "u"]]),
        lambda: actop.linear(x.to_numpy(), weight, bias[::-1]),
        lambda: actop.linear(x, weight, residual=y[::-1]),
    ]:
        with pytest.raises(ValueError, match="same labels in different orders"):
            call()


@pytest.mark.parametrize("by_library", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_plan_keeps_no_array_alive(device, by_library, requires_grad, monkeypatch):
    monkeypatch.setattr(cpu_steps, "wins", lambda *_: not by_library)
    forget_plans()
    x = torch.ones(3, 3, 3, 3, device=device, requires_grad=requires_grad)
    actop.matmul(x, x[0], scale=0.5, activation=partial(actop.swiglu, up=x))
    for layer, weight, bias in (actop.linear, x[0, 0], x[0, 0, 0]), (actop.conv2d, x, None):
        y, backward = layer.vjp(x, weight, bias, activation="tanh")
        backward(y)
    alive = weakref.ref(x)
    del x, y, backward, weight, bias
    gc.collect()
    assert alive() is None


def test_sums_that_autocast_would_narrow_stay_wide(device):
    h = torch.full((2, 300), 100.0, device=device)
    with torch.autocast(device, torch.float16):
        for a in (h, h[None, None].expand(2, 1, -1, -1)):
            b = h.T.expand(3, -1, -1)
            out = torch.ones((a @ b).shape, device=device)
            assert not actop.matmul(a, b, scale=0.0).any()
            assert not actop.matmul(a, b, scale=0.0, out=out).any()


def test_a_subclass_that_changes_torchs_product_is_refused(monkeypatch):
    class Narrowing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            y = super().__torch_function__(function, types, args, kwargs)
            return y.half() if function is torch.nn.functional.linear else y

    monkeypatch.setattr(cpu_steps, "wins", lambda *_: False)
    x = torch.ones(300, 300).as_subclass(Narrowing)
    with pytest.raises(TypeError, match="another size or dtype"):
        actop.linear(x, x, activation="gelu")
