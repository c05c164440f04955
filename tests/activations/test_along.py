"""Softmax, the norms and users' formulas along an axis, against PyTorch in float64."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import actop
from actop.bench.sweep import parallel
from perf.accuracy.rows import ROW_BOUND, worst
from tests.needs import require
from tests.support import ALONG, DTYPES, assert_same_bits

assert_close = torch.testing.assert_close


def _layer_norm(x, weight=1.0, bias=0.0, *, axis):
    spread = x.var(axis, correction=0, keepdim=True)
    return (x - x.mean(axis, keepdim=True)) / torch.sqrt(spread + 1e-5) * weight + bias


PLAIN = {
    "softmax": lambda x, axis: torch.softmax(x, axis),
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "logsumexp": lambda x, axis: torch.logsumexp(x, axis),
    "layer_norm": _layer_norm,
    "rms_norm": lambda x, w=1.0, *, axis: x / torch.sqrt((x * x).mean(axis, True) + 1e-6) * w,
}
FACTORS = {"layer_norm": 2, "rms_norm": 1}
# One for each way to take the rows, on either back end.
SHAPES = [
    *(((37, 10), -1), ((3, 3), 1), ((5, 1), 1), ((19, 40), 1), ((9, 400), -1), ((3, 1001), -1)),
    *(
        ((2, 8192), 1),
        ((70, 33000), 1),
        ((65, 20001), 1),
        ((70001,), 0),
        ((10, 70), 0),
        ((600, 37), 0),
    ),
    *(((3, 7, 21), 1), ((90, 2), 0), ((30, 50), 0), ((2100, 5), 0)),
]


def assert_near(actual, exact, dtype, terms=1):
    """Within a few ULP of the largest value, or of a typical sum of so many terms near 1."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16)
    assert_close(
        actual.double(), exact, rtol=0, atol=tolerance * max(exact.abs().max().item(), terms**0.5)
    )


def assert_as_plain(ours, plain, *xs):
    """The values, and the gradients from `backward`."""
    exact = [x.double().requires_grad_() for x in xs]
    y, expected = ours(*xs), plain(*exact)
    assert_near(y, expected.detach(), xs[0].dtype)
    dy = torch.randn_like(y)
    gradients = ours.backward(dy, *xs)
    expected = torch.autograd.grad(expected, exact, dy.double())
    for pair in zip(gradients if len(xs) > 1 else [gradients], expected, strict=True):
        assert_near(*pair, xs[0].dtype, terms=xs[0].numel() / pair[1].numel())


class WithAxis:
    def __init__(self, name, axis):
        self.operator, self.axis = actop.get(name), axis

    def __call__(self, *xs):
        return self.operator(*xs, axis=self.axis)

    def backward(self, *xs):
        return self.operator.backward(*xs, axis=self.axis)


def check(name, shape, axis, dtype, device):
    along = [n if place == axis % len(shape) else 1 for place, n in enumerate(shape)]
    xs = [
        torch.randn(each, device=device).to(dtype)
        for each in (shape, *[along] * FACTORS.get(name, 0))
    ]
    assert_as_plain(WithAxis(name, axis), lambda *xs: PLAIN[name](*xs, axis=axis), *xs)


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "logsumexp", "layer_norm"])
def test_every_kind_of_row(name, shape, axis, device):
    check(name, shape, axis, torch.float32, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ALONG)
def test_every_dtype(name, dtype, device):
    for shape in ((21, 10), (6, 200)):
        check(name, shape, -1, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ALONG)
def test_within_the_bound(name, dtype, device):
    if dtype is torch.float64:
        require("longdouble")
    for length in (10, 400):
        assert worst(name, dtype, length, 8000, device) <= (1 if dtype.itemsize == 2 else ROW_BOUND)


def test_any_layout(device):
    room = torch.randn(6, 41, 130, device=device)
    views = room[..., 1:129], room[:, ::2, ::3], room.permute(2, 0, 1), room[:1].expand(5, -1, -1)
    for x in (*views, room[..., :1].expand(-1, -1, 8), room.flatten()[1:1025].view(1, 8, 128)):
        for axis in range(3):
            assert_near(actop.softmax(x, axis=axis), x.double().softmax(axis), x.dtype)
    assert actop.softmax(views[2]).stride() == views[2].stride()


def test_numpy_arrays_in_any_form(rng):
    x = rng.normal(size=(30, 70))
    expected = torch.softmax(torch.from_numpy(x), 1)
    for same in (
        x.astype(">f8"),
        np.asfortranarray(x),
        x[::-1, ::-1].copy()[::-1, ::-1],
        x.tolist(),
    ):
        np.testing.assert_allclose(actop.softmax(same), expected, rtol=1e-14)
    assert actop.softmax(np.array([[1, 1], [0, 0]], np.int8)).tolist() == [[0.5, 0.5]] * 2
    assert type(actop.logsumexp([0.0, 0.0])) is np.float64


def test_a_plan_is_not_shared_with_another_shape():
    for shape in ((4, 6), (6, 4), (24, 1), (5, 5)):
        np.testing.assert_allclose(actop.softmax(np.zeros(shape)), 1 / shape[1])


@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 10), 1), ((9, 400), 1), ((10, 70), 0), ((70001,), 0)]
)
def test_in_place_and_accumulated(shape, axis, device):
    x, dy, w = torch.randn(3, *shape, device=device)
    w, y = w[:1] if x.ndim > 1 else w, actop.log_softmax(x, axis=axis)
    assert_same_bits(actop.log_softmax(own := x.clone(), axis=axis, out=own), y)
    assert_close(actop.log_softmax(x, axis=axis, out=dy.clone(), accumulate=True), y + dy)
    total = actop.logsumexp(x, axis=axis)
    assert_close(actop.logsumexp(x, axis=axis, out=total.clone(), accumulate=True), 2 * total)
    assert_close(actop.logsumexp(own := x.clone(), axis=axis, out=own.select(axis, 0)), total)
    dx, dw = actop.rms_norm.backward(dy, x, w, axis=axis)
    assert_close(
        actop.rms_norm.backward(own := dy.clone(), x, w, axis=axis, out=(own, None)), (dx, dw)
    )
    sums = actop.rms_norm.backward(
        dy, x, w, axis=axis, out=(dx.clone(), dw.clone()), accumulate=True
    )
    assert_close(sums, (2 * dx, 2 * dw))


@pytest.mark.parametrize(
    ("shape", "axis"), [((900, 10), 1), ((500, 900), 1), ((900, 90), 0), ((10**6,), 0)]
)
def test_bits_do_not_depend_on_the_threads(shape, axis, rng):
    x, results = rng.normal(size=shape), []
    for when in ("never", "always"):
        with parallel(when):
            results.append(
                [actop.softmax(x, axis=axis), *actop.layer_norm.backward(x, x, x[0], axis=axis)]
            )
    for pair in zip(*results, strict=True):
        assert_same_bits(np.asarray(pair[0]), np.asarray(pair[1]))


@pytest.mark.parametrize("rows", [1, 20])
def test_minus_infinity(rows, device):
    x = torch.tensor([[1e30, -math.inf, 1e30]] * rows, device=device, requires_grad=True)
    y, dy = actop.softmax(x), torch.tensor([[1.0, 7, 3]] * rows, device=device)
    assert y.tolist() == [[0.5, 0, 0.5]] * rows
    for dx in (*torch.autograd.grad(y, x, dy), actop.softmax.backward(dy, x)):
        assert dx.tolist() == [[-0.5, 0, 0.5]] * rows
    assert actop.logsumexp.backward(1.0, x).tolist() == [[0.5, 0, 0.5]] * rows


@pytest.mark.parametrize("length", [3, 100, 70001])
def test_rows_that_have_no_softmax(length, device):
    x = torch.zeros(4, length, device=device)
    x[0], x[1, -1], x[2, 1] = -math.inf, math.inf, math.nan
    assert actop.softmax(x).isnan().all(1).tolist() == [True, True, True, False]
    assert_close(actop.logsumexp(x), torch.logsumexp(x, 1), equal_nan=True)
    assert_close(actop.activation(lambda x: x.max(axis=1))(x), x.amax(1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rows", "length"), [(20, 3), (2, 100), (1, 70001)])
def test_a_dominant_term_leaves_the_others_their_digits(rows, length, dtype, device):
    x = torch.full((rows, length), -math.inf, dtype=dtype, device=device)
    for low in (-20, -70):
        x[:, :3] = torch.tensor([low, 0, low])
        near = pytest.approx([math.log1p(2 * math.exp(low))] * rows, 4 * torch.finfo(dtype).eps, 0)
        assert actop.logsumexp(x).tolist() == near
        assert (-actop.log_softmax(x)[:, 1]).tolist() == near
    assert_close(actop.logsumexp.backward(1.0, x), x.softmax(1))
    x[:, 0] = 0
    assert actop.logsumexp(x).tolist() == pytest.approx([math.log(2)] * rows)


def test_a_long_sum_does_not_stall(device):
    y = actop.softmax(torch.zeros((), device=device).expand(10**8).contiguous())
    assert y.min() == y.max() == torch.tensor(1e-8)


@pytest.mark.parametrize(("rows", "length"), [(20, 10), (3, 1000), (1, 70002)])
def test_the_variance_does_not_cancel(rows, length, device):
    signs = torch.tensor([[1.0, -1] * (length // 2)] * rows, device=device)
    assert torch.equal(actop.layer_norm(5000 + signs, eps=0), signs)
    x = 5000 + torch.randn(rows, length, device=device) / 100  # its mean rounds by 2% of the spread
    assert_near(actop.layer_norm(x), _layer_norm(x.double(), axis=-1), x.dtype)
    assert not actop.layer_norm(torch.full_like(x, 0.1)).any()


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        *((shape, axis, torch.float32) for shape, axis in (((37, 10), 1), ((700, 100), 1))),
        *((shape, axis, torch.float32) for shape, axis in (((7, 70001), 1), ((2100, 300), 0))),
        *(((30, 50), 0, torch.float64), ((9, 2048), 1, torch.bfloat16)),
    ],
    ids=str,
)
def test_rows_whose_squares_leave_the_range(name, shape, axis, dtype, device):
    """Scaling a row by a power of two changes neither its result, nor a weight's gradient."""
    (x, dy), operator = torch.randn(2, *shape, device=device).to(dtype), actop.get(name)
    weight = torch.randn_like(x.narrow(1 - axis, 0, 1))
    top = math.log2(torch.finfo(dtype).max) // 1 - 4
    powers = torch.tensor([0, top, 0, top // 2 + 4, -top // 2 - 9, 0, 20 - top], device=device)
    scales = 2 ** powers[torch.arange(shape[1 - axis]) % 7].double().unsqueeze(axis)
    far = (x * scales).to(dtype)
    y, (dx, dweight) = (
        operator(x, weight, eps=0, axis=axis),
        operator.backward(dy, x, weight, eps=0, axis=axis),
    )
    found = operator.backward(dy, far, weight, eps=0, axis=axis)
    assert_near((found[0] * scales).to(dtype), dx.double(), dtype, terms=2**12)
    assert_near(found[1], dweight.double(), dtype)
    assert_near(operator(far, weight, eps=0, axis=axis, out=far), y.double(), dtype)


@pytest.mark.parametrize("name", FACTORS)
def test_huge_rows_on_every_path(name, device):
    operator, x = (
        actop.get(name),
        torch.tensor([[3e19, -3e19], [1, -1], [-3e38, 3e38]], device=device),
    )
    inside = actop.activation(lambda x: 2 * operator(operator(x) * 1e30))
    for call in (operator, torch.compile(operator, backend="aot_eager"), lambda x: inside(x) / 2):
        assert_close(call(x), x.sign())
    x, dy = torch.tensor([[3e19, -3e19, 1e19], [1, 0, 0]], device=device)
    expected = torch.func.vjp(lambda x: PLAIN[name](x, axis=0), x.double())[1](dy.double())[0]
    assert_near(operator.backward(dy, x), expected, x.dtype, terms=0)
    assert_near(inside.backward(dy / 2, x), expected, x.dtype, terms=0)
    masked = np.ma.array(np.float32([3e19, 7, -3e19]), mask=[0, 1, 0])
    assert operator(masked).compressed() == pytest.approx([1, -1])


def test_a_huge_constant_row_has_only_eps_under_its_root(device):
    x = torch.full((3, 4), 1.5e308, dtype=torch.float64, device=device)
    dy = torch.randn_like(x)
    assert not actop.layer_norm(x).any()
    assert_close(actop.layer_norm.backward(dy, x), (dy - dy.mean(1, True)) / math.sqrt(1e-5))


def test_squares_past_float16(device):
    assert (actop.rms_norm(torch.full((3, 64), 1000.0, device=device).half()) == 1).all()


def test_empty(device):
    for name in ALONG:
        assert actop.get(name)(torch.empty(0, 5, device=device)).shape[0] == 0
    rows = torch.empty(3, 0, device=device)
    assert actop.activation(lambda x: x.sum(axis=1) + 1)(rows).tolist() == [1, 1, 1]
    for name in ("softmax", "log_softmax", "layer_norm", "rms_norm"):
        assert actop.get(name)(rows).shape == actop.get(name).backward(rows, rows).shape == (3, 0)
    assert actop.logsumexp(rows).tolist() == [-math.inf] * 3
    assert actop.logsumexp(rows.T, axis=0, keepdims=True).tolist() == [[-math.inf] * 3]
    assert actop.logsumexp.backward(1.0, rows).shape == (3, 0)
    inside = actop.activation(lambda x: actop.logsumexp(actop.softmax(x) * 2))
    assert torch.compile(inside, backend="aot_eager")(rows).tolist() == [-math.inf] * 3
    dw = actop.layer_norm.backward(rows.T, rows.T, torch.ones(3, device=device), wrt="weight")
    assert dw.tolist() == [0, 0, 0]


@actop.activation
def attention_weights(scores, mask, *, scale=0.3):
    return actop.softmax(scores * scale + mask)


@pytest.mark.parametrize(
    "small", [(2, 1, 1, 36), (9, 36), (2, 3, 9, 1), (), (2, 3, 9, 36)], ids=str
)
def test_gradients_of_inputs_that_broadcast(small, device):
    x, other = torch.randn(2, 3, 9, 36, device=device), torch.randn(small, device=device)
    assert_as_plain(attention_weights, lambda x, mask: torch.softmax(x * 0.3 + mask, -1), x, other)
    assert_as_plain(actop.rms_norm, lambda x, w: PLAIN["rms_norm"](x, w, axis=-1), x, other)


@pytest.mark.parametrize(
    ("shape", "weight", "bias"),
    [
        ((700, 100), (100,), (100,)),
        ((9000, 10), (10,), (10,)),
        ((600, 2000), (2000,), (1, 2000)),
        ((2100, 65), (), (1,)),
        ((7, 45, 130), (130,), (45, 130)),
        ((7, 45, 130), (7, 1, 1), (130,)),
    ],
    ids=str,
)
def test_gradients_summed_over_many_rows(shape, weight, bias, device):
    room = torch.randn(*shape[:-2], shape[-2] + 1, shape[-1], device=device)
    x, dy = room[..., 1:, :], torch.randn(shape, device=device)
    xs = x, torch.randn(weight, device=device), torch.randn(bias, device=device)
    assert_as_plain(actop.layer_norm, lambda *xs: _layer_norm(*xs, axis=-1), *xs)
    expected, backward = actop.layer_norm.backward(dy, *xs), actop.layer_norm.backward
    assert_close(backward(dy, *xs, wrt="weight"), expected[1])
    twice = backward(dy, *xs, out=tuple(each.clone() for each in expected), accumulate=True)
    assert_close(twice, tuple(2 * each for each in expected))
    dy, x, weight, bias = (each.clone() for each in (dy, *xs))
    found = backward(dy, x, weight, bias, out=(dy, weight, bias))
    for each, exact in zip(found, expected, strict=True):
        assert_near(each, exact.double(), x.dtype)


def test_a_weight_gradient_reads_the_data_once(kernels):
    operator = actop.activation(lambda x, w: actop.softmax(x) * w)
    x = np.ones((700, 100), np.float32)
    operator.backward(x, x, x[0])
    readers = [k for k in kernels if any(each.dtype == "float32" for each in k.operands[:-1])]
    assert len(readers) == 1


def test_a_fused_formula_is_one_kernel(kernels):
    operator = actop.activation(lambda x, r: actop.gelu(actop.layer_norm(x + r)))
    x = np.ones((8, 100), np.float32)
    operator(x, x), operator.backward(x, x, x)
    assert len(kernels) == 2


@pytest.mark.parametrize(("shape", "axis"), [((10**5, 10), 1), ((10, 10**5), 0), ((10**6,), 0)])
def test_no_scratch_of_the_size_of_the_data(shape, axis):
    x = np.ones(shape, np.float32)
    for call in (
        lambda: actop.layer_norm(x, axis=axis, out=x),
        lambda: actop.softmax.backward(x, x, axis=axis, out=x),
    ):
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 100


IN_NUMPY = [
    lambda x: x / np.sqrt((x * x).sum(axis=-1, keepdims=True)),
    lambda x: np.max(x, 1) - np.min(x, axis=1) * np.mean(x, 1) + x.std(axis=1, ddof=1) + x.var(1),
    lambda x: (x - x.min(0, keepdims=True)) / np.std(x, axis=(0,), keepdims=True),
    lambda x: np.zeros_like(x) + np.amax(x, axis=-1, keepdims=True),
    lambda x: x.sum(axis=1, keepdims=True).mean(axis=-1) + np.ones_like(x).sum(axis=1),
    lambda x: (x > 0).sum(axis=1) + ((x > 1).max(axis=1) + (x > -1).min(axis=1)),
    lambda x: (x * x.mean(axis=0, keepdims=True)).max(axis=0, keepdims=True),
]


@pytest.mark.parametrize("formula", IN_NUMPY)
def test_as_in_numpy(formula, rng):
    x, operator = rng.normal(size=(6, 7)), actop.activation(formula)
    np.testing.assert_allclose(operator(x), formula(x) * 1.0, rtol=1e-13, strict=True)
    assert torch.autograd.gradcheck(operator, torch.tensor(x, requires_grad=True))


IN_TORCH = [
    lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    lambda x: x.var(dim=1) + torch.std(x, 1, unbiased=False) + x.std(1) + torch.sum(x, 1),
    lambda x: x.max(dim=0, keepdim=True).values * x - torch.min(x, 0, True)[0] + x.amax(0, True),
    lambda x: F.softmax(x, dim=0) + x.log_softmax(0) + torch.logsumexp(x, 0, keepdim=True),
    lambda x: F.layer_norm(x, (7,), eps=0.1) + F.rms_norm(x, [7], eps=0.2),
]


@pytest.mark.parametrize("formula", IN_TORCH)
def test_as_in_torch(formula):
    assert_as_plain(actop.activation(formula), formula, torch.randn(6, 7, dtype=torch.float64))


def test_the_arrays_decide_what_a_bare_variance_divides_by():
    def spread(x):
        return x.std(-1) * x.var(1) + isinstance(x, torch.nn.Module)  # naming torch changes nothing

    operator, x = actop.activation(spread), torch.randn(6, 7, dtype=torch.float64)
    for _ in range(2):  # planned, and then on the short path
        np.testing.assert_allclose(operator(x.numpy()), spread(x.numpy()), rtol=1e-13)
        assert_as_plain(operator, spread, x.clone())
    assert_close(torch.compile(operator, backend="aot_eager")(x), spread(x))
    assert_close(torch.export.export(actop.nn.Activation(operator), (x,)).module()(x), spread(x))


def test_a_formula_in_torchs_words_has_torchs_variance_on_any_array():
    def spread(x):
        return x.std(-1) + F.silu(x).sum(-1)

    x = torch.randn(6, 7, dtype=torch.float64)
    np.testing.assert_allclose(actop.activation(spread)(x.numpy()), spread(x), rtol=1e-13)


def test_ties_share_the_slope():
    x = [[1.0, 3, 3, 0], [2, 2, 2, 2]]
    assert actop.activation(lambda x: x.max(axis=1)).backward([1, 4], x).tolist() == [
        [0, 0.5, 0.5, 0],
        [1, 1, 1, 1],
    ]


def test_a_derivative_inside_holds():
    step = actop.activation(lambda x: np.round(x))
    step.derivative(lambda x: 1)
    operator = actop.activation(lambda x: step(x / x.sum(axis=0, keepdims=True)))
    assert operator.backward([1, 0], [1.0, 1.0]).tolist() == [0.25, -0.25]


three = actop.activation(
    lambda x, w: (x * w, (x * w).max(axis=0), x.mean(axis=0, keepdims=True) ** 2)
)


@pytest.mark.parametrize("name", [*ALONG, "three"])
def test_every_transform(name):
    operator = three if name == "three" else WithAxis(name, 0)
    shapes = [(3, 4), (4,), (3, 1)][: 1 + FACTORS.get(name, name == "three")]
    xs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(operator, xs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(operator, xs, check_fwd_over_rev=True)

    def loss(x):
        y = operator(x, *xs[1:])
        return sum(each.sin().sum() for each in (y if isinstance(y, tuple) else [y]))

    batch = torch.randn(2, 3, 4, dtype=torch.float64)
    gradients = torch.stack([torch.func.grad(loss)(x) for x in batch])
    assert_close(torch.vmap(torch.func.grad(loss))(batch), gradients)
    assert_close(torch.func.hessian(loss)(xs[0]), torch.autograd.functional.hessian(loss, xs[0]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic):
    module = actop.nn.Activation("layer_norm", weight=torch.nn.Parameter(torch.randn(8)))

    def loss(x):
        return actop.logsumexp(module(x) * actop.softmax(x, axis=0) * actop.softmax(x)).sum()

    x = torch.randn(5, 8, requires_grad=True)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(*(torch.autograd.grad(f(x), (x, module.weight)) for f in (compiled, loss)))


def test_pickling_and_patch():
    assert pickle.loads(pickle.dumps(actop.softmax)) is actop.softmax
    assert actop.nn.patch(torch.nn.Sequential(torch.nn.Softmax(1), torch.nn.LayerNorm(3))) == []


def with_derivative():
    operator = actop.activation(lambda x: actop.softmax(x))
    operator.derivative(lambda x: 1)
    return operator


X = np.ones((3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: actop.softmax(X, axis=2), ValueError, "axis 2 is out of range"),
        (lambda: actop.softmax(1.0), ValueError, "out of range"),
        (
            lambda: torch.vmap(lambda x: actop.softmax(x, axis=-2))(torch.ones(3, 4)),
            ValueError,
            "range",
        ),
        (lambda: actop.activation(lambda x: x.max(1))(X[:, :0]), ValueError, "empty row"),
        (lambda: actop.activation(lambda x: torch.std(x, False))(X), TypeError, "must be an int"),
        (lambda: actop.activation(lambda x: x.var(True))(X), TypeError, "must be an int"),
        (lambda: actop.activation(lambda x: F.layer_norm(x, (3,)))(X), ValueError, "has 4 elem"),
        (lambda: actop.activation(lambda x: F.rms_norm(x, [5])).backward(X, X), ValueError, "5,"),
        (lambda: actop.layer_norm(X, eps=-1), ValueError, "eps >= 0"),
        (lambda: actop.logsumexp.backward(X, X), ValueError, r"output's shape \(3,\)"),
        (lambda: actop.logsumexp(X, out=X.copy()), ValueError, r"shape \(3,\)"),
        (lambda: actop.softmax.grad(), TypeError, "reduces along an axis"),
        (lambda: with_derivative()(X), TypeError, "slope of one element"),
        (lambda: actop.softmax(X, axis=(0, 1.0)), TypeError, "a tuple of integers"),
        (lambda: actop.activation(lambda x: x.sum(0).sum(0))(X), TypeError, "share one axis"),
        (lambda: actop.activation(lambda x: x.sum(0) + x.sum(1))(X), TypeError, "share one axis"),
        (lambda: actop.activation(lambda x: x.sum(0) + x.sum(-1))(X), TypeError, "share one axis"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


PIECES = [
    lambda x, w, a: (x * w).softmax(a),
    lambda x, w, a: (x.sin() + w).logsumexp(a),
    lambda x, w, a: (x - (x * w).amax(a, True)).tanh() / (1 + (x + w).var(a, False, True)),
]


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(seed, device):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 17, 50, 130], rng.integers(1, 4)).tolist()
    axis, formula = int(rng.integers(-len(shape), len(shape))), PIECES[seed % len(PIECES)]

    def array(shape):
        order, step = rng.permutation(len(shape)).tolist(), int(rng.choice([1, 1, 2]))
        room = torch.randn([shape[k] * step for k in order], dtype=torch.float64, device=device)
        return room[(slice(None, None, step),) * len(shape)].permute(np.argsort(order).tolist())

    x, w = array(shape), array([n if rng.random() < 0.5 else 1 for n in shape])
    assert_as_plain(
        actop.activation(lambda x, w: formula(x, w, axis)), lambda x, w: formula(x, w, axis), x, w
    )
