"""The machine code that repeats a call: it is taken, leaks nothing and passes errors on."""

import gc
import sys

import numpy as np
import pytest
import torch
from numpy._core.multiarray import get_handler_name

import actop
from actop.operator import bind
from tests.support import python_frames


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.guest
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
    plans[key] = plan._replace(origins=((exhausted, 0),))
    with pytest.raises(MemoryError):
        operator(x)


def test_a_freed_results_memory_is_used_again_and_others_are_left_alone():
    x = np.ones(2**18, np.float32)
    first = actop.relu(x)
    address, held = first.ctypes.data, actop.relu(x + 1)
    del first
    other = np.full_like(x, 5)  # would get that memory, if it had been freed
    second = actop.relu(x + 2)
    assert (second.ctypes.data, second.flags.owndata, second.base) == (address, True, None)
    assert [np.unique(each).tolist() for each in (held, other, second)] == [[2], [5], [3]]
    assert get_handler_name() == get_handler_name(other) == "default_allocator"
    for size in (2**20, 1):
        second.resize(size, refcheck=False)
    assert second.tolist() == [3]
    del second, held
    assert actop.relu(np.ones(2**19, np.float32)).all()
