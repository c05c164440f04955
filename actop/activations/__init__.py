"""The catalogue: formulas only, a file per family."""

from actop.activations import along, core, gated, piecewise, pytorch, quantizers, smooth  # noqa: F401
from actop.activations.catalogue import seal

seal()
