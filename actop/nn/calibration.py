"""Calibrates all the quantizers of a model from one run over some batches."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actop.nn.histogram import Histogram
from actop.nn.quantizers import Quantizer


def calibrate(model: nn.Module, batches: Iterable[Any], percentile: float = 100.0) -> list[str]:
    """Calibrates each quantizer from what reaches it, and returns those quantizers' names.

    A batch is the model's input, a mapping of keywords, or a tuple or list of its arguments, of
    which any beyond those that `forward` takes, such as labels, are dropped. Meanwhile quantizers
    pass their input through, and the model is in `eval` mode. A quantizer that nothing reaches
    stays as it was. After an error nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    Histogram(percentile)  # for its checks
    found = {name: each for name, each in model.named_modules() if isinstance(each, Quantizer)}
    seen = {name: Histogram(percentile) for name in found}
    with torch.no_grad():
        with ExitStack() as undo:
            for module in reversed(list(model.modules())):  # so that children are restored last
                undo.callback(module.train, module.training)
            for name, quantizer in found.items():
                hook = partial(_observe, name, seen[name])
                undo.enter_context(
                    quantizer.register_forward_hook(hook, prepend=True, with_kwargs=True)
                )
            if not sum(_run(model.eval(), batch) for batch in _listed(batches)):
                raise ValueError("batches must hold at least one batch")
        reached = [name for name in found if seen[name].count]
        settings = [
            pair for name in reached for pair in _named(name, found[name].fitted, seen[name])
        ]
        for parameter, value in settings:
            parameter.copy_(value)
    return reached


def _listed(batches: Any) -> Iterable[Any]:
    return [batches] if isinstance(batches, Tensor | Mapping) else batches


def _named(name: str, step: Any, *args: Any) -> Any:
    try:
        return step(*args)
    except ValueError as error:
        raise ValueError(f"the quantizer {name!r}: {error}") from None


def _observe(
    name: str, seen: Histogram, quantizer: Quantizer, args: Any, keywords: Any, _: Any
) -> Any:
    x = args[0] if args else keywords["x"]
    _named(name, seen.add, quantizer.by_channel(x))
    return x


def _run(model: nn.Module, batch: Any) -> int:
    """Runs the model on one batch, and returns 1 for the caller to count."""
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, tuple | list):
        kinds = [each.kind for each in inspect.signature(model.forward).parameters.values()]
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        is_open = inspect.Parameter.VAR_POSITIONAL in kinds
        model(*(batch if is_open else batch[: sum(kind in positional for kind in kinds)]))
    else:
        model(batch)
    return 1
