"""A small convolutional network on scikit-learn's digits, trained with NumPy and actop alone."""

from time import perf_counter

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import actop


def forward(images, w1, b1, w2, b2, w3, b3, w4, b4):
    """The scores, and a function from their gradient to those of the parameters."""
    h1, back1 = actop.conv2d.vjp(images, w1, b1, padding=1, activation="silu")
    h2, back2 = actop.conv2d.vjp(h1, w2, b2, padding=1, residual=h1, activation="silu")
    h3, back3 = actop.conv2d.vjp(h2, w3, b3, padding=1, stride=2, activation="silu")
    scores, back4 = actop.linear.vjp(h3.reshape(len(h3), -1), w4, b4)

    def backward(dscores):
        dh3, *of4 = back4(dscores)
        dh2, *of3 = back3(dh3.reshape(h3.shape))
        dh1, skipped, *of2 = back2(dh2, wrt=("x", "residual", "weight", "bias"))
        return *back1(dh1 + skipped, wrt=("weight", "bias")), *of2, *of3, *of4

    return scores, backward


def train(images, labels, epochs=15, batch=32, rate=0.1):
    rng, parameters = np.random.default_rng(0), []
    for shape in (16, 1, 3, 3), (16, 16, 3, 3), (32, 16, 3, 3), (10, 32 * 4 * 4):
        weight = rng.standard_normal(shape, np.float32)
        parameters += [weight * (2 / weight[0].size) ** 0.5, np.zeros(shape[0], np.float32)]
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(len(images)), len(images) // batch):
            scores, backward = forward(images[rows], *parameters)
            errors = actop.softmax(scores)
            errors[np.arange(len(rows)), labels[rows]] -= 1
            for parameter, gradient in zip(parameters, backward(errors), strict=True):
                parameter -= rate / len(rows) * gradient
    return parameters


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, labels, random_state=0)
    train(seen, seen_labels, epochs=1)  # compiles the kernels
    start = perf_counter()
    parameters = train(seen, seen_labels)
    seconds, guesses = perf_counter() - start, forward(unseen, *parameters)[0].argmax(1)
    accuracy = (guesses == unseen_labels).mean()
    print(f"{accuracy:.1%} of unseen digits right, trained in {seconds:.2f} s")


if __name__ == "__main__":
    main()
