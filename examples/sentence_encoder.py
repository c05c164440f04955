"""MiniLM, a pretrained sentence encoder, in NumPy and actop alone.

It needs the packages huggingface_hub, safetensors and tokenizers, and downloads the model.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import actop

NAME, LAYERS, HEADS, EPS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 1e-12


def part(weights, name):
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def prepare(checkpoint):
    """Joins each layer's three products for the queries, the keys and the values into one."""
    weights = dict(checkpoint)
    for name in (name for name in checkpoint if ".query." in name):
        own = [weights.pop(name.replace("query", each)) for each in ("query", "key", "value")]
        weights[name.replace(".query", "")] = np.concatenate(own)
    return weights


def attention(weights, name, x, mask):
    qkv, mixed = actop.linear(x, *part(weights, name)), np.empty_like(x)
    q, k, v = qkv.reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    by_head = mixed.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)
    actop.attention(q, k, v, mask=mask, out=by_head)
    return mixed


def add_and_norm(weights, name, h, x):
    x = actop.linear(h, *part(weights, f"{name}.dense"), residual=x)
    return actop.layer_norm(x, *part(weights, f"{name}.LayerNorm"), eps=EPS, out=x)


def hidden_states(weights, tokens, is_real):
    """For token numbers (batch, length), of which those that are not real are padding."""
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = actop.layer_norm(x, *part(weights, "embeddings.LayerNorm"), eps=EPS)
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        h = attention(weights, f"{layer}.attention.self", x, is_real[:, None, None])
        x = add_and_norm(weights, f"{layer}.attention.output", h, x)
        h = actop.linear(x, *part(weights, f"{layer}.intermediate.dense"), activation="gelu")
        x = add_and_norm(weights, f"{layer}.output", h, x)
    return x


def encode(weights, tokenizer, sentences):
    """A unit vector for each: the mean of its tokens' states."""
    encoded = tokenizer.encode_batch(sentences)
    is_real = np.array([each.attention_mask for each in encoded], bool)
    states = hidden_states(weights, np.array([each.ids for each in encoded]), is_real)
    sums = states.sum(1, where=is_real[..., None])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    weights = prepare(load_file(hf_hub_download(NAME, "model.safetensors")))
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    sentences = [
        "A cat sleeps on the sofa.",
        "A kitten is napping on the couch.",
        "Interest rates rose.",
    ]
    first, *others = encode(weights, tokenizer, sentences)
    for sentence, vector in zip(sentences[1:], others, strict=True):
        print(f"{first @ vector:.3f} between {sentences[0]!r} and {sentence!r}")


if __name__ == "__main__":
    main()
