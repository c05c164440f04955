"""What all layers share: the way from arguments to an `Op`."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np

from actop.activations.catalogue import get
from actop.arrays.imports import is_compiling
from actop.interop import tokens
from actop.interop.route import eagerly, run
from actop.layers.activation import FIXED, ActivationLike, Applied
from actop.layers.backward import Backward, Trainable
from actop.operator import Operator
from actop.ops.devices import sharing
from actop.ops.layer import Layer
from actop.ops.sums import Sums

Devices: TypeAlias = Sequence[int | Literal["cpu"]] | Literal["all"] | None
Settings: TypeAlias = tuple[tuple[Any, ...], tuple[str, ...], tuple[complex, ...]]
"""The options of a layer's sums, the names of its addends, and any scale and out_scale."""


def with_addends(
    x: Any, weight: Any, bias: Any, residual: Any
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names of the addends that were given, and all the arrays."""
    names, arrays = ((), (x, weight)) if bias is None else (("bias",), (x, weight, bias))
    return (names, arrays) if residual is None else ((*names, "residual"), (*arrays, residual))


class LayerFunction:
    __name__: str
    _sums: Callable[..., Sums]  # from the options
    _inputs: tuple[str, ...] = "x", "weight", "bias", "residual"  # as `wrt` names them
    _role = "activation"  # the name of the argument that is a formula
    _sums_exactly = True  # whether its sums of integers are exact, if their values allow

    def __init__(self) -> None:
        self._token = tokens.issue(self)

    def _op(self, settings: Settings, applied: Applied, again: partial[Any]) -> Trainable:
        options, addends, scales = settings
        return Layer(self._sums(*options), applied.epilogue(self.__name__, addends, *scales), again)

    def _compiles(self, *options: Any) -> bool:
        """Whether torch has these sums. If not, a call breaks torch.compile's graph."""
        return True

    def _call(
        self,
        settings: Settings,
        activation: ActivationLike,
        arrays: tuple[Any, ...],
        out: Any = None,
        devices: Any = None,
        device_memory: Any = None,
    ) -> Any:
        if type(arrays[0]) is not np.ndarray and is_compiling():
            return self._in_graph(settings, activation, arrays, out, devices, device_memory)
        layer, further = (_kept if type(activation) in FIXED else _new)(self, settings, activation)
        if devices is None and device_memory is None:
            return run(layer, arrays + further, out)
        assert isinstance(layer, Layer)
        return sharing.call(layer, arrays + further, out, devices, device_memory)

    @eagerly
    def _vjp(self, *arguments: Any) -> tuple[Any, Backward]:
        backward = self._backward_of(*arguments)
        return backward.forward(), backward

    @eagerly
    def _backward(self, dy: Any, wrt: Any, out: Any, *arguments: Any) -> Any:
        return self._backward_of(*arguments)(dy, wrt=wrt, out=out)

    def _backward_of(
        self, settings: Settings, activation: ActivationLike, arrays: tuple[Any, ...]
    ) -> Backward:
        layer, further = (_kept if type(activation) in FIXED else _new)(self, settings, activation)
        return Backward(layer.for_vjp, self._inputs, arrays + further)

    def _in_graph(
        self, settings: Settings, activation: Any, arrays: tuple[Any, ...], out: Any, *sharing: Any
    ) -> Any:
        """Enters torch.compile's graph whole, as an operator does. Dynamo traces this method."""
        from actop.interop.torch.dynamo import is_traceable, outside_graph, traced_call

        keywords: dict[str, Any] = {}
        operator: Any = get(activation) if isinstance(activation, str) else activation
        if isinstance(operator, partial) and not operator.args:
            operator, keywords = operator.func, dict(operator.keywords)
        has_graph = operator is None or isinstance(operator, Operator)  # a function has none yet
        is_plain = sharing[0] is None and sharing[1] is None and self._compiles(*settings[0])
        if not (has_graph and is_plain and is_traceable(arrays, self._sums_exactly)):
            return outside_graph(self._call, settings, activation, arrays, out, *sharing)
        token = None if operator is None else operator._token
        own = (tuple(settings[0]), *settings[1:]), token, keywords
        return traced_call(self._token, "_traced", arrays, out, False, {"own": own})

    def _traced(self, *arrays: Any, out: Any, accumulate: bool, own: Any) -> Any:
        """Makes the call that `_in_graph` entered. A scale may be symbolic, so nothing is kept."""
        settings, token, keywords = own
        layer, further = _new(self, settings, token and partial(tokens.live[token], **keywords))
        return run(layer, arrays + further, out)

    def _again(self, settings: Settings, own: Any, further: Any, *arrays: Any, **rest: Any) -> Any:
        """Makes a call on other arrays, which end in the activation's `further` inputs."""
        count = len(arrays) - len(further)
        activation = own and partial(own, **dict(zip(further, arrays[count:], strict=True)))
        return self._call(settings, activation, arrays[:count], **rest)

    def __repr__(self) -> str:
        return f"<actop.{self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"actop:{self.__name__}",)


def _new(
    function: LayerFunction, settings: Settings, activation: ActivationLike
) -> tuple[Trainable, tuple[Any, ...]]:
    """A call's operation, and the activation's further inputs."""
    applied = Applied.of(function.__name__, activation, function._role)
    operator, parameters, further, _ = applied
    own = operator and partial(operator, **parameters)
    again = partial(function._again, settings, own, tuple(further))
    return function._op(settings, applied, again), tuple(further.values())


_kept = lru_cache(256)(_new)
