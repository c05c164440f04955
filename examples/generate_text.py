"""Continues a text with distilgpt2, in NumPy and actop alone.

It needs the packages huggingface_hub, safetensors and tokenizers, and downloads the model.
"""

from itertools import takewhile

import click
import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import track
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import actop

NAME, LAYERS, HEADS, POSITIONS, END_OF_TEXT = "distilbert/distilgpt2", 6, 12, 1024, 50256


def prepare(checkpoint, bits):
    """Gives each product's weight the shape (outputs, inputs), and `bits` bits for a value."""

    def stored(weight, bits):
        if bits <= 8:
            return actop.QuantizedWeight.quantize(weight, bits=bits)
        return np.ascontiguousarray(weight, f"float{bits}")

    weights = {name.removeprefix("transformer."): each for name, each in checkpoint.items()}
    for name in weights:
        if ".c_" in name and name.endswith(".weight"):
            weights[name] = stored(weights[name].T, bits)
    # The embedding is also the head, where 4 bits would triple the perplexity.
    return weights | {"wte.weight": stored(weights["wte.weight"], max(bits, 8))}


def next_logits(weights, tokens, cache, start):
    """Scores what follows these tokens, which stand at `start`.

    The cache has each position's query, key and value side by side, as one product writes them.
    """

    def part(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    stop = start + len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][start:stop]
    for layer, own in enumerate(cache):
        h = actop.layer_norm(x, *part(f"h.{layer}.ln_1"))
        actop.linear(h, *part(f"h.{layer}.attn.c_attn"), out=own[start:stop])
        q, k, v = own[:stop].reshape(stop, 3, HEADS, -1).transpose(1, 2, 0, 3)
        by_head = h.reshape(len(h), HEADS, -1).swapaxes(0, 1)
        actop.attention(q[:, start:], k, v, causal=True, out=by_head)
        x = actop.linear(h, *part(f"h.{layer}.attn.c_proj"), residual=x)
        h = actop.layer_norm(x, *part(f"h.{layer}.ln_2"))
        h = actop.linear(h, *part(f"h.{layer}.mlp.c_fc"), activation="gelu_new")
        x = actop.linear(h, *part(f"h.{layer}.mlp.c_proj"), residual=x)
    return actop.linear(actop.layer_norm(x[-1], *part("ln_f")), weights["wte.weight"])


def generate(weights, tokens, count, choose=np.argmax):
    """Yields `count` more tokens, each chosen from its logits."""
    width = weights["wpe.weight"].shape[1]
    cache, start = np.empty((LAYERS, len(tokens) + count, 3 * width), np.float32), 0
    for _ in range(count):
        token = int(choose(next_logits(weights, tokens, cache, start)))
        yield token
        start, tokens = start + len(tokens), [token]


@click.command(help=__doc__)
@click.argument("prompt", default="The best way to learn a language is")
@click.option("--count", type=click.IntRange(1), default=60, help="How many tokens to add.")
@click.option("--bits", type=click.Choice(["32", "16", "8", "4"]), default="32")
@click.option("--top", type=click.IntRange(1, 50257), default=40, help="Draw among so many.")
@click.option("--seed", type=click.IntRange(0))
def main(prompt, count, bits, top, seed):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokens, rng = tokenizer.encode(prompt).ids or [END_OF_TEXT], np.random.default_rng(seed)
    if len(tokens) + count > POSITIONS:
        raise click.UsageError(f"{len(tokens)} + {count} tokens exceed the model's {POSITIONS}")
    weights = prepare(load_file(hf_hub_download(NAME, "model.safetensors")), int(bits))

    def choose(logits):
        best = np.argpartition(logits, -top)[-top:]
        return rng.choice(best, p=actop.softmax(logits[best]))

    more = generate(weights, tokens, count, choose)
    more = track(more, "Writing", count, console=Console(stderr=True), transient=True)
    click.echo(tokenizer.decode([*tokens, *takewhile(lambda token: token != END_OF_TEXT, more)]))


if __name__ == "__main__":
    main()
