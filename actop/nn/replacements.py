"""The modules that `patch` puts in. Pickled models name these classes, so they stay here."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actop.arrays.routine import Bound
from actop.interop.torch import names, private
from actop.interop.torch.in_place import overwrite
from actop.interop.torch.tools import wants_torchs_own
from actop.nn.activation import Activation
from actop.operator import Operator, bind, functor_of


@lru_cache(maxsize=256)
def _bound(operator: Operator, _: str, *options: tuple[str, Any]) -> tuple[Bound, bool]:
    """With whether the output decides the slope. The options' text tells the two zeros apart."""
    functor = functor_of(operator)
    parameters = functor.signature.bind((), (), dict(options))[1]
    return bind(operator, "forward", parameters), functor.has_slope_from_output(parameters)


class InPlace(Activation):
    """For a module with an attribute `inplace`."""

    inplace = True

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not self.inplace:
            return self.operator(x, **self.options)
        if wants_torchs_own(x) and names.has_in_place_form(self.operator.__name__):
            return getattr(F, self.operator.__name__)(x, **self.options, inplace=True)
        if torch.compiler.is_compiling():
            return x.copy_(super().forward(x.clone()))
        bound, from_output = _bound(self.operator, repr(self.options), *self.options.items())
        return overwrite(bound, x, from_output=from_output)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, inplace={self.inplace}"


class Softplus(Activation):
    # From this threshold on, torch's switch to a straight line is lost in float32's rounding.
    HIDDEN_THRESHOLD = 17
    threshold: float

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        widens = torch.is_autocast_enabled("cuda") and x.is_cuda and x.dtype.itemsize == 2
        x = x.float() if widens else x
        y = self.operator(x, **self.options)
        if self.threshold < self.HIDDEN_THRESHOLD:  # lowered after patching
            return torch.where(x * self.beta > self.threshold, x, y)
        return y


class PReLU(Activation):
    """One weight, or one per entry of axis 1."""

    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if wants_torchs_own(x):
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
    """torch's GLU takes one tensor, whose second half is the gate."""

    dim: int

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if wants_torchs_own(x):
            return F.glu(x, self.dim)
        if x.shape[self.dim] % 2:
            raise ValueError(f"axis {self.dim} must have an even length, not {x.shape[self.dim]}")
        up, gate = x.chunk(2, self.dim)
        return self.operator(gate, up)
