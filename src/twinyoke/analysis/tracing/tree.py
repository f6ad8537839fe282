"""What a program does: a tree of functions and loops, whose leaves are statements.

A statement runs once for each point of its iteration domain: a set over the enclosing loops' counters.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import islpy as isl

from twinyoke.planning.machine import OpClass

from ..polytopes.affine import NEVER, Integer, project

FLOPS = ("add", "multiply", "divide", "sqrt", "function", "external")
"""The classes of operation that count as floating-point ones. Others are compare, convert and integer."""


@dataclass(frozen=True)
class Unknown:
    """A count that the program's text does not settle."""

    function: str
    line: int
    what: str
    option: str
    """The `--set` that supplies it."""
    counted: Literal["left out", "at its most", "no size"]
    """How the reported figures treat it."""


@dataclass(eq=False)
class Array:
    """An allocation, or what an argument points to. No two are taken to overlap."""

    name: str
    number: int
    """Arrays are numbered in the order in which the trace meets them."""
    size: int | None = None
    is_input: bool = False
    """Whether it holds values before the entry function begins."""
    outlives: bool = True
    """Whether anything can read it after the entry function."""
    source_type: str = ""
    text: bytes = b""
    found_in: Array | None = None
    """The struct or the table of rows that its address was read from. One array stands for all the rows."""
    is_bulk: bool = False
    """Whether it is indexed by a variable, which shows that it holds data and not sizes."""


@dataclass(eq=False)
class Access:
    array: Array
    offset: Integer | None
    """In bytes. None is anywhere in the array."""
    size: int
    writes: bool
    is_float: bool = True
    accumulates: bool = False
    """Whether it is the read or the write of a value that is only added to."""


Factor: TypeAlias = tuple[Access, ...]
"""The loads that one factor of a product is computed from."""


class Update(NamedTuple):
    """A recurrence: a value computed from its earlier value, with a latency measured in additions."""

    latency: int
    terms: tuple[tuple[Factor, ...], ...]
    """If it is a sum: the products that are added."""
    target: Access | str
    """Its place in memory, or the counter of the loop that carries it in a register."""


@dataclass(eq=False)
class Statement:
    domain: isl.Set
    weight: Fraction
    inner_counters: tuple[str, ...] = ()
    """The counters of the implicit loops of a library call."""
    operations: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By class and precision."""
    accesses: list[Access] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    @property
    def outer_domain(self) -> isl.Set:
        """The domain with the inner counters projected out."""
        return functools.reduce(project, self.inner_counters, self.domain)


@dataclass(eq=False)
class Node:
    kind: Literal["function", "loop", "routine"]
    name: str
    function: str
    lines: tuple[int, int]
    domain: isl.Set
    """The values of the enclosing counters for which it is entered."""
    weight: Fraction
    items: list[Item] = field(default_factory=list)
    counter: str = ""
    """A loop's counter. Empty for an unrolled loop and for other nodes."""
    passes: isl.Set = field(default_factory=lambda: NEVER)
    """The values of the counter for which the body runs to its end."""
    unrolled_passes: int = 0
    """The number of passes of an unrolled loop."""
    carries: bool = False
    """Whether a register or an integer in memory carries a dependence from one pass to the next."""
    recurs: bool = False
    """Whether it is a call of a recursive function."""
    op: OpClass | None = None
    """The operation class, if it is a BLAS or LAPACK routine."""
    call: str = ""
    """The equivalent `twinyoke.linalg` call, if there is one, without its closing bracket."""
    pinned: str = ""
    """The reason why it must run on the host, or ""."""
    unknowns: list[Unknown] = field(default_factory=list)


@dataclass(eq=False)
class Call:
    """A call of a recursive function. Calls that differ only in their addresses share one body."""

    body: Node
    domain: isl.Set
    weight: Fraction
    actuals: dict[Array, tuple[Array, Integer]]
    """For each of the body's formal arrays, the actual array and the offset into it."""


Item: TypeAlias = Statement | Node | Call


def walk(item: Item) -> Iterator[Item]:
    """`item` and its descendants in preorder, without entering the shared bodies of recursive calls."""
    yield item
    for inner in item.items if isinstance(item, Node) else ():
        yield from walk(inner)


def walk_all(root: Item) -> Iterator[Item]:
    """Like `walk`, but also visits each shared body once, before the first call of it."""
    seen: set[Node] = set()

    def visit(start: Item) -> Iterator[Item]:
        for item in walk(start):
            if isinstance(item, Call) and item.body not in seen:
                seen.add(item.body)
                yield from visit(item.body)
            yield item

    return visit(root)
