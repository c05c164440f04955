"""Convolutions in float64, a tap at a time, and the bound that their sums must keep."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from tests.layers.reference import draw, eps, wide


def last(array):
    """A channels-last copy."""
    return np.moveaxis(np.moveaxis(array, -3, -1).copy(), -1, -3)


def is_last(array):
    return np.moveaxis(array, -3, -1).flags.c_contiguous


class Case(NamedTuple):
    x: tuple[int, ...]
    weight: tuple[int, ...]
    stride: Any = (1, 1)
    padding: Any = (0, 0)
    dilation: Any = (1, 1)
    groups: int = 1

    @classmethod
    def random(cls, rng, channels=(1, 2, 3, 17, 70), slack=(0, 1, 6, 20, 45)):
        def pair(*values):
            return tuple(rng.choice(values, 2).tolist())

        groups = int(rng.choice([1, 1, 1, 2, 3, 20]))
        inputs, outputs = (1, 1) if groups == 20 else pair(*channels)
        taps, dilation, padding = pair(1, 2, 3, 5), pair(1, 1, 2, 7), pair(0, 1, 4)
        axes = zip(taps, dilation, padding, pair(*slack), strict=True)
        plane = [max(d * (t - 1) + 1 - 2 * p, 1) + more for t, d, p, more in axes]
        shapes = (
            (int(rng.choice([1, 2, 5])), groups * inputs, *plane),
            (groups * outputs, inputs, *taps),
        )
        return cls(
            *shapes, pair(1, 1, 2, 3), "same" if rng.random() < 0.2 else padding, dilation, groups
        )

    @property
    def options(self):
        return dict(list(self._asdict().items())[2:])

    def arrays(self, rng, dtype=np.float32):
        return draw(rng, dtype, self.x, self.weight, self.weight[:1])

    def pads(self):
        """As TensorFlow's documentation gives them, for "same"."""
        if self.padding != "same":
            return [(each, each) for each in self.padding]
        axes = zip(self.x[2:], self.weight[2:], self.stride, self.dilation, strict=True)
        totals = [max(d * (t - 1) + 1 - (n % s or s), 0) for n, t, s, d in axes]
        return [(total // 2, total - total // 2) for total in totals]

    def _taps(self, x):
        """The padded image with an axis for the groups, and each tap's index into it."""
        padded = np.pad(wide(x), [(0, 0), (0, 0), *self.pads()])
        axes = zip(padded.shape[2:], self.weight[2:], self.stride, self.dilation, strict=True)
        slices = [[slice(k * d, n - (t - 1 - k) * d, s) for k in range(t)] for n, t, s, d in axes]
        places = [(..., *pair) for pair in itertools.product(*slices)]
        return padded.reshape(len(x), self.groups, -1, *padded.shape[2:]), places

    def _filters(self, weight):
        """(tap, group, output, input)"""
        shape = self.groups, len(weight) // self.groups, weight.shape[1], -1
        return np.moveaxis(wide(weight).reshape(shape), -1, 0)

    def sums(self, x, weight):
        padded, places = self._taps(x)
        pairs = zip(places, self._filters(weight), strict=True)
        z = sum(np.einsum("ngchw,gkc->ngkhw", padded[at], tap, optimize=True) for at, tap in pairs)
        return z.reshape(len(x), -1, *z.shape[3:])

    def gradients(self, dz, x, weight):
        (padded, places), dz = (
            self._taps(x),
            wide(dz).reshape(len(x), self.groups, -1, *dz.shape[2:]),
        )
        dx, taps = np.zeros_like(padded), []
        for at, tap in zip(places, self._filters(weight), strict=True):
            dx[at] += np.einsum("ngkhw,gkc->ngchw", dz, tap, optimize=True)
            taps.append(np.einsum("ngkhw,ngchw->gkc", dz, padded[at], optimize=True))
        (top, _), (left, _) = self.pads()
        dx = dx[..., top : top + x.shape[2], left : left + x.shape[3]]
        return dx.reshape(x.shape), np.stack(taps, -1).reshape(weight.shape)

    def assert_result(self, y, x, weight, then=lambda z: z, roundings=4, is_spectral=False):
        """`then` finishes the sums, and has a slope of about 1 at most."""
        z, sizes = self.sums(x, weight), self.sums(abs(x), abs(weight))
        error = _of_fft(sizes, x, weight) if is_spectral else (weight[0].size + 2) * sizes
        assert_within(y, then(z), error, roundings * (abs(then(z)) + abs(z) + 1))

    def assert_gradients(self, found, dz, x, weight, is_spectral=False):
        counts = weight.size // weight.shape[1], dz.size // dz.shape[1]
        both = self.gradients(dz, x, weight), self.gradients(abs(dz), abs(x), abs(weight))
        for gradient, exact, sizes, count, other in zip(
            found, *both, counts, (weight, x), strict=True
        ):
            error = _of_fft(sizes, dz, other) if is_spectral else count * sizes
            assert_within(gradient, exact, error, abs(exact))


def _of_fft(sizes, a, b):
    """Relative to the largest result, which a stride may have skipped."""
    return 8 * max(sizes.max(), abs(wide(a)).max() * abs(wide(b)).max())


def assert_within(actual, expected, of_sums, of_result):
    """Each allowance is in units of its type's epsilon."""
    assert actual.shape == expected.shape
    bound = of_sums * min(eps(actual.dtype), eps(np.float32)) + of_result * eps(actual.dtype)
    assert (abs(wide(actual) - expected) <= bound + 1e-7 * (actual.itemsize == 2)).all()
