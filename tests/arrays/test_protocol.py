"""A small operation gets routing, `out`, overlap, plans, Dask and autograd from the protocol."""

from functools import partial

import numpy as np
import pytest
import torch

from actop.arrays.execute import Plans
from actop.arrays.library import Result
from actop.arrays.op import Axes, Op
from actop.interop.route import run
from actop.interop.torch.autograd import node_of
from actop.interop.torch.tools import Setting, setting_of
from tests.support import assert_planned_once


class Reverse(Op):
    """Reverses each row of its first input. Its backward is the same, and ignores the second."""

    title = "reverse"

    def __init__(self, *names):
        self._names, self.parameters, self.plans = names, (), Plans()
        self.again = lambda x: run(self, (x,))

    @property
    def names(self):
        return self._names

    def results(self, library, inputs):
        return [Result(tuple(inputs[0].shape), library.promote(inputs))]

    def add_steps(self, draft):
        _, shape, (*outer, step) = (x := draft.inputs[0]).layout
        draft.add_copy(x.viewed(shape, (*outer, -step), (shape[-1] - 1) * step), draft.outputs[0])
        return False

    def in_torch(self, inputs):
        is_plain = setting_of(inputs) is Setting.PLAIN
        return node_of(self.title) if is_plain else lambda _, x: x.flip(-1)

    def in_double(self):
        return self

    def backward(self, wanted):
        return Reverse("dy", "x")

    def axes(self, ranks):
        return Axes([("row", "column")], ("row", "reversed"), {"row"})


reverse = partial(run, Reverse("x"))
X = np.arange(12.0).reshape(3, 4)


def test_any_array_and_a_repeated_call():
    for x in (X, X.astype(">f4"), X.astype(int), torch.tensor(X)):
        assert np.array_equal(reverse((x,)), X[:, ::-1])
    assert np.array_equal(assert_planned_once(partial(reverse, (X,)))[1], X[:, ::-1])


def test_out_is_checked_and_may_overlap():
    x = X.copy()
    with pytest.raises(ValueError, match=r"reverse: out must have shape \(3, 4\)"):
        reverse((x,), x[1:])
    assert reverse((x,), x) is x
    assert np.array_equal(x, X[:, ::-1])


def test_autograd_and_a_tracer():
    x = torch.tensor(X, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: reverse((x,)), x, check_batched_grad=True)
    assert "flip" in str(torch.fx.experimental.proxy_tensor.make_fx(lambda x: reverse((x,)))(x))


def test_dask():
    y = reverse((pytest.importorskip("dask.array").from_array(X, chunks=2),))
    assert y.chunks == ((2, 1), (4,))
    assert np.array_equal(y.compute(), X[:, ::-1])
