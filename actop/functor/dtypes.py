"""`x.dtype` in a formula. A formula that reads it is traced once for each float type."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from actop.functor.expression import Value, size_limit
from actop.functor.precision import FORMATS, by_dtype


@dataclass
class _Run:
    dtype: str
    shown: str | None = None  # the dtype that the formula was told of, if it asked


_run: ContextVar[_Run] = ContextVar("run")


def over_dtypes(trace: Callable[[], tuple[Value, ...]]) -> tuple[Value, ...]:
    """The graphs that `trace` gives, for all four types at once."""
    graphs: dict[str, tuple[Value, ...]] = {}
    for dtype in FORMATS:
        token = _run.set(run := _Run(dtype))
        try:
            graphs[dtype] = trace()
        except Exception as error:
            if graphs:
                error.add_note(
                    f"A formula that reads .dtype must work for each, and this was {dtype}."
                )
            raise
        finally:
            _run.reset(token)
        if len(graphs) == 1 and not run.shown:
            return graphs[dtype]
    with size_limit(applies=False):
        choices = (
            dict(zip(graphs, each, strict=True)) for each in zip(*graphs.values(), strict=True)
        )
        return tuple(by_dtype(lambda form, own=own: own[form.name]) for own in choices)  # type: ignore[misc]


def names_torch(frame: FrameType) -> bool:
    """Whether a running function refers to the module torch."""
    scope = {**frame.f_globals, **frame.f_locals}
    code = frame.f_code
    torch = sys.modules.get("torch")
    names = (*code.co_names, *code.co_varnames, *code.co_freevars)
    return torch is not None and any(scope.get(name) is torch for name in names)


def dtype_of(value: Value, asker: FrameType) -> Any:
    """PyTorch's dtype for a function that names torch, and otherwise NumPy's."""
    is_torch = names_torch(asker)
    name, run = "bool", _run.get()
    if not value.is_condition:  # NumPy has no bfloat16, which is computed in float32
        name = run.shown = "float32" if run.dtype == "bfloat16" and not is_torch else run.dtype
    return getattr(sys.modules["torch"], name) if is_torch else np.dtype(name)


def is_current(name: str) -> bool:
    """Whether `x.dtype` gave the dtype of this name in the current trace."""
    return name == _run.get().shown


def name_of(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name != "bfloat16" and type(dtype).__module__ != "torch":  # NumPy has no such name
        name = np.dtype(dtype).name
    if name not in FORMATS and not name.startswith(("int", "uint", "bool")):
        raise TypeError(f"an activation computes with real numbers, and cannot convert to {name}")
    return name
