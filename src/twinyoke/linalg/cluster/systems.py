"""Cholesky and the solves that follow it."""

import functools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from twinyoke.arrays import Array, common_type
from twinyoke.devices import host
from twinyoke.devices.device import NotPositiveDefinite
from twinyoke.planning.cost import ITEM_BYTES
from twinyoke.planning.graph import Span, Task
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.linalg.tilings import Factorization, Substitution, Workers, cut
from twinyoke.planning.machine import DType
from twinyoke.runtime.cluster.building import Key, Prioritised, spans_of

from .. import operands
from ..factoring import not_positive_definite, require_finite_factor
from ..operands import NAMES, require_finite, require_finite_solution, require_finite_triangle
from ..substitution import CONJUGATED, PLAIN
from . import condition
from .setup import as_lazy, builder_for, cluster_in_use, plan_of

_MOST_CHAINED = 4
"""The most updates of a tile in one Dask task. More save copies, and fewer shorten the critical path."""


class _System:
    def __init__(
        self, a: da.Array, dtype: np.dtype[Any], devices: Any, plan: Plan | str | None, *identity: object
    ) -> None:
        self.size, self.dtype, self.plan = len(a), NAMES[dtype.char], plan_of(plan)
        if a.shape[0] != a.shape[1]:
            raise ValueError(f"expected a square matrix, but it has shape {a.shape}")
        if self.plan.has_stages:
            raise ValueError("a plan's band and depth are for the SVD alone")
        cluster = cluster_in_use()
        side = cluster.tile_side(self.size, self.dtype)
        chunks = [(top, bottom) for top, bottom in spans_of(a.chunks[0]) if top < bottom]
        self.tiles: list[Span] = cluster.tiles(self.size, self.dtype) if self.size else []
        if self.plan.refinement:
            self.tiles = cut((0, self.size), self.plan.refinement)
        elif max(a.chunks[0]) <= 1.5 * side and len(chunks) <= 2 * len(self.tiles):
            self.tiles = chunks  # Then each tile comes from one chunk.
        chained = max(1, min(_MOST_CHAINED, len(self.tiles) ** 2 // (8 * cluster.threads)))
        room = 2 * chained * (self.size / max(1, len(self.tiles))) ** 2 * ITEM_BYTES[self.dtype]
        self.builder = builder_for(self.dtype, devices, self.plan, room, a.name, self.tiles, *identity)

    def factor(self, a: da.Array, lower: bool, *, solving: bool = False) -> None:
        """The array "factor" becomes L, with a = L L^H."""
        self.builder.take("source", a, transposed=not lower, conjugated=not lower)
        graph = Factorization(self.size, self.dtype).graph_over(self.tiles, "overlap", Workers(1, 1))
        factor = functools.partial(_factor, lowest=self.plan.lowest_precision, solving=solving)
        self.builder.add(graph.tasks, {"copy": _copy, "factor": factor})

    def substitute(self, sides: int, triangle: str, lower: bool, how: int, unit: bool = False) -> None:
        """Solve with op(triangle) in place. The rows of "x" hold the conjugated right-hand sides."""
        self.builder.mirror("t", triangle, transposed=how != PLAIN, conjugated=how == CONJUGATED)
        problem = Substitution(self.size, self.dtype, sides, lower == (how == PLAIN))
        strips = max(1, sides // (self.tiles[0][1] * 4))
        graph = problem.graph_over(self.tiles, "overlap", Workers(strips, 1))
        self.builder.add(map(_with_offset, graph.tasks), {"solve": functools.partial(_solve, unit=unit)})

    def substitute_twice(self, sides: int) -> None:
        """Solve with L L^H in place."""
        for how in (PLAIN, CONJUGATED):
            self.substitute(sides, "factor", True, how)

    def take_sides(self, b: da.Array) -> int:
        if len(b) != self.size:
            raise ValueError(f"the shapes of a {(self.size, self.size)} and b {b.shape} are incompatible")
        columns = b[:, None] if b.ndim == 1 else b
        checked = columns.map_blocks(functools.partial(require_finite, name="b"), meta=columns._meta)
        self.builder.take("x", checked, transposed=True, conjugated=True)
        return int(columns.shape[1])

    def solution(self, b: da.Array, sides: int, after: Sequence[Key] = ()) -> da.Array:
        self.builder.mirror("solution", "x", transposed=True, conjugated=True)
        result = self.builder.result("solution", (self.size, sides), require_finite_solution, after)
        (x,) = self.builder.finish(result)
        x = x[:, 0] if b.ndim == 1 else x
        return Prioritised(x.dask, x.name, x.chunks, meta=x._meta)


def cholesky(given: Any, lower: bool, devices: Any, plan: Plan | str | None) -> da.Array:
    a = as_lazy(given, "a", 2)
    system = _System(a, common_type(a._meta), devices, plan, "cholesky", lower)
    if not a.size:
        return a.astype(system.dtype)
    system.factor(a, lower)
    system.builder.mirror("cholesky", "factor", transposed=not lower, conjugated=not lower)
    return system.builder.finish(system.builder.result("cholesky", (system.size, system.size)))[0]


def solve(
    given: Any, sides: Any, lower: bool, devices: Any, plan: Plan | str | None, is_factor: bool
) -> da.Array:
    """`given` is the positive definite matrix, or its factor."""
    a, b = as_lazy(given, "c" if is_factor else "a", 2), as_lazy(sides, "b", 1, 2)
    dtype = common_type(a._meta, b._meta) if is_factor else operands.solve_type(a._meta, b._meta)
    raises = condition.is_warning_an_error()
    system = _System(a, dtype, devices, plan, "solve", b.name, lower, is_factor, raises)
    count = system.take_sides(b)
    if not b.size:
        return b.astype(dtype)
    checks = []
    if is_factor:
        system.builder.take("factor", a, transposed=not lower, conjugated=not lower)
    else:
        system.factor(a, lower, solving=True)
        checks.append(condition.add_check(system.builder, system.tiles, system.substitute_twice, raises))
    system.substitute_twice(count)
    return system.solution(b, count, checks)


def solve_triangular(
    given: Any, sides: Any, how: int, lower: bool, unit: bool, devices: Any, plan: Plan | str | None
) -> da.Array:
    a, b = as_lazy(given, "a", 2), as_lazy(sides, "b", 1, 2)
    system = _System(a, common_type(a._meta, b._meta), devices, plan, "triangular", b.name, how, lower, unit)
    count = system.take_sides(b)
    if not b.size:
        return b.astype(system.dtype)
    system.builder.take("triangle", a, transposed=False)
    system.substitute(count, "triangle", lower, how, unit)
    return system.solution(b, count)


def _copy(into: Array, source: Array, *, diagonal: int | None) -> None:
    host.copy(into, source, diagonal=diagonal)
    require_finite(into, "a")


def _factor(a: Array, *, offset: int, lowest: DType | None, solving: bool) -> None:
    try:
        host.factor(a, offset=offset)
        require_finite_factor(a, offset)
    except NotPositiveDefinite as failure:
        raise not_positive_definite(failure.minor, lowest, solving) from None


def _with_offset(task: Task) -> Task:
    options = (*task.options, ("offset", task.changes.columns[0]))
    return task._replace(options=options) if task.op == "solve" else task


def _solve(x: Array, t: Array, *, lower: bool, unit: bool, offset: int) -> None:
    require_finite_triangle(t, lower, "the matrix", unit=unit)
    if not unit:
        operands.require_nonzero_diagonal(t, offset)
    host.solve(x, t, lower=lower, unit=unit)
