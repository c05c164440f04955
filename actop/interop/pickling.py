"""Operators in pickles: by name if they can be imported, and otherwise by their code."""

import functools
import importlib
import io
import pickle
import sys
from typing import Any

from numba import cloudpickle

from actop.interop.tokens import live

_FORMAT = 1


def _import_name(operator: Any) -> str | None:
    """The name under which the operator's module holds it."""
    module = sys.modules.get(operator.__module__)
    name: str = operator.__name__
    if getattr(module, name, None) is operator:
        return name
    return next(
        (k for k, v in list(getattr(module, "__dict__", {}).items()) if v is operator), None
    )


def _is_importable(operator: Any) -> bool:
    # A worker's __main__ is another script, or an older state of this notebook.
    return operator.__module__ not in ("__main__", "__mp_main__") and bool(_import_name(operator))


def reduce(operator: Any) -> Any:
    name = _import_name(operator)
    if _is_importable(operator):
        return name
    stream = io.BytesIO()
    _CodePickler(stream, type(operator)).dump(operator)
    tag = sys.implementation.cache_tag
    return restore, (_FORMAT, operator._token, operator.__module__, name, tag, stream.getvalue())


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """One pickler for all the operators that a formula refers to, since they may form a cycle."""

    def __init__(self, stream: io.BytesIO, kind: type) -> None:
        super().__init__(stream)
        self._kind = kind

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._kind) and not _is_importable(value):
            state = value.__name__, value._functor.formulas  # type: ignore[attr-defined]
            return object.__new__, (self._kind,), state, None, None, _fill
        return super().reducer_override(value)


def _fill(operator: Any, state: tuple[str, dict[str, Any]]) -> None:
    name, formulas = state
    formulas["value"].__name__ = name
    operator.__init__(formulas["value"])
    operator._functor.formulas.update(formulas)


def restore(version: int, token: str, module: str, name: str | None, tag: str, code: bytes) -> Any:
    """Pickles name this function, so it stays where it is."""
    if version > _FORMAT:
        raise pickle.UnpicklingError("this operator was pickled by a later version of actop")
    if (operator := live.get(token)) is not None:
        return operator
    if tag == sys.implementation.cache_tag:
        return _rebuild(code)
    if name is None:
        raise pickle.UnpicklingError(f"an operator without an importable name opens only in {tag}")
    return getattr(importlib.import_module(module), name)


@functools.lru_cache(maxsize=64)
def _rebuild(code: bytes) -> Any:
    """Cached, so that a worker traces an operator once and not once per task."""
    return pickle.loads(code)
