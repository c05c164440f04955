"""A product whose arguments have been checked."""

from typing import Any, NamedTuple

from actop.arrays.library import Array
from actop.launch.layout import broadcast
from actop.layers.algebra import Algebra
from actop.layers.checks import (
    OPERANDS,
    Shape,
    admitted,
    check_further,
    checked_types,
    further_shapes,
    shape_of,
)
from actop.layers.epilogue import Epilogue


class Product(NamedTuple):
    """epilogue(a @ b)"""

    title: str
    algebra: Algebra
    a: Array
    b: Array  # for linear, the weight's transpose
    epilogue: Epilogue
    shape: Shape
    dtype: str

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.a, self.b, *self.epilogue.inputs

    @property
    def order(self) -> tuple[int, ...]:
        """A new result is C-ordered."""
        return ()

    @property
    def is_biased_only(self) -> bool:
        return self.epilogue.names == ("bias",) and not self.epilogue.has_activation

    def matrices(self) -> tuple[Array, Array]:
        """With a vector as a row or a column."""
        a, b = self.a, self.b
        return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def result_shape(title: str, a: Shape, b: Shape, further: dict[str, Shape]) -> Shape:
    """`further` are the shapes of the epilogue's inputs."""
    first, second = OPERANDS[title]
    if title == "linear":
        if not a or len(b) != 2 or a[-1] != b[1]:
            raise ValueError(
                f"linear: x must be (..., inputs) and weight (outputs, inputs), not {a} and {b}"
            )
        shape = (*a[:-1], b[0])
    else:
        if not (a and b):
            raise ValueError(f"matmul: {second if a else first} must have at least one axis")
        if a[-1] != (rows := b[-2:][0]):
            raise ValueError(f"matmul: a {a} has {a[-1]} columns, but b {b} has {rows} rows")
        if (batch := broadcast([a[:-2], b[:-2]]) if len(b) > 2 else a[:-2]) is None:
            raise ValueError(f"matmul: the batches of a {a} and b {b} do not broadcast")
        shape = (*batch, *a[-2:-1], *b[1:][-1:])
    check_further(title, further, shape)
    return shape


def check_bias(epilogue: Epilogue, shape: Shape) -> None:
    if epilogue.addends[:1] == ("bias",) and (own := shape_of(epilogue.inputs[0])) != shape[-1:]:
        raise ValueError(f"linear: bias must have shape {shape[-1:]}, one per output, not {own}")


def check(algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any) -> Product:
    a, b, epilogue = admitted(algebra, a, b, epilogue, out)
    title = epilogue.title
    shape = result_shape(title, shape_of(a), shape_of(b), further_shapes(epilogue))
    check_bias(epilogue, shape)
    dtype, epilogue = checked_types(algebra, a, b, epilogue, out, shape, a.shape[-1])
    return Product(title, algebra, a, b.T if title == "linear" else b, epilogue, shape, dtype)
