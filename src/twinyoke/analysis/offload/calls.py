"""Recognise the tasks that twinyoke implements, by their counts, and write the call that does each."""

import math
from collections import defaultdict
from collections.abc import Iterator

from twinyoke.planning.machine import DType
from twinyoke.planning.refinement import MAX_REFINEMENT

from ..program import Program
from ..tasks.pieces import Part
from .split import Split


def calls_for(part: Part, split: Split, lowest: DType | None) -> Iterator[tuple[Part, str]]:
    """For the outermost of them."""
    if start := _routine(part, split.program):
        plan = "" if "svd" in start else _plan(part, split)
        if split.program.inside(part) & split.offloaded:
            plan += f"accelerators={split.number}" + f', lowest_precision="{lowest}"' * bool(lowest)
            start += f", devices=devices, plan=twinyoke.linalg.Plan({plan})"
        yield part, f"twinyoke.linalg.{start})"
    else:
        for own in part.inner:
            yield from calls_for(own, split, lowest)


def _routine(part: Part, program: Program) -> str:
    counts, item, runs = program.counts, part.item, program.runs(part)
    if not runs or counts.pinned(item) or any(own.counted == "left out" for own in counts.unknowns(item)):
        return ""
    kind, flops = program.kinds.of(item), float(counts.flops(item)) / runs
    if part.label.op:
        return part.label.call
    if any(
        own.label.op and counts.flops(own.item) > 0.9 * flops * runs and program.runs(own) == runs
        for own in part.pieces
    ):
        return ""  # That routine speaks for itself.
    footprints, sizes = program.footprints, {"float32": 4, "float64": 8}
    operations = counts.operations(item)
    if not (size := max((sizes.get(precision, 0) for _, precision in operations), default=0)):
        return ""
    each: dict[str, float] = defaultdict(float)
    for (name, _), own in operations.items():
        each[name] += float(own) / runs
    if each["function"] or each["compare"] > flops / 100:
        return ""
    written = footprints.summed_bytes(item, "written") / runs / size
    if kind == "factor":
        n = each["sqrt"]
        if each["divide"] >= n - 1 > 0 and _is_near(flops, n**3 / 3, 3 / n) and written <= n * n + 2 * n:
            return "cholesky(a, lower=True"
    elif kind == "triangular":
        n = math.sqrt(2 * (footprints.summed_bytes(item, "read", "written") / runs / size - written))
        # The right-hand sides may be read from one array and the solutions written to another.
        apart = math.sqrt(max(0.0, n * n - 2 * written))
        if any(own > 1 and _is_near(flops, own * written, 3 / own) for own in (n, apart)):
            return "solve_triangular(a, b, lower=True"
    return ""


def _is_near(value: float, expected: float, more: float) -> bool:
    return abs(value - expected) <= (0.05 + more) * expected


def _plan(part: Part, split: Split) -> str:
    """The model and the refinement that the program itself has."""
    if any(own.label.recurs for own in part.walk()):
        return f'model="recursive", refinement={min(MAX_REFINEMENT, 2**split.program.levels)}, '
    steps = round(max(map(split.program.runs, part.pieces)) / split.program.runs(part))
    return f'model="blocked", refinement={min(MAX_REFINEMENT, steps)}, ' * (steps > 1)
