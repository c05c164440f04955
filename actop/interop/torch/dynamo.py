"""Under torch.compile, a call enters the graph whole; `compiled` then decides what it becomes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from actop.interop.tokens import live
from actop.interop.torch import library, private, tools  # noqa: F401  (it admits symbolic floats)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced_call(
    token: str,
    method: str,
    arrays: tuple[Any, ...],
    out: Any,
    accumulate: bool,
    keywords: dict[str, Any],
) -> Any:
    arrays, keywords = tree_map(_plain, (arrays, keywords))
    tensors = [
        value for value in tree_leaves((arrays, keywords)) if isinstance(value, torch.Tensor)
    ]
    with private.with_known_tangents(tensors):
        return getattr(live[token], method)(*arrays, out=out, accumulate=accumulate, **keywords)


def is_traceable(arrays: Sequence[Any], sums_exactly: bool = True) -> bool:
    """Whether a layer on these arrays can be traced, without a look at their values."""
    needs_values = sums_exactly and tools.are_wide_integers(arrays)
    return isinstance(arrays[0], torch.Tensor) and not needs_values


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(function: Any, *args: Any, **keywords: Any) -> Any:
    """Ends the graph, and runs as it does without the compiler."""
    return function(*args, **keywords)


def _plain(value: Any) -> Any:
    """An int selects a variant, so if the compiler has made it symbolic, it is fixed again."""
    return int(value) if isinstance(value, torch.SymInt) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def made_slope(token: str, wrt: str | int) -> str:
    """Runs while torch.compile traces, which cannot make an operator but can read an attribute."""
    return live[token]._slope_attribute(wrt)
