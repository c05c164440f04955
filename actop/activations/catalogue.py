"""The register of built-in operators."""

import difflib
from collections.abc import Callable
from typing import Literal

from actop.functor.functor import Formula, Rule
from actop.operator import Operator, activation, functor_of

_OPERATORS: dict[str, Operator] = {}
_CONFIGURED: dict[str, Operator] = {}  # further names, as model configurations spell them


def builtin(
    *,
    needs: Rule | None = None,
    from_output_needs: Rule | None = None,
    saves_output: bool = False,
    alias: str | None = None,
    configured: tuple[str, ...] = (),
) -> Callable[[Formula], Operator]:
    """Decorates a formula as `activation` does, and enters the operator in the catalogue.

    `needs` limits the parameters; `from_output_needs` limits them for `backward_from_output`.
    With `saves_output`, autograd keeps the output rather than the input, as PyTorch does.
    Only `get` knows the `configured` names. An operator whose own name is one is not listed.
    """

    def register(formula: Formula) -> Operator:
        operator = activation(formula)
        functor = functor_of(operator)
        operator.__module__, functor.saves_output = "actop", saves_output
        if needs:
            functor.rules["value"] = needs
        if from_output_needs:
            functor.rules["derivative_from_output"] = from_output_needs
        _CONFIGURED.update(dict.fromkeys(configured, operator))
        if (name := operator.__name__) not in configured:
            _OPERATORS.update(dict.fromkeys((name, alias or name), operator))
        return operator

    return register


def written_out(
    operator: Operator, role: Literal["gradients", "from_output"]
) -> Callable[[Formula], Operator]:
    """Decorates a whole backward, for an operator that reduces along an axis: see `Functor`."""

    def register(formula: Formula) -> Operator:
        backward = activation(formula)
        functor_of(backward).is_builtin = True
        setattr(functor_of(operator), role, functor_of(backward))
        return backward

    return register


def seal() -> None:
    """Ends the definitions: from here on nobody can replace a built-in derivative."""
    for operator in (_OPERATORS | _CONFIGURED).values():
        functor_of(operator).is_builtin = True


def names() -> list[str]:
    """The names of the built-in operators, aliases included, in alphabetical order."""
    return sorted(_OPERATORS)


def get(name: str) -> Operator:
    """The built-in operator of this name, or of a name that model configurations use for it."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if operator := _OPERATORS.get(name) or _CONFIGURED.get(name):
        return operator
    nearest = difflib.get_close_matches(name.lower(), _OPERATORS | _CONFIGURED, cutoff=0)
    raise ValueError(f"no operator is named {name!r}; the nearest are {', '.join(nearest)}")
