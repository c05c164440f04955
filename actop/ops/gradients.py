"""The gradients of any layer, as one operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, final

from actop.arrays.draft import Draft
from actop.arrays.imports import lazy
from actop.arrays.library import Array, Library, Result, shape_of
from actop.arrays.op import Op
from actop.launch.layout import Layout
from actop.ops.epilogue import loop_of

if TYPE_CHECKING:
    from actop.ops.layer import Layer


@final
class Gradients(Op):
    """The gradients of a layer's `wanted` inputs, from `dy`, the inputs, and any sums it kept.

    One pass gives those of the sums and of the further inputs, and each operand takes a product.
    `cast` is the dtype that autocast asked for in the forward call.
    """

    def __init__(self, layer: Layer, wanted: tuple[int, ...], cast: str | None) -> None:
        self.layer, self.wanted, self.cast, self.count = layer, wanted, cast, len(wanted)
        self.parameters = layer.parameters
        self.plans = layer.epilogue.routine.plans_within((layer.key, wanted, cast))

    @property
    def title(self) -> str:
        return f"{self.layer.title}.backward"

    @property
    def names(self) -> tuple[str, ...]:
        return "dy", *self.layer.names, *["the sums"] * (self.layer.count - 1)

    def own_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The layer's inputs among this operation's."""
        return inputs[1 : 1 + len(self.layer.names)]

    def results(self, library: Library, inputs: Sequence[Array]) -> list[Result]:
        own = self.own_inputs(inputs)
        y, *_ = self.layer.results(library, own)
        library.check_dtypes(["dy"], inputs[:1])
        if (shape := shape_of(inputs[0])) not in ((), y.shape):
            raise ValueError(
                f"{self.title}: dy must have the output's shape {y.shape}, "
                f"or be a scalar, not {shape}"
            )
        working = self.layer.epilogue.routine.precision(y.dtype).name

        def gradient(place: int) -> Result:
            shape = shape_of(own[place])
            dtype = library.gradient_dtype(own[place], y.dtype, working)
            is_image = place == 0 or (place > 1 and shape == y.shape)
            return Result(shape, dtype, prototype=1, order=y.order if is_image else ())

        return list(map(gradient, self.wanted))

    def add_steps(self, draft: Draft) -> bool:
        layer, values, inputs = self.layer, *map(self.own_inputs, (draft.values, draft.inputs))
        types, rest = layer.types(draft.library, values, self.cast), layer.epilogue.rest
        y, *_ = layer.results(draft.library, values)
        outputs = dict(zip(self.wanted, draft.outputs, strict=True))
        targets = layer.arranged([outputs.get(place, own) for place, own in enumerate(inputs)])
        dy = draft.inputs[0]
        is_passed_on = not rest.activation and rest.scale == 1 and bool(dy.layout.shape)
        makes_dz = min(self.wanted) < 2 and not is_passed_on
        dz = draft.planner.reserve(Layout.dense(types.sums, y.shape, y.order)) if makes_dz else dy
        z = draft.inputs[-1] if layer.count > 1 else dy  # which the slopes then do not read
        a, b, *further, dy, z, dz, whole = layer.arranged(
            inputs, dy, z, dz, dy.viewed(y.shape, [0] * len(y.shape))
        )
        written = {0: dz} if makes_dz else {}
        written |= {place - 1: targets[place] for place in self.wanted if place > 1}
        if written:
            routine, sources = rest.routine.backward(tuple(written)), [dy, z, *further]
            loop = loop_of(routine, draft, types.result, whole, sources, [*written.values()])
            draft.planner.add(loop)
        head, types = layer.epilogue.head, types._replace(result=types.sums)
        for place in (place for place in self.wanted if place < 2):
            with draft.planner.temporarily():
                if a.layout.size and b.layout.size:
                    layer.sums.add_gradient(draft, head, types, place, [a, b, dz, targets[place]])
                else:
                    draft.add_zeros(targets[place])
        return False

    def in_torch(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _torch_way()(self, inputs)

    def in_double(self) -> Gradients:
        return Gradients(self.layer.in_double(), self.wanted, self.cast)


@lazy
def _torch_way() -> Callable[[Gradients, Sequence[Any]], Callable[..., Any]]:
    from actop.ops.tensors import way_of_gradients

    return way_of_gradients
