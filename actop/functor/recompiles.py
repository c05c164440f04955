"""Notices a formula that is compiled again and again, only for new numbers that it captures."""

import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from actop.functor.expression import Value, to_listing

_TOO_MANY = 8

# For a formula's code, the sets of constants seen in each shape of graph. None once it has warned.
_seen: WeakKeyDictionary[CodeType, dict[int, set[int]] | None] = WeakKeyDictionary()


def note(
    formula: Callable[..., Any], options: tuple[object, ...], graphs: tuple[Value, ...]
) -> None:
    function: Any = getattr(formula, "func", formula)  # of a partial
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None or (shapes := _seen.setdefault(code, {})) is None:
        return
    lines, _ = to_listing(graphs)
    shape = hash((options, *((op, *args) for op, _, args in lines)))
    seen = shapes.setdefault(shape, set())
    seen.add(hash(tuple(payload.hex() for op, payload, _ in lines if op == "constant")))
    if len(seen) >= _TOO_MANY:
        _seen[code] = None
        warnings.warn_explicit(
            f"{code.co_name} was compiled for {_TOO_MANY} values of a number that it captures, "
            "and each kernel stays in memory. Make that number a float parameter, which never "
            "recompiles: `lambda x, *, k=1.0: ...`, called as `operator(x, k=k)`",
            RuntimeWarning,
            code.co_filename,
            code.co_firstlineno,
        )
