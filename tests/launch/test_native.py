"""The machine code that repeats a call: it is taken, leaks nothing and passes errors on."""

import gc
import sys

import numpy as np
import pytest
import torch

import actop
from actop.operator import bind
from tests.support import python_frames


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_a_repeated_call_runs_no_python(library):
    x, out = library.ones(200), library.ones(200)
    for call in (lambda: actop.tanh(x), lambda: actop.tanh(x, out=out)):
        call()
        assert python_frames(call) == []


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("size", [10, 200_000])
def test_nothing_leaks(library, size):
    x, out = library.ones(size), library.ones(size)

    def calls():
        actop.tanh(x, out=out)
        actop.elu(actop.tanh(x), alpha=0.5)
        actop.glu.backward(x, x, x)
        actop.tanh(x[1:], out=x[:-1])

    def counts():
        for _ in range(100):
            calls()
        gc.collect()
        return np.array([sys.getrefcount(x), sys.getrefcount(out), sys.getallocatedblocks()])

    counts()
    before, after = counts(), counts()
    assert (abs(after - before) <= [0, 0, 50]).all()


def test_an_error_in_a_shortcut_reaches_the_caller():
    def exhausted(_):
        raise MemoryError

    operator, x = actop.activation(lambda x: x), np.ones(3)
    operator(x)
    plans = bind(operator, "forward", {}).plans
    ((key, plan),) = plans.items()
    plans[key] = plan._replace(allocators=((exhausted, 0),))
    with pytest.raises(MemoryError):
        operator(x)
