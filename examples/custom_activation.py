"""Formulas of your own: a parameter, a fused bias, and a straight-through estimator."""

import numpy as np

import actop


@actop.activation
def squareplus(x, *, b=4.0):
    return (x + np.sqrt(x * x + b)) / 2


@actop.activation
def bias_squareplus(x, bias):
    return squareplus(x + bias)


@actop.activation
def binarize(x):
    return np.sign(x)


@binarize.derivative
def _(x):
    return abs(x) <= 1


if __name__ == "__main__":
    x = np.array([[-1.5, 0, 1.5], [0, 1.5, -1.5]], np.float32)
    dy = np.ones_like(x)
    print("squareplus:", squareplus(x[0]))
    print("its derived slope:", squareplus.backward(dy[0], x[0]))
    dx, dbias = bias_squareplus.backward(dy, x, np.zeros(3, np.float32))
    print("a bias's gradient, summed over the batch:", dbias)
    print("straight through:", binarize.backward(dy[0], x[0]))
