"""The operators that can be timed, by the names that the command line takes."""

import functools
import os
import pkgutil
import sys

from actop.activations.catalogue import get, names
from actop.operator import Operator, bind, functor_of
from actop.ops.formula.bound import Bound


def benchable() -> list[str]:
    """The element-wise built-in operators that need nothing but one array."""
    signatures = {name: functor_of(get(name)).signature for name in names()}
    return [
        name
        for name, s in signatures.items()
        if len(s.inputs) == 1 and len(s.defaults) == len(s.kinds) and "axis" not in s.kinds
    ]


@functools.cache
def find(name: str) -> Operator:
    """A built-in operator, or a user's as package.module:name."""
    if ":" not in name:
        return get(name)
    if os.getcwd() not in sys.path:  # as under `python -m actop`
        sys.path.insert(0, os.getcwd())
    found = pkgutil.resolve_name(name)
    if not isinstance(found, Operator):
        raise TypeError(
            f"it is a {type(found).__name__}: make it an operator with actop.activation"
        )
    return found


def at_defaults(name: str, method: str) -> Bound:
    """A method at its default parameters. A backward leaves out the inputs that have defaults."""
    operator = find(name)
    signature = functor_of(operator).signature
    wanted = tuple(range(array_count(name)))
    bound = bind(operator, method, signature.bind((), (), {})[1], wanted)
    if not isinstance(bound, Bound):
        raise TypeError(
            "it reduces along an axis or indexes, and this times element-wise operators"
        )
    return bound


def array_count(name: str) -> int:
    signature = functor_of(find(name)).signature
    return max(1, len(signature.inputs) - len(signature.input_defaults))
