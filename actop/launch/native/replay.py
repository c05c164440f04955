"""`replay((shortcuts, parameters), inputs, out, accumulate)`: repeats a known call, or gives None.

`shortcuts` maps fingerprints to a `OneLaunch`, which runs without any Python code, or to a
function of (parameters, inputs, out, columns), with `columns` as a `Run` takes it.
"""

from collections.abc import Callable
from enum import IntEnum

from actop.codegen.builder import Int
from actop.launch.backend import Queue, Run
from actop.launch.native.fingerprint import Reading
from actop.launch.native.python import Builtin, Python

OneLaunch = tuple[Callable[..., object], int, Callable[..., object] | None, Run, Queue]


class _Part(IntEnum):
    """The entries of a OneLaunch."""

    ALLOCATE = 0
    PROTOTYPE = 1  # the index of the input to give ALLOCATE
    MARK_WRITTEN = 2  # called with a tuple that holds a given `out`
    RUN = 3
    QUEUE = 4


def _replay(py: Python, _: Int, arguments: Int) -> None:
    code = py.code
    known, inputs, out, accumulate = (code.word(arguments, index) for index in range(4))
    shortcuts, parameters = py.item(known, 0), py.item(known, 1)
    reading = Reading(py, inputs, out, accumulate)
    key = reading.fingerprint()
    shortcut = py.lookup(shortcuts, key)
    py.release(key)
    with code.when(shortcut == 0):
        py.give_none()
    columns = py.new_int(reading.columns())

    def finish(result: Int | int) -> None:
        py.release(shortcut)
        py.release(columns)
        code.give(result)

    with code.when(py.type_of(shortcut) != py["tuple"]):
        finish(py.call(shortcut, parameters, inputs, out, columns))

    result = _result(py, shortcut, inputs, out)
    with code.when(result == 0, likely=False):
        finish(0)
    operands = py.new_tuple(py.length(inputs) + 1, lambda i: _operand(py, reading, result, i))
    run, queue = py.item(shortcut, _Part.RUN), py.item(shortcut, _Part.QUEUE)
    answer = py.call(run, parameters, operands, columns, queue)
    py.release(operands)
    with code.when(answer == 0, likely=False):
        py.release(result)
        finish(0)
    py.release(answer)
    finish(result)


def _result(py: Python, shortcut: Int, inputs: Int, out: Int) -> Int:
    """A new reference to the array to write to, or zero if something raised."""
    code, mark_written = py.code, py.item(shortcut, _Part.MARK_WRITTEN)
    result = code.variable(out)
    with code.either(out == py["None"]) as (allocating, writing):
        with allocating:
            prototype = py.item(inputs, py.as_int(py.item(shortcut, _Part.PROTOTYPE)))
            result.value = py.call(py.item(shortcut, _Part.ALLOCATE), prototype)
        with writing:
            with code.when(mark_written != py["None"]):
                written = py.new_tuple(code.integer(1), lambda _: py.retain(out))
                answer = py.call(mark_written, written)
                py.release(written)
                py.release(answer)
                result.value = code.choose(answer == 0, 0, out)
            py.retain(result.value)
    return result.value


def _operand(py: Python, reading: Reading, result: Int, index: Int) -> Int:
    """An address that is already known, which spares reading a tensor twice, or the new result."""
    operand = py.code.variable(result)
    with py.code.either(index < reading.starts.count.value) as (known, new):
        with known:
            operand.value = py.new_int(reading.starts[index])
        with new:
            py.retain(result)
    return operand.value


replay = Builtin("replay", _replay)
