"""From its first call on, an operator computes the same in later variants and other processes."""

import dataclasses
import functools
import pickle
import threading
import types
import warnings

import numpy as np
import pytest

import actop
from actop.operator import functor_of
from tests.support import python, script

# Each gives a formula that multiplies by k = 2, and a function that changes k.


def in_a_dict():
    config = {"nested": [{"k": 2}]}
    return lambda x, *, n=1: config["nested"][0]["k"] * x**n, lambda: config["nested"][0].update(
        k=5
    )


def in_an_array():
    table = np.array([2.0])
    return lambda x, *, n=1: table[0] * x**n, lambda: table.fill(5)


def on_an_object():
    config = types.SimpleNamespace(k=2)
    return lambda x, *, n=1: config.k * x**n, lambda: setattr(config, "k", 5)


def on_a_class():
    class Config:
        k = 2

    return lambda x, *, n=1: Config.k * x**n, lambda: setattr(Config, "k", 5)


def on_a_module():
    settings = types.ModuleType("settings")
    settings.k = 2
    return lambda x, *, n=1: settings.k * x**n, lambda: setattr(settings, "k", 5)


def in_a_helpers_globals():
    scope = {"k": 2}
    helper = eval("lambda x: k * x", scope)
    return lambda x, *, n=1: helper(x**n), lambda: scope.update(k=5)


@dataclasses.dataclass
class Scaler:
    k: float

    def scale(self, x, *, n=1):
        return self.k * x**n

    __call__ = scale


@dataclasses.dataclass(slots=True)
class SlottedScaler:
    k: float
    __call__ = Scaler.scale


def on_self():
    scaler = Scaler(2)
    return scaler.scale, lambda: setattr(scaler, "k", 5)


def on_a_callable():
    scaler = SlottedScaler(2)
    return scaler, lambda: setattr(scaler, "k", 5)


def in_a_partial():
    ks = [2]
    return functools.partial(lambda ks, x, *, n=1: ks[0] * x**n, ks), lambda: ks.insert(0, 5)


HOLDERS = [
    *(in_a_dict, in_an_array, on_an_object, on_a_class, on_a_module),
    *(in_a_helpers_globals, on_self, on_a_callable, in_a_partial),
]


def as_received(operator):
    """What another process would unpickle."""
    restore, (version, _, *rest) = operator.__reduce__()
    return restore(version, "elsewhere", *rest)


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_first_call_freezes_it(holder):
    formula, change = holder()
    operator = actop.activation(formula)
    assert operator(3.0) == 6
    change()
    assert formula(3.0) == 15
    received = as_received(operator)
    assert received is not operator
    for each in (operator, received):
        assert (each(3.0), each.backward(1.0, 3.0), each(3.0, n=2)) == (6, 2, 18)


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_unused_operator_travels(holder):
    operator = actop.activation(holder()[0])
    received = as_received(operator)
    assert (received(3.0), received.__name__) == (6, operator.__name__)


def test_what_cannot_be_copied_or_pickled_travels_as_its_result():
    numbers, lock = iter([2, 5]), threading.Lock()
    operator = actop.activation(lambda x: lock and next(numbers) * actop.gelu(x))
    expected = operator(3.0), operator.backward(1.0, 3.0)
    received = as_received(operator)
    assert (received(3.0), received.backward(1.0, 3.0)) == expected


def test_an_inner_operators_derivative_is_frozen_too():
    config = {"slope": 7}
    inner = actop.activation(lambda x: np.rint(x))
    inner.derivative(lambda x: config["slope"])
    outer = actop.activation(lambda x: 2 * inner(x))
    outer(1.0)
    config["slope"] = 0
    assert as_received(outer).backward(1.0, 1.0) == outer.backward(1.0, 1.0) == 14


def test_an_object_that_holds_its_own_operator(tmp_path):
    scaler = Scaler(2)
    scaler.operator = actop.activation(scaler.scale)
    (tmp_path / "sent").write_bytes(pickle.dumps(scaler.operator))
    python(
        "-c",
        "import pickle, sys; assert pickle.load(open(sys.argv[1], 'rb'))(3.0) == 6",
        tmp_path / "sent",
    )


@pytest.mark.fork
def test_a_worker_forked_before_the_first_call():
    script("""
        import multiprocessing, actop
        config = {"k": 1}
        operator = actop.activation(lambda x: config["k"] * x)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            config["k"] = 2
            operator(1.0)
            config["k"] = 3
            assert pool.apply(operator, [1.0]) == 2
    """)


def test_large_data_is_not_copied():
    data = np.ones(10**6)
    operator = actop.activation(lambda x, *, n=1: x**n - data.mean())
    operator(1.0)
    assert functor_of(operator).formulas["value"].__closure__[0].cell_contents is data


def test_recompiling_for_captured_numbers_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(12):
            actop.activation(lambda x: x * 0.5)(1.0)
        variants = actop.activation(lambda x, *, n=0: x * n)
        for n in range(2, 14):
            variants(1.0, n=n)
        assert not caught
        for k in range(2, 22):
            actop.activation(lambda x: x * k)(1.0)  # noqa: B023
    (warning,) = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert "float parameter" in str(warning.message)


def test_first_calls_of_different_formulas_in_many_threads():
    script("""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, actop
        from actop.functor.expression import input_at, walk
        sys.setswitchinterval(1e-6)
        barrier = threading.Barrier(8)

        def leaves(turn):
            barrier.wait()
            return [input_at(100 * turn + index) for index in range(100)]

        def gradients(k):
            operator = actop.activation(lambda a, b, c, d: a * b + c * d * (k % 2 + 2))
            barrier.wait()
            return operator.backward(1.0, 2.0, 3.0, 5.0, 7.0)

        with ThreadPoolExecutor(8) as pool:
            for turn in range(60):
                made = [leaf for each in pool.map(leaves, [turn] * 8) for leaf in each]
                assert len(walk(made)) == 100
            for _ in range(20):
                assert list(pool.map(gradients, range(8))) == [(3, 2, 14, 10), (3, 2, 21, 15)] * 4
    """)
