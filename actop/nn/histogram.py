"""What a quantizer has been shown, in memory that does not grow with the number of batches."""

import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from actop.interop.torch.tools import lacks_float64

# A value's bin is the top of its float64 bits: the exponent, and 7 bits after it.
_DROPPED, _BINS = 45, 2**18  # of one sign
_CHUNK = 2**22  # values at a time


class Histogram:
    """Each channel's extremes, and below the 100th percentile a count for each bin in use."""

    def __init__(self, percentile: float) -> None:
        if isinstance(percentile, bool) or not isinstance(percentile, numbers.Real):
            raise TypeError(f"percentile must be a number, not {type(percentile).__name__}")
        if not 0 < percentile <= 100:
            raise ValueError(f"percentile must be above 0 and at most 100, not {percentile}")
        self._outside: float = (100 - float(percentile)) / 100
        self.count: int = 0  # of values in each channel

    def add(self, rows: Tensor) -> None:
        """Takes in more values, as a row for each channel."""
        if not rows.numel():
            return
        rows = rows.cpu() if lacks_float64(rows) else rows
        low, high = (extreme.double() for extreme in rows.aminmax(dim=1))
        if not (low.isfinite().all() and high.isfinite().all()):
            raise ValueError("a sample must hold no NaN or infinity")
        if not self.count:
            self.dtype, self._low, self._high = rows.dtype, low, high
            self._keys = self._counts = rows.new_empty(0, dtype=torch.int64)
        self.dtype = torch.promote_types(self.dtype, rows.dtype)
        self.count = self.count + rows.shape[1]
        self._low = self._low.minimum(low.to(self._low))
        self._high = self._high.maximum(high.to(self._high))
        if self._outside:
            for part in rows.split(max(_CHUNK // len(rows), 1), dim=1):
                self._count(part.to(self._low))

    def _count(self, rows: Tensor) -> None:
        """Counts each value, rounded away from zero, under a key ordered by channel and value."""
        size = (rows.abs().contiguous().view(torch.int64) + (2**_DROPPED - 1)) >> _DROPPED
        channels = torch.arange(len(rows), device=rows.device)[:, None]
        keys, counts = ((2 * channels + 1) * _BINS + size.where(rows > 0, -size)).unique(
            return_counts=True
        )
        self._keys, places = torch.cat([self._keys, keys]).unique(return_inverse=True)
        self._counts = torch.zeros_like(self._keys).index_add_(
            0, places, torch.cat([self._counts, counts])
        )

    def ends(self, cost: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Each channel's cheapest range that holds zero and the percentile's share of values."""
        if not self.count:
            raise ValueError("the sample must hold at least one value")
        least, most = self._low.clamp(max=0), self._high.clamp(min=0)
        if not (outside := math.floor(round(self.count * self._outside, 6))):
            return least, most
        channels, size = self._keys // (2 * _BINS), self._keys % (2 * _BINS) - _BINS
        values = (size.abs() << _DROPPED).view(torch.float64) * size.sign()
        # Each bin is tried as the low end, with the first high end that then holds enough.
        totals = self._counts.cumsum(0)
        before, kept = totals - self._counts, max(self.count - outside, 1)
        last = torch.searchsorted(totals, before + kept).clamp(max=len(totals) - 1)
        low = values.clamp(max=0).maximum(least[channels])
        high = values[last].clamp(min=0).minimum(most[channels])
        costs = cost(low, high).where(before + kept <= (channels + 1) * self.count, math.inf)
        order = costs.argsort(stable=True)
        order = order[channels[order].argsort(stable=True)]
        best = order[torch.searchsorted(channels, torch.arange(len(least), device=least.device))]
        return low[best], high[best]
