"""`fingerprint(inputs, out, accumulate)`: all that checking and planning a call depends on.

Calls with one fingerprint can share a launch, so the short path has no rules of its own: it repeats
what the general path decided. For C-ordered arrays of one shape the fingerprint holds the rough
size instead of the shape. It also tells whether autograd must record the call. It is None for any
call that needs a closer look.
"""

from actop.codegen.builder import I1, I64, VOID, WORD, Code, Int, IntLike
from actop.launch.native.arrays import Array, known, read_array, size_of, storage_span
from actop.launch.native.python import Builtin, Python

_MAX_OPERANDS, _MAX_RANK = 16, 8
_SIZE_BITS = 3  # sizes that agree in this many leading bits count as the same


class _Words:
    """A growing list on the stack."""

    def __init__(self, code: Code, room: int) -> None:
        self.code, self.start, self.count = code, code.stack(room), code.variable(0)

    def append(self, *values: IntLike) -> None:
        for value in values:
            self.code.set_word(self.start, self.count.value, value)
            self.count.value += 1

    def __getitem__(self, index: IntLike) -> Int:
        return self.code.word(self.start, index)


class Reading:
    """A call's arrays, read once. If it has no fingerprint, the function gives None."""

    def __init__(self, py: Python, inputs: Int, out: Int, accumulate: Int) -> None:
        self.py, self.code = py, (code := py.code)
        self.key = _Words(code, _MAX_OPERANDS * (2 * _MAX_RANK + 5))
        self.geometry = _Words(code, _MAX_OPERANDS * 2 * _MAX_RANK)
        self.starts, self.lows, self.highs = (_Words(code, _MAX_OPERANDS) for _ in range(3))
        self.rank, self.size = code.variable(0), code.variable(0)  # of the first operand
        self.irregular, self.has_tensor, self.is_recorded = (code.variable(0) for _ in range(3))
        self._add_all(inputs, out, accumulate)

    def columns(self) -> Int:
        """For a `Run`: the size if the fingerprint has it only roughly, and otherwise zero."""
        return self.code.choose(self.irregular.value == 0, self.size.value, 0)

    def fingerprint(self) -> Int:
        code, key = self.code, self.key
        key.append(self.is_recorded.value)
        with code.either(self.irregular.value == 0) as (regular, irregular):
            with regular:
                size = self.size.value
                zeros = code.integer(code.call("llvm.ctlz.i64", I64, size, I1(0)))
                dropped = (code.integer(64 - _SIZE_BITS) - zeros).max(0)
                key.append(size >> dropped << dropped)
            with irregular, code.range(0, self.geometry.count.value) as index:
                key.append(self.geometry[index])
        result = code.call_word("PyBytes_FromStringAndSize", key.start, key.count.value * WORD)
        self.py.raise_if(result == 0)
        return result

    def _decline(self) -> None:
        self.code.call("PyErr_Clear", VOID)
        self.py.give_none()

    def _decline_if(self, condition: Int) -> None:
        with self.code.when(condition, likely=False):
            self._decline()

    def _answer(self, function: Int, *args: Int) -> Int:
        """Calls a function that returns a bool or a small integer, which Python keeps alive."""
        return self._borrow(self.py.call(function, *args))

    def _borrow(self, result: Int) -> Int:
        self._decline_if(result == 0)
        self.py.release(result)
        return result

    def _add_all(self, inputs: Int, out: Int, accumulate: Int) -> None:
        py, code = self.py, self.code
        self._decline_if((accumulate != py["True"]) & (accumulate != py["False"]))
        several, first_output = py.type_of(out) == py["tuple"], py.length(inputs)
        outputs = code.variable(code.choose(out == py["None"], 0, 1))
        with code.when(several):
            outputs.value = py.length(out)
        count = first_output + outputs.value
        self._decline_if(count > _MAX_OPERANDS)
        flags = code.choose(several, 2, 0) | code.choose(accumulate == py["True"], 1, 0)
        self.key.append(first_output << 16 | count << 2 | flags)
        with code.range(0, count) as index:
            instance = code.variable(out)
            with code.when(index < first_output):
                instance.value = py.item(inputs, index)
            with code.when((index >= first_output) & several):
                instance.value = py.item(out, index - first_output)
            self._add(instance.value, is_output=index >= first_output)

    def _add(self, instance: Int, is_output: Int) -> None:
        py, code = self.py, self.code
        kind = py.type_of(instance)
        with code.when(kind != known(py, "ndarray")):
            self._decline_if((kind != known(py, "tensor")) & (kind != known(py, "parameter")))
            self._check_tensor(instance, is_output)
        array = read_array(py, instance, self._decline)
        size = size_of(py, array)
        self._decline_if((array.ndim > _MAX_RANK) | (array.data == 0) | (size == 0))
        misaligned = code.choose((array.data & (array.itemsize - 1)) == 0, 0, 1)
        self.key.append((array.element << 8 | array.ndim << 1 | misaligned), array.device)
        with code.when(self.starts.count.value == 0):
            self.rank.value, self.size.value = array.ndim, size
        low, high = self._add_geometry(array)
        with code.when(kind != known(py, "ndarray")):
            # A tensor keeps its shape when its storage is freed, and a view of it an address too.
            start, end = storage_span(py, instance)
            self._decline_if((low < start) | (high > end))
        with code.when(is_output):
            self._add_overlaps(array.data, low, high)
        self.starts.append(array.data)
        self.lows.append(low)
        self.highs.append(high)

    def _check_tensor(self, tensor: Int, is_output: Int) -> None:
        py, code = self.py, self.code
        with code.when(self.has_tensor.value == 0):
            self.has_tensor.value = code.integer(1)
            modes = known(py, "modes")
            with code.range(0, py.length(modes)) as index:
                mode = py.item(modes, index)
                self._decline_if(self._answer(py.item(mode, 0)) != py.item(mode, 1))
        requires_grad = code.call_word("PyObject_GetAttr", tensor, known(py, "requires_grad"))
        with code.when(self._borrow(requires_grad) == py["True"]):
            is_recorded = self._answer(known(py, "grad_enabled")) == py["True"]
            self.is_recorded.value = code.choose(is_recorded, 1, 0)
        self._decline_if(self._answer(known(py, "is_negated"), tensor) == py["True"])
        with code.when(is_output):
            is_inference = self._answer(known(py, "is_inference"), tensor) == py["True"]
            with code.when(is_inference):
                self._decline_if(self._answer(known(py, "inference_enabled")) != py["True"])

    def _add_geometry(self, array: Array) -> tuple[Int, Int]:
        """Notes shape and strides, last axis first, and returns the span of addresses."""
        code = self.code
        low, high = code.variable(array.data), code.variable(array.data + array.itemsize)
        dense_stride = code.variable(array.itemsize)
        self.irregular.value |= array.ndim - self.rank.value
        with code.range(0, array.ndim) as step:
            axis = array.ndim - 1 - step
            extent = code.word(array.shape, axis)
            stride = code.word(array.strides, axis) * array.stride_unit
            self.geometry.append(extent, stride)
            self.irregular.value |= extent - self.geometry[step * 2]
            self.irregular.value |= code.choose(extent == 1, 0, stride - dense_stride.value)
            dense_stride.value *= extent
            low.value += (stride * (extent - 1)).min(0)
            high.value += (stride * (extent - 1)).max(0)
        return low.value, high.value

    def _add_overlaps(self, start: Int, low: Int, high: Int) -> None:
        """Notes which earlier operands start where this one does. Other overlaps need a look."""
        code, shared = self.code, self.code.variable(0)
        with code.range(0, self.starts.count.value) as other:
            meets = (low < self.highs[other]) & (high > self.lows[other])
            with code.when(meets):
                self._decline_if(start != self.starts[other])
                shared.value |= code.integer(1) << other
        self.key.append(shared.value)


def _fingerprint(py: Python, _: Int, arguments: Int) -> None:
    py.code.give(Reading(py, *(py.code.word(arguments, i) for i in range(3))).fingerprint())


fingerprint = Builtin("fingerprint", _fingerprint)
