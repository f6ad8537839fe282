"""What loops cost one core, as a compiler leaves them at -O2 without -ffast-math or -march.

A loop's body takes the longest of: issuing its instructions, its chain of dependent operations, its
divisions, and its memory accesses at the level of the cache that their reuse fits in.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from twinyoke.planning.cost import Work
from twinyoke.planning.machine import OpClass

from ..data.footprints import Footprints
from ..polytopes import affine
from ..tracing.tree import Access, Array, Call, Item, Node, Statement
from .counts import Counts, Total

Demand: TypeAlias = dict[tuple[OpClass, int], float]
"""Operations by class and size."""
_LINE, _VECTOR, _CONFLICTING = 64, 16, 1024
"""Bytes of a cache line; of a vector register; of a stride whose multiples crowd into few sets of a cache."""
_OVERLAPPED = 16
"""A core runs ahead into the next run of a loop that is shorter, so that its chains overlap."""


class _Stream(NamedTuple):
    array: Array
    steps: tuple[int, ...]
    """In bytes, for each loop around it."""
    size: int


class LoopCosts:
    def __init__(self, counts: Counts, footprints: Footprints, seconds: Callable[[Work], float]) -> None:
        self._counts, self._footprints, self._seconds = counts, footprints, seconds
        self._each: dict[Statement, dict[tuple[OpClass, int], Fraction]] = {}
        self._seen: set[Node] = set()
        self._total = Total(counts, lambda own: self._each.get(own, {}))
        root = footprints.root
        self._all_bytes = sum(
            footprints.distinct_bytes(root, array, "read", "written") for array in footprints.arrays(root)
        )

    def of(self, item: Item) -> list[Work]:
        """Without its library calls."""
        return [Work(op, "float64", float(own), size) for (op, size), own in self._total(item).items()]

    def scan(self, item: Item, loops: tuple[Node, ...] = ()) -> None:
        """This comes before any question about `item`."""
        if isinstance(item, Call):
            self.scan(item.body)
        elif isinstance(item, Node) and not item.op and item not in self._seen:
            self._seen.add(item)
            loops = (*loops, item) if item.counter else loops
            statements = [own for own in item.items if isinstance(own, Statement) and self._counts.runs(own)]
            for own in (own for own in statements if own.extra):  # memcpy or memset
                moved = sum(access.size for access in own.accesses)
                self._charge(own, {("loop_stream", _rounded(self._all_bytes)): moved * self._runs(own)})
            if body := [own for own in statements if not own.extra]:
                is_innermost = bool(item.counter) and all(isinstance(own, Statement) for own in item.items)
                self._charge(body[0], self._body(body, loops, is_innermost))
            for inner in item.items:
                self.scan(inner, loops)

    def _runs(self, statement: Statement) -> float:
        return float(self._counts.runs(statement))

    def _charge(self, statement: Statement, demand: Demand) -> None:
        runs = self._counts.runs(statement)
        self._each[statement] = {key: Fraction(own) / runs for key, own in demand.items()}

    def _body(self, body: Sequence[Statement], loops: Sequence[Node], is_innermost: bool) -> Demand:
        operations: Counter[str] = Counter()
        streams: dict[_Stream, float] = {}
        chain = accesses = 0.0
        for own in body:
            runs = self._runs(own)
            for (kind, _), number in own.operations.items():
                operations[kind] += round(number * runs)
            for access in own.accesses:
                stream = self._stream(own, access, loops)
                if access.size and (not is_innermost or stream.steps[-1]):
                    accesses += runs
                    streams[stream] = max(runs, streams.get(stream, 0))
            for update in own.updates if is_innermost else ():
                target = update.target
                if target == loops[-1].counter or (
                    isinstance(target, Access) and not self._stream(own, target, loops).steps[-1]
                ):
                    chain = max(chain, update.steps * runs)
        lanes = 1
        if is_innermost and not chain and not operations["function"]:
            is_dense = all(abs(own.steps[-1]) == own.size for own in streams)
            if is_dense and streams and not self._footprints.is_sequential(loops[-1]):
                lanes = max(1, _VECTOR // max(own.size for own in streams))
        if chain and not self._footprints.is_sequential(loops[-1]):
            chain *= min(1.0, self._counts.trips(loops[-1]) / _OVERLAPPED)
        instructions = (operations.total() + accesses + max(map(self._runs, body))) / lanes
        memory: Demand = {}
        for stream, runs in streams.items() if loops else ():
            key, each = self._accessing(stream, list(streams), loops)
            memory[key] = memory.get(key, 0.0) + each * runs
        bounds: list[Demand] = [
            {("loop_arithmetic", 1): instructions, ("loop_function", 1): operations["function"]},
            {("loop_chain", 1): chain},
            {("loop_divide", 1): (operations["divide"] + 2 * operations["sqrt"]) / lanes},
            memory,
        ]
        return max(
            bounds,
            key=lambda own: sum(self._seconds(Work(op, "float64", n, size)) for (op, size), n in own.items()),
        )

    def _stream(self, statement: Statement, access: Access, loops: Sequence[Node]) -> _Stream:
        if access.offset is None:  # Anywhere, which is as bad as a long stride.
            return _Stream(access.array, (_LINE + 8,) * len(loops), access.size)
        steps = affine.slopes(affine.within(access.offset, statement.where))
        return _Stream(access.array, tuple(steps.get(own.counter, 0) for own in loops), access.size)

    def _accessing(
        self, stream: _Stream, streams: Sequence[_Stream], loops: Sequence[Node]
    ) -> tuple[tuple[OpClass, int], float]:
        """The class and size of its accesses, and the operations of each."""
        trips, step = [self._counts.trips(own) for own in loops], abs(stream.steps[-1])
        if step >= _LINE:
            span = _rounded(min(self._all_bytes, step * trips[-1]))
            return ("loop_stride" if step % _CONFLICTING else "loop_conflict", span), 1

        def touched(own: _Stream, start: int) -> float:
            """In a pass of the loop before `start`."""
            moving = (n for n, moves in zip(trips[start:], own.steps[start:], strict=True) if moves)
            return min(_LINE, max(own.size, abs(own.steps[-1]))) * math.prod(moving)

        between = float(self._all_bytes)
        if reusing := [at for at, own in enumerate(stream.steps) if not own]:
            between = min(between, sum(touched(own, reusing[-1] + 1) for own in streams))
        return ("loop_stream", _rounded(between)), max(step, stream.size)


def _rounded(size: float) -> int:
    """To two bits, so that there are few sizes."""
    whole = max(1, int(size))
    drop = max(0, whole.bit_length() - 2)
    return whole >> drop << drop
