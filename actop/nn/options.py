"""An operator's parameters as attributes of the module that applies it."""

from typing import Any

from torch import nn

from actop.operator import Operator, functor_of


class WithOptions(nn.Module):
    """`module.beta` reads and writes `module.options["beta"]`, so the two cannot disagree."""

    options: dict[str, Any]

    def _owner(self) -> Operator | None:
        """The operator whose parameters the options are, once the module has one."""
        raise NotImplementedError

    def _is_option(self, name: str) -> bool:
        owner = self._owner()
        if owner is None or name not in functor_of(owner).signature.kinds:
            return False
        return name not in _TAKEN and not hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._is_option(name):
                raise
        return self._parameters_with(self.options)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_option(name):
            self._replace_options({**self.options, name: value})
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_option(name):
            self._replace_options({key: v for key, v in self.options.items() if key != name})
        else:
            super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Older pickles of patched modules hold a second copy, which was never read.
        for name in filter(self._is_option, list(state)):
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


_TAKEN = {*vars(nn.Module()), "operator", "options", "held", "free"}
