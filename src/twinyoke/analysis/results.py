"""The results of an analysis. docs/planning/analysis.md describes each field. Times are predictions."""

from dataclasses import dataclass, field
from typing import Literal

from twinyoke.planning.graph import Graph

from .tracing.tree import Unknown


@dataclass(frozen=True, kw_only=True)
class Total:
    flops: int | None
    """None if some work could not be counted."""
    counted_flops: int
    operations: dict[str, dict[str, int]]
    """By precision, then class."""
    bytes_read: int
    bytes_written: int
    """Read and written count each byte once. Loaded and stored count every access."""
    bytes_loaded: int
    bytes_stored: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    array: str
    bytes_read: int
    bytes_written: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Loop:
    function: str
    line: int
    runs: int
    passes: int


@dataclass(frozen=True, kw_only=True)
class Task:
    id: int
    name: str
    function: str
    lines: tuple[int, int]
    within: int | None
    kind: str
    runs: int
    total: Total
    host_seconds: float
    device_seconds: float | None
    place: Literal["host", "device", "both"]
    engine: str | None
    reason: str
    call: str | None


@dataclass(frozen=True, kw_only=True)
class Flow:
    """`writer` and `readers` are task ids. None stands for the entry function's caller."""

    array: str
    writer: int | None
    readers: list[int | None]
    bytes: int
    is_moved: bool


@dataclass(frozen=True, kw_only=True)
class Analysis:
    entry: str
    machine: str
    source: str
    exact: bool
    total: Total
    arrays: list[Footprint] = field(repr=False)
    loops: list[Loop] = field(repr=False)
    tasks: list[Task] = field(repr=False)
    flows: list[Flow] = field(repr=False)
    refinement: int
    chosen: list[int]
    accelerator: str | None
    accelerators: int
    bytes_moved: int
    host_seconds: float
    library_seconds: float
    seconds: float
    least_seconds: float
    speedup: float
    bound: str
    unknowns: list[Unknown]
    notes: list[str]
    graph: Graph = field(repr=False)
