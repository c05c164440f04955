"""The modules that `patch` puts in. Pickled models name these classes, so they stay here."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.interop.torch import names, portable, private
from actop.interop.torch.in_place import overwrite
from actop.interop.torch.tools import is_distributed, is_exporting_to_onnx, wants_torchs_own
from actop.nn.activation import Activation
from actop.operator import Operator, bind, functor_of
from actop.ops.formula.bound import Bound


@lru_cache(maxsize=256)
def _bound(operator: Operator, _: str, *options: tuple[str, Any]) -> tuple[Bound, bool]:
    """The bound forward, and whether its output decides the slope. `_` tells 0.0 from -0.0."""
    functor = functor_of(operator)
    parameters = functor.signature.bind((), (), dict(options))[1]
    bound = bind(operator, "forward", parameters)
    assert isinstance(bound, Bound)
    return bound, functor.has_slope_from_output(parameters)


def _wants_stock_call(x: Tensor) -> bool:
    """Whether to call torch's function. Not on an eager DTensor, which lacks several backwards."""
    return wants_torchs_own(x) and (torch.compiler.is_dynamo_compiling() or not is_distributed(x))


def is_exported_as_stock(x: Tensor) -> bool:
    """Whether this is an ONNX export, whose tools match a stock model's operators by name."""
    return (
        not torch.compiler.is_dynamo_compiling() and wants_torchs_own(x) and is_exporting_to_onnx()
    )


class Replacement(Activation):
    """A stand-in for a stock module, which names its argument `input` as the stock ones do."""

    widens = False  # whether autocast on a GPU has the stock module compute in float32

    def widened(self, x: Tensor) -> Tensor:
        is_cast = self.widens and private.is_autocasting() and isinstance(x, Tensor)
        if not is_cast or x.is_cpu or x.is_meta or x.dtype not in (torch.float16, torch.bfloat16):
            return x
        return x.float() if private.autocast_dtype(x) else x

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        x = self.widened(input) if self.widens else input
        # The exporter writes LogSigmoid as log(sigmoid(x)), which is -inf from about -17 on.
        if is_exported_as_stock(x) and self.operator.__name__ != "log_sigmoid":
            bound = bind(self.operator, "forward", self._parameters_with(self.options))
            if portable.has_name(bound, (x,)):
                return portable.by_name(bound, (x,))
        return self.operator(x, **self.options)


class InPlace(Replacement):
    """A stand-in for a stock module that has the attribute `inplace`."""

    inplace = True

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if not self.inplace:
            return super().forward(input)
        x, name = input, self.operator.__name__
        if _wants_stock_call(x) and names.has_in_place_form(name):
            return getattr(F, name)(x, **self.options, inplace=True)
        if torch.compiler.is_compiling():
            return x.copy_(super().forward(x.clone()))
        bound, from_output = _bound(self.operator, repr(self.options), *self.options.items())
        return overwrite(bound, x, from_output=from_output)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, inplace={self.inplace}"


class Softplus(Replacement):
    # From this threshold on, torch's switch to a straight line is lost in float32's rounding.
    HIDDEN_THRESHOLD = 17
    threshold: float
    widens = True

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        y = super().forward(x := self.widened(input))
        if self.threshold < self.HIDDEN_THRESHOLD:  # lowered after patching
            return torch.where(x * self.beta > self.threshold, x, y)
        return y


class PReLU(Activation):
    """A stand-in for `nn.PReLU`, with one weight, or one per entry of axis 1."""

    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if _wants_stock_call(x := input):
            return F.prelu(x, self.weight)
        weight = self.weight
        if private.is_autocasting() and not x.is_meta and x.dtype != torch.float64:
            dtype = private.autocast_dtype(x)
            x, weight = (t.to(dtype or t.dtype) for t in (x, weight))
        if weight.numel() == 1:
            return self.operator(x, weight.reshape(()))
        if x.ndim < 2 or x.shape[1] != weight.numel():
            raise ValueError(
                f"expected {weight.numel()} channels on axis 1, got shape {tuple(x.shape)}"
            )
        return self.operator(x, weight.reshape(-1, *[1] * (x.ndim - 2)))


class GLU(Activation):
    """A stand-in for `nn.GLU`, which takes one tensor whose second half is the gate."""

    dim: int

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if _wants_stock_call(x := input):
            return F.glu(x, self.dim)
        if x.shape[self.dim] % 2:
            raise ValueError(f"axis {self.dim} must have an even length, not {x.shape[self.dim]}")
        up, gate = x.chunk(2, self.dim)
        return self.operator(gate, up)
