"""Runs a lookup in some tables through the operators' short path."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from actop.kernels.embedding.steps import BadIndexError, BadOffsetError, Features
from actop.kernels.embedding.work import Mode
from actop.launch.memo import remember
from actop.launch.native.short_path import Runnable, short_path
from actop.layers.embedding import checks
from actop.layers.embedding.planning import LookupOptions, LookupPlanner, TableSet
from actop.layers.epilogue import ActivationLike, epilogue_of
from actop.layers.libraries import has_instance, load

_MOST_PLANNERS = 1024


class Lookup:
    """Whoever makes it keeps the tables' memory alive."""

    def __init__(self, table_set: TableSet) -> None:
        self._table_set = table_set
        self._kept: dict[object, Any] = {}
        self._planners: dict[tuple[Any, ...], LookupPlanner] = {}  # by options

    def run(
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
            is_tensor = has_instance([indices], "torch", "Tensor")
            with load("tensors").in_profile(self._table_set.title) if is_tensor else nullcontext():
                return planner.plan_and_run(call, inputs, out)
        except (BadOffsetError, BadIndexError) as error:
            raise planner.explained(error, inputs) from None

    def _new_planner(self, options: LookupOptions) -> LookupPlanner:
        table_set = self._table_set
        numbers = checks.table_numbers(table_set.title, options.features, len(table_set.tables))
        tables = [table_set.tables[number] for number in numbers]
        features = Features(tables, table_set.padding, self._kept)
        planner = LookupPlanner(table_set, options, numbers, features)
        return remember(self._planners, options, planner, _MOST_PLANNERS)
