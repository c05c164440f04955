"""The catalogue: formulas only, a file per family."""

from actop.activations import (  # noqa: F401
    along,
    core,
    gated,
    piecewise,
    pytorch,
    quantizers,
    smooth,
    special,
)
from actop.activations.catalogue import seal

seal()
