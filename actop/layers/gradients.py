"""A layer's gradients, from the sums that its forward kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from actop.arrays.library import Array
from actop.arrays.routine import Bound, as_tuple
from actop.codegen.storage import FLOATS
from actop.layers.algebra import Algebra
from actop.layers.checks import shape_of
from actop.layers.epilogue import Epilogue, run

_WITH_ADDENDS = "x", "weight", "bias", "residual"
_NAMES = {"matmul": ("a", "b"), "linear": _WITH_ADDENDS, "conv2d": _WITH_ADDENDS}


def wanted_by(title: str, wrt: Any) -> tuple[str, ...]:
    names = _NAMES[title]
    if wrt is None:
        return names[:3]
    listed = wrt if isinstance(wrt, tuple | list) else [wrt]
    known: dict[Any, str] = {key: name for place, name in enumerate(names) for key in (place, name)}
    wanted = tuple([known.get(each, "") if type(each) in (str, int) else "" for each in listed])
    if not wanted or not all(wanted) or len(set(wanted)) < len(wanted):
        raise ValueError(f"{title}: wrt must name some of {', '.join(names)}, each once: {wrt!r}")
    return wanted


class Backward(ABC):
    """What `vjp` returns beside the result."""

    def __init__(self, algebra: Algebra, a: Array, b: Array, epilogue: Epilogue, z: Array) -> None:
        self._algebra, self._epilogue, self._z = algebra, epilogue, z
        self._held = (a, b, *epilogue.inputs) if epilogue.has_activation else (a, b)
        self._versions = algebra.versions(self._held)

    @abstractmethod
    def _of_a(self, dz: Array) -> Array:
        """The first operand's gradient, from that of the sums."""

    @abstractmethod
    def _of_b(self, dz: Array) -> Array: ...

    def __call__(self, dy: Any, *, wrt: Any = None) -> Any:
        """The gradients that `wrt` names, in its order; None for an input that was not given."""
        title, shape = self._epilogue.title, shape_of(self._z)
        wanted, (first, second, *_) = wanted_by(title, wrt), _NAMES[title]
        if self._versions and self._versions != self._algebra.versions(self._held):
            raise ValueError(f"{title}: an input has been changed in place since vjp was called")
        dy = self._algebra.admit("dy", dy)
        if shape_of(dy) not in ((), shape):
            raise ValueError(
                f"{title}: dy must have the output's shape {shape}, "
                f"or be a scalar, not {shape_of(dy)}"
            )
        found = self._through_epilogue(dy, wanted, needs_dz=first in wanted or second in wanted)
        if first in wanted:
            found[first] = self._of_a(found["the sum"])
        if second in wanted:
            found[second] = self._of_b(found["the sum"])
        gradients = tuple(map(found.get, wanted))
        return gradients if wrt is None or isinstance(wrt, tuple | list) else gradients[0]

    def _through_epilogue(self, dy: Array, wanted: Sequence[str], *, needs_dz: bool) -> Any:
        """One pass gives the gradients of the sum, the bias and the residual."""
        z, epilogue, algebra = self._z, self._epilogue, self._algebra
        routine, found = epilogue.bound.routine, {}
        places = [1 + i for i, name in enumerate(epilogue.addends) if name in wanted]
        is_passed_on = not epilogue.has_activation and epilogue.scale == 1
        if is_passed_on and shape_of(dy) and algebra.dtype(dy) in FLOATS:
            found["the sum"] = dy
        elif needs_dz:
            places.insert(0, 0)
        if places:
            backward = Bound(routine.backward(tuple(places)), epilogue.bound.parameters)
            gradients = as_tuple(run(backward, (dy, z, *epilogue.inputs)))
            found.update(zip([routine.names[place] for place in places], gradients, strict=True))
        if "bias" in found and found["bias"].ndim > 1:
            found["bias"] = found["bias"].reshape(len(found["bias"]))
        return found
