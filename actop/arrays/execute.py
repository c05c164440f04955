"""The general path of a call on arrays of one kind. It leaves a shortcut for the next like it."""

from collections.abc import Callable, Sequence
from itertools import combinations
from operator import is_
from typing import Any
from weakref import WeakSet

from actop.arrays import rules
from actop.arrays.call import Call
from actop.arrays.kind import Kind, View
from actop.arrays.method import Method, Shortcut
from actop.arrays.overlap import coincide, overlaps
from actop.launch.native.fingerprint import fingerprint
from actop.launch.native.replay import replay

_MOST_REMEMBERED = 1024  # calls per method
_remembering: WeakSet[Method] = WeakSet()


def _before_compiling(*_: object) -> None:
    """No shortcut exists before the first call, so importing actop need compile nothing."""


class ShortPath:
    replay: Callable[..., Any] = _before_compiling

    @classmethod
    def compile(cls) -> Callable[..., Any]:
        if cls.replay is _before_compiling:
            cls.replay = replay.bind()
        return cls.replay


def execute(
    kind: Kind,
    method: Method,
    parameters: tuple[float, ...],
    inputs: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    result = ShortPath.replay((method.shortcuts, parameters), inputs, out, accumulate)
    if result is not None:
        return result

    outs = rules.outputs_of(method, out, accumulate)
    rules.check_outs(method, kind, outs)
    arrays, dtype = kind.admit(method, inputs)
    staged = [out if out is None else kind.stage(out) for out in outs]
    views = [kind.view(array) for array in arrays]
    targets = [None if array is None else kind.view(array) for array in staged]
    layouts = [view and view[1:] for view in (*views, *targets)]
    key = dtype, bool(accumulate), *map(type, arrays), *layouts
    if (call := method.calls.get(key)) is None:
        call = Call(kind, method, dtype, arrays, views, targets, accumulate=bool(accumulate))
        _remember(method, method.calls, key, call)

    if written := [target for target in targets if target]:
        if any(overlaps(a, b) for a, b in combinations(written, 2)):
            raise ValueError(f"{method.title}: the arrays in out must not overlap each other")
        at_risk = [_is_at_risk(view, written, call.shape) for view in views]
        if any(at_risk):
            triples = zip(inputs, arrays, at_risk, strict=True)
            safe = tuple(kind.copy(array) if risk else given for given, array, risk in triples)
            return execute(kind, method, parameters, safe, out, accumulate)

    outputs = call.outputs(arrays, staged)
    may_stream = (
        len(outs) == len(written) == 1 and not accumulate and _is_streamable(views, *written)
    )
    launches, queue = call.plan(outputs, may_stream=may_stream), kind.queue(arrays + outputs)
    if kind.mark_written and written:
        kind.mark_written(tuple(given for given in outs if given is not None))
    launches.run(parameters, arrays + outputs, 0, queue)
    kind.after_launch(arrays + outputs)
    results = tuple(map(kind.deliver, outs, outputs))

    if kind.reads_natively and all(map(is_, inputs + results, arrays + outputs)):
        shortcut = call.shortcut(launches, queue, out_is_tuple=isinstance(out, tuple))
        leave_shortcut(method, shortcut, inputs, out, accumulate)
    return results if len(results) > 1 else results[0]


def leave_shortcut(
    method: Method,
    shortcut: Shortcut,
    inputs: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
) -> None:
    """From now on, calls with the fingerprint of this one take the shortcut."""
    ShortPath.compile()
    if (identity := fingerprint.bind()(inputs, out, accumulate)) is not None:
        _remember(method, method.shortcuts, identity, shortcut)


def _is_at_risk(read: View, written: Sequence[View], shape: tuple[int, ...]) -> bool:
    """Whether a write could change an input before its last read. In place, it cannot."""
    is_read_once = read.layout.shape == shape
    return any(
        overlaps(read, target) and not (is_read_once and coincide(read, target, len(shape)))
        for target in written
    )


def _is_streamable(inputs: Sequence[View], target: View) -> bool:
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
        method.calls.clear()
