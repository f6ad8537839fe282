"""What a register holds while a program is followed, and under which conditions a block runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import islpy as isl

from ..llvm.module import Function
from ..polytopes import affine
from ..polytopes.affine import ALWAYS, NEVER, Integer
from .tree import Access, Array, Factor, Unknown


@dataclass(frozen=True)
class Opaque:
    """An integer or an address that is not known."""

    is_data: bool = True
    missing: frozenset[str] = frozenset()
    """If it is not data: the inputs whose values would determine it."""
    counters: frozenset[str] = frozenset()
    """If it is not data: the counters in which it is not affine."""
    variable: str = ""
    """The name by which the user could give it."""


DATA = Opaque()


class Pointer(NamedTuple):
    array: Array
    offset: Integer | Opaque


class PointerChoice(NamedTuple):
    """An address in one array or another, as when a loop swaps two buffers."""

    cases: tuple[tuple[isl.Set, Pointer], ...]


class Condition(NamedTuple):
    """The counter values for which it may be true, and those for which it may be false."""

    yes: isl.Set
    no: isl.Set
    decider: Opaque | None = None
    """If the two sets overlap: the unknown value that decides between them."""


class Carried(NamedTuple):
    """A float that one pass of a loop hands to the next."""

    counter: str
    register: str


class Dependence(NamedTuple):
    """How a float depends on an earlier one."""

    latency: int
    """Its latency, in additions."""
    is_sum: bool
    """Whether the earlier one was only added to, or compared and kept."""
    by: str = ""
    """The reduction's operator, "add" or "compare". A mix of the two is not a reduction."""


@dataclass(frozen=True, eq=False)
class Real:
    """A float, described by just enough of its history to recognise reductions and products."""

    sources: dict[Access | Carried, Dependence] = field(default_factory=dict)
    factors: tuple[Factor, ...] = ()
    """Its factors, if it is a product."""
    terms: tuple[tuple[Factor, ...], ...] = ()
    """The products that it is the sum of."""
    constant: float | None = None

    @property
    def as_factors(self) -> tuple[Factor, ...]:
        loads = tuple(source for source in self.sources if isinstance(source, Access))
        return self.factors or ((loads,) if loads else ())

    @property
    def carried(self) -> dict[Carried, Dependence]:
        return {source: path for source, path in self.sources.items() if isinstance(source, Carried)}


Value: TypeAlias = (
    Integer | Opaque | Pointer | PointerChoice | Condition | Real | Function | str | list["Value"]
)
"""A str is the symbol of a function defined elsewhere, and a list is a struct or a vector of integers."""


class Guard(NamedTuple):
    """The condition under which a block runs."""

    domain: isl.Set = ALWAYS
    weight: Fraction = Fraction(1)
    """The fraction of the time that the branches on data lead here, from `--set branch:LINE`."""
    branches: frozenset[tuple[Unknown, str]] = frozenset()
    """The branches on data that lead here, each with the edge taken."""
    share: Fraction = Fraction(1)
    """Divided at each branch and summed at each join, so that it shows when all paths have rejoined."""

    def only(self, domain: isl.Set) -> Guard:
        return self if domain is ALWAYS else self._replace(domain=self.domain.intersect(domain).coalesce())


def joined(guards: Sequence[Guard], before: Guard) -> Guard:
    """The guard after a join. `before` is the guard of the block's dominator."""
    if len(guards) == 1:
        return guards[0]
    if (share := sum(guard.share for guard in guards)) == before.share:
        return before
    branches = frozenset.intersection(*(guard.branches for guard in guards))
    weights = [guard.weight for guard in guards]
    if any(guard.branches != branches for guard in guards):
        branches |= {(unknown, "") for guard in guards for unknown, _ in guard.branches - branches}
        weights = [min(before.weight, sum(weights, Fraction(0)))]
    return Guard(affine.union(guard.domain for guard in guards), max(weights), branches, Fraction(share))


def opaque(*values: Value) -> Opaque:
    """The result of an operation on `values` that the trace cannot express."""
    missing: frozenset[str] = frozenset()
    counters: frozenset[str] = frozenset()
    variable, is_data = "", False
    for value in values:
        if isinstance(value, Pointer):
            value = value.offset
        elif isinstance(value, Condition):
            value = value.decider or Opaque(False, counters=affine.symbols(value.yes))
        if isinstance(value, Integer):
            if not any(isinstance(other, Opaque) for other in values):
                counters |= affine.symbols(value)
        elif isinstance(value, Opaque):
            missing |= value.missing
            counters |= value.counters
            is_data |= value.is_data
            variable = variable or value.variable
        else:
            is_data = True
    return Opaque(variable=variable) if is_data else Opaque(False, missing, counters)


def as_condition(value: Value) -> Condition:
    if isinstance(value, Condition):
        return value
    if isinstance(value, Integer):
        return negated(known_condition(affine.equal(value, 0)))
    return Condition(ALWAYS, ALWAYS, opaque(value))


def known_condition(domain: isl.Set) -> Condition:
    if domain is ALWAYS or domain is NEVER:
        return Condition(domain, NEVER if domain is ALWAYS else ALWAYS)
    return Condition(domain, domain.complement())


def negated(condition: Condition) -> Condition:
    return Condition(condition.no, condition.yes, condition.decider)


def same(a: Value, b: Value) -> bool:
    if isinstance(a, isl.PwAff) and isinstance(b, isl.PwAff):
        return a.plain_is_equal(b)
    if isinstance(a, Pointer) and isinstance(b, Pointer):
        return a.array is b.array and same(a.offset, b.offset)
    return a is b or (isinstance(a, int | Opaque) and isinstance(b, int | Opaque) and a == b)


def merged(cases: Sequence[tuple[isl.Set, Value]], decider: Opaque = DATA) -> Value:
    """The value of a phi or a select. Where the cases' domains overlap, it depends on `decider`."""
    values = [value for _, value in cases]
    if all(same(value, values[0]) for value in values):
        return values[0]
    if reals := [value for value in values if isinstance(value, Real)]:
        carried = [real.carried.keys() for real in reals]
        is_choice = any(sources != carried[0] for sources in carried) and not _are_disjoint(cases)
        return combined(reals, 0, "compare" if is_choice else "")
    if len(lists := [value for value in values if isinstance(value, list)]) == len(values):
        sets = [domain for domain, _ in cases]
        return [merged(list(zip(sets, fields, strict=True)), decider) for fields in zip(*lists, strict=True)]
    if any(isinstance(value, Condition) for value in values):
        pairs = [(domain, as_condition(value)) for domain, value in cases]
        yes = affine.union(domain.intersect(condition.yes) for domain, condition in pairs)
        no = affine.union(domain.intersect(condition.no) for domain, condition in pairs)
        deciders = [condition.decider for _, condition in pairs if condition.decider] or [decider]
        return Condition(yes, no, None if yes.is_disjoint(no) else opaque(*deciders))
    if pointers := [(domain, value) for domain, value in cases if isinstance(value, Pointer)]:
        array = pointers[0][1].array
        nulls = sum(isinstance(value, int) for value in values)  # A null pointer is never dereferenced.
        if len(pointers) + nulls < len(cases) or any(pointer.array is not array for _, pointer in pointers):
            is_choice = len(pointers) == len(cases) and _are_disjoint(cases)
            return PointerChoice(tuple(pointers)) if is_choice else decider
        return pointer_to(array, merged([(domain, pointer.offset) for domain, pointer in pointers], decider))
    integers = [(domain, value) for domain, value in cases if isinstance(value, Integer)]
    if not _are_disjoint(cases):
        return opaque(decider, *values)
    if len(integers) < len(cases):
        return opaque(*values)
    return affine.gist(affine.piecewise(integers), affine.union(domain for domain, _ in cases))


def _are_disjoint(cases: Sequence[tuple[isl.Set, Value]]) -> bool:
    return all(a.is_disjoint(b) or same(x, y) for i, (a, x) in enumerate(cases) for b, y in cases[:i])


def combined(values: Sequence[Real], latency: int, by: str | None) -> Real:
    """The result of a float operation. `by` is the reduction it can be part of: "" for any, or None."""
    sources: dict[Access | Carried, Dependence] = {}
    for value in values:
        for source, path in value.sources.items():
            other = sources.get(source, Dependence(0, True))
            kinds = {by, path.by, other.by} - {""}
            is_sum = other.is_sum and path.is_sum and by is not None and len(kinds) < 2
            longest = max(other.latency, path.latency + latency)
            sources[source] = Dependence(longest, is_sum, by or path.by or other.by)
    terms = (term for value in values for term in (*value.terms, value.factors) if len(term) > 1)
    return Real(sources, (), tuple(dict.fromkeys(terms)) if by in ("", "add") else ())


def pointer_to(array: Array, offset: Value) -> Pointer:
    return Pointer(array, offset if isinstance(offset, Integer | Opaque) else DATA)


def _at(domain: isl.Set, counter: str, number: Integer) -> isl.Set:
    return affine.project(domain.intersect(affine.equal(affine.symbol(counter), number)), counter)


def at_pass(value: Value, counter: str, number: Integer | None) -> Value:
    """`value` with `counter` set to `number`. If `number` is None, the pass depends on data."""
    if isinstance(value, isl.PwAff) and affine.involves(value, counter):
        return DATA if number is None else affine.substitute(value, counter, number)
    if isinstance(value, Pointer):
        return pointer_to(value.array, at_pass(value.offset, counter, number))
    if isinstance(value, PointerChoice):
        if number is None:
            return DATA
        cases = [
            (_at(domain, counter, number), at_pass(pointer, counter, number))
            for domain, pointer in value.cases
        ]
        return merged([case for case in cases if not case[0].is_empty()] or cases)
    if isinstance(value, Condition) and any(affine.involves(side, counter) for side in (value.yes, value.no)):
        if number is None:
            return as_condition(DATA)
        return Condition(_at(value.yes, counter, number), _at(value.no, counter, number), value.decider)
    if isinstance(value, list):
        return [at_pass(part, counter, number) for part in value]
    if isinstance(value, Real):
        return Real({source: path for source, path in value.carried.items() if source.counter != counter})
    if isinstance(value, Opaque) and counter in value.counters:
        return replace(value, counters=value.counters - {counter})
    return value
