"""A product where its arrays are: the library multiplies, and one pass does the rest in place."""

import math
from typing import Any, NamedTuple

from actop.arrays.library import Array
from actop.layers.algebra import Algebra
from actop.layers.epilogue import Epilogue
from actop.layers.finishing import finish
from actop.layers.product import direct
from actop.layers.product.checks import Product


class Unfinished(NamedTuple):
    """z = alpha * a @ b, and what is still to be done to it."""

    z: Array
    alpha: complex
    epilogue: Epilogue


def multiply(
    algebra: Algebra, a: Array, b: Array, dtype: str, alpha: complex = 1.0, out: Any = None
) -> Array:
    """Of matrices or batches of them, in `dtype`. A batch that shares `b` is one tall matrix."""
    if alpha == 1 and (z := direct.repeat(algebra, a, b, dtype, out)) is not None:
        return z
    a, b = algebra.convert(a, dtype), algebra.convert(b, dtype)
    if alpha == 1 and (z := direct.multiply(algebra, a, b, out)) is not None:
        return z
    if a.ndim == 2 or b.ndim > 2:
        return algebra.multiply(a, b, out, alpha)
    tall = algebra.convert(rows_of(a), dtype)
    z = algebra.multiply(tall, b, None if out is None else rows_of(out), alpha)
    return z.reshape(*a.shape[:-1], b.shape[-1])


def rows_of(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def sums_of(product: Product, out: Any = None) -> Unfinished:
    """In `out` if that is harmless."""
    algebra, epilogue = product.algebra, product.epilogue
    alpha: complex = 1.0
    if algebra.has_alpha and epilogue.unscaled:  # so that a half is scaled before it overflows
        epilogue, alpha = epilogue.unscaled._replace(inputs=epilogue.inputs), epilogue.scale
    dtype, (a, b) = algebra.multiplied_in(product.dtype, product.a), product.matrices()
    has_vector = product.a.ndim == 1 or product.b.ndim == 1
    if out is not None and (
        has_vector or algebra.dtype(out) != dtype or not algebra.is_free(out, product.arrays)
    ):
        out = None
    z = multiply(algebra, a, b, dtype, alpha, out)
    z = z.reshape(product.shape) if has_vector else z
    return Unfinished(z if out is None else out, alpha, epilogue)


def forward(product: Product, out: Any = None) -> Array:
    algebra, epilogue = product.algebra, product.epilogue
    if (y := direct.fused(product, out)) is not None:
        return y
    if product.is_biased_only and out is None and algebra.adds_bias(product.a):
        arrays = product.a, product.b.T, *epilogue.inputs
        return algebra.with_bias(*[algebra.convert(array, product.dtype) for array in arrays])
    z, _, rest = sums_of(product, out)
    return finish(algebra, rest, z, product.dtype, out)
