"""A piece of a program as the work that the cost model prices."""

import functools
from collections import Counter
from typing import cast

from twinyoke.planning.cost import MANTISSA_BITS, CannotRun, Work
from twinyoke.planning.machine import DType, OpClass
from twinyoke.planning.placement import Places
from twinyoke.planning.program import HOST

from ..data.footprints import Footprints
from ..tracing.arithmetic import LATENCIES
from ..tracing.tree import Call, Item, Node
from .counts import Counts
from .kinds import Kinds
from .loop_costs import LoopCosts

_THREADED: dict[str, OpClass] = {"factor": "lapack_factor", "triangular": "lapack_solve", "svd": "lapack_svd"}
_WORDS = {
    "factor": "a factorisation",
    "triangular": "a triangular solve",
    "svd": "an SVD",
    "matmul": "a product",
}
_THIN = 8
"""A routine of a smaller size, such as a product with a vector, is bound by memory."""


class Works:
    def __init__(self, counts: Counts, footprints: Footprints, kinds: Kinds, loops: LoopCosts) -> None:
        self._counts, self._footprints, self._kinds, self._loops = counts, footprints, kinds, loops
        self._bytes = footprints.summed_bytes
        self._routines = functools.cache(self._find_routines)

    def on_host(self, item: Item) -> list[Work]:
        """The work on the host, with the program as written."""
        return self._loops.of(item) + self._routines(item)

    def by_library(self, item: Item, places: Places) -> list[Work]:
        """On the host, with a tuned library in place of the loops that it has a routine for."""
        kind = self._kinds.of(item)
        if kind == "vector" or self._routines(item) or self._precision(item) not in ("float32", "float64"):
            return self.on_host(item)
        flops = float(sum(self._kinds.flops(item).values()))
        work = self._work(item, _THREADED.get(kind, "matmul"), flops)
        return [work] if places.can(HOST, work) else self.on_host(item)

    def on_device(self, item: Item, places: Places) -> list[Work]:
        """Raises CannotRun with the reason, if the first accelerator cannot do it."""
        kind, device, dtype = self._kinds.of(item), places[0], self._precision(item)
        if reason := self._counts.pinned(item):
            raise CannotRun(reason)
        if dtype not in MANTISSA_BITS:
            raise CannotRun(f"no accelerator computes in {dtype}")
        calls = max(0, round(self._kinds.launches(item)) - 1)
        operations = self._counts.operations(item)
        vector = float(sum(LATENCIES.get(name, 1) * number for (name, _), number in operations.items()))
        choices = [[self._work(item, "elementwise", vector, calls)]]
        if kind == "matmul":
            flops = float(self._kinds.flops(item)["matmul"])
            rest = max(0.0, vector - float(self._kinds.folded(item)) - flops)
            product = self._work(item, "matmul", flops, calls)
            after = [Work("elementwise", product.dtype, rest, 1)] if rest else []
            choices[:0] = [[product, *after], [product._replace(operations=flops + rest)]]
        elif kind != "vector":  # An accelerator that has a rate for it has a routine for it.
            op = "lapack_svd" if kind == "svd" else kind
            runs = round(self._counts.runs(item))
            choices = [[self._work(item, op, float(self._counts.flops(item)), max(0, runs - 1))]]
        for works in choices:
            if all(places.can(0, work) for work in works):
                return works
        first = choices[0][0]
        offered = sorted({offer for engine in device.engines for offer in engine.rates.get(first.op, ())})
        what = _WORDS.get(kind, "vector work")
        if not offered:
            raise CannotRun(f"it is {what}, which {device.name} has no engine for")
        hint = "; --lowest-precision allows a lower one" if kind == "matmul" else ""
        raise CannotRun(f"it is {what} in {dtype}, which {device.name} does in {' or '.join(offered)}{hint}")

    def _precision(self, item: Item) -> str:
        """The widest precision that has a tenth of the floating-point operations; float32 if none has."""
        used: Counter[str] = Counter()
        for (name, precision), number in self._counts.operations(item).items():
            used[precision] += 0 if name == "integer" else round(number)
        common = [name for name, number in used.items() if number and 10 * number >= used.total()]
        return max(common, key=lambda name: MANTISSA_BITS.get(cast(DType, name), 100), default="float32")

    def _work(self, item: Item, op: OpClass, operations: float, calls: int = 0) -> Work:
        runs, moved = float(self._counts.runs(item)), self._bytes(item, "read") + self._bytes(item, "written")
        dtype = cast(DType, self._precision(item))
        elements = self._bytes(item, "read", "written") / (8 if dtype == "float64" else 4)
        # The harmonic mean of a product's sides; or the order of a square matrix.
        size = 1.5 * operations / max(1.0, elements)
        if op.removeprefix("lapack_") in ("factor", "svd", "svdvals", "qr"):
            size = (operations / runs * (3 if "factor" in op else 3 / 8)) ** (1 / 3)
        return Work(op, dtype, operations, max(1.0, size), moved, calls)

    def _find_routines(self, item: Item) -> list[Work]:
        if isinstance(item, Call):
            runs = float(self._counts.runs(item))
            inner = self._routines(item.body)
            return [w._replace(operations=w.operations * runs, bytes=w.bytes * runs) for w in inner]
        if not isinstance(item, Node) or not self._counts.runs(item):
            return []
        if item.op:
            work = self._work(item, _THREADED.get(item.op, item.op), float(self._counts.flops(item)))
            if item.op == "elementwise" or (work.size < _THIN and item.op in ("matmul", "triangular")):
                size = work.bytes / float(self._counts.runs(item))
                return [Work("loop_stream", "float64", work.bytes, max(1.0, size))]
            return [work]
        merged: dict[tuple[OpClass, DType, int], Work] = {}
        for work in (work for inner in item.items for work in self._routines(inner)):
            key = work.op, work.dtype, round(work.size)
            other = merged.get(key, work._replace(operations=0.0, bytes=0.0))
            operations = work.operations + other.operations
            merged[key] = work._replace(operations=operations, bytes=work.bytes + other.bytes)
        return list(merged.values())
