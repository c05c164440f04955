"""Fake quantizers with learnable ranges."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from actop.activations.quantizers import fake_quantize_asymmetric, fake_quantize_symmetric, levels
from actop.nn.options import WithOptions
from actop.operator import Operator, functor_of

_NUDGES = 8


class _Quantizer(WithOptions):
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

    def _cover(
        self, ends: Tensor, parameters: list[Tensor], choose: Callable[[float], list[Tensor]]
    ) -> None:
        """Sets the parameters so that both `ends` are inside their range, or raises.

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
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{k}={v}" for k, v in {**self.options, "scale_shape": self.scale_shape}.items()
        )


def _usable(size: Tensor, parameter: Tensor) -> Tensor:
    """A size of zero has no gradient, so it would stay. Without data it keeps its initial 1."""
    return size.clamp(min=torch.finfo(parameter.dtype).smallest_normal).where(size > 0, 1)


def _like(y: Tensor, x: Tensor) -> Tensor:
    """A float32 range must not widen a half-precision network."""
    return y.to(x.dtype) if y.dtype != x.dtype and x.is_floating_point() else y


class SymmetricQuantizer(_Quantizer):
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

    def calibrate(self, sample: Tensor) -> Self:
        """Sets the scale to the least that clips nothing in `sample`, if its sign allows."""
        first, last = levels(**self.options)
        with torch.no_grad():
            low, high = self._extremes(sample)
            low = low if first else torch.zeros_like(low)
            scale = _usable(torch.maximum(high, low * last / first) if first else high, self.scale)
            ends = torch.stack([low, high]).to(sample.dtype)
            self._cover(ends, [self.scale], lambda wider: [scale * (1 + wider)])
        return self


class AsymmetricQuantizer(_Quantizer):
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

    def calibrate(self, sample: Tensor) -> Self:
        """Sets the range to that of `sample`, widened to hold zero."""
        with torch.no_grad():
            low, high = self._extremes(sample)
            width = _usable(high - low, self.input_range)
            self._cover(
                torch.stack([low, high]).to(sample.dtype),
                [self.input_low, self.input_range],
                lambda wider: [low * (1 + wider), width * (1 + 2 * wider)],
            )
        return self
