"""Integers, variables and loops over llvmlite, so that code which builds IR reads like the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()
WORD = 8
IntLike: TypeAlias = "Int | int"


def _binary(instruction: str) -> Callable[[Int, IntLike], Int]:
    def operate(self: Int, other: IntLike) -> Int:
        return Int(self.builder, getattr(self.builder, instruction)(self.ir, self.like(other)))

    return operate


def _comparison(symbol: str) -> Callable[[Int, IntLike], Int]:
    def compare(self: Int, other: IntLike) -> Int:
        return Int(self.builder, self.builder.icmp_signed(symbol, self.ir, self.like(other)))

    return compare


class Int:
    """A 64-bit integer or a condition in generated code. Addresses are integers too."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value

    def like(self, other: IntLike) -> ir.Value:
        return other.ir if isinstance(other, Int) else self.ir.type(int(other))

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __floordiv__ = _binary("udiv")  # of numbers that are not negative
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __invert__(self) -> Int:
        return Int(self.builder, self.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("not known until the code runs: use Code.when")

    def is_below(self, limit: IntLike) -> Int:
        """Tells whether the integer lies in [0, limit), in one comparison."""
        return Int(self.builder, self.builder.icmp_unsigned("<", self.ir, self.like(limit)))

    def min(self, other: IntLike) -> Int:
        return Int(self.builder, self.builder.select((self < other).ir, self.ir, self.like(other)))

    def max(self, other: IntLike) -> Int:
        return Int(self.builder, self.builder.select((self > other).ir, self.ir, self.like(other)))

    def ceil_div(self, divisor: IntLike) -> Int:
        return (self + divisor - 1) // divisor


class Variable:
    """A mutable value of any type, which LLVM keeps in a register."""

    def __init__(self, code: Code, initial: ir.Value) -> None:
        self._builder = code.builder
        self._slot = code.reserve(initial.type)
        self.set(initial)

    def get(self) -> ir.Value:
        return self._builder.load(self._slot)

    def set(self, value: ir.Value) -> None:
        self._builder.store(value, self._slot)

    @property
    def value(self) -> Int:
        return Int(self._builder, self.get())

    @value.setter
    def value(self, value: Int) -> None:
        self.set(value.ir)


class Variables:
    """A fixed number of mutable values, which are read and written together."""

    def __init__(self, code: Code, initial: Iterable[ir.Value]) -> None:
        self.each = [Variable(code, value) for value in initial]

    def get(self) -> list[ir.Value]:
        return [variable.get() for variable in self.each]

    def set(self, values: Iterable[ir.Value]) -> None:
        for variable, value in zip(self.each, values, strict=True):
            variable.set(value)


class Code:
    """A place in a function where instructions are being added."""

    def __init__(self, builder: ir.IRBuilder, address_space: int = 0) -> None:
        self.builder, self._address_space = builder, address_space
        self._heap_blocks: list[Variable] = []  # each an address from `allocate`, or zero

    @classmethod
    def define(cls, module: ir.Module, name: str, result: ir.Type, arguments: int) -> Code:
        """Starts a C function of integer (or pointer) arguments."""
        function = ir.Function(module, ir.FunctionType(result, [I64] * arguments), name)
        return cls(ir.IRBuilder(function.append_basic_block()))

    @property
    def is_on_gpu(self) -> bool:
        return self._address_space != 0

    @property
    def arguments(self) -> list[Int]:
        return [Int(self.builder, argument) for argument in self.builder.function.args]

    def integer(self, value: IntLike | ir.Value) -> Int:
        """Converts a number, a pointer or a narrower integer to an Int."""
        if isinstance(value, Int):
            return value
        if isinstance(value, int):
            return Int(self.builder, I64(value))
        if isinstance(value.type, ir.PointerType):
            return Int(self.builder, self.builder.ptrtoint(value, I64))
        return Int(self.builder, self.builder.zext(value, I64))

    def variable(self, initial: IntLike) -> Variable:
        return Variable(self, self.integer(initial).ir)

    def choose(self, condition: Int, then: IntLike, otherwise: IntLike) -> Int:
        a, b = self.integer(then).ir, self.integer(otherwise).ir
        return Int(self.builder, self.builder.select(condition.ir, a, b))

    def flag(self, condition: Int) -> Int:
        return self.choose(condition, 1, 0)

    def divmod(self, dividend: Int, divisor: Int) -> tuple[Int, Int]:
        """Divides, but skips the slow instruction for a divisor of 1 or a quotient of 0."""
        quotient = self.variable(self.choose(divisor == 1, dividend, 0))
        with self.when((dividend >= divisor) & (divisor != 1)):
            quotient.value = dividend // divisor
        return quotient.value, dividend - quotient.value * divisor

    def narrow(self, number: Int) -> Int:
        """Truncates an Int to 32 bits, a GPU's native width."""
        return Int(self.builder, self.c_int(number))

    def pack(self, values: Sequence[ir.Value]) -> ir.Value:
        """Builds a vector from scalars."""
        vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
        for lane, value in enumerate(values):
            vector = self.builder.insert_element(vector, value, I32(lane))
        return vector

    def unpack(self, vector: ir.Value) -> list[ir.Value]:
        return [self.builder.extract_element(vector, I32(k)) for k in range(vector.type.count)]

    def shuffle(self, low: ir.Value, high: ir.Value, lanes: Iterable[int]) -> ir.Value:
        """Builds a vector from these lanes of the concatenation of two others."""
        picks = list(lanes)
        return self.builder.shuffle_vector(low, high, ir.VectorType(I32, len(picks))(picks))

    # Control flow

    def when(self, condition: Int, *, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def either(self, condition: Int, *, likely: bool | None = None) -> Any:
        """Opens an if-else: `with code.either(c) as (then, otherwise)`, and a `with` for each."""
        return self.builder.if_else(condition.ir, likely)

    @contextmanager
    def loop_while(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def range(self, start: IntLike, stop: IntLike, step: IntLike = 1) -> Iterator[Int]:
        counter = self.variable(start)
        with self.loop_while(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def give(self, result: IntLike) -> None:
        """Returns from the function, and frees what `allocate` took."""
        for block in self._heap_blocks:
            with self.when(block.value != 0):
                self.call("free", VOID, block.value)
        self.builder.ret(self.integer(result).ir)

    # Memory

    def reserve(self, kind: ir.Type) -> ir.Value:
        """Gives a pointer to stack memory that lives as long as the function."""
        # At the very top, because an allocation inside a loop would grow the stack.
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        slot = self.builder.alloca(kind)
        self.builder.position_at_end(block)
        return slot

    def stack(self, words: int) -> Int:
        """Gives the address of this many words of stack memory."""
        return self.integer(self.reserve(ir.ArrayType(I64, words)))

    def allocate(self, size: Int, on_failure: Callable[[], None], most_on_stack: int = 0) -> Int:
        """Allocates `size` bytes, which last until `give`. Call it outside loops and branches.

        A thread's stack may be small, so more than `most_on_stack` bytes come from the heap.
        `on_failure` emits the way out of the function for when the heap has no room.
        """
        block = self.variable(0)
        with self.when(~size.is_below(most_on_stack)):
            block.value = self.call_word("malloc", size)
            with self.when(block.value == 0, likely=False):
                on_failure()
        self._heap_blocks.append(block)
        if not most_on_stack:
            return block.value
        return self.choose(block.value == 0, self.stack(most_on_stack // WORD), block.value)

    def pointer(self, address: Int, kind: ir.Type, offset: IntLike = 0) -> ir.Value:
        start = self.builder.inttoptr(address.ir, I8.as_pointer(self._address_space))
        place = self.builder.gep(start, [self.integer(offset).ir])
        return self.builder.bitcast(place, kind.as_pointer(self._address_space))

    def load(
        self, address: Int, kind: ir.Type, offset: IntLike = 0, align: int | None = None
    ) -> ir.Value:
        return self.builder.load(self.pointer(address, kind, offset), align=align)

    def store(
        self, address: Int, value: ir.Value, offset: IntLike = 0, align: int | None = None
    ) -> None:
        self.builder.store(value, self.pointer(address, value.type, offset), align=align)

    def read(self, address: Int, offset: IntLike = 0, kind: ir.Type = I64) -> Int:
        """Loads the unsigned integer that lies `offset` bytes after `address`."""
        return self.integer(self.load(address, kind, offset))

    def word(self, address: Int, index: IntLike) -> Int:
        return self.read(address, index * WORD)

    def set_word(self, address: Int, index: IntLike, value: IntLike) -> None:
        self.store(address, self.integer(value).ir, index * WORD)

    def words(self, *values: IntLike) -> Int:
        """Stores these values in an array on the stack, and gives its address."""
        address = self.stack(len(values))
        for index, value in enumerate(values):
            self.set_word(address, index, value)
        return address

    def atomic(self, operation: str, address: Int, value: IntLike) -> Int:
        """Combines `value` into the word at `address`, and gives what was there."""
        place, operand = self.pointer(address, I64), self.integer(value).ir
        return self.integer(self.builder.atomic_rmw(operation, place, operand, "monotonic"))

    def prefetch(self, address: Int, level: int = 1) -> None:
        """Brings a line into the cache of this level, and into those beyond it."""
        for_reading, locality, as_data = I32(0), I32(4 - level), I32(1)
        place = self.pointer(address, I8)
        self.call("llvm.prefetch.p0", VOID, place, for_reading, locality, as_data)

    def symbol(self, name: str) -> Int:
        """Gives the address of data outside the module."""
        module = self.builder.module
        return self.integer(module.globals.get(name) or ir.GlobalVariable(module, I8, name))

    # Calls

    def call(self, target: str | Int, result: ir.Type, *args: IntLike | ir.Value) -> ir.Value:
        """Calls a function by name or by address."""
        values = [self.integer(a).ir if isinstance(a, Int | int) else a for a in args]
        signature = ir.FunctionType(result, [value.type for value in values])
        if isinstance(target, Int):
            function = self.builder.inttoptr(target.ir, signature.as_pointer())
        else:
            module = self.builder.module
            function = module.globals.get(target) or ir.Function(module, signature, target)
        return self.builder.call(function, values)

    def call_word(self, target: str | Int, *args: IntLike | ir.Value) -> Int:
        """Calls a function that returns a pointer or a size."""
        return self.integer(self.call(target, I64, *args))

    def call_int(self, target: str | Int, *args: IntLike | ir.Value) -> Int:
        """Calls a function that returns a C int, read as unsigned."""
        return self.integer(self.call(target, I32, *args))

    def c_int(self, value: Int) -> ir.Value:
        return self.builder.trunc(value.ir, I32)

    def assembly(
        self,
        text: str,
        constraints: str,
        result: ir.Type,
        args: Sequence[ir.Value],
        *,
        ordered: bool = False,
    ) -> ir.Value:
        """Emits inline assembly. An `ordered` one is never dropped, nor moved past another."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.asm(signature, text, constraints, args, side_effect=ordered)
