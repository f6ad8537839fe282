"""How often each part of a program runs, and the operations and memory accesses of all those runs."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from typing import Generic, TypeVar

import islpy as isl

from ..polytopes.affine import symbols
from ..polytopes.counting import count
from ..tracing.tree import FLOPS, Call, Item, Node, Statement, Unknown

Key = TypeVar("Key", bound=Hashable)


class Counts:
    def __init__(self) -> None:
        self._points: dict[str, int] = {}
        self.runs = functools.cache(self._runs)
        self.operations = TreeSum(self, lambda statement: statement.operations)
        """By class and precision."""
        self.traffic = TreeSum(self, _traffic)
        """The bytes of all loads (False) and stores (True)."""
        self.passes = functools.cache(self._passes)
        """For each loop, by function and line: how often it runs, and its passes over all those runs."""
        self.unknowns = functools.cache(self._unknowns)
        self.pinned = functools.cache(self._pinned)

    def points(self, domain: isl.Set) -> int:
        if (key := str(domain)) not in self._points:
            self._points[key] = count(domain, sorted(symbols(domain)))
        return self._points[key]

    def _runs(self, item: Item) -> Fraction:
        return self.points(item.domain) * item.weight

    def trips(self, loop: Node) -> float:
        """The mean number of whole passes in a run."""
        return self.points(loop.passes) / max(1, self.points(loop.domain)) if loop.counter else 1.0

    def _passes(self, item: Item) -> dict[tuple[str, int], tuple[Fraction, Fraction]]:
        if isinstance(item, Statement) or not (runs := self.runs(item)):
            return {}
        if isinstance(item, Call):
            in_body = self.passes(item.body).items()
            return {key: (loop_runs * runs, passes * runs) for key, (loop_runs, passes) in in_body}
        total = {}
        if item.kind == "loop":
            passes = self.points(item.passes) * item.weight if item.counter else runs * item.unrolled_passes
            total[item.function, item.lines[0]] = runs, passes
        for key, (loop_runs, passes) in (pair for inner in item.items for pair in self.passes(inner).items()):
            before = total.get(key, (0, 0))
            total[key] = before[0] + loop_runs, before[1] + passes
        return total

    def flops(self, item: Item) -> Fraction:
        return sum((n for (kind, _), n in self.operations(item).items() if kind in FLOPS), Fraction(0))

    def _unknowns(self, item: Item) -> tuple[Unknown, ...]:
        if isinstance(item, Statement) or not self.runs(item):
            return ()
        if isinstance(item, Call):
            return self.unknowns(item.body)
        inner = (unknown for child in item.items for unknown in self.unknowns(child))
        return tuple(dict.fromkeys((*item.unknowns, *inner)))

    def omits_work(self, item: Item) -> bool:
        return any(unknown.counted == "left out" for unknown in self.unknowns(item))

    def _pinned(self, item: Item) -> str:
        if isinstance(item, Statement) or not self.runs(item):
            return ""
        if isinstance(item, Call):
            return self.pinned(item.body)
        return item.pinned or next(filter(None, map(self.pinned, item.items)), "")


class TreeSum(Generic[Key]):
    """Sums a quantity over all runs of the statements in an item. `per_run` gives it for one run."""

    def __init__(self, counts: Counts, per_run: Callable[[Statement], Mapping[Key, int | Fraction]]) -> None:
        self._counts, self._per_run = counts, per_run
        self._known: dict[Item, dict[Key, Fraction]] = {}

    def __call__(self, item: Item) -> dict[Key, Fraction]:
        if item not in self._known:
            total: dict[Key, Fraction] = {}
            if isinstance(item, Node):
                for child in item.items:
                    for key, value in self(child).items():
                        total[key] = total.get(key, 0) + value
            elif (per_run := self(item.body) if isinstance(item, Call) else self._per_run(item)) and (
                runs := self._counts.runs(item)
            ):
                total = {key: value * runs for key, value in per_run.items() if value}
            self._known[item] = total
        return self._known[item]


def _traffic(statement: Statement) -> Counter[bool]:
    result: Counter[bool] = Counter()
    for access in statement.accesses:
        result[access.writes] += access.size if access.is_float or access.array.is_bulk else 0
    return result
