"""A launch is a builtin bound to a record: the back end's own words, and then a job."""

import struct

from actop.codegen.builder import I64, VOID, WORD, Int
from actop.launch.job import Field
from actop.launch.native.arrays import read_array
from actop.launch.native.python import Python

_HEADER = 2  # words: the lengths of the job and of the handle


def record(handle: list[int], words: list[int]) -> bytes:
    """`handle` is how the back end finds the compiled kernel."""
    values = [len(words), len(handle), *handle, *words]
    return struct.pack(f"{len(values)}q", *values)


class FilledJob:
    """A copy of a record's job on the stack, completed from the arguments of a `Run`."""

    def __init__(self, py: Python, record: Int, arguments: Int) -> None:
        self._py, code = py, py.code
        parameters, operands, columns, self.queue = (code.word(arguments, i) for i in range(4))
        header = code.call_word("PyBytes_AsString", record)
        self.length, handle_length = (code.word(header, i) for i in range(_HEADER))
        self.handle = header + _HEADER * WORD
        self.address = code.integer(code.builder.alloca(I64, self.length.ir))
        template = self.handle + handle_length * WORD
        code.call("memcpy", VOID, self.address, template, self.length * WORD)
        count = py.length(operands)
        with code.range(0, count) as index:
            self._set_address(index + Field.ADDRESSES, py.item(operands, index))
        with code.range(0, py.length(parameters)) as index:
            bits = py.float_bits(py.item(parameters, index))
            code.set_word(self.address, count + index + Field.ADDRESSES, bits)
        self._resize(py.as_int(columns))

    def __getitem__(self, field: Field) -> Int:
        return self._py.code.word(self.address, field)

    def _set_address(self, place: Int, operand: Int) -> None:
        py, code = self._py, self._py.code
        with code.either(py.type_of(operand) == py["int"]) as (address, instance):
            with address:
                code.set_word(self.address, place, py.as_int(operand))
            with instance:
                array = read_array(py, operand, on_failure=lambda: code.give(0))
                code.set_word(self.address, place, array.data)

    def _resize(self, columns: Int) -> None:
        code = self._py.code
        with code.when(columns != 0):
            tiles = columns.ceil_div(self[Field.TILE])
            code.set_word(self.address, Field.COLUMNS, columns)
            code.set_word(self.address, Field.TILES, tiles)
            code.set_word(self.address, Field.TASKS, tiles)
