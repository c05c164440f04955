"""`replay((shortcuts, parameters), inputs, out, accumulate)`: repeats a known call, or gives None.

`shortcuts` maps fingerprints to a `OneLaunch`, which runs without any Python code, or to a
function of (parameters, inputs, out).
"""

from collections.abc import Callable
from enum import IntEnum

from actop.codegen.builder import Int
from actop.launch.backend import Queue, Run
from actop.launch.native.python import Builtin, Python

OneLaunch = tuple[Callable[..., object], int, Callable[..., object] | None, Run, Queue]


class _Part(IntEnum):
    """The entries of a OneLaunch."""

    ALLOCATE = 0
    PROTOTYPE = 1  # the index of the input to give ALLOCATE
    MARK_WRITTEN = 2  # called with a tuple that holds a given `out`
    RUN = 3
    QUEUE = 4


def _replay(py: Python, fingerprint: Int, arguments: Int) -> None:
    code = py.code
    known, inputs, out, accumulate = (code.word(arguments, index) for index in range(4))
    key = py.call(fingerprint, inputs, out, accumulate)
    py.raise_if(key == 0)
    shortcut, parameters = (
        code.call_word("PyDict_GetItem", py.item(known, 0), key),
        py.item(known, 1),
    )
    py.release(key)
    with code.when(shortcut == 0):
        py.give_none()
    py.retain(shortcut)  # another thread may empty the table during the launch

    def finish(result: Int | int) -> None:
        py.release(shortcut)
        code.give(result)

    with code.when(py.type_of(shortcut) != py["tuple"]):
        finish(py.call(shortcut, parameters, inputs, out))

    part = {name: py.item(shortcut, name) for name in _Part}
    result = code.variable(out)
    with code.either(out == py["None"]) as (allocating, writing):
        with allocating:
            prototype = py.item(inputs, py.as_int(part[_Part.PROTOTYPE]))
            result.value = py.call(part[_Part.ALLOCATE], prototype)
            with code.when(result.value == 0, likely=False):
                finish(0)
        with writing:
            with code.when(part[_Part.MARK_WRITTEN] != py["None"]):
                written = py.new_tuple(code.integer(1), lambda _: py.retain(out))
                answer = py.call(part[_Part.MARK_WRITTEN], written)
                py.release(written)
                with code.when(answer == 0, likely=False):
                    finish(0)
                py.release(answer)
            py.retain(out)

    count = py.length(inputs)

    def operand(index: Int) -> Int:
        return py.retain(
            code.choose(index < count, py.item(inputs, index.min(count - 1)), result.value)
        )

    operands = py.new_tuple(count + 1, operand)
    answer = py.call(part[_Part.RUN], parameters, operands, part[_Part.QUEUE])
    py.release(operands)
    with code.when(answer == 0, likely=False):
        py.release(result.value)
        finish(0)
    py.release(answer)
    finish(result.value)


replay = Builtin("replay", _replay)
"""Bind it to the builtin `fingerprint`."""
