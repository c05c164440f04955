"""A random number in a formula would be drawn once, so it is refused."""

import random
import threading

import numpy as np
import pytest
import scipy.stats
import torch
from numpy.random import laplace

import actop

generator = np.random.default_rng(0)


def jitter():
    return generator.gumbel()


class Noisy(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn(())


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x + np.random.normal(),
        lambda x: x + laplace(),
        lambda x: x + jitter(),
        lambda x: x + np.random.default_rng().gumbel(),
        lambda x: x * random.gauss(0, 1),
        lambda x: x + scipy.stats.norm.rvs(),
        lambda x: x + torch.empty(()).normal_(),
        lambda x: 0 * x if generator.random() < 1e-9 else x,
        Noisy(),
        torch.nn.Sequential(torch.nn.Tanh(), Noisy()),
    ],
)
def test_a_draw_is_refused(formula):
    with pytest.raises(TypeError, match="pass the noise as an input"):
        actop.activation(formula)(1.0)


def test_a_draw_in_a_derivative_or_a_layer_is_refused():
    operator = actop.activation(lambda x: x)
    operator.derivative(lambda x: np.random.rand())
    with pytest.raises(TypeError, match="the derivative of <lambda> draws"):
        operator(1.0)
    with pytest.raises(TypeError, match="draws a random number"):
        actop.linear(np.ones((2, 3)), np.ones((4, 3)), activation=lambda z: z + jitter())


def test_a_seeded_number_is_a_constant():
    def formula(x):
        return x + np.random.default_rng(3).normal()

    assert actop.activation(formula)(1.0) == formula(1.0)


def test_another_threads_draws_are_not_the_formulas():
    is_done, random_gain = threading.Event(), 2.0

    def draw():
        while not is_done.is_set():
            np.random.normal()

    def formula(x):
        is_done.wait(0.002)
        return x * options.random_gain

    options = type("Options", (), {"random_gain": random_gain})
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        assert actop.activation(formula)(1.0) == 2
    finally:
        is_done.set()
        thread.join()
