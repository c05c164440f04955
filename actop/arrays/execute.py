"""The general path: it admits a call's arrays, and lets the short path plan and run the call."""

from typing import Any
from weakref import WeakSet

from actop.arrays import rules
from actop.arrays.library import Library
from actop.arrays.planning import plan_call
from actop.arrays.routine import Bound, Routine, as_returned, as_tuple
from actop.launch.native.arrays import MOST_AXES
from actop.launch.native.fingerprint import MOST_OPERANDS
from actop.launch.native.short_path import short_path
from actop.launch.plan import Plan

_MOST_PLANS = 8192  # for one routine, at about 2 KB each
_planned: WeakSet[Routine] = WeakSet()


def execute(
    library: Library,
    bound: Bound,
    inputs: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    routine = bound.routine
    outs, accumulate = rules.outputs_of(routine, out, accumulate), bool(accumulate)
    arrays = tuple(map(library.admit, routine.names, inputs))
    staged = rules.staged(routine, library, outs)

    def planner(coarse: bytes | None, exact: bytes) -> Plan:
        plan, stretches = plan_call(library, routine, arrays, staged, accumulate=accumulate)
        if len(routine.plans) >= _MOST_PLANS:
            routine.plans.clear()
        routine.plans[coarse if coarse and stretches else exact] = plan
        _planned.add(routine)
        return plan

    results = short_path.call(bound, arrays, None if out is None else staged, accumulate, planner)
    if results is None:
        raise ValueError(
            f"{routine.title}: a call may have {MOST_OPERANDS} arrays, each with {MOST_AXES} axes "
            "and memory of its own"
        )
    if out is None:
        return results
    pairs = zip(outs, as_tuple(results), strict=True)
    return as_returned(
        [new if given is None else library.deliver(given, new) for given, new in pairs]
    )


def forget_plans() -> None:
    """Makes every call plan again, after a change to how plans are made."""
    for routine in list(_planned):
        routine.plans.clear()
