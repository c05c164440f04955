"""A layer as an operation: sums of two operands, and then an epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, final

from actop.arrays.checks import check_broadcast
from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import COMPLEX, HALVES, Array, Library, Result, Shape, shape_of
from actop.arrays.op import Axes, Op
from actop.codegen.storage import FLOATS
from actop.launch.planner import Buffer
from actop.ops import integers
from actop.ops.epilogue import Epilogue
from actop.ops.gradients import Gradients
from actop.ops.sums import Sums, Types


@final
class Layer(Op):
    """epilogue(sums(a, b)). Its inputs are `a`, `b`, and then the epilogue's.

    `dtype` replaces promotion, for sums within a larger operation. With `for_vjp`, a second result
    holds the sums if the gradients will need them. `is_unrounded` keeps 16-bit results in float32.
    """

    def __init__(
        self,
        sums: Sums,
        epilogue: Epilogue,
        again: Any = None,
        *,
        dtype: str | None = None,
        for_vjp: bool = False,
        is_unrounded: bool = False,
    ) -> None:
        self.sums, self.epilogue, self.again = sums, epilogue, again
        self._dtype, self._for_vjp, self._is_unrounded = dtype, for_vjp, is_unrounded
        self.takes_complex = sums.takes_complex
        self.count = 2 if for_vjp and epilogue.activation else 1
        self._has_complex_factor = complex in (type(epilogue.scale), type(epilogue.out_scale))
        self.key = sums, dtype, for_vjp, is_unrounded, epilogue.has_alpha, self._has_complex_factor
        self.parameters, self.sees_autocast = epilogue.all_parameters, True
        self.plans = epilogue.routine.plans_within(self.key)

    @property
    def title(self) -> str:
        return self.epilogue.title

    @cached_property
    def names(self) -> tuple[str, ...]:
        return *self.sums.operands, *self.epilogue.routine.names[1:]

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of the inputs whose gradient is None."""
        return self.names[1:2] if self.sums.is_packed else ()

    @cached_property
    def further(self) -> dict[str, str]:
        """The names of the activation's further inputs, as `wrt` has them and as `names` has."""
        pairs = product(self.epilogue.further, ("", "activation."))
        return {prefix + name: f"the activation's {name}" for name, prefix in pairs}

    @cached_property
    def for_vjp(self) -> Layer:
        return Layer(self.sums, self.epilogue, for_vjp=True)

    @property
    def has_bias(self) -> bool:
        return "bias" in self.epilogue.addends

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        a, b, *further = map(shape_of, inputs)
        shape, shapes = self.sums.shape(a, b), dict(zip(self.names[2:], further, strict=True))
        if self.has_bias and (own := shapes.pop("bias")) != (row := (shape[self.sums.bias_axis],)):
            raise ValueError(f"{self.title}: bias must have shape {row}, one per output, not {own}")
        check_broadcast(self.title, shapes, shape)
        types = self.types(library, inputs, library.autocast(inputs[0]))
        order = self.sums.order(library.layout(inputs[0]))
        return [Result(shape, own, order=order) for own in (types.result, types.sums)][: self.count]

    def types(self, library: Library, inputs: Sequence[Array], cast: str | None) -> Types:
        """Checks the inputs' dtypes, and promotes them. Autocast may ask for the dtype `cast`."""
        if self._dtype:
            return Types(self._dtype, self._dtype)
        is_packed = self.sums.is_packed
        library.check_dtypes(self.names, inputs, *() if is_packed else COMPLEX)
        named = dict(zip(self.names, inputs, strict=True))
        named.pop("out", None)  # whose dtype has no say
        values = list(named.values())
        of_sums, later = values[: 2 + self.has_bias], values[2 + self.has_bias :]
        if is_packed:
            values = of_sums = values[:1]
        is_exact = not is_packed and integers.are_all(library, values)
        result = integers.DTYPE if is_exact else library.promote(values)
        self._check_complex(result)
        if is_exact or result in COMPLEX or library.promote(of_sums) == "float64":
            cast = None
        if cast:  # as in PyTorch, only the sums and the bias are cast, and the rest promotes
            wider = {library.dtype(each) for each in later if shape_of(each)} & {*FLOATS} - {cast}
            result = "float64" if "float64" in wider else "float32" if wider else cast
        sums, device = cast or result, library.device(inputs[0])
        could_overflow = sums == "float16" and self.epilogue.rest.scale != 1  # before it is scaled
        if sums in HALVES and (
            could_overflow or not self.sums.rounds_halves(library, device, cast)
        ):
            sums = "float32"
        result = "float32" if self._is_unrounded and result in HALVES else result
        return Types(result, sums, cast, is_exact)

    def _check_complex(self, dtype: str) -> None:
        if dtype not in COMPLEX and self._has_complex_factor:
            raise TypeError(f"{self.title}: scale and out_scale must be real, as a and b are")
        if dtype in COMPLEX and (self.epilogue.activation or not self.sums.takes_complex):
            raise TypeError(
                f"{self.title}: only matmul without an activation takes complex numbers"
            )
        if dtype in COMPLEX and self._for_vjp:
            raise TypeError(f"{self.title}: gradients are for real numbers")

    def arranged(self, inputs: Sequence[Buffer], *others: Buffer) -> list[Buffer]:
        """The views that `sums` takes, of the inputs and of buffers with the result's shape."""
        a, b, *further = inputs
        if self.has_bias:
            (_, shape, strides), after = further[0].layout, -1 - self.sums.bias_axis
            further[0] = further[0].viewed(shape + (1,) * after, strides + (0,) * after)
        return self.sums.arranged(a, b, [*further, *others])

    def add_steps(self, draft: Draft) -> bool:
        library, epilogue = draft.library, self.epilogue
        types = self.types(library, draft.values, library.autocast(draft.values[0]))
        if types.is_exact:
            integers.add_check(draft, self.exactness(library, draft.values))
        a, b, *others = self.arranged(draft.inputs, *draft.outputs)
        if self.count == 1:
            self._add_sums(draft, epilogue, types, [a, b, *others])
        else:
            z = others.pop()
            self._add_sums(draft, epilogue.head, types._replace(result=types.sums), [a, b, z])
            epilogue.rest.add_pass(draft, types.result, z, others)
        return False

    def _add_sums(
        self, draft: Draft, epilogue: Epilogue, types: Types, buffers: list[Buffer]
    ) -> None:
        a, b, *others = buffers
        if a.layout.size and b.layout.size:
            self.sums.add_steps(draft, epilogue, types, buffers)
        elif (y := others[-1]).layout.size:
            draft.add_zeros(z := draft.stand_in(y, types.sums, y.layout.strides))
            epilogue.add_pass(draft, types.result, z, others)

    def exactness(self, library: Library, inputs: Sequence[Array]) -> integers.Exactness:
        """The check that a call on these integers needs."""
        pairs = enumerate(zip(self.epilogue.addends, inputs[2:], strict=False), start=2)
        addends = [place for place, (name, own) in pairs if name != "out" and library.owns(own)]
        terms = self.sums.terms(*map(shape_of, inputs[:2]))
        return integers.Exactness(self.title, library, terms, [0, 1, *addends])

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _torch_way()(self, inputs)

    def in_double(self) -> Layer:
        epilogue = replace(self.epilogue, is_double=True)
        return Layer(self.sums, epilogue, self.again, dtype=self._dtype, for_vjp=self._for_vjp)

    def unrounded(self, places: tuple[int, ...]) -> Layer:
        return Layer(self.sums, self.epilogue, self.again, is_unrounded=True)

    def backward(self, wanted: tuple[int, ...], cast: str | None = None) -> Gradients:
        return Gradients(self, wanted, cast)

    def read_once(self, shapes: Sequence[Shape]) -> range:
        return range(2, len(shapes))

    def axes(self, shapes: Sequence[Shape]) -> Axes:
        ranks = list(map(len, shapes))
        operands, result, independent = self.sums.axes(*ranks[:2])
        further = [result[len(result) - rank :] for rank in ranks[2:]]
        if self.has_bias:
            further[0] = (result[self.sums.bias_axis],)
        return Axes([*operands, *further], result, independent)


@lazy
def _torch_way() -> Callable[[Layer, Sequence[Any]], Callable[..., Any]]:
    from actop.ops.tensors import way_of_layer

    return way_of_layer
