"""Runs a lookup in some tables through the operators' short path."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from sys import modules
from typing import Any

import numpy as np

from actop.kernels.embedding.steps import (
    BadIndexError,
    BadOffsetError,
    Features,
)
from actop.kernels.embedding.work import Mode
from actop.launch.native.short_path import Runnable, short_path
from actop.launch.plan import Plan
from actop.layers.embedding import checks
from actop.layers.embedding.planning import LookupPlanner, Options, Source
from actop.layers.epilogue import ActivationLike, epilogue_of
from actop.layers.libraries import load

_MOST_KEPT = 4096  # choices of options


class _Call(Runnable):
    __slots__ = ()

    def __init__(self, parameters: tuple[float, ...], plans: dict[bytes, Plan]) -> None:
        self.parameters, self.plans = parameters, plans


class Lookup:
    """Whoever makes it keeps the tables' memory alive."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._features: dict[tuple[int, ...], Features] = {}
        self._planners: dict[tuple[Any, ...], LookupPlanner] = {}  # by options

    def __call__(
        self,
        indices: Any,
        offsets: Any,
        weights: Any,
        mode: Mode,
        features: Sequence[int] | None,
        activation: ActivationLike,
        dtype: Any,
        check: bool,
        out: Any,
    ) -> Any:
        torch = None if type(indices) is np.ndarray else modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            from actop.interop.torch.dynamo import outside_graph

            arguments = indices, offsets, weights, mode, features, activation, dtype, check, out
            return outside_graph(self, *arguments)
        epilogue = epilogue_of(self._source.title, activation)
        bound = epilogue.bound.for_inputs(epilogue.inputs) if epilogue.inputs else epilogue.bound
        is_weighted = weights is not None
        chosen = None if features is None else tuple(map(operator.index, features))
        options = bound.routine, mode, chosen, is_weighted, dtype, check
        planner = self._planners.get(options) or self._new_planner(Options(*options))
        inputs = indices, offsets, weights if is_weighted else checks.NO_WEIGHTS, *epilogue.inputs
        call = _Call(bound.parameters, planner.plans)
        try:
            y = short_path.call(call, inputs, out, False, None)
            if y is not None:
                return y
            is_tensor = torch and isinstance(indices, torch.Tensor)
            with load("tensors").in_profile(self._source.title) if is_tensor else nullcontext():
                return planner.plan_and_run(call, inputs, out)
        except (BadOffsetError, BadIndexError) as error:
            raise planner.explained(error, inputs) from None

    def _new_planner(self, options: Options) -> LookupPlanner:
        source = self._source
        numbers = checks.table_numbers(source.title, options.features, len(source.tables))
        features = Features([source.tables[number] for number in numbers], source.padding)
        features = self._features.setdefault(numbers, features)
        planner = LookupPlanner(source, options, numbers, features)
        if len(self._planners) >= _MOST_KEPT:
            self._planners.clear()
        return self._planners.setdefault(options, planner)
