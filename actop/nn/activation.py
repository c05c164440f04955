"""Any operator as a module."""

from typing import Any

from torch import Tensor, nn

from actop.activations.catalogue import get
from actop.operator import Operator


class Activation(nn.Module):
    """Applies an operator, given as itself or by name.

    Keywords fix its parameters and any further inputs. An `nn.Parameter` becomes a parameter of the
    module, and another tensor a buffer, under the input's name. The remaining inputs are the
    arguments of `forward`, in order.
    """

    def __init__(self, operator: Operator | str, /, **keywords: Any) -> None:
        super().__init__()
        if not isinstance(operator, Operator | str):
            raise TypeError(
                f"expected an actop operator or its name, not {type(operator).__name__}"
            )
        self.operator = get(operator) if isinstance(operator, str) else operator
        functor = self.operator._functor
        inputs = functor.signature.inputs
        self.held = tuple(name for name in inputs if name in keywords)
        self.free = tuple(name for name in inputs if name not in keywords)
        self.options = {name: value for name, value in keywords.items() if name not in inputs}
        if not self.free:
            raise TypeError(f"{functor.name} has no input left for forward to take")
        functor.check("value", functor.signature.bind((), (), self.options)[1])
        for name in self.held:
            value = keywords[name]
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self.free):
            raise TypeError(f"expected ({', '.join(self.free)}), got {len(inputs)} tensors")
        if not self.held:
            return self.operator(*inputs, **self.options)
        given = dict(zip(self.free, inputs, strict=True))
        names = self.operator._functor.signature.inputs
        return self.operator(
            *[given[n] if n in given else getattr(self, n) for n in names], **self.options
        )

    def extra_repr(self) -> str:
        return ", ".join([self.operator.__name__, *(f"{k}={v!r}" for k, v in self.options.items())])
