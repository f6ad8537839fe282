"""The state of a trace, and the loads, stores and operations that are written into its tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ..llvm.module import Function
from ..llvm.syntax import Type
from ..polytopes import affine
from ..polytopes.affine import Integer
from .arithmetic import offset_by, unknown_of
from .inputs import Inputs
from .memory import MemoryJournal, cell_at
from .settings import Settings
from .tree import FLOPS, Access, Node, Statement, Unknown, Update
from .values import DATA, Carried, Dependence, Guard, Opaque, Pointer, PointerChoice, Real, Value, opaque

_FORWARDING = 2
"""The latency of reading what was just stored, in additions."""
_LARGEST_STRUCT, _LARGEST_SHAPE = 256, 64


class Recorder:
    def __init__(self, entry: Function, settings: Settings) -> None:
        self.settings, self.inputs = settings, Inputs(entry, settings)
        self.memory = MemoryJournal(self.inputs.initial)
        self.guard, self.function, self.line = Guard(), entry, 0
        self.node = self.new_node("function", "")
        self.counters: list[str] = []
        self.nonaffine: set[str] = set()
        """The counters in which some bound or subscript is not affine."""
        self.scanned: set[Carried] = set()
        """The running values that every pass stores, which makes them scans and not reductions."""

    def new_node(self, kind: Literal["function", "loop", "routine"], name: str) -> Node:
        lines = self.line, self.line
        return Node(kind, name, self.function.name, lines, self.guard.domain, self.guard.weight)

    @contextmanager
    def inside(self, node: Node) -> Iterator[Node]:
        before = self.node, self.guard, self.function, self.line
        self.node = node
        try:
            yield node
        finally:
            self.node, self.guard, self.function, self.line = before

    @contextmanager
    def counting(self, counter: str) -> Iterator[None]:
        self.counters.append(counter)
        try:
            yield
        finally:
            self.counters.pop()

    def statement(self) -> Statement:
        last, guard = self.node.items[-1] if self.node.items else None, self.guard
        if not (isinstance(last, Statement) and last.domain is guard.domain and last.weight == guard.weight):
            self.node.items.append(last := Statement(guard.domain, guard.weight))
        return last

    def count(self, kind: str, precision: str, times: int = 1) -> None:
        self.statement().operations[kind, precision] += times
        if kind in FLOPS:
            self.report_branches()

    def report_branches(self) -> None:
        self.node.unknowns += [unknown for unknown, _ in self.guard.branches if unknown.option]

    def unknown(
        self, what: str, option: str, counted: Literal["left out", "at its most", "no size"]
    ) -> Unknown:
        return Unknown(self.function.name, self.line, what, f"--set {option}", counted)

    def pin(self, reason: str) -> None:
        self.report_branches()
        self.node.pinned = self.node.pinned or f"{reason} at line {self.line}"

    def require(self, value: Opaque) -> None:
        """Note that a count depends on `value`: its missing inputs must be given, or its loops unrolled."""
        self.settings.missing |= value.missing
        self.nonaffine |= value.counters

    def touch(
        self, address: Value, size: int, writes: bool, is_float: bool, span: Statement | None = None
    ) -> Access | None:
        """Record an access in the current statement, or in `span`, a statement that has inner counters."""
        if isinstance(address, PointerChoice):
            guard, found = self.guard, None
            for domain, pointer in address.cases:
                self.guard = guard.only(domain)
                inner = span and Statement(span.domain.intersect(domain), span.weight, span.inner_counters)
                self.node.items += [inner] if inner else []
                found = self.touch(pointer, size, writes, is_float, inner)
            self.guard = guard
            return found
        if not isinstance(address, Pointer):
            self.require(opaque(address))
            self.pin("it uses an address that cannot be traced to an array")
            what = "an address that cannot be traced to an array"
            self.node.unknowns.append(Unknown(self.function.name, self.line, what, "", "no size"))
            return None
        array, offset = address
        if isinstance(offset, Integer) and not is_float and 0 < (array.size or 0) <= _LARGEST_SHAPE:
            # A small integer array may hold sizes, so the loops that index it are unrolled.
            self.nonaffine |= affine.symbols(offset)
        else:
            array.is_bulk |= not isinstance(offset, int)
        if writes and not isinstance(offset, int):
            self.report_branches()
        if isinstance(offset, Opaque):
            self.require(offset)
            array.size = self.settings.whole(f"bytes:{array.name}") or array.size
            cause = "depends on data" if offset.is_data else "is not affine"
            what, option = f"a subscript of {array.name} that {cause}", f"bytes:{array.name}=N"
            if self.settings.text(f"bytes:{array.name}") is None:
                self.node.unknowns.append(self.unknown(what, option, "no size"))
        access = Access(array, None if isinstance(offset, Opaque) else offset, size, writes, is_float)
        (span or self.statement()).accesses.append(access)
        return access

    def load(self, address: Value, ir_type: Type) -> Value:
        if ir_type.kind == "struct" or (ir_type.kind == "array" and ir_type.size <= _LARGEST_STRUCT):
            return [self.load(offset_by(address, offset), member) for offset, member in ir_type.members]
        access = self.touch(address, ir_type.size, False, "float" in ir_type.name)
        if "float" in ir_type.name:
            return Real({access: Dependence(0, True)}, ((access,),)) if access else Real()
        if not isinstance(address, Pointer) or ir_type.kind not in ("int", "ptr"):
            return unknown_of(ir_type)
        array, offset = address
        value = self.memory.load(array, offset, ir_type, self.guard) if isinstance(offset, int) else DATA
        is_table = (
            not isinstance(offset, int) or (array, None, 0) in self.memory.cells(array) or array.is_bulk
        )
        if ir_type.kind == "ptr" and isinstance(value, Opaque) and is_table:
            return self.inputs.pointer_in(array, offset)
        return Opaque(variable=array.name) if value is DATA and array.size == ir_type.size else value

    def store(self, address: Value, ir_type: Type, value: Value) -> None:
        if isinstance(value, list) and ir_type.kind in ("struct", "array"):
            for (offset, part), inner in zip(ir_type.members, value, strict=True):
                self.store(offset_by(address, offset), part, inner)
            return
        access = self.touch(address, ir_type.size, True, "float" in ir_type.name)
        if access and isinstance(value, Real):
            self._note_updates(access, value)
            # A lone float keeps its value, since Fortran's BLAS takes beta by address.
            if isinstance(address, Pointer) and address.array.size == ir_type.size:
                self.memory.store(cell_at(address, ir_type.size), self.guard, Real(constant=value.constant))
        elif isinstance(address, Pointer):
            cell = cell_at(address, ir_type.size)
            self.memory.store(cell, self.guard, DATA if cell[1] is None else value)

    def _note_updates(self, store: Access, value: Real) -> None:
        innermost = self.counters[-1] if self.counters else ""
        for source, path in value.sources.items():
            if isinstance(source, Carried):
                if store.offset is None or affine.involves(store.offset, source.counter):
                    self.scanned.add(source)
            elif source.array is store.array and source.offset is not None and store.offset is not None:
                behind = affine.subtract(store.offset, source.offset)
                if isinstance(behind, int) and not behind:
                    source.accumulates = store.accumulates = path.is_sum
                    terms = value.terms if path.is_sum else ()
                    self.statement().updates.append(Update(path.latency, terms, store))
                elif isinstance(behind, int) and behind == affine.slopes(store.offset).get(innermost):
                    self.statement().updates.append(Update(path.latency + _FORWARDING, (), innermost))

    def span(self, *bounds: tuple[str, Integer, Integer]) -> Statement:
        """Add a statement inside implicit loops, each given as (counter, start, end)."""
        domain = self.guard.domain
        for name, start, end in bounds:
            domain = domain.intersect(affine.between(start, affine.symbol(name), end))
        statement = Statement(domain.coalesce(), self.guard.weight, tuple(name for name, _, _ in bounds))
        self.node.items.append(statement)
        return statement

    def fill(self, target: Value, source: Value, size: Value) -> None:
        """memcpy; or memset, if `source` is a number."""
        places = [(target, True)] if isinstance(source, Integer) else [(source, False), (target, True)]
        for address, writes in places:
            if isinstance(size, int) and size <= _LARGEST_STRUCT:
                self.touch(address, size, writes, False) if size > 0 else None
            elif isinstance(size, Integer):
                remainders = ((width, affine.modulo(size, width)) for width in (8, 4, 1))
                itemsize = next(width for width, left in remainders if isinstance(left, int) and not left)
                span = self.span(("x0", 0, affine.floor_divide(size, itemsize)))
                element = offset_by(address, affine.scale(affine.symbol("x0"), itemsize))
                self.touch(element, itemsize, writes, False, span)
            else:
                self.touch(offset_by(address, size), 1, writes, False)
        if not isinstance(target, Pointer):
            return
        is_zeros = isinstance(source, int) and not source
        cell, memory = cell_at(target, size), self.memory
        memory.store(cell, self.guard, 0 if is_zeros and cell[1] is not None else DATA)
        if isinstance(source, Pointer) and isinstance(source.offset, int) and cell[1] is not None:
            for _, offset, length in memory.cells(source.array):
                if offset is not None and 0 <= offset - source.offset <= cell[2] - length and length <= 8:
                    value = memory.load(source.array, offset, Type("int", "int64", length), self.guard)
                    memory.store((target.array, cell[1] + offset - source.offset, length), self.guard, value)
