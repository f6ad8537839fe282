"""Recognise the tasks that twinyoke implements, by their counts, and write the call that does each."""

import math
from collections import defaultdict
from collections.abc import Iterator

from twinyoke.planning.linalg.plan import MAX_REFINEMENT
from twinyoke.planning.machine import DType

from ..program import ProgramFacts
from ..tasks.pieces import Part
from .split import Split


def calls_for(part: Part, split: Split, lowest: DType | None) -> Iterator[tuple[Part, str]]:
    """The outermost parts within `part` that `twinyoke.linalg` can replace, each with the call's text."""
    if start := _routine(part, split.program):
        plan = "" if "svd" in start else _plan(part, split)
        if split.program.inside(part) & split.offloaded:
            plan += f"accelerators={split.number}" + (f', lowest_precision="{lowest}"' if lowest else "")
            start += f", devices=devices, plan=twinyoke.linalg.Plan({plan})"
        yield part, f"twinyoke.linalg.{start})"
    else:
        for child in part.inner:
            yield from calls_for(child, split, lowest)


def _routine(part: Part, program: ProgramFacts) -> str:
    counts, item, runs = program.counts, part.item, program.runs(part)
    if not runs or counts.pinned(item) or counts.omits_work(item):
        return ""
    kind, flops = program.kinds.of(item), float(counts.flops(item)) / runs
    if part.label.op:
        return part.label.call
    if any(
        piece.label.op and counts.flops(piece.item) > 0.9 * flops * runs and program.runs(piece) == runs
        for piece in part.pieces
    ):
        return ""  # The call is reported for the library routine that does nearly all of the work.
    footprints, sizes = program.footprints, {"float32": 4, "float64": 8}
    operations = counts.operations(item)
    if not (size := max((sizes.get(precision, 0) for _, precision in operations), default=0)):
        return ""
    per_run: dict[str, float] = defaultdict(float)
    for (name, _), number in operations.items():
        per_run[name] += float(number) / runs
    if per_run["function"] or per_run["compare"] > flops / 100:
        return ""
    written = footprints.summed_bytes(item, "written") / runs / size
    if kind == "factor":
        n = per_run["sqrt"]
        if per_run["divide"] >= n - 1 > 0 and _is_near(flops, n**3 / 3, 3 / n) and written <= n * n + 2 * n:
            return "cholesky(a, lower=True"
    elif kind == "triangular":
        n = math.sqrt(2 * (footprints.summed_bytes(item, "read", "written") / runs / size - written))
        # The right-hand sides may be read from one array and the solutions written to another.
        out_of_place = math.sqrt(max(0.0, n * n - 2 * written))
        if any(order > 1 and _is_near(flops, order * written, 3 / order) for order in (n, out_of_place)):
            return "solve_triangular(a, b, lower=True"
    return ""


def _is_near(value: float, expected: float, tolerance: float) -> bool:
    return abs(value - expected) <= (0.05 + tolerance) * expected


def _plan(part: Part, split: Split) -> str:
    """The arguments of `linalg.Plan` that reproduce the program's blocking or recursion."""
    if any(inner.label.recurs for inner in part.walk()):
        return f'model="recursive", refinement={min(MAX_REFINEMENT, 2**split.program.levels)}, '
    blocks = round(max(map(split.program.runs, part.pieces)) / split.program.runs(part))
    return f'model="blocked", refinement={min(MAX_REFINEMENT, blocks)}, ' if blocks > 1 else ""
