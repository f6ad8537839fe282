"""Tile a fused operator, and compare it with its ops run one by one."""

from dataclasses import dataclass
from typing import NamedTuple

from .cost import Work
from .machine import DType


class Stage(NamedTuple):
    """One sweep along a block of rows: tiles of its products, and the vector work on each."""

    width: int
    depths: tuple[int, ...] = ()
    """Of each product that yields its columns."""
    operations: float = 0.0
    """Vector operations for each element."""
    feeds: tuple[int, ...] = ()
    """The width of each product that takes its columns as they come, as in flash attention."""
    row_bytes: int = 0
    """Read from and written to main memory for each row, weights aside."""
    weight_bytes: int = 0
    """Of the right sides of its products. Each block of rows reads them anew."""
    divides: bool = False
    """Whether tasks that share a block of rows share its columns. If not, each of them does all of it."""


@dataclass(frozen=True)
class Fusable:
    """Work in which rows never mix."""

    dtype: DType
    batch: int
    rows: int
    stages: tuple[Stage, ...]
    kept_bytes: int
    """For each row: what stages hand on to later ones."""
    bytes: int
    """Of its inputs and outputs, each counted once."""
    separate: tuple[tuple[str, Work], ...]
    """The same work as named ops that each read and write main memory."""
    divides: bool
    """Whether several tasks may share a block of rows."""


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    parts: int = 1
    """Tasks that share each block of rows."""
