"""The function that a layer's `vjp` returns, which takes `dy` to the gradients."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from actop.arrays.op import as_tuple
from actop.interop.route import eagerly, library_of, run
from actop.interop.writes import Watch
from actop.ops.attention.op import Attention
from actop.ops.layer import Layer
from actop.ops.pooling.op import Pool

Wrt: TypeAlias = str | int | tuple[str | int, ...] | None
Trainable: TypeAlias = Layer | Attention | Pool


class Backward:
    """`declared` are the names of the layer's own inputs, of which some may not have been given."""

    def __init__(self, layer: Trainable, declared: Sequence[str], inputs: tuple[Any, ...]) -> None:
        self._layer, self._declared, self._inputs = layer, declared, inputs
        self._sums: tuple[Any, ...] | None = None if layer.count > 1 else ()
        self._is_recorded = True  # whether autograd, if it is asked to, can follow what is kept
        self._library = library = library_of(inputs)
        self._cast = library.autocast(inputs[0])
        self._watch = Watch(layer.title, library, inputs if layer.count > 1 else inputs[:2])

    def forward(self) -> Any:
        """Runs the layer, and keeps what its gradients need, such as the sums for a slope."""
        if self._layer.count == 1:
            return run(self._layer, self._inputs)
        y, z = run(self._layer, self._inputs)
        self._sums, self._is_recorded = (z,), self._library.wants_gradient(self._inputs)
        return y

    @eagerly
    def __call__(self, dy: Any, *, wrt: Wrt = None, out: Any = None) -> Any:
        """The gradients that `wrt` names, in its order; None for an absent or quantized input."""
        if wrt is None:
            wrt = tuple(self._declared[:3]) if len(self._declared) > 1 else 0
        is_tuple = isinstance(wrt, tuple | list)
        places = self._places(wrt if is_tuple else [wrt])
        wanted = tuple([place for place in places if place is not None])
        outs = None if out is None else self._outs(places, out if is_tuple else (out,))
        self._watch.check()
        if self._needs_forward():
            self.forward()
        arrays = dy, *self._inputs, *(self._sums or ())
        op = self._layer.backward(wanted, self._cast)
        found = iter(as_tuple(run(op, arrays, outs)) if wanted else ())
        gradients = tuple([None if place is None else next(found) for place in places])
        return gradients if is_tuple else gradients[0]

    def _needs_forward(self) -> bool:
        """Under a transform a forward keeps an empty array, and under `no_grad` a detached one."""
        if self._sums is None or any(0 in each.shape for each in self._sums):
            return True
        return not self._is_recorded and self._library.wants_gradient(self._inputs)

    def _places(self, wrt: Any) -> list[int | None]:
        """The place of each of these inputs among those that were given."""
        layer = self._layer
        known: dict[Any, str] = dict(enumerate(self._declared))
        known.update(layer.further)
        known.update(zip(self._declared, self._declared, strict=True))
        names = [known.get(each) if type(each) in (str, int) else None for each in wrt]
        if not names or None in names or len(set(names)) < len(names):
            listed = ", ".join(key for key in known if isinstance(key, str) and "." not in key)
            raise ValueError(f"{layer.title}: wrt must name some of {listed}, each once: {wrt!r}")
        moving = set(layer.names) - set(layer.frozen)
        return [layer.names.index(name) if name in moving else None for name in names]

    def _outs(self, places: Sequence[int | None], out: Any) -> tuple[Any, ...] | None:
        """The entries of `out` for the gradients that exist, or None if it has none."""
        title = self._layer.title
        if not isinstance(out, tuple) or len(out) != len(places):
            raise TypeError(f"{title}: out must be a tuple of {len(places)}, one per gradient")
        pairs = list(zip(places, out, strict=True))
        if any(place is None and entry is not None for place, entry in pairs):
            raise ValueError(
                f"{title}: out has an array for an input that was not given, or is quantized"
            )
        return tuple([entry for place, entry in pairs if place is not None]) or None
