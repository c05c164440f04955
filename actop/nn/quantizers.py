"""Fake quantizers with learnable ranges."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from actop.activations.quantizers import fake_quantize_asymmetric, fake_quantize_symmetric, levels
from actop.operator import Operator


class _Quantizer(nn.Module):
    def __init__(
        self, operator: Operator, scale_shape: Sequence[int] | int, **options: Any
    ) -> None:
        super().__init__()
        functor = operator._functor
        _, self.options = functor.signature.bind((), (), options)
        functor.check("value", self.options)
        shape = tuple(scale_shape) if isinstance(scale_shape, Sequence) else (scale_shape,)
        if not all(isinstance(extent, numbers.Integral) and int(extent) > 0 for extent in shape):
            raise ValueError(f"scale_shape must be positive integers, not {scale_shape!r}")
        self.scale_shape = shape

    @property
    def bits(self) -> int:
        return self.options["bits"]

    def _check(self, x: Tensor) -> None:
        pairs = zip(reversed(self.scale_shape), reversed(x.shape), strict=False)
        if len(self.scale_shape) > x.ndim or any(
            own != 1 and own != extent for own, extent in pairs
        ):
            raise ValueError(
                f"scale_shape {self.scale_shape} does not broadcast to {tuple(x.shape)}"
            )

    def _extremes(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest values that share each scale, with zero among them."""
        self._check(sample)
        if not sample.numel() or not sample.isfinite().all():
            raise ValueError("sample must hold at least one value, and no NaN or infinity")
        padded = (1,) * (sample.ndim - len(self.scale_shape)) + self.scale_shape
        axes = [axis for axis, extent in enumerate(padded) if extent == 1]
        low, high = (sample.amin(axes), sample.amax(axes)) if axes else (sample, sample)
        low, high = (extreme.reshape(self.scale_shape).double() for extreme in (low, high))
        return low.clamp(max=0), high.clamp(min=0)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{k}={v}" for k, v in {**self.options, "scale_shape": self.scale_shape}.items()
        )


def _like(y: Tensor, x: Tensor) -> Tensor:
    """A float32 range must not widen a half-precision network."""
    return y.to(x.dtype) if y.dtype != x.dtype and x.is_floating_point() else y


class SymmetricQuantizer(_Quantizer):
    """`fake_quantize_symmetric` with a learnable `scale`, which starts at 1."""

    def __init__(
        self,
        bits: int = 8,
        scale_shape: Sequence[int] | int = (1,),
        *,
        signed: bool = True,
        narrow_range: bool = False,
    ) -> None:
        options = {"bits": bits, "signed": signed, "narrow_range": narrow_range}
        super().__init__(fake_quantize_symmetric, scale_shape, **options)
        self.scale = nn.Parameter(torch.ones(self.scale_shape))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return _like(fake_quantize_symmetric(x, self.scale, **self.options), x)

    def calibrate(self, sample: Tensor) -> Self:
        """Sets the scale to the least that clips nothing in `sample`, if its sign allows."""
        first, last = levels(**self.options)
        with torch.no_grad():
            low, high = self._extremes(sample)
            self.scale.copy_(torch.maximum(high, low * last / first) if first else high)
        return self


class AsymmetricQuantizer(_Quantizer):
    """`fake_quantize_asymmetric` with a learnable `input_low` and `input_range`, from 0 and 1."""

    def __init__(self, bits: int = 8, scale_shape: Sequence[int] | int = (1,)) -> None:
        super().__init__(fake_quantize_asymmetric, scale_shape, bits=bits)
        self.input_low = nn.Parameter(torch.zeros(self.scale_shape))
        self.input_range = nn.Parameter(torch.ones(self.scale_shape))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return _like(
            fake_quantize_asymmetric(x, self.input_low, self.input_range, **self.options), x
        )

    def calibrate(self, sample: Tensor) -> Self:
        """Sets the range to that of `sample`, widened to hold zero."""
        with torch.no_grad():
            low, high = self._extremes(sample)
            self.input_low.copy_(low)
            self.input_range.copy_(high - low)
        return self
