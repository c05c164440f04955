"""`value_and_grad`, `hessian` and `jacobian`, against PyTorch's autograd."""

import math

import numpy as np
import pytest
import torch
from torch.autograd.functional import hessian, jacobian

import actop
from actop.bench.sweep import parallel
from tests.emulator import EmulatedGpu, NumpyOn
from tests.kinds import KINDS, marked

assert_close = torch.testing.assert_close


def residuals(t, y, p):
    return p[0] * torch.exp(-p[1] * t) + p[3] - y  # p[2] is never read


def normal(t, y, p):
    return (residuals(t, y, p) ** 2).sum() / (2 * p[2] ** 2) + len(p) * torch.log(p[2] ** 2)


def profiled(t, y, p):
    return torch.log((residuals(t, y, p) ** 2).mean())


def choice(t, y, p):
    """One term for each row."""
    return torch.logsumexp(p[0] * t + p[-1] * p[3] * y, -1) * p[1]


def joint(t, y, p):
    """Two sets of data, of different lengths."""
    return ((t[0, 1:] - p[0] * p[1]) ** 2).sum() * torch.sin(y * p[1] + p[2]).sum()


@pytest.mark.parametrize("formula", [residuals, normal, profiled, choice, joint])
def test_against_autograd(formula, device):
    (t, y), p = (
        torch.randn(2, 7, 60, device=device).double(),
        torch.randn(4, device=device).double(),
    )
    operator = actop.activation(formula)
    value, dp = operator.value_and_grad(t, y, p, wrt="p")
    assert_close(value, formula(t, y, p))
    assert_close(dp, jacobian(lambda p: formula(t, y, p).sum(), p))
    assert_close(operator.jacobian(t, y, p, wrt="p"), jacobian(lambda p: formula(t, y, p), p))
    h = operator.hessian(t, y, p, wrt="p")
    assert_close(h, hessian(lambda p: formula(t, y, p).sum(), p))
    assert torch.equal(h, h.T)


@actop.activation
def nll(x, mean, width):
    return (0.5 * ((x - mean) / width) ** 2 + np.log(width)).sum()


def test_a_tuple_of_numbers(rng):
    x = rng.normal(size=50)
    gaps, n = x - 0.5, len(x)
    value, (dwidth, dmean) = nll.value_and_grad(x, 0.5, width=2.0, wrt=("width", "mean"))
    assert value == pytest.approx(gaps @ gaps / 8 + n * math.log(2))
    assert (dmean, dwidth) == pytest.approx((-gaps.sum() / 4, n / 2 - gaps @ gaps / 8))
    exact = [[n / 4, gaps.sum() / 4], [gaps.sum() / 4, 3 * (gaps @ gaps) / 16 - n / 4]]
    np.testing.assert_allclose(nll.hessian(x, 0.5, np.array(2.0), wrt=("mean", "width")), exact)
    np.testing.assert_allclose(nll.hessian(x, 0.5, 2.0, wrt="mean"), [[n / 4]])
    np.testing.assert_allclose(nll.jacobian(x, 0.5, 2.0, wrt=("mean", "width")), [dmean, dwidth])


@pytest.mark.parametrize("kind", marked(["cupy", "numba"]))
def test_on_other_gpu_arrays(kind, rng):
    (send, fetch), x = KINDS[kind](), rng.normal(size=(300, 7))
    squares = actop.activation(lambda x, p: ((p[0] * np.exp(p[1] * x) - 1) ** 2).sum())
    p, labels = np.array([0.5, 0.25]), rng.integers(7, size=300)
    for call, inputs in (
        (lambda *xs: squares.value_and_grad(*xs, wrt="p"), (x, p)),
        (lambda *xs: (squares.hessian(*xs, wrt="p"), squares.jacobian(*xs, wrt="p")), (x, p)),
        (lambda *xs: actop.cross_entropy.value_and_grad(*xs, wrt="logits"), (x, labels)),
    ):
        for found, expected in zip(call(*map(send, inputs)), call(*inputs), strict=True):
            assert type(found) is type(send(x))
            np.testing.assert_allclose(fetch(found), expected, 1e-12)


def test_any_operator_has_them(rng):
    x, weight = rng.normal(size=(4, 5)), rng.normal(size=5)
    for operator, xs in (
        (actop.gelu, [x]),
        (actop.prelu, [x, weight]),
        (actop.rms_norm, [x, weight]),
    ):
        value, gradients = operator.value_and_grad(*xs, wrt=tuple(range(len(xs))))
        np.testing.assert_allclose(value, operator(*xs))
        expected = operator.backward(1.0, *xs, wrt=tuple(range(len(xs))))
        for pair in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(*pair, strict=True)
    assert (
        actop.prelu.jacobian(x, 0.1, wrt="weight").tolist() == np.minimum(x, 0)[..., None].tolist()
    )
    assert actop.tanh.hessian(0.5).tolist() == [
        [pytest.approx(-2 * math.tanh(0.5) / math.cosh(0.5) ** 2)]
    ]


def test_out(rng):
    x, value, dx, dmean = rng.normal(size=9), np.ones(()), np.ones(9), np.ones(())
    y, gradients = nll.value_and_grad(x, 0.5, 2.0, wrt=("x", "mean"))
    own = np.ones(9)
    assert nll.value_and_grad(x, 0.5, 2.0, wrt="x", out=own)[1] is own
    assert nll.value_and_grad(x, 0.5, 2.0, wrt=("x", "mean"), out=(own, None))[1][0] is own
    nll.value_and_grad(x, 0.5, 2.0, wrt=("x", "mean"), out=(value, (dx, dmean)), accumulate=True)
    np.testing.assert_allclose([value, dmean, *dx], np.array([y, gradients[1], *own]) + 1)
    h = nll.hessian(x, 0.5, 2.0, wrt=(1, 2))
    np.testing.assert_allclose(
        nll.hessian(x, 0.5, 2.0, wrt=(1, 2), out=h.copy(), accumulate=True), 2 * h
    )


@pytest.mark.parametrize("method", ["value_and_grad", "hessian", "jacobian"])
@pytest.mark.parametrize("formula", [normal, profiled])
def test_the_data_is_read_once(formula, method, kernels):
    t = np.ones(10**5, np.float32)
    getattr(actop.activation(formula), method)(t, t, np.ones(4), wrt="p")
    readers = [
        k for k in kernels if any(k.operands[i].dtype == "float32" for i in k.varying_inputs())
    ]
    assert len(readers) == 1


def test_sums_are_in_float64(device):
    total = actop.activation(lambda x, p: (p[0] ** 2 * x).sum())
    x, p = torch.ones(999, device=device), torch.ones(1, device=device)
    x[0], x[-1] = 2.0**40, -(2.0**40)
    assert [each.item() for each in total.value_and_grad(x, p, wrt="p")] == [997, 1994]
    assert total.hessian(x, p, wrt="p").item() == 1994


def test_bits_do_not_depend_on_the_threads(rng):
    (t, y), p, results = rng.normal(size=(2, 300_001)), rng.normal(size=4), []
    for when in ("never", "always"):
        with parallel(when):
            operator = actop.activation(normal)
            found = *operator.value_and_grad(t, y, p, wrt="p"), operator.hessian(t, y, p, wrt="p")
            results.append([each.tobytes() for each in found])
    assert results[0] == results[1]


def test_a_datum_at_zero_has_no_slope():
    weibull = actop.activation(lambda t, p: ((t / p[0]) ** p[1]).sum())
    for method in (weibull.jacobian, weibull.hessian):
        np.testing.assert_allclose(
            method([0, 3.0], [2, 0.7], wrt="p"), method([3.0], [2, 0.7], wrt="p")
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_many_slopes_are_right_where_a_factor_leaves_the_range(dtype, device):
    def naive(x, p):
        return torch.log(1 / (1 + torch.exp(-(p[0] * x + p[1] * x + p[2] + p[3])))).sum()

    far = -0.55 * math.log(torch.finfo(dtype).max)  # where the square of the sigmoid underflows
    x, p = (torch.tensor(v, dtype=dtype, device=device) for v in ([0.0] * 40 + [far], [1, 0, 0, 0]))
    operator, expected = actop.activation(naive), pytest.approx([far, far, 21, 21], 1e-5)
    assert operator.value_and_grad(x, p, wrt="p")[1].tolist() == expected
    assert operator.backward(1.0, x, p, wrt="p").tolist() == expected


def test_a_tail_that_underflows_keeps_its_slopes(device):
    peak = actop.activation(lambda x, p: p[0] * np.exp(-(x - p[1]) * p[2]))
    x, p = (torch.tensor(v, device=device) for v in ([0, 80, 95, 110, 1e4], [1e30, 0, 1]))
    expected = jacobian(lambda p: p[0] * torch.exp(-(x.double() - p[1]) * p[2]), p.double())
    assert_close(peak.jacobian(x, p, wrt="p").double(), expected, rtol=1e-5, atol=1e-35)


def test_a_branch_that_is_not_taken_leaves_no_nan():
    operator = actop.activation(lambda x, p: np.where(x > 0, np.log(x * p[0]) * p[1], p[2]).sum())
    x, p = [-1.0, 0, 2], [1.0, 3, 5]
    np.testing.assert_allclose(operator.value_and_grad(x, p, wrt="p")[1], [3, math.log(2), 2])
    np.testing.assert_allclose(operator.backward(1.0, x, p, wrt="p"), [3, math.log(2), 2])
    assert operator.hessian(x, p, wrt="p").tolist() == [[-3, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_no_data():
    assert nll.value_and_grad(np.ones(0), 0.5, 2.0, wrt="mean") == (0, 0)
    assert not nll.hessian(np.ones(0), 0.5, 2.0, wrt=(1, 2)).any()


def test_many_parameters(rng, device):
    x, p = torch.rand(50, device=device).double(), torch.randn(17, device=device).double()
    powers = torch.vander(x, 17)
    squares = actop.activation(lambda x, p: (np.polyval(p, x) ** 2).sum())
    assert_close(squares.hessian(x, p, wrt="p"), 2 * powers.T @ powers)


def test_under_torchs_tools():
    (t, y), p = torch.randn(2, 3, 6).double(), torch.randn(4).double()
    operator = actop.activation(joint)

    def everything(p):
        methods = operator.hessian, operator.jacobian
        return *operator.value_and_grad(t, y, p, wrt="p"), *(m(t, y, p, wrt="p") for m in methods)

    expected = everything(p)
    assert_close(torch.compile(everything, backend="aot_eager", fullgraph=True)(p), expected)
    assert_close([each[1] for each in torch.vmap(everything)(torch.stack([-p, p]))], expected)
    assert_close(jacobian(lambda p: operator.value_and_grad(t, y, p, wrt="p")[1], p), expected[2])


@pytest.mark.parametrize("method", ["value_and_grad", "hessian", "jacobian"])
def test_on_an_emulated_gpu(method, rng):
    operator, arrays = actop.activation(choice), [*rng.normal(size=(2, 9, 20)), rng.normal(size=4)]
    found = NumpyOn(EmulatedGpu()).call(operator, method, arrays, wanted=(2,))
    for pair in zip(found, getattr(operator, method)(*arrays, wrt="p"), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12)


X = np.ones(5)
line = actop.activation(lambda x, p: p[0] * x + p.sum())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nll.hessian(X, 0.0, 1.0, wrt="scale"), ValueError, "no input 'scale'"),
        (lambda: nll.hessian(X, 0.0, 1.0, wrt="x"), ValueError, "only by its elements"),
        (lambda: nll.hessian(X, 0.0, 1.0), ValueError, r"x has shape \(5,\)"),
        (lambda: nll.jacobian(X, X, 1.0, wrt=("mean", "width")), ValueError, "single numbers"),
        (lambda: nll.jacobian(X, 0.0, 1.0, wrt=("mean", "mean")), ValueError, "each once"),
        (lambda: line.hessian(X, X, wrt="p"), ValueError, "only by its elements"),
        (lambda: line.jacobian(X, np.ones((5, 1)), wrt="p"), ValueError, "one input of one axis"),
        (lambda: actop.activation(lambda x: (x, x)).value_and_grad(X), TypeError, "one output"),
        (lambda: nll.hessian(X, 0.0, 1.0, wrt=(1, 2), out=X), ValueError, r"shape \(2, 2\)"),
        (lambda: nll.value_and_grad(X, 0.0, 1.0, out=X), TypeError, "an entry for each gradient"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
