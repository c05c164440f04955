"""Fake quantizers with learnable ranges."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from actop.activations.quantizers import fake_quantize_asymmetric, fake_quantize_symmetric, levels
from actop.interop.torch import private
from actop.interop.torch.spelling import grid_routine, spell
from actop.nn.histogram import Histogram
from actop.nn.options import WithOptions
from actop.operator import Operator, functor_of

_NUDGES = 8
Fit = list[tuple[Tensor, Tensor]]  # parameters, each with its new value


class Grid(NamedTuple):
    """A quantizer's results are (q - zero_point) * step, for whole q from low to high."""

    step: Tensor  # of its `scale_shape`
    zero_point: Tensor  # int32, of that shape too
    low: int
    high: int


class Quantizer(WithOptions):
    operator: ClassVar[Operator]

    def __init__(self, scale_shape: Sequence[int] | int, **options: Any) -> None:
        super().__init__()
        functor = functor_of(self.operator)
        _, self.options = functor.signature.bind((), (), options)
        functor.check("value", self.options)
        shape = tuple(scale_shape) if isinstance(scale_shape, Sequence) else (scale_shape,)
        if not all(isinstance(extent, numbers.Integral) and int(extent) > 0 for extent in shape):
            raise ValueError(f"scale_shape must be positive integers, not {scale_shape!r}")
        self.scale_shape = shape

    def _owner(self) -> Operator | None:
        return self.operator if "options" in vars(self) else None

    def _ranges(self) -> list[Tensor]:
        """The operator's inputs after `x`."""
        raise NotImplementedError

    def fitted(self, seen: Histogram) -> Fit:
        """The values that calibrating would give the parameters, without setting them."""
        raise NotImplementedError

    def calibrate(self, sample: Tensor | Iterable[Tensor], percentile: float = 100.0) -> Self:
        """Sets the narrowest range around zero that holds this share of the sample, in percent.

        The sample is a tensor, or an iterable of them that is read once. A second call replaces the
        first. At 100, even the sample's extremes are not clipped, and keep a gradient of 1. A
        channel with nothing but zeros gets a range of 1, because one of 0 would never learn.

        `percentile=99.9` leaves up to 0.1% of each channel's values outside, from whichever ends
        make the range narrowest. The range is never too narrow for that, and under 0.8% too wide:
        values are counted in bins, 128 for each power of two, so memory does not grow with the
        number of batches.

        Raises:
            ValueError: If the range overflows the module's dtype, or a level the sample's.
        """
        seen = Histogram(percentile)
        with torch.no_grad():
            for batch in (
                sample
                if isinstance(sample, Iterable) and not isinstance(sample, Tensor)
                else [sample]
            ):
                seen.add(self.by_channel(batch))
            for parameter, value in self.fitted(seen):
                parameter.copy_(value)
        return self

    def grid(self) -> Grid:
        """Returns the current levels, as `(step, zero_point, low, high)`.

        A level is `(q - zero_point) * step`, for a whole `q` from `low` to `high`.
        """
        wide = [
            each.detach().to(torch.promote_types(each.dtype, torch.float32))
            for each in self._ranges()
        ]
        variant = functor_of(self.operator).variant(self._parameters_with(self.options))
        grid_of, low, high = grid_routine(variant)
        step, zero_point = spell(grid_of, wide)
        return Grid(step, zero_point.int(), low, high)

    def _check(self, x: Tensor) -> None:
        is_traced = not torch.compiler.is_dynamo_compiling() and private.is_jit_tracing()
        if is_traced or not isinstance(x, Tensor):  # neither jit nor fx has plain sizes
            return
        if self.scale_shape == (1,) and x.ndim:
            return
        pairs = zip(reversed(self.scale_shape), reversed(x.shape), strict=False)
        if len(self.scale_shape) > x.ndim or any(
            own != 1 and own != extent for own, extent in pairs
        ):
            raise ValueError(
                f"scale_shape {self.scale_shape} does not broadcast to {tuple(x.shape)}"
            )

    def by_channel(self, sample: Tensor) -> Tensor:
        """The sample as a matrix, with a row for each scale."""
        if not isinstance(sample, Tensor):
            raise TypeError(f"a sample must be a tensor or several, not {type(sample).__name__}")
        self._check(sample)
        rank = len(self.scale_shape)
        axes = [axis - rank for axis, extent in enumerate(self.scale_shape) if extent > 1]
        rows = math.prod(self.scale_shape)
        return sample.movedim(axes, list(range(len(axes)))).reshape(rows, sample.numel() // rows)

    def _ends(self, seen: Histogram, cost: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        return [end.reshape(self.scale_shape) for end in seen.ends(cost)]

    def _cover(
        self, ends: Tensor, parameters: list[Tensor], choose: Callable[[float], list[Tensor]]
    ) -> Fit:
        """Finds parameters whose range holds both `ends`, or raises ValueError.

        Rounding can leave an end just outside, where its gradient would be 0. So `choose` gives the
        parameters' exact values for a range that is wider by some share.
        """
        ends = ends.to(
            parameters[0].device, None if ends.is_floating_point() else parameters[0].dtype
        )
        dtypes = parameters[0].dtype, torch.result_type(ends, parameters[0])
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        best = choose(0)
        for nudge in range(_NUDGES):
            values = [value.to(p) for value, p in zip(best, parameters, strict=True)]
            slopes = self.operator.backward(torch.ones_like(ends), ends, *values, **self.options)[0]
            is_inside = slopes.bool().all(0)
            if is_inside.all():
                break
            wider = choose(eps * 2 ** (nudge - 1))
            best = [a.where(is_inside.to(a.device), b) for a, b in zip(best, wider, strict=True)]
        levels = _like(self.operator(ends, *values, **self.options), ends)
        if not (is_inside.all() and all(t.isfinite().all() for t in (levels, *values))):
            raise ValueError(
                f"a range from {ends.min().item():g} to {ends.max().item():g} is too wide for a "
                f"{parameters[0].dtype} quantizer of {ends.dtype} values"
            )
        return list(zip(parameters, values, strict=True))

    def extra_repr(self) -> str:
        return ", ".join(
            f"{k}={v}" for k, v in {**self.options, "scale_shape": self.scale_shape}.items()
        )


def _usable(size: Tensor, parameter: Tensor) -> Tensor:
    """A range's size, with 1 in place of 0, which has no gradient and would never learn."""
    return size.clamp(min=torch.finfo(parameter.dtype).smallest_normal).where(size > 0, 1)


def _like(y: Tensor, x: Tensor) -> Tensor:
    """y in the dtype of x, so that a float32 range does not widen a half-precision network."""
    if not isinstance(x, Tensor):  # fx's stand-in
        return y.to(x.dtype)
    return y.to(x.dtype) if y.dtype != x.dtype and x.is_floating_point() else y


class SymmetricQuantizer(Quantizer):
    """`fake_quantize_symmetric` with a learnable `scale`, which starts at 1."""

    operator = fake_quantize_symmetric

    def __init__(
        self,
        bits: int = 8,
        scale_shape: Sequence[int] | int = (1,),
        *,
        signed: bool = True,
        narrow_range: bool = False,
    ) -> None:
        options = {"bits": bits, "signed": signed, "narrow_range": narrow_range}
        super().__init__(scale_shape, **options)
        self.scale = nn.Parameter(torch.ones(self.scale_shape))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return _like(fake_quantize_symmetric(x, self.scale, **self.options), x)

    def _ranges(self) -> list[Tensor]:
        return [self.scale]

    def fitted(self, seen: Histogram) -> Fit:
        """The least scale that holds the sample. An unsigned quantizer ignores negative values."""
        first, last = levels(**self.options)

        def needed(low: Tensor, high: Tensor) -> Tensor:
            return torch.maximum(high, low * last / first) if first else high

        low, high = self._ends(seen, needed)
        scale = _usable(needed(low, high), self.scale)
        ends = torch.stack([low * bool(first), high]).to(seen.dtype)
        return self._cover(ends, [self.scale], lambda wider: [scale * (1 + wider)])


class AsymmetricQuantizer(Quantizer):
    """`fake_quantize_asymmetric` with a learnable `input_low` and `input_range`, from 0 and 1."""

    operator = fake_quantize_asymmetric

    def __init__(self, bits: int = 8, scale_shape: Sequence[int] | int = (1,)) -> None:
        super().__init__(scale_shape, bits=bits)
        self.input_low = nn.Parameter(torch.zeros(self.scale_shape))
        self.input_range = nn.Parameter(torch.ones(self.scale_shape))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return _like(
            fake_quantize_asymmetric(x, self.input_low, self.input_range, **self.options), x
        )

    def _ranges(self) -> list[Tensor]:
        return [self.input_low, self.input_range]

    def fitted(self, seen: Histogram) -> Fit:
        low, high = self._ends(seen, lambda low, high: high - low)
        width = _usable(high - low, self.input_range)
        return self._cover(
            torch.stack([low, high]).to(seen.dtype),
            self._ranges(),
            lambda wider: [low * (1 + wider), width * (1 + 2 * wider)],
        )
