"""Repeats an earlier call without its checks, which take longer than a small product."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actop.launch.native.short_path import short_path
from actop.layers.algebra import COMPLEX, Algebra
from actop.layers.checks import Product
from actop.layers.epilogue import Epilogue, run

_MOST_KEPT = 4096
_algebras: dict[type, Algebra] = {}  # by the type of an array that one has multiplied


class _Repeat(NamedTuple):
    multiply: Callable[..., Any]  # (a, b or the weight, alpha)
    takes_bias: bool  # in place of alpha, and then nothing is left to do


def take(epilogue: Epilogue, arrays: tuple[Any, ...], out: Any) -> Any:
    """None for a call that needs a closer look."""
    learnt, algebra = epilogue.shortcuts, _algebras.get(type(arrays[0]))
    if algebra is None or algebra.has_mode():
        return None
    if learnt.plans and (y := short_path.call(learnt, arrays, out, False, None)) is not None:
        return y
    if out is not None or algebra.is_watched():
        return None
    if (repeat := learnt.by_library.get(key_of(algebra, arrays))) is None:
        return None
    if repeat.takes_bias:
        return repeat.multiply(*arrays)
    rest, alpha = (epilogue.unscaled, epilogue.scale) if epilogue.unscaled else (epilogue, 1.0)
    z = repeat.multiply(arrays[0], arrays[1], alpha)
    return finish_in_place(algebra, rest, (z, *arrays[2:]))


def finish_in_place(algebra: Algebra, epilogue: Epilogue, inputs: tuple[Any, ...]) -> Any:
    """`inputs` are the sums and the epilogue's own. If something records the call, it allocates."""
    z = inputs[0]
    if len(inputs) == 1 and epilogue.is_nothing:
        return z
    y = short_path.call(epilogue.bound, inputs, z, False, None)
    return (
        run(epilogue.bound, inputs, None if algebra.is_recorded(inputs) else z) if y is None else y
    )


def key_of(algebra: Algebra, arrays: Sequence[Any]) -> object:
    try:
        return algebra.records(), *map(algebra.describe, arrays)
    except (AttributeError, RuntimeError):  # a number, or a nested tensor
        return None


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
        remember(learnt, key_of(algebra, arrays), _Repeat(multiply, takes_bias))


def remember(table: dict[Any, Any], key: object, value: Any) -> Any:
    """Gives what the table then has. A full one starts afresh."""
    if len(table) >= _MOST_KEPT and key not in table:
        table.clear()
    return table.setdefault(key, value)
