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
from .counts import Counts, TreeSum

Demand: TypeAlias = dict[tuple[OpClass, int], float]
"""Operations by class and size."""
_LINE, _VECTOR, _CONFLICTING = 64, 16, 1024
"""In bytes: a cache line; a vector register; the stride whose multiples cause conflict misses in a cache."""
_OVERLAPPED = 16
"""In loops of fewer passes, out-of-order execution overlaps the dependence chains of successive runs."""


class _Stream(NamedTuple):
    array: Array
    strides: tuple[int, ...]
    """In bytes, for each enclosing loop."""
    size: int


class LoopCosts:
    def __init__(self, counts: Counts, footprints: Footprints, seconds: Callable[[Work], float]) -> None:
        self._counts, self._footprints, self._seconds = counts, footprints, seconds
        self._per_run: dict[Statement, dict[tuple[OpClass, int], Fraction]] = {}
        self._seen: set[Node] = set()
        self._total = TreeSum(counts, lambda statement: self._per_run.get(statement, {}))
        root = footprints.root
        self._all_bytes = sum(
            footprints.distinct_bytes(root, array, "read", "written") for array in footprints.arrays(root)
        )

    def of(self, item: Item) -> list[Work]:
        """The work of the loops in `item`, without its library calls."""
        return [Work(op, "float64", float(number), size) for (op, size), number in self._total(item).items()]

    def scan(self, item: Item, loops: tuple[Node, ...] = ()) -> None:
        """Price the loops in `item`. Call this before `of`."""
        if isinstance(item, Call):
            self.scan(item.body)
        elif isinstance(item, Node) and not item.op and item not in self._seen:
            self._seen.add(item)
            loops = (*loops, item) if item.counter else loops
            statements = [s for s in item.items if isinstance(s, Statement) and self._counts.runs(s)]
            for statement in (s for s in statements if s.inner_counters):  # memcpy or memset
                moved = sum(access.size for access in statement.accesses)
                self._charge(
                    statement, {("loop_stream", _rounded(self._all_bytes)): moved * self._runs(statement)}
                )
            if body := [statement for statement in statements if not statement.inner_counters]:
                is_innermost = bool(item.counter) and all(
                    isinstance(child, Statement) for child in item.items
                )
                self._charge(body[0], self._body(body, loops, is_innermost))
            for inner in item.items:
                self.scan(inner, loops)

    def _runs(self, statement: Statement) -> float:
        return float(self._counts.runs(statement))

    def _charge(self, statement: Statement, demand: Demand) -> None:
        runs = self._counts.runs(statement)
        self._per_run[statement] = {key: Fraction(number) / runs for key, number in demand.items()}

    def _body(self, body: Sequence[Statement], loops: Sequence[Node], is_innermost: bool) -> Demand:
        operations: Counter[str] = Counter()
        streams: dict[_Stream, float] = {}
        chain = accesses = 0.0
        for statement in body:
            runs = self._runs(statement)
            for (kind, _), number in statement.operations.items():
                operations[kind] += round(number * runs)
            for access in statement.accesses:
                stream = self._stream(statement, access, loops)
                if access.size and (not is_innermost or stream.strides[-1]):
                    accesses += runs
                    streams[stream] = max(runs, streams.get(stream, 0))
            for update in statement.updates if is_innermost else ():
                target = update.target
                if target == loops[-1].counter or (
                    isinstance(target, Access) and not self._stream(statement, target, loops).strides[-1]
                ):
                    chain = max(chain, update.latency * runs)
        lanes = 1
        if is_innermost and not chain and not operations["function"]:
            is_dense = all(abs(stream.strides[-1]) == stream.size for stream in streams)
            if is_dense and streams and not self._footprints.is_sequential(loops[-1]):
                lanes = max(1, _VECTOR // max(stream.size for stream in streams))
        if chain and not self._footprints.is_sequential(loops[-1]):
            chain *= min(1.0, self._counts.trips(loops[-1]) / _OVERLAPPED)
        instructions = (operations.total() + accesses + max(map(self._runs, body))) / lanes
        memory: Demand = {}
        for stream, runs in streams.items() if loops else ():
            key, per_access = self._access_cost(stream, list(streams), loops)
            memory[key] = memory.get(key, 0.0) + per_access * runs
        bounds: list[Demand] = [
            {("loop_arithmetic", 1): instructions, ("loop_function", 1): operations["function"]},
            {("loop_chain", 1): chain},
            {("loop_divide", 1): (operations["divide"] + 2 * operations["sqrt"]) / lanes},
            memory,
        ]
        return max(bounds, key=self._time)

    def _time(self, demand: Demand) -> float:
        return sum(self._seconds(Work(op, "float64", n, size)) for (op, size), n in demand.items())

    def _stream(self, statement: Statement, access: Access, loops: Sequence[Node]) -> _Stream:
        if access.offset is None:  # An unknown subscript is priced as a stride longer than a cache line.
            return _Stream(access.array, (_LINE + 8,) * len(loops), access.size)
        slopes = affine.slopes(affine.gist(access.offset, statement.domain))
        return _Stream(access.array, tuple(slopes.get(loop.counter, 0) for loop in loops), access.size)

    def _access_cost(
        self, stream: _Stream, streams: Sequence[_Stream], loops: Sequence[Node]
    ) -> tuple[tuple[OpClass, int], float]:
        """The operation class and working-set size that price `stream`, and the operations per access."""
        trips, stride = [self._counts.trips(loop) for loop in loops], abs(stream.strides[-1])
        if stride >= _LINE:
            span = _rounded(min(self._all_bytes, stride * trips[-1]))
            return ("loop_stride" if stride % _CONFLICTING else "loop_conflict", span), 1

        def touched(other: _Stream, start: int) -> float:
            """The bytes that `other` touches in one run of the loops from depth `start` inward."""
            moving = (n for n, moves in zip(trips[start:], other.strides[start:], strict=True) if moves)
            return min(_LINE, max(other.size, abs(other.strides[-1]))) * math.prod(moving)

        reuse_distance = float(self._all_bytes)
        if reusing := [depth for depth, slope in enumerate(stream.strides) if not slope]:
            reuse_distance = min(reuse_distance, sum(touched(other, reusing[-1] + 1) for other in streams))
        return ("loop_stream", _rounded(reuse_distance)), max(stride, stream.size)


def _rounded(size: float) -> int:
    """Round down to two significant bits, so that there are few distinct sizes to price."""
    whole = max(1, int(size))
    drop = max(0, whole.bit_length() - 2)
    return whole >> drop << drop
