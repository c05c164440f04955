"""A call's fingerprint: all about its arrays that checking and planning it depend on.

Calls with one fingerprint share a plan, so the short path needs no rules of its own. The exact
fingerprint holds every shape and stride. If all arrays are C-ordered there is a coarse one too, so
that a new length needs no new plan. It rounds the size if they have one shape, and otherwise the
extent of the first axis, which is the batch.

An operation may instead name a *growing axis* of some inputs, as the keys of attention are. Its
coarse fingerprint is then the exact one, but for that extent, which is rounded down to a power of
two, and for the strides that are in proportion to it. `arrays/growth.py` makes such plans.
"""

import itertools
import math
from collections.abc import Callable

from actop.codegen.builder import F64, I1, I8, I64, WORD, Code, Int, IntLike
from actop.functor.precision import DOUBLE, SINGLE
from actop.launch.native.arrays import (
    MOST_AXES,
    Header,
    Watcher,
    read_array,
    reader_of,
    registered,
    storage_span,
)
from actop.launch.native.python import Python

MOST_OPERANDS = 256
_MOST_ON_STACK = 2**15  # bytes, which spares a call of up to ten operands a call to malloc
_SIZE_BITS = 3  # sizes that agree in this many leading bits count as the same
_DLPACK_FLOAT, _DLPACK_BFLOAT = 2, 4
_LARGEST_SINGLE, _INFINITY = map(DOUBLE.pattern, (1 / SINGLE.smallest_normal, math.inf))
_EXACT, _ONE_SHAPE, _BATCHED, _GROWING = range(4)  # the forms of a fingerprint


class _Words:
    """A growing list of words, from the address `start` on."""

    def __init__(self, code: Code, start: Int) -> None:
        self.code, self.start, self.count = code, start, code.variable(0)

    def append(self, *values: IntLike) -> None:
        for value in values:
            self.code.set_word(self.start, self.count.value, value)
            self.count.value += 1

    def extend(self, other: "_Words") -> None:
        with self.code.range(0, other.count.value) as index:
            self.append(other[index])

    def __getitem__(self, index: IntLike) -> Int:
        return self.code.word(self.start, index)


def _lists(py: Python, *capacities: Int) -> list[_Words]:
    """Empty lists in one allocation, each with room for so many words."""
    *offsets, total = itertools.accumulate(capacities, initial=py.code.integer(0))
    start = py.code.allocate(total * WORD, py.raise_no_memory, _MOST_ON_STACK)
    return [_Words(py.code, start + offset * WORD) for offset in offsets]


class Fingerprint:
    """Emits the reading of a call's operands: its inputs, and then the entries of `out`.

    `decline` emits the way out for a call that needs a closer look. If `is_admitted` holds, Python
    has had that look: torch's modes no longer matter, and an unknown type is a subclass of Tensor.
    """

    def __init__(
        self,
        py: Python,
        inputs: Int,
        out: Int,
        accumulate: Int,
        is_admitted: Int,
        sees_autocast: Int,
        growing: Int,
        decline: Callable[[], None],
    ) -> None:
        self._py, self._code = py, (code := py.code)
        self._is_admitted, self._sees_autocast, self._decline = is_admitted, sees_autocast, decline
        self._growing = growing  # the operation's `with_growing`, or zero
        self._out, self._out_is_tuple = out, py.type_of(out) == py["tuple"]
        outputs = code.variable(code.choose(out == py["None"], 0, 1))
        with code.when(self._out_is_tuple):
            outputs.value = py.length(out)
        first_output, count = py.length(inputs), py.length(inputs) + outputs.value
        self._decline_if((count > MOST_OPERANDS) | (self._out_is_tuple & (outputs.value == 0)))
        self._decline_if((accumulate != py["True"]) & (accumulate != py["False"]))

        key_words = count * (outputs.value * 2 + (2 * MOST_AXES + 5)) + 6
        lists = _lists(py, *[count] * 3, *[count * 2 * MOST_AXES] * 2, key_words)
        self.addresses, self._lows, self._highs, self._geometry, self._extents, self._key = lists
        # Of the first array, which the others are compared with.
        self._rank, self._batch, self.size = code.variable(-1), code.variable(1), code.variable(1)
        # Each is not zero if that holds of some operand.
        self._has_other_shape, self._needs_exact = code.variable(0), code.variable(0)
        self._has_other_order = code.variable(0)
        self._grown = code.variable(0)  # the extent of the first growing axis
        self._has_tensor, self._wants_gradient = code.variable(0), code.variable(0)

        self._key.append(first_output << 16 | count << 1 | code.flag(accumulate == py["True"]))
        with code.range(0, count) as index:
            operand, self._growing_axis = code.variable(0), code.variable(0)
            with code.either(index < first_output) as (is_input, is_output):
                with is_input:
                    operand.value = py.item(inputs, index)
                    with code.when(growing != 0):
                        self._growing_axis.value = code.read(py.content(growing), index, I8)
                with is_output:
                    operand.value = self.given(index - first_output)
            self._add(operand.value, is_output=index >= first_output)
        self._key.append(self._wants_gradient.value)
        self.size.value = code.choose(growing == 0, self.size.value, self._grown.value)

    def given(self, place: Int) -> Int:
        """An entry of `out`."""
        entry = self._code.variable(self._out)
        with self._code.when(self._out_is_tuple):
            entry.value = self._py.item(self._out, place)
        return entry.value

    def has_coarse(self) -> Int:
        is_fit = self._code.choose(self._growing == 0, self._has_other_order.value, 0) == 0
        return is_fit & (self._needs_exact.value == 0) & (self.size.value != 0)

    def coarse(self) -> Int:
        """The coarse fingerprint, as a new bytes object."""

        def add_form() -> None:
            code, grows = self._code, self._growing != 0
            with code.either((self._has_other_shape.value == 0) & ~grows) as (one_shape, other):
                with one_shape:
                    self._key.append(_ONE_SHAPE, self._rounded(self.size.value))
                with other:
                    batch, grown = self._batch.value, self._rounded(self._grown.value, bits=1)
                    self._key.append(code.choose(grows, _GROWING, _BATCHED))
                    self._key.append(code.choose(grows, grown, self._rounded(batch)))
                    self._key.extend(self._extents)

        return self._bytes(add_form)

    def exact(self) -> Int:
        def add_form() -> None:
            self._key.append(_EXACT)
            self._key.extend(self._geometry)

        return self._bytes(add_form)

    def _bytes(self, add_form: Callable[[], None]) -> Int:
        key, shared_length = self._key, self._key.count.value
        add_form()
        result = self._py.new_bytes(key.start, key.count.value * WORD)
        key.count.value = shared_length
        return result

    def _rounded(self, size: Int, bits: int = _SIZE_BITS) -> Int:
        zeros = self._code.integer(self._code.call("llvm.ctlz.i64", I64, size, I1(0)))
        dropped = (self._code.integer(64 - bits) - zeros).max(0)
        return size >> dropped << dropped

    def _decline_if(self, condition: Int) -> None:
        with self._code.when(condition, likely=False):
            self._decline()

    def _ask(self, question: str, *args: Int) -> Int:
        return self._borrow(self._py.call(registered(self._py, question), *args))

    def _borrow(self, answer: Int) -> Int:
        """Releases an answer that others keep alive: a bool, a small integer or a dtype."""
        self._decline_if(answer == 0)
        self._py.release(answer)
        return answer

    def _add(self, operand: Int, is_output: Int) -> None:
        py, code = self._py, self._code
        kind, reader = py.type_of(operand), code.variable(0)
        is_ndarray = kind == registered(py, "ndarray")
        is_plain_tensor = (kind == registered(py, "tensor")) | (kind == registered(py, "parameter"))
        is_missing = is_output & (operand == py["None"])
        with code.when(~(is_ndarray | is_plain_tensor | is_missing)):
            reader.value = reader_of(py, kind)
            self._decline_if((reader.value == 0) & ~self._is_admitted)
        self._key.append(kind)
        with code.either(is_missing | (reader.value == py["None"])) as (without_memory, array):
            with without_memory:
                self._add_number(operand, is_missing)
            with array:
                self._add_array(operand, reader.value, ~is_ndarray & (reader.value == 0), is_output)

    def _add_number(self, number: Int, is_missing: Int) -> None:
        """A number travels in the word that would hold an array's address."""
        py, code = self._py, self._code
        bits = code.variable(0)
        with code.when(~is_missing):
            value = code.call("PyFloat_AsDouble", F64, number)
            bits.value = code.integer(code.builder.bitcast(value, I64))
            size = bits.value & (2**63 - 1)  # floats of one sign are ordered as their bits are
            is_huge = (size > _LARGEST_SINGLE) & (size < _INFINITY)
            self._decline_if(py.has_raised() | (is_huge & ~self._is_admitted))
        self._note_span(bits.value, 0, 0)

    def _add_array(self, array: Int, reader: Int, is_tensor: Int, is_output: Int) -> None:
        py, code = self._py, self._code
        with code.when(is_tensor):
            with code.when(~self._is_admitted):
                self._check_tensor(array, is_output)
            self._add_tensor(array)
        header = read_array(py, array, reader, self._decline)
        self._decline_if(header.ndim > MOST_AXES)
        misaligned = code.flag((header.data & (header.itemsize - 1)) != 0)
        self._key.append(header.element << 8 | header.ndim << 1 | misaligned, header.device)
        low, high = self._add_geometry(header)
        with code.when(is_tensor):
            type_code = header.element & 0xFF
            with code.when((type_code != _DLPACK_FLOAT) & (type_code != _DLPACK_BFLOAT)):
                self._key.append(self._ask("default_dtype"))  # which integers alone promote to
            # A tensor keeps its shape when its storage is freed, and a view of it an address too.
            start, end = storage_span(py, array)
            self._decline_if((low < high) & ((start == 0) | (low < start) | (high > end)))
        with code.when(is_output):
            self._add_overlaps(header.data, low, high)
        self._note_span(header.data, low, high)

    def _note_span(self, address: Int, low: IntLike, high: IntLike) -> None:
        self.addresses.append(address)
        self._lows.append(low)
        self._highs.append(high)

    def _check_tensor(self, tensor: Int, is_output: Int) -> None:
        py, code = self._py, self._code
        with code.when(self._has_tensor.value == 0):
            modes = registered(py, "modes")
            with code.range(0, py.length(modes)) as index:
                self._check_mode(py.fields(py.item(modes, index), Watcher))
        self._decline_if(self._ask("is_negated", tensor) == py["True"])
        with code.when(is_output), code.when(self._ask("is_inference", tensor) == py["True"]):
            self._decline_if(self._ask("inference_enabled") != py["True"])

    def _add_tensor(self, tensor: Int) -> None:
        """Notes the settings of torch's that change a plan: autocast, and a wanted gradient."""
        py, code = self._py, self._code
        with code.when(self._has_tensor.value == 0):
            self._has_tensor.value = code.integer(1)
            with (
                code.when(self._sees_autocast),
                code.when(self._ask("is_autocasting") == py["True"]),
            ):
                self._key.append(self._ask("autocast_dtype", tensor))
        requires_grad = py.attribute(tensor, registered(py, "requires_grad"))
        with code.when(self._borrow(requires_grad) == py["True"]):
            self._wants_gradient.value = code.flag(self._ask("grad_enabled") == py["True"])

    def _check_mode(self, mode: dict[str, Int]) -> None:
        py, code, answer = self._py, self._code, self._code.variable(0)
        with code.either(mode["key"] == py["None"]) as (called, looked_up):
            with called:
                answer.value = py.call(mode["question"])
            with looked_up:
                answer.value = py.lookup(mode["question"], mode["key"])
        with code.when(self._borrow(answer.value) != mode["when_off"], likely=False):
            self._decline_if(self._borrow(py.call(mode["matters"])) == py["True"])

    def _add_geometry(self, header: Header) -> tuple[Int, Int]:
        """Notes shape and strides, last axis first. Gives the span of addresses, empty or not."""
        code = self._code
        is_first = self._rank.value < 0
        with code.when(is_first):
            self._rank.value = header.ndim
        low, high = code.variable(header.data), code.variable(header.data + header.itemsize)
        size = code.variable(1)
        self._has_other_shape.value |= header.ndim - self._rank.value
        with code.range(0, header.ndim) as step:
            axis = header.ndim - 1 - step
            extent = code.word(header.shape, axis)
            stride = code.word(header.strides, axis) * header.stride_unit
            self._geometry.append(extent, stride)
            self._batch.value = code.choose(is_first, extent, self._batch.value)
            is_batch = (
                (axis == 0) & (header.ndim == self._rank.value) & (extent == self._batch.value)
            )
            with code.when(self._growing == 0):
                self._extents.append(code.choose(is_batch, -1, extent))
            self._has_other_shape.value |= extent - self._geometry[step * 2]
            self._has_other_order.value |= code.choose(
                extent == 1, 0, stride - size.value * header.itemsize
            )
            size.value *= extent
            low.value += (stride * (extent - 1)).min(0)
            high.value += (stride * (extent - 1)).max(0)
        self.size.value = code.choose(is_first, size.value, self.size.value)
        with code.when(self._growing != 0):
            self._add_growth(header.ndim, high.value - low.value <= size.value * header.itemsize)
        is_empty = size.value == 0
        self._needs_exact.value |= code.flag(is_empty)
        return code.choose(is_empty, 0, low.value), code.choose(is_empty, 0, high.value)

    def _add_growth(self, rank: Int, is_dense: Int) -> None:
        """Notes the last array's geometry in a form that stays the same as its axis grows."""
        code, own = self._code, self._growing_axis.value - 1
        first = self._geometry.count.value - rank * 2
        grows, step = code.variable(0), code.variable(0)
        with code.when(own.is_below(rank)):
            extent = self._geometry[first + own * 2]
            self._grown.value = code.choose(self._grown.value == 0, extent, self._grown.value)
            grows.value = code.flag((extent == self._grown.value) & (extent > 1))
            step.value = self._geometry[first + own * 2 + 1]
        with code.range(0, rank) as axis:
            extent, stride = (self._geometry[first + axis * 2 + k] for k in range(2))
            held = code.variable(code.choose(extent == 1, 0, stride * 2))  # odd if in proportion
            is_outer = (grows.value != 0) & is_dense & (step.value > 0) & (stride > step.value)
            with code.when(is_outer & (extent > 1)):
                share, rest = code.divmod(stride, self._grown.value)
                held.value = code.choose(rest == 0, share * 2 + 1, held.value)
            is_growing = (grows.value != 0) & (axis == own)
            self._extents.append(code.choose(is_growing, -1, extent), held.value)

    def _add_overlaps(self, address: Int, low: Int, high: Int) -> None:
        """Notes how far an output starts from each earlier operand whose span meets its own."""
        code = self._code
        with (
            code.range(0, self.addresses.count.value) as other,
            code.when((low < self._highs[other]) & (high > self._lows[other])),
        ):
            distance = address - self.addresses[other]
            self._key.append(other, distance)
            self._needs_exact.value |= distance
        self._key.append(-1)
