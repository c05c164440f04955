"""The checks that all layers share, and a product whose arguments have passed them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from actop.arrays.library import CPU, Array, is_number
from actop.arrays.overlap import overlaps_itself
from actop.codegen.storage import FLOATS
from actop.launch.layout import broadcast
from actop.layers.algebra import COMPLEX, Algebra
from actop.layers.epilogue import Epilogue

Shape: TypeAlias = tuple[int, ...]
OPERANDS = {"matmul": ("a", "b"), "linear": ("x", "weight"), "conv2d": ("x", "weight")}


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


def check_further(title: str, further: dict[str, Shape], shape: Shape) -> None:
    for name, own in further.items():
        if own != shape[max(len(shape) - len(own), 0) :] and broadcast([shape, own]) != shape:
            raise ValueError(f"{title}: {name} {own} does not broadcast to the result's {shape}")


def check_bias(epilogue: Epilogue, shape: Shape) -> None:
    if epilogue.addends[:1] == ("bias",) and (own := shape_of(epilogue.inputs[0])) != shape[-1:]:
        raise ValueError(f"linear: bias must have shape {shape[-1:]}, one per output, not {own}")


def shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def check(algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any) -> Product:
    a, b, epilogue = admitted(algebra, a, b, epilogue, out)
    title = epilogue.title
    further = dict(zip(epilogue.names, map(shape_of, epilogue.inputs), strict=True))
    shape = result_shape(title, shape_of(a), shape_of(b), further)
    check_bias(epilogue, shape)
    dtype = checked_dtype(algebra, a, b, epilogue, out, shape)
    return Product(title, algebra, a, b.T if title == "linear" else b, epilogue, shape, dtype)


def admitted(
    algebra: Algebra, a: Any, b: Any, epilogue: Epilogue, out: Any
) -> tuple[Array, Array, Epilogue]:
    title, names = epilogue.title, (*OPERANDS[epilogue.title], *epilogue.names)
    if out is not None and not algebra.library.owns(out):
        raise TypeError(f"{title}: out must be a {algebra.library.name}, not {type(out).__name__}")
    a, b, *inputs = map(algebra.admit, names, (a, b, *epilogue.inputs))
    return a, b, epilogue._replace(inputs=tuple(inputs))


def checked_dtype(
    algebra: Algebra, a: Array, b: Array, epilogue: Epilogue, out: Any, shape: Shape
) -> str:
    """The result's, once the devices and `out` have been checked too."""
    title, inputs, values = epilogue.title, epilogue.inputs, (a, b, *epilogue.inputs)
    _check_devices(title, algebra, (*OPERANDS[title], *epilogue.names, "out"), (*values, out))
    dtype = algebra.promote([a, b, *inputs[epilogue.out_scale != 0 :]])
    if dtype in COMPLEX and (title != "matmul" or epilogue.has_activation):
        raise TypeError(f"{title}: only matmul without an activation takes complex numbers")
    if (epilogue.scale.imag or epilogue.out_scale.imag) and dtype not in COMPLEX:
        raise TypeError(f"{title}: scale and out_scale must be real, as a and b are")
    if out is not None:
        algebra.check_writable(f"{title}: out", out, values)
        _check_out(f"{title}: out", algebra, out, shape, dtype)
    return dtype


def _check_devices(
    title: str, algebra: Algebra, names: Sequence[str], values: Sequence[Any]
) -> None:
    pairs = zip(names, values, strict=True)
    devices = {algebra.device(v): name for name, v in pairs if v is not None and not is_number(v)}
    if len(devices) > 1:
        listed = (f"{n} on {'the CPU' if d == CPU else f'GPU {d}'}" for d, n in devices.items())
        raise ValueError(f"{title}: arrays must share a device; got {', '.join(listed)}")


def _check_out(name: str, algebra: Algebra, out: Array, shape: Shape, dtype: str) -> None:
    kind, allowed = ("complex", COMPLEX) if dtype in COMPLEX else ("float", FLOATS)
    if (own := algebra.dtype(out)) not in allowed:
        raise TypeError(f"{name} must have a {kind} dtype, such as {dtype}, not {own}")
    if shape_of(out) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {shape_of(out)}")
    if overlaps_itself(algebra.layout(out)):
        raise ValueError(f"{name} must not have several elements at one address")
