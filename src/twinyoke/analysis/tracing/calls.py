"""Calls of the module's own functions. A recursive one is followed once for each set of sizes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..llvm.module import Function
from ..llvm.syntax import Type
from ..polytopes.affine import Integer
from .library import call_unknown
from .memory import Cell, Read
from .recorder import Recorder
from .tree import Array, Call, Node, Statement
from .values import DATA, Guard, Opaque, Pointer, Real, Value, opaque, same

MAX_DEPTH, MAX_BODIES = 100, 1000
Follow = Callable[[Function, Sequence[Value]], tuple[Node, Value]]


class _Shared(NamedTuple):
    body: Node
    result: Value
    formals: list[Array]
    reads: list[Read]
    """The body can be reused for any call at which these reads give the same values."""
    writes: list[Cell]


class Calls:
    def __init__(self, recorder: Recorder, follow: Follow) -> None:
        self._recorder, self._follow = recorder, follow
        self._shared: dict[Hashable, _Shared] = {}
        self._stack: list[Function] = []
        self._open: set[Hashable] = set()

    def call(self, function: Function, returns: Type, arguments: Sequence[Value]) -> Value:
        recorder = self._recorder
        arguments = arguments[: len(function.parameters)]
        if len(arguments) < len(function.parameters):
            raise ValueError(f"the call of {function.name} at line {recorder.line} has too few arguments")
        if function.is_recursive and any(caller.is_recursive for caller in self._stack):
            return self._recur(function, returns, arguments)
        node, result = self.enter(function, arguments)
        parent = recorder.node
        if all(isinstance(item, Statement) and not item.inner_counters for item in node.items):
            parent.items += node.items  # A helper with no loop is no task.
            parent.unknowns += node.unknowns
            parent.pinned = parent.pinned or node.pinned
        else:
            parent.items.append(node)
        return result

    def enter(self, function: Function, arguments: Sequence[Value]) -> tuple[Node, Value]:
        self._stack.append(function)
        try:
            return self._follow(function, arguments)
        finally:
            self._stack.pop()

    def _is_movable(self, value: Value) -> bool:
        """Whether `value` points to plain data, so that the callee's work does not depend on the address."""
        if not (isinstance(value, Pointer) and isinstance(value.offset, Integer)):
            return False
        array, recorder = value.array, self._recorder
        debug = recorder.inputs.module.debug
        member = debug.member(array.source_type, 0)
        if array.text or debug.pointee(array.source_type) or (member and not member.path.startswith("[")):
            return False
        return array not in recorder.inputs.consulted and not recorder.memory.holds_values(array)

    def _recur(self, function: Function, returns: Type, arguments: Sequence[Value]) -> Value:
        recorder, memory = self._recorder, self._recorder.memory
        movable = {
            position: value
            for position, value in enumerate(arguments)
            if isinstance(value, Pointer) and self._is_movable(value)
        }
        fixed = [DATA if position in movable else _fixed(value) for position, value in enumerate(arguments)]
        key = function, len(recorder.counters), tuple(movable), *map(_key, fixed)
        if key in self._open or len(self._stack) > MAX_DEPTH:
            cause = "on data" if key in self._open else f"more than {MAX_DEPTH} deep"
            what = f"{function.name}, which recurs {cause}"
            return call_unknown(recorder, function.name, what, returns, arguments)
        if not ((shared := self._shared.get(key)) and all(map(self._still_holds, shared.reads))):
            if len(self._shared) > MAX_BODIES:
                raise ValueError(
                    f"{function.name} recurs with more than {MAX_BODIES:,} different sets of integers: "
                    "choose a smaller size, or pass addresses and lengths in place of first and last indices"
                )
            journal_mark, reads_mark = len(memory.journal), len(memory.reads)
            arrays = len(recorder.inputs.arrays)
            names = (pointer.array.name for pointer in movable.values())
            formals = [recorder.inputs.new_array(name, is_input=False) for name in names]
            for position, formal in zip(movable, formals, strict=True):
                fixed[position] = Pointer(formal, 0)
            self._open.add(key)
            try:
                with recorder.inside(recorder.node):
                    recorder.guard = Guard()
                    body, result = self.enter(function, fixed)
            finally:
                self._open.remove(key)
            older = (read for read in memory.reads[reads_mark:] if read.oldest < journal_mark)
            reads = {
                read.cell: read for read in older if read.cell[0].is_input or read.cell[0].number < arrays
            }
            writes = memory.written(journal_mark, arrays + len(formals))
            memory.undo(journal_mark)
            if not isinstance(result, int | Opaque):
                result = Real() if isinstance(result, Real) else DATA
            shared = self._shared[key] = _Shared(body, result, formals, list(reads.values()), writes)
        actuals = {}
        for formal, (array, offset) in zip(shared.formals, movable.values(), strict=True):
            assert isinstance(offset, Integer)
            actuals[formal], array.is_bulk = (array, offset), array.is_bulk or formal.is_bulk
        cells = [(actuals[cell[0]][0], None, 0) if cell[0] in actuals else cell for cell in shared.writes]
        memory.forget(cells, recorder.guard)
        recorder.report_branches()
        recorder.node.items.append(Call(shared.body, recorder.guard.domain, recorder.guard.weight, actuals))
        return shared.result

    def _still_holds(self, read: Read) -> bool:
        array, offset, _ = read.cell
        assert offset is not None
        return same(self._recorder.memory.load(array, offset, read.type, self._recorder.guard), read.value)


def _fixed(value: Value) -> Value:
    """`value` without its dependence on the caller's loop counters."""
    if isinstance(value, Real):
        return Real(constant=value.constant)
    if isinstance(value, Pointer):
        return value if isinstance(value.offset, int) else Pointer(value.array, opaque(value))
    return value if isinstance(value, int | Opaque | Function | str) else opaque(value)


def _key(value: Value) -> Hashable:
    assert not isinstance(value, list)
    return ("float", value.constant) if isinstance(value, Real) else value
