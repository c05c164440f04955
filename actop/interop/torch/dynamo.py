"""Under torch.compile, a call enters the graph whole; autograd then traces it to `actop::run`."""

from typing import Any

import torch

from actop.interop.tokens import live


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced_call(
    token: str,
    method: str,
    arrays: tuple[Any, ...],
    out: Any,
    accumulate: bool,
    keywords: dict[str, Any],
) -> Any:
    plain = {k: float(v) if isinstance(v, torch.SymFloat) else v for k, v in keywords.items()}
    plain = {k: int(v) if isinstance(v, torch.SymInt) else v for k, v in plain.items()}
    return getattr(live[token], method)(*arrays, out=out, accumulate=accumulate, **plain)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def made_slope(token: str, wrt: str | int) -> str:
    """Runs while torch.compile traces, which cannot make an operator but can read an attribute."""
    return live[token]._slope_attribute(wrt)
