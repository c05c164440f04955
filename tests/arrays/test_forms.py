"""Slopes as operators, several outputs, wrt, a scalar dy, defaults, and out of another type."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy.special import expit

import actop
from tests.support import DTYPES, assert_same_bits, python_frames, script

X = np.linspace(-3, 3, 12).reshape(4, 3)
W = np.array([0.5, -1, 2])
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
close = np.testing.assert_allclose


def lstm(i, f, g, o, c):
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


lstm_cell = actop.activation(lstm)
pair = actop.activation(lambda x, w: (x * w, np.sin(x) + w))


@actop.activation
def rate(x, gain=1.2, shift=0):
    return actop.sigmoid(gain * x + shift)


def test_grad_is_an_operator_with_the_same_arguments():
    slope = actop.softplus.grad()
    assert slope is actop.softplus.grad("x")
    close(slope(X, beta=2.0), expit(2 * X))
    close(slope.grad()(X), expit(X) * expit(-X))
    close(slope.backward(X, X), X * expit(X) * expit(-X))
    assert actop.prelu.grad("weight") is actop.prelu.grad(1)
    np.testing.assert_array_equal(actop.prelu.grad(1)(X, W), np.minimum(X, 0))  # unsummed
    close(rate.grad("gain")(X), X * expit(1.2 * X) * expit(-1.2 * X))
    assert_same_bits(
        actop.gelu.grad()(X, approximate="tanh"), actop.gelu.backward(1, X, approximate="tanh")
    )
    with pytest.raises(ValueError, match="beta > 0"):
        slope(X, beta=-1.0)


def test_grad_follows_a_derivative_defined_before_the_first_call():
    step = actop.activation(lambda x: np.sign(x))
    slope = step.grad()
    step.derivative(lambda x: actop.tanh.grad()(x))
    close(slope(X), 1 / np.cosh(X) ** 2)
    close(slope.grad()(X), -2 * np.tanh(X) / np.cosh(X) ** 2)
    with pytest.raises(TypeError, match="is derived"):
        slope.grad().grad().derivative(lambda x: x)


def test_slopes_inside_a_formula_keep_their_rescue():
    inner = actop.activation(lambda x: np.log(1 / (1 + np.exp(-x))))
    slope = inner.grad()
    outer = actop.activation(lambda x: (inner(x), slope(x), slope(-48 * slope(x))))
    close(outer(np.float32(-48)), [-48, 1, 1], rtol=1e-6)
    close(outer.backward((1, 0, 0), np.float32(-48)), 1, rtol=1e-6)


def test_slopes_and_configured_names_pickle():
    by_alpha, tanh_form = actop.snake.grad("alpha"), actop.get("gelu_new")
    own = actop.activation(lambda x: (by_alpha(x, 2), tanh_form(x)))
    cube = actop.activation(lambda x, *, n=3: x**n)
    assert pickle.loads(pickle.dumps(by_alpha)) is by_alpha
    stored = pickle.dumps((own, cube.grad().grad(), tanh_form))
    script(f"""
        import pickle, actop
        own, curvature, tanh_form = pickle.loads({stored!r})
        assert own(0.5) == {tuple(map(float, own(0.5)))} and curvature(2.0, n=4) == 48
        assert tanh_form is actop.get("gelu_pytorch_tanh")
    """)


def test_configured_names():
    assert (actop.get("swish"), actop.get("relu2")) == (actop.silu, actop.squared_relu)
    for method, arrays in (("forward", [X]), ("backward", [X, X])):
        expected = getattr(actop.gelu, method)(*arrays, approximate="tanh")
        assert_same_bits(getattr(actop.get("gelu_new"), method)(*arrays), expected)
    assert all(hasattr(actop, name) for name in actop.names())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_lstm_cell(dtype, device):
    gates = torch.randn(33, 4 * 50, device=device).to(dtype).requires_grad_()
    c = torch.randn(50, device=device).to(dtype).requires_grad_()
    dys = tuple(torch.randn(2, 33, 50, device=device).to(dtype))
    ours, exact = lstm_cell(*gates.chunk(4, 1), c), lstm(*gates.double().chunk(4, 1), c.double())
    torch.testing.assert_close(ours, tuple(y.to(dtype) for y in exact))
    expected = torch.autograd.grad(exact, (gates, c), dys)
    torch.testing.assert_close(torch.autograd.grad(ours, (gates, c), dys), expected)
    with torch.no_grad():
        *by_gate, dc = lstm_cell.backward(dys, *gates.chunk(4, 1), c)
    torch.testing.assert_close((torch.cat(by_gate, 1), dc), expected)


def test_several_outputs_under_every_transform():
    x, w = (torch.tensor(each, requires_grad=True) for each in (X, W))
    checks = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(pair, (x, w), check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(pair, (x, w), check_fwd_over_rev=True, **checks)
    torch.testing.assert_close(torch.vmap(pair, (0, None))(x, w), pair(x, w))
    assert torch.autograd.gradcheck(
        lambda dy, x: pair.backward((dy, 2), x, w), (x[0, 0].detach().clone().requires_grad_(), x)
    )


def test_an_unused_output_adds_no_nan():
    x = torch.zeros(3, requires_grad=True)
    actop.activation(lambda x: (2 * x, np.sqrt(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_under_torch_compile():
    fresh = actop.activation(lambda x, n=3: x**n)

    def step(x, w):
        a, b = pair(x, w)
        return a * rate(b) + fresh.grad().grad()(x) + fresh.grad("n")(2, x), pair.backward(
            (1.0, b), x, w, wrt="w"
        )

    x, w = (torch.tensor(each, requires_grad=True) for each in (X, W))
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)(x, w)
    torch.testing.assert_close(compiled, step(x, w))
    gradients = [
        torch.autograd.grad(sum(map(torch.sum, y)), (x, w)) for y in (compiled, step(x, w))
    ]
    torch.testing.assert_close(*gradients)


def test_several_outputs_in_place_and_accumulated():
    x, total = X.copy(), np.ones_like(X)
    assert pair(x, W, out=(None, x))[1] is x
    close(x, np.sin(X) + W)
    pair(X, W, out=(total, x), accumulate=True)
    close((total, x), (1 + X * W, 2 * (np.sin(X) + W)))


def test_wrt():
    dx, dw = actop.snake.backward(X, X, W)
    for _ in range(2):  # the second time, from the cache
        close(actop.snake.backward(X, X, W, wrt="alpha"), dw)
        for actual, expected in zip(
            actop.snake.backward(X, X, W, wrt=("alpha", "x")), (dw, dx), strict=True
        ):
            close(actual, expected)
        (lone,) = actop.snake.backward(X, X, alpha=W, wrt=("x",), out=(np.empty_like(X),))
        close(lone, dx)


def test_a_formula_keeps_its_own_wrt():
    assert actop.activation(lambda x, *, wrt=1.0: x * wrt).backward(1, 1.0, wrt=5) == 5
    assert actop.activation(lambda x, wrt: x * wrt).backward(1, 2.0, wrt=5.0) == (5, 2)


@pytest.mark.parametrize("dy", [2, 2.0, np.float32(2), np.array(2.0)])
def test_a_scalar_dy(dy):
    for x in (X, X[:2], X.astype(np.float32)):
        full = np.full_like(x, 2)
        assert_same_bits(actop.mish.backward(dy, x), actop.mish.backward(full, x))
        assert_same_bits(actop.snake.backward(dy, x, W)[1], actop.snake.backward(full, x, W)[1])
        assert_same_bits(*(actop.tanh.backward_from_output(each, x) for each in (dy, full)))


def test_a_scalar_dy_on_tensors(device):
    x, dys = torch.tensor(X, device=device), torch.tensor([1.0, 2, 3, 4], device=device).double()
    expected = actop.mish.grad()(x)
    torch.testing.assert_close(actop.mish.backward(dys[1], x), 2 * expected)
    torch.testing.assert_close(torch.vmap(actop.mish.backward)(dys, x), dys[:, None] * expected)
    torch.testing.assert_close(torch.vmap(lambda x: actop.mish.backward(1, x))(x), expected)


def test_inputs_with_defaults():
    x, slope = X.astype(np.float32), expit(2 * X) * expit(-2 * X)
    for _ in range(2):
        assert_same_bits(rate(x), rate(x, 1.2, 0))
        close(rate(X, shift=W), expit(1.2 * X + W))
        close(rate(X, shift=-W), expit(1.2 * X - W))
        close(rate.backward(1, X), 1.2 * expit(1.2 * X) * expit(-1.2 * X))
        dx, dgain = rate.backward(X, X, 2.0)
        close(dx, 2 * X * slope), close(dgain, (X * X * slope).sum())
        assert [np.shape(each) for each in rate.backward(X, X, shift=W)] == [(4, 3), (3,)]
        assert len(rate.backward(X, X, 2.0, W)) == 3
    assert actop.activation(lambda x: rate(x) - rate(x, gain=1.2))(0.3) == 0


def test_a_module_with_defaults():
    x, shift = torch.tensor(X), torch.nn.Parameter(torch.tensor(W))
    module = actop.nn.Activation(rate, shift=shift)
    torch.testing.assert_close(module(x), torch.sigmoid(1.2 * x + shift))
    torch.testing.assert_close(module(x, x), torch.sigmoid(x * x + shift))
    torch.testing.assert_close(actop.nn.Activation(pair)(x, shift), pair(x, shift))


def test_these_calls_are_not_sorted_again():
    for call in (lambda: rate(X, shift=W), lambda: pair.backward((1, X), X, W, wrt=("w",))):
        call()
        assert not {"bind", "route"} & set(python_frames(call))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pair.grad(), TypeError, "2 outputs"),
        (lambda: actop.relu.grad("y"), ValueError, "no input 'y'; its inputs: x"),
        (lambda: actop.relu.grad(1), ValueError, "no input 1"),
        (lambda: actop.elu.grad("alpha"), ValueError, "no input 'alpha'"),
        (lambda: actop.relu.grad(0.0), TypeError, "name or position"),
        (lambda: pair.backward(X, X, W), TypeError, "tuple of 2"),
        (lambda: pair.backward(X, X, X, W), TypeError, r"takes \(dy, x, w\)"),
        (lambda: pair.backward((X, W), X, W), ValueError, r"dy\[1\] must have the output's shape"),
        (lambda: actop.relu.backward(np.ones(1), X), ValueError, "or be a scalar"),
        (lambda: pair(X, W, out=X.copy()), TypeError, "tuple of 2"),
        (lambda: pair.backward((X, X), X, W, wrt=()), ValueError, "one input or more"),
        (lambda: pair.backward((X, X), X, W, wrt=("x", 0)), ValueError, "each once"),
        (lambda: pair(X, W, wrt="x"), TypeError, "no parameter 'wrt'"),
        (lambda: rate(gain=X), TypeError, "got 1 arrays"),
    ],
)
def test_mistakes(call, error, message):
    pair.backward((X, X), X, W), actop.relu.backward(1, X)  # their plans must not serve these
    with pytest.raises(error, match=message):
        call()


def test_several_outputs_take_no_derivative():
    operator = actop.activation(lambda x: (x, -x))
    operator.derivative(lambda x: 1)
    with pytest.raises(TypeError, match="takes no derivative"):
        operator(X)


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_out_of_another_type_is_rounded_once(dtype, target, rng):
    x = (rng.normal(size=3001) * 4).astype(dtype)
    expected = actop.silu(x if x.itemsize > 2 else x.astype(np.float32))
    out = actop.silu(x, out=np.empty(x.shape, target))
    if (dtype, target) != (np.float64, ml_dtypes.bfloat16):  # ml_dtypes rounds that twice
        assert_same_bits(out, expected.astype(target))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 11), (torch.bfloat16, 8)], ids=str)
def test_float64_just_past_a_tie_rounds_away(dtype, bits, device):
    tie = 1 + 2.0**-bits
    values = [tie, tie + 1e-12, tie - 1e-12, 1e300, 1e-300, float("inf")]
    x = torch.tensor([*values, *(-v for v in values)] * 20, dtype=torch.float64, device=device)
    out = actop.activation(lambda x: x)(x, out=torch.empty_like(x, dtype=dtype))
    expected = [1, 2 * tie - 1, 1, float("inf"), 0, float("inf")]
    assert out.tolist() == [*expected, *(-v for v in expected)] * 20


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_out_of_another_type_on_tensors(target, device):
    x = torch.randn(5001, device=device).half()
    out = actop.gelu(x, out=torch.empty_like(x, dtype=target))
    if target != x.dtype:
        assert_same_bits(out, actop.gelu(x.float()).to(target))
    if device == "cpu":
        compiled = torch.compile(lambda x, out: actop.gelu(x, out=out), backend="aot_eager")
        assert_same_bits(compiled(x, torch.empty_like(out)), out)


def test_a_wider_out_over_its_own_input():
    out = np.zeros(1000)
    x = out.view(np.float32)[:1000]
    x[:] = expected = np.arange(1000)
    np.testing.assert_array_equal(actop.relu(x, out=out), expected)
