"""Writes a stored `GatedMLP`, and what it computes: python tests/stored/write_gated.py FOLDER

Run it for each version of the format, into a new folder. Never change such a folder.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import actop.nn


def results(model):
    return [model(torch.linspace(-2, 2, 12).view(3, 4)).detach().numpy()]


def main(folder):
    from transformers.models.llama import modeling_llama as llama

    torch.manual_seed(1)
    config = llama.LlamaConfig(hidden_size=4, intermediate_size=6, num_attention_heads=1)
    model = nn.Sequential(llama.LlamaMLP(config))
    np.savez(folder / "gated.npz", *results(model))
    actop.nn.patch(model, gated=True)
    del model[0].config  # whose form is Hugging Face's to keep
    torch.save(model, folder / "gated.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
