"""Takes finished sums through an epilogue, in a pass of their own."""

from collections.abc import Sequence
from typing import Any

from actop.arrays.library import COMPLEX, Array
from actop.launch.native.short_path import short_path
from actop.layers.algebra import Algebra
from actop.layers.epilogue import Epilogue, run


def finish(
    algebra: Algebra,
    epilogue: Epilogue,
    z: Array,
    dtype: str,
    out: Any = None,
    *,
    keeps_sums: bool = False,
    order: tuple[int, ...] = (),
) -> Array:
    """Into `out`, or else over the sums if it can be, or else into a new array of this `order`."""
    if dtype in COMPLEX:
        return finish_complex(epilogue, z, [out], out)
    is_final = z is out or (out is None and algebra.dtype(z) == dtype)
    if is_final and epilogue.is_nothing:
        return z
    bound, inputs = epilogue.bound, (z, *epilogue.inputs)
    if out is None and algebra.is_recorded(inputs):
        return run(bound.with_types(dtype=dtype), inputs)
    if out is None:
        out = z if is_final and not keeps_sums else algebra.ordered(z.shape, dtype, z, order)
    return run(bound, inputs, out)


def finish_again(algebra: Algebra, epilogue: Epilogue, inputs: tuple[Any, ...]) -> Array:
    """A quicker `finish`, for sums of the result's dtype. They come first in `inputs`."""
    z = inputs[0]
    if len(inputs) == 1 and epilogue.is_nothing:
        return z
    if (y := short_path.call(epilogue.bound, inputs, z, False, None)) is not None:
        return y
    return run(epilogue.bound, inputs, None if algebra.is_recorded(inputs) else z)


def finish_complex(epilogue: Epilogue, z: Array, inputs: Sequence[Array], out: Any) -> Array:
    """actop's kernels are real, so this is the library's arithmetic, without temporaries."""
    if epilogue.scale != 1:
        z *= epilogue.scale
    if out is None or out is z:
        return z
    out[...] = inputs[0] if epilogue.out_scale else z
    if epilogue.out_scale:
        out *= epilogue.out_scale
        out += z
    return out
