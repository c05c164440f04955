"""Subclasses of ndarray get what a ufunc would give them: its result to wrap, or the whole call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actop.arrays import checks
from actop.arrays.op import as_returned
from actop.ops.formula.base import FormulaOp


def _is_subclass(value: Any) -> bool:
    return isinstance(value, np.ndarray) and type(value) is not np.ndarray


def takes_over(value: Any) -> bool:
    """Whether a value's plain numbers may not be what it means, as 50 percent means 0.5."""
    own = getattr(type(value), "__array_ufunc__", np.ndarray.__array_ufunc__)
    has_meaning = isinstance(value, np.ndarray) or hasattr(type(value), "units")  # as pint's has
    return has_meaning and own is not np.ndarray.__array_ufunc__


def is_concerned(values: Sequence[Any], out: Any) -> bool:
    """Whether a call with these inputs and outputs is for this module."""
    return any(takes_over(value) or (out is None and _is_subclass(value)) for value in values)


class _AsUfunc:
    """The call, in the form in which `__array_ufunc__` receives a ufunc."""

    signature = identity = None

    def __init__(self, op: FormulaOp, accumulate: bool) -> None:
        self._op, self._accumulate, self.was_called = op, accumulate, False
        self.__name__ = f"actop.{op.title}"
        self.nin, self.nout = len(op.names), op.count

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        self.was_called = True
        return self._op.again(*inputs, out=out, accumulate=self._accumulate)


def call(op: FormulaOp, inputs: tuple[Any, ...], out: Any, accumulate: bool) -> Any:
    outs = checks.outputs_of(op, out, accumulate)
    owners: list[Any] = [value for value in (*inputs, *outs) if takes_over(value)]
    if not owners:
        return _wrapped(op, inputs)
    ufunc, cause = _AsUfunc(op, accumulate), None
    keywords = {} if out is None else {"out": outs}
    for owner in owners:
        try:
            result = owner.__array_ufunc__(ufunc, "__call__", *inputs, **keywords)
        except Exception as error:  # libraries have several ways to refuse an unknown ufunc
            if ufunc.was_called:
                raise
            result, cause = NotImplemented, error
        if result is not NotImplemented:
            return result
    raise TypeError(
        f"{op.title}: a {type(owners[0]).__name__} has its own __array_ufunc__, which does "
        "not take this operator; pass plain numbers, in the unit that the formula expects"
    ) from cause


def _wrapped(op: FormulaOp, inputs: tuple[Any, ...]) -> Any:
    results = op.on(*(np.asarray(v) if isinstance(v, np.ndarray) else v for v in inputs))
    wrapped = []
    for result, like in zip(results, op.like, strict=True):
        sources = inputs[op.dys :] if like is None else [inputs[like]]
        owners = list(filter(_is_subclass, sources))
        wrapped.append(owners[0].__array_wrap__(result) if owners and result.ndim else result)
    return as_returned(wrapped)
