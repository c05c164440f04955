"""A small recommender's inference from quantized tables, with its error and size against float32.

The model has random weights: this shows what quantizing changes, not how well it recommends.
"""

import numpy as np

import actop

# Each table's rows and width, and each feature's table and its mean count of indices in a bag.
TABLES = {"users": (50_000, 64), "items": (100_000, 64), "tags": (2_000, 32)}
FEATURES = {"user": (0, 1), "candidate": (1, 1), "history": (1, 20), "tags": (2, 4)}
BATCH, HIDDEN = 1024, 128

rng = np.random.default_rng(0)
weights = [rng.standard_normal(shape, np.float32) for shape in TABLES.values()]
features = [table for table, _ in FEATURES.values()]
columns = sum(weights[table].shape[1] for table in features)
first = rng.standard_normal((HIDDEN, columns), np.float32) / columns**0.5
second = rng.standard_normal((1, HIDDEN), np.float32) / HIDDEN**0.5 * 3


def request():
    """(indices, offsets): the bags of the first feature, then those of the second, and so on."""
    lengths = [1 + rng.poisson(mean - 1, BATCH) for _, mean in FEATURES.values()]
    pairs = zip(features, lengths, strict=True)
    indices = [rng.integers(len(weights[table]), size=own.sum()) for table, own in pairs]
    return np.concatenate(indices), np.cumsum([0, *np.concatenate(lengths)])


def float_bags(indices, offsets):
    means = []
    for feature, table in enumerate(features):
        edges = offsets[feature * BATCH :][: BATCH + 1]
        sums = np.add.reduceat(weights[table][indices[edges[0] : edges[-1]]], edges[:-1] - edges[0])
        means.append(sums / np.diff(edges)[:, None].astype(np.float32))
    return np.hstack(means)


def click_probability(bags):
    hidden = actop.linear(bags, first, activation="relu")
    return actop.linear(hidden, second, activation="sigmoid")


indices, offsets = request()
exact = click_probability(float_bags(indices, offsets))
print(f"float32: {sum(table.nbytes for table in weights) / 1e6:.1f} MB")
for bits in (8, 4):
    tables = actop.EmbeddingTables.quantize(weights, bits=bits)
    error = abs(click_probability(tables(indices, offsets, mode="mean", features=features)) - exact)
    print(
        f"INT{bits}: {tables.nbytes / 1e6:.1f} MB, and a probability is off by "
        f"{error.mean():.4f} on average, {error.max():.4f} at most"
    )
