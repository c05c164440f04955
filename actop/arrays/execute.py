"""The general path of a call on arrays of one kind. It leaves a shortcut for the next like it."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any
from weakref import WeakSet

from actop.arrays import rules
from actop.arrays.call import Call, make_plan
from actop.arrays.kind import Kind, View
from actop.arrays.method import Method
from actop.arrays.overlap import coincide, overlaps
from actop.launch.native.fingerprint import fingerprint
from actop.launch.native.replay import replay

_MOST_REMEMBERED = 1024  # calls per method
_remembering: WeakSet[Method] = WeakSet()


def _before_compiling(*_: object) -> None:
    """No shortcut exists before the first call, so importing actop need compile nothing."""


class ShortPath:
    replay: Callable[..., Any] = _before_compiling


def execute(
    kind: Kind,
    method: Method,
    parameters: tuple[float, ...],
    inputs: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    result = ShortPath.replay((method.shortcuts, parameters), inputs, out, accumulate)
    return _check_and_run(kind, method, parameters, inputs, out, accumulate) if result is None else result


def _check_and_run(
    kind: Kind,
    method: Method,
    parameters: tuple[float, ...],
    inputs: tuple[Any, ...],
    out: Any,
    accumulate: bool,
) -> Any:
    outs = rules.outputs_of(method, out, accumulate)
    rules.check_kind(method, kind, outs)
    arrays, dtype = kind.admit(method.names, inputs, method.leading)
    names = rules.out_names(method)
    staged = [o if o is None else kind.stage(name, o) for name, o in zip(names, outs, strict=True)]
    views = [kind.view(array) for array in arrays]
    targets = [None if array is None else kind.view(array) for array in staged]
    rules.check_devices(method, [*views, *targets])
    results = rules.results(method, [view.layout for view in views], dtype)
    for name, target, result in zip(names, targets, results, strict=True):
        if target:
            rules.check_out(method.title, name, target.layout, result)

    written = [target for target in targets if target]
    if any(overlaps(a, b) for a, b in combinations(written, 2)):
        raise ValueError(f"{method.title}: the arrays in out must not overlap each other")
    shape = rules.domain(method, [view.layout.shape for view in views])
    arrays = tuple(
        kind.copy(array) if _is_at_risk(view, written, shape) else array
        for array, view in zip(arrays, views, strict=True)
    )

    makers = [(kind.allocator(r, arrays[r.prototype]), r.prototype) for r in results]
    pairs = zip(staged, makers, strict=True)
    outputs = tuple(make(arrays[like]) if o is None else o for o, (make, like) in pairs)
    views = [kind.view(array) for array in arrays + outputs]
    may_stream = len(outs) == len(written) == 1 and not accumulate and _is_streamable(views)
    key = kind, dtype, bool(accumulate), may_stream, views[0].device, *(view.layout for view in views)
    if (plan := method.plans.get(key)) is None:
        plan = make_plan(kind, method, dtype, views, bool(accumulate), may_stream)
        _remember(method, method.plans, key, plan)

    call, queue = Call(kind, plan, makers), kind.queue(arrays + outputs)
    if kind.mark_written and written:
        kind.mark_written(tuple(o for o in outs if o is not None))
    call.run(parameters, arrays + outputs, queue)
    for given, output in zip(outs, outputs, strict=True):
        if given is not None:
            kind.unstage(given, output)

    returned = [kind.present(new) if o is None else o for o, new in zip(outs, outputs, strict=True)]
    if all(a is b for a, b in zip((*inputs, *returned), arrays + outputs, strict=True)):
        identify = fingerprint.bind()
        if ShortPath.replay is _before_compiling:
            ShortPath.replay = replay.bind(identify)
        if (identity := identify(inputs, out, accumulate)) is not None:
            shortcut = call.shortcut(queue, out_is_tuple=isinstance(out, tuple))
            _remember(method, method.shortcuts, identity, shortcut)
    return tuple(returned) if len(returned) > 1 else returned[0]


def _is_at_risk(read: View, written: Sequence[View], shape: tuple[int, ...]) -> bool:
    """Whether a write could change an input before its last read. In place, it cannot."""
    is_read_once = read.layout.shape == shape
    return any(
        overlaps(read, target) and not (is_read_once and coincide(read, target, len(shape)))
        for target in written
    )


def _is_streamable(views: Sequence[View]) -> bool:
    *inputs, target = views
    aligned = target.address % target.layout.itemsize == 0
    return aligned and all(view.address != target.address for view in inputs)


def _remember(method: Method, table: dict[object, Any], key: object, entry: object) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = entry
    _remembering.add(method)


def forget_calls() -> None:
    """Makes every call plan again, after a change to how plans are made."""
    for method in list(_remembering):
        method.shortcuts.clear()
        method.plans.clear()
