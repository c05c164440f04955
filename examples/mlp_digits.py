"""A NumPy perceptron on scikit-learn's handwritten digits, with actop's GELU and with NumPy's."""

from time import perf_counter

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import actop

LINEAR, CUBIC = 0.7978845608, 0.044715


def numpy_gelu(x):
    return 0.5 * x * (1 + np.tanh(LINEAR * (x + CUBIC * x * x * x)))


def numpy_gelu_backward(dy, x):
    t = np.tanh(LINEAR * (x + CUBIC * x * x * x))
    return dy * 0.5 * (1 + t + x * (1 - t * t) * LINEAR * (1 + 3 * CUBIC * x * x))


def actop_gelu(x):
    return actop.gelu(x, approximate="tanh")


def actop_gelu_backward(dy, x):
    return actop.gelu.backward(dy, x, approximate="tanh", out=dy)


def train(images, labels, forward, backward, epochs=30, hidden=512, batch=64, rate=0.2):
    rng = np.random.default_rng(0)
    w1 = rng.standard_normal((64, hidden), np.float32) / 8
    w2 = rng.standard_normal((hidden, 10), np.float32) / hidden**0.5
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(len(images)), len(images) // batch):
            x = images[rows] @ w1
            y = forward(x)
            scores = y @ w2
            errors = np.exp(scores - scores.max(1, keepdims=True))
            errors /= errors.sum(1, keepdims=True)
            errors[np.arange(len(rows)), labels[rows]] -= 1
            dx = backward(errors @ w2.T, x)
            w2 -= rate / len(rows) * (y.T @ errors)
            w1 -= rate / len(rows) * (images[rows].T @ dx)
    return lambda images: (forward(images @ w1) @ w2).argmax(1)


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, labels, random_state=0)
    for name, functions in {
        "NumPy": (numpy_gelu, numpy_gelu_backward),
        "actop": (actop_gelu, actop_gelu_backward),
    }.items():
        train(seen, seen_labels, *functions, epochs=1)  # compiles the kernels
        start = perf_counter()
        predict = train(seen, seen_labels, *functions)
        seconds, accuracy = perf_counter() - start, (predict(unseen) == unseen_labels).mean()
        print(f"{name}: {accuracy:.1%} of unseen digits right, trained in {seconds:.2f} s")


if __name__ == "__main__":
    main()
