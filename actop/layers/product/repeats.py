"""Repeats an earlier call without its checks, which take longer than a small product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from actop.arrays.library import COMPLEX
from actop.launch.memo import remember
from actop.launch.native.short_path import short_path
from actop.layers.algebra import Algebra
from actop.layers.epilogue import Epilogue
from actop.layers.finishing import finish_again
from actop.layers.product.checks import Product, check

_algebras: dict[type, Algebra] = {}  # by the type of an array that one has multiplied


class _Repeat(NamedTuple):
    multiply: Callable[..., Any]  # (a, b or the weight, alpha)
    takes_bias: bool  # in place of alpha, and then nothing is left to do


def repeat(epilogue: Epilogue, arrays: tuple[Any, ...], out: Any) -> Any:
    """None for a call that needs a closer look."""
    learnt, algebra = epilogue.shortcuts, _algebras.get(type(arrays[0]))
    if algebra is None or algebra.has_mode():
        return None
    if learnt.plans and (y := short_path.call(learnt, arrays, out, False, None)) is not None:
        return y
    if out is not None or algebra.is_watched():
        return None
    if (earlier := learnt.by_library.get(algebra.key_of(arrays))) is None:
        return None
    if earlier.takes_bias:
        return earlier.multiply(*arrays)
    rest, alpha = (epilogue.unscaled, epilogue.scale) if epilogue.unscaled else (epilogue, 1.0)
    z = earlier.multiply(arrays[0], arrays[1], alpha)
    return finish_again(algebra, rest, (z, *arrays[2:]))


def checked(algebra: Algebra, a: Any, b: Any, epilogue: Epilogue) -> Product:
    """`check` for a call without `out`, unless arrays like these have passed it."""
    arrays, learnt = (a, b, *epilogue.inputs), epilogue.shortcuts.by_library
    key = None if algebra.has_mode() else algebra.key_of(arrays)
    if key and (known := learnt.get(("checked", key))):
        b = b.T if epilogue.title == "linear" else b
        return Product(epilogue.title, algebra, a, b, epilogue, *known)
    product = check(algebra, a, b, epilogue, None)
    is_plain = set(map(type, arrays)) <= set(algebra.plain_types)
    if key and is_plain and algebra.dtype(a) == product.dtype:
        remember(learnt, ("checked", key), (product.shape, product.dtype))
    return product


def learn(product: Product, arrays: tuple[Any, ...]) -> None:
    """After a call with these arrays has succeeded."""
    algebra, learnt = product.algebra, product.epilogue.shortcuts.by_library
    if type(arrays[0]) not in algebra.plain_types:
        return
    _algebras[type(arrays[0])] = algebra
    if algebra.has_mode() or not set(map(type, arrays)) <= set(algebra.plain_types):
        return
    a, b, dtype = product.a, product.b, product.dtype
    if dtype in COMPLEX or algebra.multiplied_in(dtype, a) != dtype or min(a.ndim, b.ndim) < 2:
        return
    if not {algebra.dtype(array) for array in arrays[: 2 + product.is_biased_only]} <= {dtype}:
        return
    takes_bias = product.is_biased_only and algebra.adds_bias(a)
    if multiply := algebra.with_bias if takes_bias else algebra.repeater(product.title, a, b):
        remember(learnt, algebra.key_of(arrays), _Repeat(multiply, takes_bias))
