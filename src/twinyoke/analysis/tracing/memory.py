"""The integers and addresses that a program keeps in memory: sizes in structs and globals, tables of rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from ..llvm.syntax import Type
from .tree import Array
from .values import DATA, Guard, Pointer, Value, merged, same

Cell: TypeAlias = tuple[Array, int | None, int]
"""An array, an offset in bytes (None for anywhere in it) and a size."""


class Write(NamedTuple):
    cell: Cell
    guard: Guard
    value: Value
    number: int


class Read(NamedTuple):
    cell: Cell
    type: Type
    value: Value
    oldest: int
    """The journal position of the oldest write that it depends on, or -1 for the initial contents."""


def overlap(a: Cell, b: Cell) -> bool:
    return a[0] is b[0] and (a[1] is None or b[1] is None or (a[1] < b[1] + b[2] and b[1] < a[1] + a[2]))


class MemoryJournal:
    """The writes in order, so that they can be undone. A mark is the journal's length at some moment."""

    def __init__(self, initial: Callable[[Array, int, Type], Value]) -> None:
        self._initial = initial
        self.journal: list[Write] = []
        self._by_array: defaultdict[Array, list[Write]] = defaultdict(list)
        self.reads: list[Read] = []

    def store(self, cell: Cell, guard: Guard, value: Value) -> None:
        write = Write(cell, guard, value, len(self.journal))
        self.journal.append(write)
        self._by_array[cell[0]].append(write)

    def forget(self, cells: Iterable[Cell], guard: Guard) -> None:
        for cell in cells:
            self.store(cell, Guard(guard.domain), DATA)

    def undo(self, mark: int) -> None:
        while len(self.journal) > mark:
            self._by_array[self.journal.pop().cell[0]].pop()

    def load(self, array: Array, offset: int, ir_type: Type, guard: Guard) -> Value:
        cell, rest, cases, oldest = (array, offset, ir_type.size), guard.domain, [], -1
        for write in reversed(self._by_array[array]):
            if not overlap(write.cell, cell) or rest.is_disjoint(write.guard.domain):
                continue
            is_zeros = isinstance(write.value, int) and not write.value and write.cell[1] is not None
            is_whole = write.cell == cell or (is_zeros and write.cell[2] > 8)
            cases.append((rest.intersect(write.guard.domain), write.value if is_whole else DATA))
            if (
                write.guard.branches <= guard.branches
                and (rest := rest.subtract(write.guard.domain)).is_empty()
            ):
                oldest = write.number
                break
        else:
            cases.append((rest, self._initial(array, offset, ir_type)))
        self.reads.append(Read(cell, ir_type, value := merged(cases), oldest))
        return value

    def cells(self, array: Array) -> list[Cell]:
        return list(dict.fromkeys(write.cell for write in self._by_array[array]))

    def holds_values(self, array: Array) -> bool:
        return any(not same(write.value, DATA) for write in self._by_array[array])

    def written(self, mark: int, arrays: int) -> list[Cell]:
        """The cells written since `mark`, in input arrays and in arrays whose number is below `arrays`."""
        cells = dict.fromkeys(write.cell for write in self.journal[mark:])
        return [cell for cell in cells if cell[0].is_input or cell[0].number < arrays]


def cell_at(address: Pointer, size: Value) -> Cell:
    if isinstance(address.offset, int) and isinstance(size, int):
        return address.array, address.offset, size
    return address.array, None, 0
