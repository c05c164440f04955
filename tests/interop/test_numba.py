import re

import numba
import numpy as np
import pytest
import scipy.special

import actop
from actop.launch.cuda import compiler
from tests.support import assert_same_bits, python, script

X = np.linspace(-9, 9, 1001, dtype=np.float32)
squareplus = actop.activation(lambda x, *, b=4.0: (x + np.sqrt(x * x + b)) / 2)


def test_a_loop_vectorises_and_keeps_the_arrays_bits():
    @numba.njit
    def loop(x, y):
        for i in range(x.size):
            y[i] = actop.softplus(x[i])

    loop(X, y := np.empty_like(X))
    assert np.array_equal(y, actop.softplus(X))
    assert re.search(r"llvm\.fma\.v\d+f32", loop.inspect_llvm(loop.signatures[0]))


def mixture(v, alpha):
    return (
        actop.elu(v, alpha=alpha)
        + actop.gelu(v, approximate="tanh")
        + squareplus(v)
        + actop.snake(v, 2)
    )


@pytest.mark.parametrize("v", [-1.5, np.float32(-1.5), -2])
def test_parameters_variants_and_user_operators(v):
    compiled = numba.njit(mixture)
    assert compiled(v, 0.5) == pytest.approx(mixture(v, 0.5), rel=1e-6)
    expected = numba.float32 if isinstance(v, np.float32) else numba.float64
    assert compiled.nopython_signatures[0].return_type == expected


def test_in_prange_and_vectorize():
    @numba.njit(parallel=True)
    def total(x):
        result = 0.0
        for i in numba.prange(x.size):
            result += actop.sigmoid(x[i])
        return result

    assert total(X) == pytest.approx(scipy.special.expit(X).sum())
    np.testing.assert_allclose(numba.vectorize(lambda v: actop.tanh(v))(X), np.tanh(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: actop.tanh(x * 1j), "must be a real scalar"),
        (lambda x: actop.tanh(x, alpha=1), "alpha"),
        (lambda x: actop.snake.grad("beta")(x, x), "no input 'beta'"),
        (lambda x: actop.gelu(x[0], approximate="fast"), "approximate"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(numba.TypingError, match=message):
        numba.njit(function)(X)


@actop.activation
def value_and_slope(x, gain=1.5):
    return actop.softplus(gain * x), actop.softplus.grad()(gain * x)


def test_whole_arrays_in_a_rate_model(rng):
    def rates(e, c):
        return -e + actop.sigmoid(c @ e)

    e, c = rng.normal(size=50), rng.normal(size=(50, 50))
    np.testing.assert_allclose(numba.njit(rates)(e, c), scipy.special.expit(c @ e) - e, atol=1e-14)


@numba.njit
def applied(operator, x, w):
    return operator(x, w)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (X, X[::-1]),
        (X.reshape(7, 11, 13).T, X[:7]),
        (X[:9, None], X[None, 5:12].astype(float)),
        (X, 0.25),
        (X, X > 0),
        (X[:0], np.array(2, np.float32)),
        (np.arange(-5, 5), 0.5),
    ],
)
def test_arrays_in_any_layout_keep_their_bits(x, w):
    assert_same_bits(applied(actop.snake, x, w), actop.snake(x, w))


def test_each_operator_passed_as_an_argument_is_its_own():
    for operator in (actop.prelu, actop.swiglu, actop.snake.grad("alpha"), actop.prelu):
        assert applied(operator, -1.5, 0.5) == operator(-1.5, 0.5)


def test_an_operator_as_an_argument_of_a_cached_function(tmp_path):
    (tmp_path / "program.py").write_text(
        "import numba, numpy as np, actop\n"
        "call = numba.njit(lambda operator, x: operator(x), cache=True)\n"
        "ys = [call(each, -np.ones(1))[0] for each in (actop.relu, actop.hardtanh)]\n"
        "print(*ys, sum(call.stats.cache_hits.values()))"
    )
    runs = [python(tmp_path / "program.py").stdout.split() for _ in range(2)]
    assert runs == [["0.0", "-1.0", "0"], ["0.0", "-1.0", "2"]]


def test_shapes_that_do_not_broadcast():
    with pytest.raises(ValueError, match="broadcast"):
        applied(actop.snake, X, X[::2])


def test_no_array_outlives_its_call():
    script(
        """
        import numba, numpy as np, actop
        from numba.core.runtime import rtsys
        call = numba.njit(lambda x: actop.prelu(x[:, ::2], x[0, ::2]).sum() + actop.relu(x).sum())
        call(np.ones((4, 6)))
        stats = rtsys.get_allocation_stats()
        assert stats.alloc == stats.free > 0, stats
        """,
        NUMBA_NRT_STATS="1",
    )


@pytest.mark.parametrize("x", [X, X[3], 0.5])
def test_slopes_defaults_and_several_outputs(x):
    def function(operator, x):
        y, slope = value_and_slope(x)
        return y, slope, operator.grad().grad()(x, beta=2.0), value_and_slope(x, gain=2)[1]

    pairs = zip(numba.njit(function)(actop.softplus, x), function(actop.softplus, x), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual, expected)


def make_kernel(numba_cuda):
    grid = numba_cuda.grid

    def kernel(x, y):
        i = grid(1)
        if i < x.size:
            y[i] = (
                actop.softplus(x[i], beta=2.0)
                + squareplus(x[i])
                + actop.gelu(x[i], approximate="tanh")
            )

    return kernel


def test_compiles_for_the_gpu():
    pytest.importorskip("cuda.bindings")
    numba_cuda = compiler.load_numba_cuda()
    text = numba_cuda.compile_ptx(make_kernel(numba_cuda), (numba.float32[::1],) * 2, cc=(9, 0))[0]
    assert "fma.rn.f32" in text


@pytest.mark.gpu
def test_runs_on_the_gpu():
    numba_cuda = compiler.load_numba_cuda()
    y = numba_cuda.device_array_like(X)
    numba_cuda.jit(make_kernel(numba_cuda))[8, 128](numba_cuda.to_device(X), y)
    expected = actop.softplus(X, beta=2.0) + squareplus(X) + actop.gelu(X, approximate="tanh")
    np.testing.assert_allclose(y.copy_to_host(), expected, rtol=1e-6, atol=1e-7)
