"""The general path: it admits a call's arrays, and lets the short path plan and run the call."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from actop.arrays import rules
from actop.arrays.library import Library
from actop.arrays.planning import plan_call
from actop.arrays.routine import Bound, Routine, as_returned, as_tuple
from actop.launch.memo import remember
from actop.launch.native.arrays import MOST_AXES
from actop.launch.native.fingerprint import MOST_OPERANDS
from actop.launch.native.short_path import Runnable, short_path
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

    def planner() -> tuple[Plan, bool]:
        _planned.add(routine)
        return plan_call(library, routine, arrays, staged, accumulate=accumulate)

    targets = None if out is None else staged
    results = plan_and_run(routine.title, bound, arrays, targets, accumulate, planner)
    if out is None:
        return results
    pairs = zip(outs, as_tuple(results), strict=True)
    return as_returned(
        [new if given is None else library.deliver(given, new) for given, new in pairs]
    )


def plan_and_run(
    title: str,
    runnable: Runnable,
    arrays: tuple[Any, ...],
    out: Any,
    accumulate: bool,
    planner: Callable[[], tuple[Plan, bool]],
) -> Any:
    """If there is no plan yet, `planner` gives one, and whether it stretches to other sizes."""

    def new_plan(coarse: bytes | None, exact: bytes) -> Plan:
        plan, stretches = planner()
        remember(runnable.plans, coarse if coarse and stretches else exact, plan, _MOST_PLANS)
        return plan  # this call runs unstretched, so not one that another thread has just kept

    results = short_path.call(runnable, arrays, out, accumulate, new_plan)
    if results is None:
        raise ValueError(
            f"{title}: a call may have {MOST_OPERANDS} arrays, each with {MOST_AXES} axes "
            "and memory of its own"
        )
    return results


def forget_plans() -> None:
    """Makes every call plan again, after a change to how plans are made."""
    for routine in list(_planned):
        routine.plans.clear()
