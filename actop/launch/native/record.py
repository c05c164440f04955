"""A launch is a builtin bound to a record: the back end's own words, and then a job."""

import struct

from actop.codegen.builder import I64, VOID, WORD, Int
from actop.launch.job import Field
from actop.launch.native.arrays import read_array, size_of
from actop.launch.native.python import Python

_HEADER = 3  # words: the job's length, whether it is resizable, and the length of the handle


def record(handle: list[int], words: list[int], *, resizable: bool) -> bytes:
    """`handle` is how the back end finds the compiled kernel."""
    values = [len(words), resizable, len(handle), *handle, *words]
    return struct.pack(f"{len(values)}q", *values)


class FilledJob:
    """A copy of a record's job on the stack, with one call's addresses and parameters in it."""

    def __init__(self, py: Python, record: Int, parameters: Int, operands: Int) -> None:
        self._py, code = py, py.code
        header = code.call_word("PyBytes_AsString", record)
        self.length, resizable, handle_length = (code.word(header, i) for i in range(_HEADER))
        self.handle = header + _HEADER * WORD
        self.address = code.integer(code.builder.alloca(I64, self.length.ir))
        template = self.handle + handle_length * WORD
        code.call("memcpy", VOID, self.address, template, self.length * WORD)
        count = py.length(operands)
        with code.range(0, count) as index:
            self._set_address(index, py.item(operands, index), (index == 0) & (resizable != 0))
        with code.range(0, py.length(parameters)) as index:
            bits = py.float_bits(py.item(parameters, index))
            code.set_word(self.address, count + index + Field.ADDRESSES, bits)

    def __getitem__(self, field: Field) -> Int:
        return self._py.code.word(self.address, field)

    def _set_address(self, index: Int, operand: Int, resizes: Int) -> None:
        py, code, place = self._py, self._py.code, index + Field.ADDRESSES
        with code.either(py.type_of(operand) == py["int"]) as (address, instance):
            with address:
                code.set_word(self.address, place, py.as_int(operand))
            with instance:
                array = read_array(py, operand, on_failure=lambda: code.give(0))
                code.set_word(self.address, place, array.data)
                with code.when(resizes):
                    self._resize(size_of(py, array))

    def _resize(self, columns: Int) -> None:
        tiles = columns.ceil_div(self[Field.TILE])
        for field, value in ((Field.COLUMNS, columns), (Field.TILES, tiles), (Field.TASKS, tiles)):
            self._py.code.set_word(self.address, field, value)
