"""SciPy's logsumexp, softmax and log_softmax work in a formula, and as before outside one."""

import inspect
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.special
import torch
from scipy import special
from scipy.special import logsumexp

import actop
from tests.support import script

FUNCTIONS = special.logsumexp, special.softmax, special.log_softmax
CODES = [function.__code__ for function in FUNCTIONS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def is_untouched():
    return all(function.__code__ is code for function, code in zip(FUNCTIONS, CODES, strict=True))


def assert_as_scipy(formula, *xs):
    actual, expected = actop.activation(formula)(*xs), formula(*xs)
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-13)
    assert is_untouched()


def importing(x):
    from scipy.special import logsumexp as total

    return total(x, -1)


def helper(x, total=logsumexp):
    return total(a=x, axis=-1)


ALONG_ROWS = partial(logsumexp, axis=-1)
WAYS = {
    "name": lambda x: logsumexp(x, axis=-1),
    "module": lambda x: special.logsumexp(x, axis=-1),
    "package": lambda x: scipy.special.logsumexp(x, axis=-1),
    "import": importing,
    "helper's default": lambda x: helper(x),
    "partial": lambda x: ALONG_ROWS(x),
    "inner operator": lambda x: actop.activation(importing)(x) + logsumexp(x, -1),
    "constants": lambda x: x * logsumexp([1.0, 2.0]) + special.softmax(np.ones(4))[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_however_it_is_named(way, rng):
    assert_as_scipy(WAYS[way], rng.normal(size=(3, 5)))


AXES = {"first": 0, "last": -1, "numpy": np.int64(1), "none": None, "tuple": (0, 2)}


@pytest.mark.parametrize("axis", AXES.values(), ids=AXES)
def test_axes(axis, rng):
    x = rng.normal(size=(3, 4, 5))
    for function in (*FUNCTIONS, partial(logsumexp, keepdims=True)):
        assert_as_scipy(lambda x: function(x, axis), x)  # noqa: B023


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_default_is_all_axes(function, rng):
    assert_as_scipy(lambda x: function(x), rng.normal(size=(3, 5)))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", AXES.values(), ids=AXES)
def test_weights(axis, keepdims, rng):
    x, b = rng.normal(size=(3, 4, 5)) * 30, rng.random((4, 5)) * (rng.random((4, 5)) < 0.7)
    assert_as_scipy(lambda x, b: logsumexp(x, axis, b, keepdims), x, b)
    assert_as_scipy(lambda x: logsumexp(x, axis, 0.25, keepdims), x)


def test_weights_at_the_edges():
    inf, nan = math.inf, math.nan
    rows = [
        *(([hidden, 1], [0, 2], 1 + math.log(2)) for hidden in (inf, nan, 1e4, -inf)),
        ([1, 900], [0, 0], -inf),
        ([900, 900], [1, 2], 900 + math.log(3)),
        ([-inf, -inf], [1, 1], -inf),
        ([inf, 1], [2, 1], inf),
        ([nan, 1], [1, 1], nan),
        ([1, 1], [1, -1], -inf),
        ([1, 2], [1, -1], nan),
        ([2, 1], [1, -1], math.log(math.e**2 - math.e)),
        ([0, -50], [1, 3], 3 * math.exp(-50)),
        ([0, 0], [1e-200, 1e-200], math.log(2e-200)),
    ]
    x, b, expected = (np.array(each, float) for each in zip(*rows, strict=True))
    actual = actop.activation(lambda x, b: logsumexp(x, axis=1, b=b))(x, b)
    np.testing.assert_allclose(actual, expected, rtol=1e-14)


def test_gradients_with_weights_include_those_of_zeros(rng):
    x, b = torch.tensor(rng.normal(size=(2, 3)) * 2), torch.tensor([[1.0, 0, 2], [1, 1, 1]])
    leaves = [each.double().clone().requires_grad_() for each in (x, b)]
    operator = actop.activation(lambda x, b: logsumexp(x, axis=-1, b=b))
    ys = operator(*leaves), (leaves[1] * leaves[0].exp()).sum(-1).log()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in ys))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: logsumexp(x, -1, return_sign=True), "return_sign=True"),
        (lambda x: logsumexp([x, -x], axis=0), "np.logaddexp"),
        (lambda x: logsumexp(x, -1, b=np.ones(3)), "cannot capture an array"),
        (lambda x: special.softmax(x, dim=0), "softmax.*unexpected keyword argument 'dim'"),
    ],
)
def test_refusals_leave_scipy_as_it_was(formula, message):
    with pytest.raises(TypeError, match=message):
        actop.activation(formula)(np.ones(3))
    assert is_untouched()


def test_an_interrupt_leaves_scipy_as_it_was():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        actop.activation(interrupted)(1.0)
    assert is_untouched()


def test_other_threads_during_a_trace(rng):
    x, has_begun, may_end = rng.normal(size=(3, 5)), threading.Event(), threading.Event()

    def observe():
        signatures = [inspect.signature(function) for function in FUNCTIONS]
        return signatures, [f(x) for f in FUNCTIONS], logsumexp(x, 0, -x, return_sign=True)

    def waiting(x):
        has_begun.set()
        assert may_end.wait(60)
        return special.softmax(x, axis=-1)

    before = observe()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(actop.activation(waiting), x)
        try:
            assert has_begun.wait(60)
            np.testing.assert_equal(observe(), before)
            actop.activation(importing)(x)  # a trace that ends first must not undo the other's swap
        finally:
            may_end.set()
        np.testing.assert_allclose(result.result(), special.softmax(x, axis=-1))
    assert is_untouched()


def test_a_formula_may_be_the_first_to_import_scipy():
    done = script("""
        import sys
        import numpy as np
        import actop

        actop.activation(lambda x: x + 1)(1.0)
        print("scipy.special" in sys.modules)

        @actop.activation
        def formula(x):
            from scipy.special import softmax
            return softmax(x, axis=0)

        print(formula(np.zeros(2)), sys.modules["scipy.special"].softmax.__code__.co_filename)
    """)
    assert done.stdout.startswith("False\n[0.5 0.5] "), done.stderr
    assert done.stdout.endswith("_logsumexp.py\n")
