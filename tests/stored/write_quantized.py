"""Writes stored weights, and what they compute: python tests/stored/write_quantized.py FOLDER

Run it for each version of their formats, into a new folder. Never change such a folder.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import actop


def make_weights():
    values, quantize = torch.randn(5, 41), actop.QuantizedWeight.quantize
    return [quantize(values, 4, 16), quantize(values, 8, None), quantize(values * 1e-9, 4, 32)]


def make_module():
    return actop.nn.QuantizedLinear.from_float(nn.Linear(41, 3), bits=4, group_size=16)


def results(weights, module):
    x = torch.linspace(-1, 1, 41)
    return [*(each.dequantize() for each in weights), module(x).detach().numpy()]


def main(folder):
    torch.manual_seed(1)
    weights, module = make_weights(), make_module()
    np.savez(folder / "quantized.npz", *results(weights, module))
    (folder / "weights.pickle").write_bytes(pickle.dumps(weights))
    torch.save(module, folder / "linear.pt")
    torch.save(module.state_dict(), folder / "linear_state_dict.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
