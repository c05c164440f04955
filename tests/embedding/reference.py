"""Bags in plain NumPy, from packed bytes, and ways to make tables and lookups."""

import ctypes
import mmap
import sys

import numpy as np

import actop


def values_of(packed, bits):
    """FBGEMM's layout as (values, the size of the terms that make each), in float64."""
    scale, bias = np.hsplit(packed[:, :4].copy().view("<f2").astype(float), 2)
    codes = packed[:, 4:]
    if bits == 4:
        codes = np.dstack([codes % 16, codes // 16]).reshape(len(codes), 2 * codes.shape[1])
    return codes * scale + bias, abs(codes * scale) + abs(bias)


def random_rows(rng, rows, width, bits):
    """In FBGEMM's layout."""
    affine = np.column_stack([rng.uniform(1, 2, rows) / 2**bits, rng.uniform(-1, -0.5, rows)])
    codes = rng.integers(0, 256, (rows, width * bits // 8), np.uint8)
    return np.hstack([affine.astype("<f2").view("u1").reshape(rows, 4), codes])


class Model:
    """Random tables of these (rows, width, bits), and what a lookup in them should give."""

    def __init__(self, rng, specs):
        self.rng, self.specs, self.bits = rng, specs, [bits for _, _, bits in specs]
        self.packed = [random_rows(rng, *spec) for spec in specs]

    def tables(self, device="cpu"):
        tables = actop.EmbeddingTables.from_packed(self.packed, bits=self.bits)
        return tables if device == "cpu" else tables.to(device)

    def bags(self, lengths, features=None, dtype=np.int64):
        """(indices, offsets) for lengths of shape (features, samples), with some pruned."""
        rows = [self.specs[table][0] for table in features or range(len(self.specs))]
        lists = [self.rng.integers(-1, n, sum(own)) for n, own in zip(rows, lengths, strict=True)]
        return np.concatenate(lists).astype(dtype), np.cumsum([0, *np.ravel(lengths)], dtype=dtype)

    def expected(self, indices, offsets, weights=None, mode="sum", features=None):
        """(the result, the same from the terms' sizes), as an unchecked lookup defines it."""
        features = features or range(len(self.specs))
        batch, offsets = (len(offsets) - 1) // len(features), offsets.clip(0, len(indices))
        weights = np.ones(len(indices)) if weights is None else weights.astype(float)
        columns, unpooled = [], np.zeros((2, len(indices), self.specs[features[0]][1]))
        for feature, table in enumerate(features):
            both = np.stack(values_of(self.packed[table], self.bits[table]))
            columns.append(np.zeros((2, batch, both.shape[2])))
            for sample in range(batch):
                bag = np.arange(*offsets[feature * batch + sample :][:2])
                kept = bag[(indices[bag] >= 0) & (indices[bag] < both.shape[1])]
                terms = both[:, indices[kept]] * weights[kept, None]
                terms[1] = abs(terms[1])
                columns[-1][:, sample] = terms.sum(1) / (max(len(bag), 1) if mode == "mean" else 1)
                if mode == "none":
                    unpooled[:, kept] = terms
        return unpooled if mode == "none" else np.concatenate(columns, axis=2)


def assert_close(actual, expected, ulps=8):
    """`expected` is from `Model.expected`. The sums' error is in float32 steps of their terms."""
    exact, sizes = expected
    assert actual.shape == exact.shape
    rounding = {2: 2.0**-8 if "b" in actual.dtype.name else 2.0**-11}.get(actual.itemsize, 0)
    allowed = ulps * 2.0**-24 * sizes + rounding * (abs(exact) + 2.0**-14)
    assert (abs(actual.astype(float) - exact) <= allowed).all()


def _forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def fenced(array, *, at_end=True):
    """A copy that touches, at one end, a page that cannot be read or written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        _forbid_page(memory.ctypes.data + start)
    first = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, first)
    copy[...] = array
    return copy
