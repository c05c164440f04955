"""Runs any operation on arrays of one library: it admits them, checks the call, and plans it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from actop.arrays import checks
from actop.arrays.draft import Draft
from actop.arrays.library import Array, Library
from actop.arrays.op import Op, as_returned, as_tuple
from actop.launch.job import to_bytes
from actop.launch.memo import remember
from actop.launch.native.arrays import MOST_AXES
from actop.launch.native.fingerprint import MOST_OPERANDS
from actop.launch.native.short_path import short_path
from actop.launch.plan import LibraryStep, Plan

_MOST_PLANS = 8192  # for one operation, at about 2 KB each


class Plans(dict[bytes, Plan]):
    """An operation's plans, by the fingerprints of their calls."""


_filled: WeakValueDictionary[int, dict[bytes, Plan]] = WeakValueDictionary()


def execute(
    library: Library, op: Op, inputs: Sequence[Any], out: Any = None, accumulate: bool = False
) -> Any:
    outs, accumulate = checks.outputs_of(op, out, accumulate), bool(accumulate)
    arrays = tuple(map(library.admit, op.names, inputs))
    checks.check_writable(op, library, outs)
    staged = tuple([None if given is None else library.stage(given) for given in outs])
    if any(copy is not given for copy, given in zip(staged, outs, strict=True)):
        _checked(library, op, arrays, outs)  # a plan sees only the copies, which overlap nothing

    def new_plan(coarse: bytes | None, exact: bytes) -> Plan:
        plan, stretches = plan_call(library, op, arrays, staged, accumulate)
        _filled[id(op.plans)] = op.plans
        remember(op.plans, coarse if coarse and stretches else exact, plan, _MOST_PLANS)
        return plan  # this call runs unstretched, so not one that another thread has just kept

    results = short_path.call(op, arrays, None if out is None else staged, accumulate, new_plan)
    if results is None:
        raise ValueError(
            f"{op.title}: a call may have {MOST_OPERANDS} arrays, each with {MOST_AXES} axes "
            "and memory of its own"
        )
    if out is None:
        return results
    pairs = zip(outs, as_tuple(results), strict=True)
    return as_returned(
        [new if given is None else library.deliver(given, new) for given, new in pairs]
    )


def plan_call(
    library: Library, op: Op, inputs: Sequence[Array], outs: Sequence[Array], accumulate: bool
) -> tuple[Plan, bool]:
    """A call's plan, and whether it can be stretched to other sizes. Raises for a wrong call."""
    if library.wants_gradient(inputs):
        step = LibraryStep(op.in_torch(inputs), to_bytes(range(len(inputs))), makes=len(inputs))
        return Plan((step,), origins=(False,)), op.takes_any_size_in_torch
    results = _checked(library, op, inputs, outs)
    draft = Draft(library, inputs, outs, results, len(op.parameters), accumulate)
    if draft.written:
        draft.keep_apart(op.read_once([view.layout.shape for view in draft.views]))
    stretches = op.add_steps(draft)
    return draft.plan(), stretches


def _checked(library: Library, op: Op, inputs: Sequence[Array], outs: Sequence[Array]) -> Any:
    results = checks.checked_results(op, library, inputs, outs)
    checks.check_outs_apart(op, library, outs)
    return results


def forget_plans() -> None:
    """Makes every call plan again, after a change to how plans are made."""
    for plans in list(_filled.values()):
        plans.clear()
