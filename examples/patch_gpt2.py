"""One line patches a pretrained model: the same logits and gradients, in less time and memory.

Downloads distilbert/distilgpt2 from huggingface.co. Usage: patch_gpt2.py [TOKENS]
"""

import statistics
import sys
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actop.nn

NAME = "distilbert/distilgpt2"
TEXT = "An activation function decides how strongly each unit of a network answers its input. "


def step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    if tokens.is_cuda:
        torch.cuda.synchronize()
    return output.logits.detach()


def peak_bytes(model, tokens):
    """The most tensor memory that a step holds at once, beyond the weights."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, tokens)
    events = profile.profiler.kineto_results.events()
    on_device = (e for e in events if e.device_type().name.lower() == tokens.device.type)
    changes = sorted((e.start_ns(), e.nbytes()) for e in on_device if e.name() == "[memory]")
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item()


def measure(title, model, tokens):
    step(model, tokens)
    peak, times = peak_bytes(model, tokens), []
    for _ in range(3):
        start = perf_counter()
        logits = step(model, tokens)
        times.append(perf_counter() - start)
    print(f"{title}: {statistics.median(times) * 1e3:.0f} ms a step, peak {peak / 2**20:.0f} MiB")
    return [logits, *(parameter.grad.clone() for parameter in model.parameters())]


def main(length=512):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(NAME).to(device).eval()  # eval: no dropout
    tokens = torch.tensor([AutoTokenizer.from_pretrained(NAME).encode(TEXT) * length])
    tokens = tokens[:, :length].to(device)

    before = measure("before", model, tokens)
    print("patched", len(actop.nn.patch(model)), "modules")
    after = measure("after", model, tokens)

    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(after, before, strict=True)]
    print(f"relative difference: logits {errors[0]:.0e}, worst gradient {max(errors[1:]):.0e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
