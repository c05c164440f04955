"""An operator's parameters as attributes of the module that applies it."""

from collections.abc import Collection
from typing import Any

from torch import nn

from actop.operator import Operator, functor_of


class WithOptions(nn.Module):
    """A module where an attribute such as `beta` reads and writes `options["beta"]`."""

    options: dict[str, Any]

    def _owner(self) -> Operator | None:
        """The operator whose parameters the options are, once the module has one."""
        raise NotImplementedError

    def _is_taken(self, name: str) -> bool:
        """Whether the module has a use of its own for an attribute of this name."""
        return name in _TAKEN or hasattr(type(self), name)

    def _attribute(self, name: str, among: Collection[str]) -> str:
        """The attribute for one of the operator's names: `training_` for `training`, and so on."""
        attribute = name
        while self._is_taken(attribute) or (attribute != name and attribute in among):
            attribute += "_"
        return attribute

    def _option(self, attribute: str) -> str | None:
        """The parameter that this attribute stands for, if any."""
        if (owner := self._owner()) is None:
            return None
        signature = functor_of(owner).signature
        among = (*signature.inputs, *signature.kinds)
        found = (name for name in signature.kinds if self._attribute(name, among) == attribute)
        return next(found, None)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (option := self._option(name)) is None:
                raise
        return self._parameters_with(self.options)[option]

    def __setattr__(self, name: str, value: Any) -> None:
        if option := self._option(name):
            self._replace_options({**self.options, option: value})
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if option := self._option(name):
            self._replace_options({key: v for key, v in self.options.items() if key != option})
        else:
            super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Older pickles of patched modules hold a second copy, which was never read.
        for name in filter(self._option, list(state)):
            del vars(self)[name]

    def _parameters_with(self, options: dict[str, Any]) -> dict[str, Any]:
        owner: Any = self._owner()
        return functor_of(owner).signature.bind((), (), options)[1]

    def _replace_options(self, options: dict[str, Any]) -> None:
        owner: Any = self._owner()
        parameters = self._parameters_with(options)
        # Two bounds may cross while they are set in turn, so those wait for the next call.
        if len(functor_of(owner).signature.floats) < 2:
            functor_of(owner).check("value", parameters)
        self.options = options  # a new dict, since a shallow copy of the module shares the old one


_TAKEN = {*vars(nn.Module()), "operator", "options", "held", "free", "renamed"}
