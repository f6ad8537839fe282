"""Work as a task graph. Tasks are listed in a valid order; their regions imply the dependencies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .cost import Work

Span: TypeAlias = tuple[int, int]


def length(span: Span) -> int:
    return span[1] - span[0]


class Region(NamedTuple):
    """A rectangle of a named array."""

    array: str
    rows: Span
    columns: Span

    @property
    def shape(self) -> tuple[int, int]:
        return length(self.rows), length(self.columns)

    @property
    def elements(self) -> int:
        return (self.rows[1] - self.rows[0]) * (self.columns[1] - self.columns[0])

    def __str__(self) -> str:
        return f"{self.array}[{self.rows[0]}:{self.rows[1]}, {self.columns[0]}:{self.columns[1]}]"


class Task(NamedTuple):
    """One call, `op(changes, *reads, **options)`, which updates the region `changes` in place."""

    op: str
    work: Work
    changes: Region
    reads: tuple[Region, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    home: Region | None = None
    """The region that it should run beside, if that is not the one that it changes."""
    makes: tuple[Region, ...] = ()
    """Regions that this task creates. They start where it runs, and move only to a task that reads them."""


@dataclass(frozen=True)
class Graph:
    phases: list[list[Task]]
    """Each ends before the next begins. Within one, any two regions are equal or disjoint."""
    tiled: bool
    """Whether that holds across phases too, so that a region can stay on a device between them."""
    item_bytes: int | None = None
    """The bytes of an element, if they differ from those of the tasks' dtype."""
    messages: Mapping[Region, float] = field(default_factory=dict)
    """The transfers that a region takes, where that is more than one."""

    @property
    def tasks(self) -> list[Task]:
        return [task for phase in self.phases for task in phase]
