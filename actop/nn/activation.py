"""Any operator as a module."""

from typing import Any

from torch import Tensor, nn

from actop.activations.catalogue import get
from actop.nn.options import WithOptions
from actop.operator import Operator, functor_of


class Activation(WithOptions):
    """Applies an operator, given as itself or by name.

    Keywords fix its parameters and any further inputs, and each is an attribute that may be set
    later. An `nn.Parameter` becomes a parameter of the module, and another tensor a buffer, under
    the input's name. The remaining inputs are the arguments of `forward`, in order. A name that a
    module has its own use for, such as `training`, gains an underscore as an attribute.
    """

    operator: Operator
    renamed: tuple[tuple[str, str], ...] = ()  # (a held input, its attribute), where those differ

    def __init__(self, operator: Operator | str, /, **keywords: Any) -> None:
        super().__init__()
        operator = _operator(operator)
        inputs = functor_of(operator).signature.inputs
        self.held = tuple(name for name in inputs if name in keywords)
        self.options = {name: value for name, value in keywords.items() if name not in inputs}
        self.operator = operator
        self._rename()
        for name in self.held:
            value, attribute = keywords[name], dict(self.renamed).get(name, name)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(attribute, value)
            else:
                setattr(self, attribute, value)

    def _rename(self) -> None:
        signature = functor_of(self.operator).signature
        among = (*signature.inputs, *signature.kinds)
        if taken := list(filter(self._is_taken, self.held)):
            self.renamed = tuple((name, self._attribute(name, among)) for name in taken)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "renamed" not in state:  # an older pickle holds a number under the taken name itself
            self._rename()
            for name, attribute in self.renamed:
                vars(self)[attribute] = state[name] if name == "training" else vars(self).pop(name)

    def _owner(self) -> Operator | None:
        return vars(self).get("operator")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "operator":  # a new operator must take all that the module holds
            value = _operator(value)
            functor = functor_of(value)
            inputs = functor.signature.inputs
            if strays := [held for held in self.held if held not in inputs]:
                raise TypeError(
                    f"{functor.name} has no input {strays[0]!r}, which this module holds"
                )
            if len(inputs) == len(self.held):
                raise TypeError(f"{functor.name} has no input left for forward to take")
            functor.check("value", functor.signature.bind((), (), self.options)[1])
            self.free = tuple(each for each in inputs if each not in self.held)
        if self.renamed and callable(getattr(type(self), name, None)) and not callable(value):
            name = dict(self.renamed).get(name, name)  # or the value would only hide a method
        super().__setattr__(name, value)

    def forward(self, *inputs: Tensor) -> Any:
        if not self.held and len(inputs) == len(self.free):
            return self.operator(*inputs, **self.options)
        signature = functor_of(self.operator).signature
        given: dict[str, Any] = {**signature.input_defaults}
        given.update(zip(self.free, inputs, strict=False))
        if len(inputs) > len(self.free) or any(name not in given for name in self.free):
            raise TypeError(f"expected ({', '.join(self.free)}), got {len(inputs)} tensors")
        renamed = dict(self.renamed)
        given.update({name: getattr(self, renamed.get(name, name)) for name in self.held})
        arrays = [given[name] for name in signature.inputs]
        return self.operator(*arrays, **self.options)

    def extra_repr(self) -> str:
        return ", ".join([self.operator.__name__, *(f"{k}={v!r}" for k, v in self.options.items())])


def _operator(given: Operator | str) -> Operator:
    if not isinstance(given, Operator | str):
        raise TypeError(f"expected an actop operator or its name, not {type(given).__name__}")
    return get(given) if isinstance(given, str) else given
