"""`short_path.call(op, inputs, out, accumulate, planner)`: finds a call's plan, and runs it.

With None as `planner`, the arguments are as the user gave them, and it gives None for a call that
has no plan or needs a closer look. Otherwise Python has admitted them, and for a call without a
plan it asks `planner(coarse fingerprint or None, exact fingerprint)`.
"""

from actop.codegen.builder import VOID, WORD, Int, Variable
from actop.launch import jit
from actop.launch.job import Field, resize
from actop.launch.native.arrays import Header, read_array, reader_of, registered
from actop.launch.native.fingerprint import MOST_OPERANDS, Fingerprint
from actop.launch.native.python import HEADER_SIZE, Builtin, Python
from actop.launch.plan import NOWHERE, LibraryStep, Plan, Step

_MOST_ON_STACK = 1024  # bytes, for the addresses of a call's arrays


def _refuse_made() -> None:
    raise TypeError("torch made a product of another size or dtype than these tensors should give")


jit.provide("actop_LibraryStep", id(LibraryStep))
jit.provide("actop_refuse_made", id(_refuse_made))


class Runnable:
    """What the short path reads of an operation. No attribute may be assigned twice."""

    # CPython stores them in alphabetical order.
    __slots__ = ("parameters", "plans", "sees_autocast", "with_growing")
    parameters: tuple[float, ...]
    plans: dict[bytes, Plan]  # by fingerprint
    sees_autocast: bool  # whether the fingerprint must hold autocast's state; False if never set
    # If set, a byte for each input: which of its axes grows, counted back from 1, or else 0.
    with_growing: bytes


def _short_path(py: Python, _: Int, arguments: Int) -> None:
    code = py.code
    op, inputs, out, accumulate, planner = (code.word(arguments, index) for index in range(5))
    is_admitted = planner != py["None"]

    def decline() -> None:
        with code.when(is_admitted & py.has_raised()):
            code.give(0)
        code.call("PyErr_Clear", VOID)  # the general path will meet it again, and explain it
        py.give_none()

    parameters, plans, sees, growing = (code.word(op + HEADER_SIZE, slot) for slot in range(4))
    settings = is_admitted, sees == py["True"], growing
    fingerprint = Fingerprint(py, inputs, out, accumulate, *settings, decline)
    plan, size = _find(py, fingerprint, plans, planner)
    _Run(py, plan, fingerprint, inputs).emit(op, parameters, size)


def _find(py: Python, fingerprint: Fingerprint, plans: Int, planner: Int) -> tuple[Int, Int]:
    """A new reference to the plan, and the size to stretch it to, or zero if it fits exactly."""
    code = py.code
    plan, size, coarse = code.variable(0), code.variable(0), code.variable(0)
    with code.when(fingerprint.has_coarse()):
        coarse.value = fingerprint.coarse()
        py.raise_if(coarse.value == 0)
        plan.value, size.value = py.lookup(plans, coarse.value), fingerprint.size.value
    with code.when(plan.value == 0):
        exact = fingerprint.exact()
        with code.when(exact != 0):
            plan.value, size.value = py.lookup(plans, exact), code.integer(0)
            with code.when((plan.value == 0) & (planner != py["None"])):
                given = code.choose(coarse.value == 0, py["None"], coarse.value)
                plan.value = py.call(planner, given, exact)
        py.release(exact)
    py.release(coarse.value)
    with code.when(plan.value == 0):
        py.raise_if(py.has_raised())
        py.give_none()
    return plan.value, size.value


class _Run:
    """Emits the running of a plan, whose reference it takes over."""

    def __init__(self, py: Python, plan: Int, fingerprint: Fingerprint, inputs: Int) -> None:
        self._py, self._code, self._fingerprint, self._inputs = py, py.code, fingerprint, inputs
        self._owned, self._plan = plan, py.fields(plan, Plan)
        self._count = py.length(self._plan["origins"])

        def give_up() -> None:
            py.release(plan)
            py.raise_no_memory()

        size = (py.length(inputs) + self._count * 2 + 1) * WORD
        # References to the results and then the scratch buffers, as far as they have been made.
        self._arrays = py.code.allocate(size, give_up, _MOST_ON_STACK)
        self._made, self._addresses = py.code.variable(0), self._arrays + (self._count + 1) * WORD
        py.code.set_word(self._addresses, NOWHERE, 0)

    def emit(self, op: Int, parameters: Int, size: Int) -> None:
        py, code, plan = self._py, self._code, self._plan
        self._gather_arrays()
        with code.when(plan["before"] != py["None"]):
            results = self._tuple()
            self._fail_if(results == 0)
            answer = py.call(plan["before"], results)
            py.release(results)
            py.release(answer)
            self._fail_if(answer == 0)
        steps = plan["steps"]
        with code.range(0, py.length(steps)) as index:
            is_last = index == py.length(steps) - 1
            step = py.item(steps, index)
            with code.either(py.type_of(step) == py["LibraryStep"]) as (by_library, by_kernel):
                with by_library:
                    self._call(py.fields(step, LibraryStep), op, is_last)
                with by_kernel:
                    self._launch(py.fields(step, Step), parameters, size, is_last)
        returned = self._results()
        with code.when((plan["after"] != py["None"]) & (returned.value != 0)):
            replaced = py.call(plan["after"], returned.value)
            py.release(returned.value)
            returned.value = replaced
        self._finish(returned.value)

    def _finish(self, result: Int | int) -> None:
        with self._code.range(0, self._made.value) as index:
            self._py.release(self._code.word(self._arrays, index))
        self._py.release(self._owned)
        self._code.give(result)

    def _fail_if(self, failed: Int) -> None:
        with self._code.when(failed, likely=False):
            self._finish(0)

    def _gather_arrays(self) -> None:
        py, code, known = self._py, self._code, self._fingerprint.addresses
        first, origins = py.length(self._inputs), self._plan["origins"]
        with code.range(0, known.count.value) as index:
            code.set_word(self._addresses, index, known[index])

        def keep(array: Int) -> None:
            code.set_word(self._arrays, self._made.value, array)
            self._made.value += 1

        with code.range(0, self._count) as index:
            origin = py.item(origins, index)
            with code.when(origin == py["None"]):
                keep(py.retain(self._fingerprint.given(index)))
            with code.when(origin == py["False"]):
                keep(code.integer(0))
            with code.when(py.type_of(origin) == py["tuple"]):
                like = py.item(self._inputs, py.as_int(py.item(origin, 1)))
                array = py.call(py.item(origin, 0), like)
                self._fail_if(array == 0)
                keep(array)
                code.set_word(self._addresses, first + index, self._read(array).data)

    def _read(self, array: Int) -> Header:
        py, code = self._py, self._code
        kind, reader = py.type_of(array), code.variable(0)
        with code.when((kind != registered(py, "ndarray")) & (kind != registered(py, "tensor"))):
            reader.value = reader_of(py, kind)
        return read_array(py, array, reader.value, lambda: self._finish(0))

    def _call(self, step: dict[str, Int], op: Int, is_last: Int) -> None:
        py, code, operands = self._py, self._code, step["operands"]
        first, count = py.length(self._inputs), py.length(operands) // WORD
        arguments = code.stack(1 + MOST_OPERANDS)
        code.set_word(arguments, 0, op)
        with code.range(0, count) as index:
            place = code.word(py.content(operands), index)
            of_inputs = py.item_address(self._inputs, place)
            where = code.choose(place < first, of_inputs, self._arrays + (place - first) * WORD)
            code.set_word(arguments, index + 1, code.word(where, 0))
        answer = code.call_word("PyObject_Vectorcall", step["function"], arguments, count + 1, 0)
        self._fail_if(answer == 0)
        with code.either(step["makes"] == py["None"]) as (unused, made):
            with unused:
                py.release(answer)
            with made:
                place = py.as_int(step["makes"])
                code.set_word(self._arrays, place - first, answer)
                with code.when(~is_last):  # a last step may return anything, such as a tuple
                    self._adopt(answer, place, py.as_int(step["nbytes"]))

    def _adopt(self, array: Int, place: Int, nbytes: Int) -> None:
        """Lets kernels use a library's dense result, which a tensor subclass could have changed."""
        code, header = self._code, self._read(array)
        size = code.variable(header.itemsize)
        with code.range(0, header.ndim) as axis:
            size.value *= code.word(header.shape, axis)
        with code.when(size.value != nbytes, likely=False):
            self._finish(self._py.call(self._py["refuse_made"]))
        code.set_word(self._addresses, place, header.data)

    def _launch(self, step: dict[str, Int], parameters: Int, size: Int, is_last: Int) -> None:
        py, code, operands = self._py, self._code, step["operands"]
        job = py.new_bytes(py.content(step["job"]), py.length(step["job"]))
        self._fail_if(job == 0)
        words, count = py.content(job), py.length(operands) // WORD
        with code.range(0, count) as index:
            address = code.word(self._addresses, code.word(py.content(operands), index))
            offset = code.word(words, index + Field.ADDRESSES)
            code.set_word(words, index + Field.ADDRESSES, address + offset)
        with code.range(0, py.length(parameters)) as index:
            bits = py.float_bits(py.item(parameters, index))
            code.set_word(words, count + index + Field.ADDRESSES, bits)
        with code.when(size != 0), code.either(py.length(step["growth"]) > 0) as (grows, other):
            with grows:
                self._grow(words, step["growth"], size)
            with other, code.when(is_last):  # the steps before it do not depend on the size
                resize(code, words, size)
        tasks = py.new_int(code.word(words, Field.TASKS))
        with code.when(tasks == 0, likely=False):
            py.release(job)
            self._finish(0)
        answer = py.call(step["launch"], job, tasks)
        for temporary in (job, tasks, answer):
            py.release(temporary)
        self._fail_if(answer == 0)

    def _grow(self, words: Int, growth: Int, extent: Int) -> None:
        code, slopes = self._code, self._py.content(growth) + WORD
        change = extent - code.word(slopes, -1)
        with code.range(0, self._py.length(growth) // WORD - 1) as index:
            code.set_word(words, index, code.word(words, index) + code.word(slopes, index) * change)

    def _results(self) -> Variable:
        """A new reference to the one result, or to a tuple of several."""
        py, code = self._py, self._code
        count, returned = py.as_int(self._plan["results"]), code.variable(0)
        with code.either(count == 1) as (one, several):
            with one:
                returned.value = py.retain(code.word(self._arrays, 0))
            with several:
                returned.value = self._tuple()
        return returned

    def _tuple(self) -> Int:
        """A new tuple of the results, or zero."""
        py, code, count = self._py, self._code, self._py.as_int(self._plan["results"])
        results = code.call_word("PyTuple_New", count)
        with code.when(results != 0), code.range(0, count) as index:
            py.set_item(results, index, py.retain(code.word(self._arrays, index)))
        return results


short_path = Builtin("short_path", _short_path)
