"""Runs a lookup in some tables through the operators' short path."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from actop.interop.imports import imported
from actop.kernels.embedding.steps import BadIndexError, BadOffsetError, Features
from actop.kernels.embedding.work import Mode
from actop.launch.memo import remember
from actop.launch.native.short_path import Runnable, short_path
from actop.layers.embedding import checks
from actop.layers.embedding.planning import LookupOptions, LookupPlanner, TableSet
from actop.layers.epilogue import ActivationLike, epilogue_of
from actop.layers.libraries import load


class Lookup:
    """Whoever makes it keeps the tables' memory alive."""

    def __init__(self, table_set: TableSet) -> None:
        self._table_set = table_set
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
        torch = None if type(indices) is np.ndarray else getattr(imported, "torch", None)
        if torch and torch.compiler.is_dynamo_compiling():
            from actop.interop.torch.dynamo import outside_graph

            arguments = indices, offsets, weights, mode, features, activation, dtype, check, out
            return outside_graph(self, *arguments)
        epilogue = epilogue_of(self._table_set.title, activation)
        bound = epilogue.bound.for_inputs(epilogue.inputs) if epilogue.inputs else epilogue.bound
        is_weighted = weights is not None
        chosen = None if features is None else tuple(map(operator.index, features))
        options = bound.routine, mode, chosen, is_weighted, dtype, check
        planner = self._planners.get(options) or self._new_planner(LookupOptions(*options))
        inputs = indices, offsets, weights if is_weighted else checks.NO_WEIGHTS, *epilogue.inputs
        call = Runnable(bound.parameters, planner.plans)
        try:
            y = short_path.call(call, inputs, out, False, None)
            if y is not None:
                return y
            is_tensor = torch and isinstance(indices, torch.Tensor)
            with load("tensors").in_profile(self._table_set.title) if is_tensor else nullcontext():
                return planner.plan_and_run(call, inputs, out)
        except (BadOffsetError, BadIndexError) as error:
            raise planner.explained(error, inputs) from None

    def _new_planner(self, options: LookupOptions) -> LookupPlanner:
        table_set = self._table_set
        numbers = checks.table_numbers(table_set.title, options.features, len(table_set.tables))
        features = Features([table_set.tables[number] for number in numbers], table_set.padding)
        features = self._features.setdefault(numbers, features)
        planner = LookupPlanner(table_set, options, numbers, features)
        return remember(self._planners, options, planner)
