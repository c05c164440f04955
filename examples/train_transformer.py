"""Trains a small transformer to predict the bytes of a text, in NumPy and actop alone.

Without a file it learns from Python's own help topics.
"""

from pydoc_data.topics import topics

import click
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import track

import actop

LAYERS, WIDTH, HEADS, LENGTH, BATCH, BYTES = 3, 128, 4, 128, 16, 256


@actop.activation
def adamw(p, g, m, v, *, step: float, rate=1e-3, beta1=0.9, beta2=0.99, decay=0.1, eps=1e-8):
    """The next values of a parameter and of its two moments, in one pass."""
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    direction = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return p - rate * (direction + decay * p), m, v


def initial(rng):
    """Two embeddings, each block's six arrays, and the last norm and the head."""
    block = [(WIDTH,), (3 * WIDTH, WIDTH), (WIDTH, WIDTH)]
    block += [(WIDTH,), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    shapes = [(BYTES, WIDTH), (LENGTH, WIDTH), *block * LAYERS, (WIDTH,), (BYTES, WIDTH)]
    return [
        0.04 * rng.standard_normal(shape, np.float32) if shape[1:] else np.ones(shape, np.float32)
        for shape in shapes
    ]


def by_head(x, parts=1):
    """Views (batch, length, parts × width) as (parts, batch, heads, length, head size)."""
    return x.reshape(*x.shape[:2], parts, HEADS, -1).transpose(2, 0, 3, 1, 4)


def attend(x, gain, to_qkv, to_x):
    """Half of a block. Like the next, it gives its result and a function that goes back.

    That function takes over its `dy`, and adds to it what came back through the norm.
    """
    h, back_norm = actop.rms_norm.vjp(x, gain)
    qkv, back_qkv = actop.linear.vjp(h, to_qkv)
    mixed, back_mix = actop.attention.vjp(*by_head(qkv, 3), causal=True)
    y, back_out = actop.linear.vjp(mixed.swapaxes(1, 2).reshape(x.shape), to_x, residual=x)

    def backward(dy):
        (dmixed, dto_x), dqkv = back_out(dy, wrt=("x", "weight")), np.empty_like(qkv)
        back_mix(*by_head(dmixed), out=tuple(by_head(dqkv, 3)))
        dh, dto_qkv = back_qkv(dqkv, wrt=("x", "weight"))
        return *back_norm(dh, out=(dy, np.zeros_like(gain)), accumulate=True), dto_qkv, dto_x

    return y, backward


def feed_forward(x, gain, up, down):
    h, back_norm = actop.rms_norm.vjp(x, gain)
    h, back_up = actop.linear.vjp(h, up, activation="gelu")
    y, back_down = actop.linear.vjp(h, down, residual=x)

    def backward(dy):
        dh, ddown = back_down(dy, wrt=("x", "weight"))
        dh, dup = back_up(dh, wrt=("x", "weight"))
        return *back_norm(dh, out=(dy, np.zeros_like(gain)), accumulate=True), dup, ddown

    return y, backward


def loss_and_gradients(parameters, tokens, labels):
    embedding, positions, *blocks, gain, head = parameters
    x, backwards = embedding[tokens] + positions, []
    for place, half in enumerate([attend, feed_forward] * LAYERS):
        x, backward = half(x, *blocks[3 * place : 3 * place + 3])
        backwards.append(backward)
    h, back_norm = actop.rms_norm.vjp(x, gain)
    logits, back_head = actop.linear.vjp(h, head)

    loss, dlogits = actop.cross_entropy.value_and_grad(logits, labels, wrt="logits")
    dh, dhead = back_head(dlogits, wrt=("x", "weight"))
    dx, *gradients = *back_norm(dh), dhead
    for backward in reversed(backwards):
        dx, *gradients[:0] = backward(dx)
    is_token = np.arange(BYTES)[:, None] == tokens.ravel()
    return loss, [actop.matmul(is_token, dx.reshape(-1, WIDTH)), dx.sum(0), *gradients]


def trainer(parameters):
    """A function of a batch (rows, LENGTH + 1) and the step's number, which gives the loss."""
    moments = [np.zeros((2, *each.shape), np.float32) for each in parameters]

    def train(batch, step):
        loss, gradients = loss_and_gradients(parameters, batch[:, :-1], batch[:, 1:])
        for p, g, (m, v) in zip(parameters, gradients, moments, strict=True):
            adamw(p, g, m, v, step=step, out=(p, m, v))
        return loss

    return train


@click.command(help=__doc__)
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--steps", type=click.IntRange(1), default=500)
def main(file, steps):
    text = np.frombuffer(file.read() if file else "".join(topics.values()).encode(), np.uint8)
    if len(text) <= LENGTH:
        raise click.UsageError(f"the text must be longer than {LENGTH} bytes")
    rng, windows = np.random.default_rng(0), sliding_window_view(text, LENGTH + 1)
    train = trainer(initial(rng))
    for step in track(range(1, steps + 1), "Training", transient=True):
        loss = train(windows[rng.integers(len(windows), size=BATCH)], step)
        if step in (1, steps) or step % 100 == 0:
            print(f"step {step}: {loss / np.log(2):.2f} bits per byte")


if __name__ == "__main__":
    main()
