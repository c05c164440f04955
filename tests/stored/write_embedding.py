"""Writes stored embeddings, and what they compute: python tests/stored/write_embedding.py FOLDER

Run it for each version of their formats, into a new folder. Never change such a folder.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import actop


def make_tables():
    quantized = torch.ops.quantized
    packed = [quantized.embedding_bag_4bit_prepack(torch.randn(7, 6))]
    packed += map(quantized.embedding_bag_byte_prepack, (torch.randn(5, 3), torch.randn(4, 20)))
    return actop.EmbeddingTables.from_packed(packed, bits=[4, 8, 8], layout="torch")


def make_bag():
    bag = nn.EmbeddingBag(9, 18, mode="mean", padding_idx=2, include_last_offset=True)
    return actop.nn.QuantizedEmbeddingBag.from_float(bag, bits=4)


def results(tables, bag):
    return [
        *map(tables.dequantize, range(len(tables))),
        tables([6, 0, 4, -1, 3], [0, 2, 4, 5], mode="mean"),
        bag(torch.arange(9), torch.tensor([0, 1, 4, 9])).numpy(),
    ]


def main(folder):
    torch.manual_seed(1)
    tables, bag = make_tables(), make_bag()
    np.savez(folder / "embedding.npz", *results(tables, bag))
    (folder / "tables.pickle").write_bytes(pickle.dumps(tables))
    torch.save(bag, folder / "bag.pt")
    torch.save(bag.state_dict(), folder / "bag_state_dict.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
