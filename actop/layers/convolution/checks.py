"""A convolution whose arguments have been checked."""

import math
from typing import Any, NamedTuple

from actop.arrays.library import Array
from actop.kernels.convolution.geometry import Geometry, is_channels_last
from actop.layers import checks
from actop.layers.algebra import Algebra
from actop.layers.checks import Shape, shape_of
from actop.layers.convolution.options import Options
from actop.layers.epilogue import Epilogue

CHANNELS_LAST = 3, 0, 2, 1  # as the order of a `Result`


class Convolution(NamedTuple):
    """epilogue(the sums of x and weight), with the arrays as the user has them."""

    algebra: Algebra
    x: Array
    weight: Array
    epilogue: Epilogue
    options: Options
    geometry: Geometry
    shape: Shape
    dtype: str

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.x, self.weight, *self.epilogue.inputs

    @property
    def order(self) -> tuple[int, ...]:
        """Of a new result."""
        return order_of(self.algebra, self.x)

    @property
    def aligned(self) -> Epilogue:
        """With the bias shaped to broadcast against the result."""
        if "bias" not in self.epilogue.addends:
            return self.epilogue
        bias, *rest = self.epilogue.inputs
        return self.epilogue._replace(inputs=(bias[:, None, None], *rest))


def batched(array: Array) -> Array:
    return array if array.ndim == 4 else array[None]


def order_of(algebra: Algebra, images: Array) -> tuple[int, ...]:
    """For a result that takes after these images."""
    return CHANNELS_LAST[-images.ndim :] if is_channels_last(algebra.layout(images)) else ()


def check(
    options: Options, algebra: Algebra, x: Any, weight: Any, epilogue: Epilogue, out: Any
) -> Convolution:
    x, weight, epilogue = checks.admitted(algebra, x, weight, epilogue, out)
    geometry, shape = options.geometry(
        shape_of(x), shape_of(weight), checks.further_shapes(epilogue)
    )
    terms = math.prod(weight.shape[1:])
    dtype, epilogue = checks.checked_types(algebra, x, weight, epilogue, out, shape, terms)
    return Convolution(algebra, x, weight, epilogue, options, geometry, shape, dtype)
