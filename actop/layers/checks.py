"""The checks that layers share."""

from typing import Any, TypeAlias

from actop.arrays.library import COMPLEX, Array, is_number
from actop.arrays.rules import check_one_device, check_out
from actop.launch.layout import broadcast
from actop.layers import integers
from actop.layers.algebra import Algebra
from actop.layers.epilogue import Epilogue

Shape: TypeAlias = tuple[int, ...]
OPERANDS = {"matmul": ("a", "b"), "linear": ("x", "weight"), "conv2d": ("x", "weight")}


def check_further(title: str, further: dict[str, Shape], shape: Shape) -> None:
    for name, own in further.items():
        if own != shape[max(len(shape) - len(own), 0) :] and broadcast([shape, own]) != shape:
            raise ValueError(f"{title}: {name} {own} does not broadcast to the result's {shape}")


def further_shapes(epilogue: Epilogue) -> dict[str, Shape]:
    """Of its inputs, by name."""
    return dict(zip(epilogue.names, map(shape_of, epilogue.inputs), strict=True))


def shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def admitted(
    algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any
) -> tuple[Array, Array, Epilogue]:
    title, names = epilogue.title, (*OPERANDS[epilogue.title], *epilogue.names)
    if out is not None and not algebra.library.owns(out):
        raise TypeError(f"{title}: out must be a {algebra.library.name}, not {type(out).__name__}")
    a, b, *inputs = map(algebra.admit, names, (a, b, *epilogue.inputs))
    return a, b, epilogue._replace(inputs=tuple(inputs))


def checked_types(
    algebra: Algebra, a: Array, b: Array, epilogue: Epilogue, out: Any, shape: Shape, terms: int
) -> tuple[str, Epilogue]:
    """The result's dtype, and the epilogue for sums of so many terms in it.

    It checks the devices and `out` too.
    """
    title, inputs, values = epilogue.title, epilogue.inputs, (a, b, *epilogue.inputs)
    named = zip((*OPERANDS[title], *epilogue.names, "out"), (*values, out), strict=True)
    arrays = {name: value for name, value in named if value is not None and not is_number(value)}
    check_one_device(title, {name: algebra.device(array) for name, array in arrays.items()})
    deciding = [a, b, *inputs[epilogue.out_scale != 0 :]]
    is_exact = integers.are_all(algebra, deciding)
    dtype = integers.DTYPE if is_exact else algebra.promote(deciding)
    if dtype in COMPLEX and (title != "matmul" or epilogue.has_activation):
        raise TypeError(f"{title}: only matmul without an activation takes complex numbers")
    if (epilogue.scale.imag or epilogue.out_scale.imag) and dtype not in COMPLEX:
        raise TypeError(f"{title}: scale and out_scale must be real, as a and b are")
    if out is not None:
        algebra.check_writable(f"{title}: out", out, values)
        check_out(f"{title}: out", algebra.layout(out), shape, dtype)
    return dtype, integers.checked(algebra, a, b, epilogue, terms) if is_exact else epilogue
