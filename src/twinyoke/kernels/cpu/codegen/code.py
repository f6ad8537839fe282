"""The function being generated: its arguments, scratch memory, loops and branches.

A kernel is ordinary Python that runs once, to emit code. So `for i in range(4)` and `if` unroll and
specialise, while `for i in code.range(n)` and `with code.when(c)` become loops and branches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_type_hints

from llvmlite import ir

from ..target import Target
from .values import (
    ADDRESS,
    F32,
    F64,
    I32,
    I64,
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    Variable,
    byte_size,
    call,
)

CACHE_LINE = 64

Word: TypeAlias = Any
"""A field of an argument record: an int where a kernel is launched, a Value where it is generated."""
Record = TypeVar("Record", bound=tuple[Any, ...])


class Header(NamedTuple):
    """Comes before a kernel's own arguments. All threads of a launch share it."""

    next_task: Word
    next_worker: Word
    tasks: Word
    scratch: Word
    scratch_per_worker: Word
    following_kernel: Word
    following_arguments: Word


@dataclass(frozen=True)
class Matrix:
    """A two-dimensional view of memory. Vectors run along a row."""

    start: Pointer
    row_stride: Index
    lanes: int
    column_stride: Index = 1

    @property
    def T(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.lanes, self.row_stride)

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start + row * self.row_stride + column * self.column_stride

    def offset(self, row: Index, column: Index = 0) -> Matrix:
        return Matrix(self.at(row, column), self.row_stride, self.lanes, self.column_stride)

    def scalar(self, row: Index, column: Index) -> Value:
        return self.at(row, column)[0]

    def __getitem__(self, place: tuple[Index, Index]) -> Value:
        return self.at(*place).load(0, self.lanes)

    def __setitem__(self, place: tuple[Index, Index], value: Value) -> None:
        self.at(*place)[0] = value


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple


class Code:
    """Emits `void kernel(int64 *arguments)`, which each thread of a launch calls once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.module = ir.Module()
        self._function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [ADDRESS]), "kernel")
        self._function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self._function.append_basic_block("entry"))
        self._continue_in(self._function.append_basic_block())
        self._words = Pointer(self.builder, self._function.args[0], I64)
        self._words_read = 0
        self._header = self.arguments(Header)
        worker = (self._words + Header._fields.index("next_worker")).take_next()
        self._scratch = self._header.scratch + worker * self._header.scratch_per_worker
        self._scratch_bytes = 0

    def _continue_in(self, block: ir.Block) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(block)

    def word(self) -> Value:
        """Read the next argument."""
        self._words_read += 1
        return self._words[self._words_read - 1]

    def arguments(self, record: type[Record]) -> Record:
        """Read the next record of arguments. Its fields are words, floats or records."""
        fields: list[Any] = []
        for kind in get_type_hints(record).values():
            if hasattr(kind, "_fields"):
                fields.append(self.arguments(kind))
                continue
            word = self.word()
            fields.append(word.bits_as(F64).to(F32) if kind is float else word)
        return record(*fields)

    def entry(self, record: type[Record], table: Value, index: Index) -> Record:
        """Read a record of words from the int64 table at the address `table`."""
        count = len(get_type_hints(record))
        start = self.pointer(table, I64) + index * count
        fields: list[Any] = [start[field] for field in range(count)]
        return record(*fields)

    def finish(self) -> str:
        """End the kernel and return its IR. A thread that finds no task left joins the next kernel."""
        with self.when(self._header.following_kernel > 0):
            self.call_kernel(
                self._header.following_kernel, self.pointer(self._header.following_arguments, I64)
            )
        self.builder.ret_void()
        size = ir.Function(self.module, ir.FunctionType(I64, []), "scratch_bytes")
        size.attributes.add("nounwind")
        ir.IRBuilder(size.append_basic_block()).ret(I64(self._scratch_bytes))
        return str(self.module)

    def integer(self, number: Index) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def real(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, F32(float(number)))

    def vector(self, number: Operand) -> Value:
        return self.real(number).splat(self.lanes)

    def lane_numbers(self, first: Index = 0) -> Value:
        """The 32-bit vector first, first + 1, ..."""
        numbers = ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes)))
        return Value(self.builder, numbers) + self.integer(first).to(I32)

    def pointer(self, address: Value, element: Type) -> Pointer:
        return Pointer(self.builder, self.builder.inttoptr(address.raw, ADDRESS), element)

    def table(self, numbers: Sequence[float]) -> Pointer:
        """Constant floats, stored with the machine code."""
        kind = ir.ArrayType(F32, len(numbers))
        stored = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        stored.global_constant, stored.linkage, stored.initializer = True, "private", kind(list(numbers))
        return self.pointer(Value(self.builder, self.builder.ptrtoint(stored, I64)), F32)

    def scratch(self, count: int, element: Type = F32) -> Pointer:
        """Uninitialised memory that belongs to this thread."""
        start = self.pointer(self._scratch + self._scratch_bytes, element)
        self._scratch_bytes += round_up(count * byte_size(element), CACHE_LINE)
        return start

    def matrix(self, rows: int, columns: int, element: Type = F32, *, skew: bool = False) -> Matrix:
        """A scratch matrix. `skew` pads its rows so that a column does not crowd into a few cache sets."""
        line = CACHE_LINE // byte_size(element)
        stride = columns + (line if skew and columns % (2 * line) == 0 else 0)
        return Matrix(self.scratch(rows * stride, element), stride, self.lanes_of(element))

    def lanes_of(self, element: Type) -> int:
        """Narrow types are widened to 32 bits for arithmetic, so only float64 has fewer."""
        return self.lanes // 2 if element == F64 else self.lanes

    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self._function.append_basic_block() for _ in range(3))
        self._continue_in(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        for _ in self.repeat_while(lambda: counter < stop):
            yield counter.get()
            counter.set(counter + step)

    def tasks(self) -> Iterator[Value]:
        """Take task numbers from the launch's queue until none is left."""
        return self.claims(self._words + Header._fields.index("next_task"), self._header.tasks)

    def claims(self, queue: Pointer, count: Value) -> Iterator[Value]:
        """Take numbers below `count` from a counter that threads share."""
        task = Variable(queue.take_next())
        for _ in self.repeat_while(lambda: task < count):
            yield task.get()
            task.set(queue.take_next())

    def call_kernel(self, address: Value, arguments: Pointer) -> None:
        self.builder.call(self.builder.inttoptr(address.raw, self._function.type), [arguments.raw])

    def pause(self) -> None:
        """Tell the core that this thread is spinning, so that its sibling gets the time."""
        if "neon" in self.target.features:
            call(self.builder, "llvm.aarch64.hint", ir.VoidType(), [I32(1)])
        else:
            call(self.builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    def call_if_given(self, address: Value) -> None:
        """A C function of no arguments, unless its address is zero."""
        with self.when(address > 0):
            kind = ir.FunctionType(ir.VoidType(), []).as_pointer()
            self.builder.call(self.builder.inttoptr(address.raw, kind), [])

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[AbstractContextManager[None], ...]]:
        """`with code.either(c) as (then, otherwise):`, and in it `with then:` and `with otherwise:`."""
        with self.builder.if_else(condition.raw) as branches:
            yield branches
