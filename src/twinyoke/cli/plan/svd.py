"""`twinyoke plan svd`"""

from typing import Annotated, Any

import typer

from .. import inputs
from ..display import duration
from ..inputs import lowered
from .predictions import Accelerators, Curves, MatrixType, PlanOptions, marked_time, print_plan, save_files


def svd(
    *,
    size: Annotated[int | None, typer.Argument(metavar="[N]", help="The matrix's columns.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", "--columns", help="The same, as an option.")] = None,
    m: Annotated[int | None, typer.Option("--m", "-m", "--rows", help="Its rows. Default: N.")] = None,
    vectors: Annotated[bool, typer.Option("--vectors/--values-only")] = True,
    full: Annotated[bool, typer.Option("--full", help="Square U and Vh.")] = False,
    dtype: MatrixType = "float64",
    model: inputs.SvdModel = None,
    band: inputs.Band = None,
    depth: inputs.Depth = None,
    refinement: inputs.Strips = None,
    accelerators: Accelerators = None,
    options: PlanOptions,
) -> None:
    """Show how the band's width trades stage 1 against the later stages, and choose it."""
    from twinyoke.planning import Plan, plan_svd
    from twinyoke.planning.linalg.svd.search import SvdCandidate, SvdChoice

    if (size is None) == (n is None):
        raise ValueError("give the matrix's size once, as in: twinyoke plan svd --n 4000")
    if options.plot and lowered(model) == "lapack":
        raise ValueError("--plot shows the band's width, and --model lapack has no band")
    plan = Plan(
        model=lowered(model), refinement=refinement, accelerators=accelerators,
        lowest_precision=options.lowest, band=band, depth=depth,
    )  # fmt: skip
    columns = size or n or 0
    report = plan_svd(
        columns if m is None else m, columns, dtype=lowered(dtype), compute_uv=vectors, full_matrices=full,
        machine=options.machine, plan=plan,
    )  # fmt: skip
    chosen = report.chosen
    ranked = sorted(report.candidates, key=lambda candidate: (candidate is not chosen, candidate.seconds))
    staged = [candidate for candidate in ranked if candidate.model != "lapack"]
    lapack = next((candidate for candidate in ranked if candidate.model == "lapack"), None)

    def best_by(setting: str) -> dict[Any, SvdCandidate]:
        """The fastest candidate for each value of the setting, in the values' order."""
        fastest = {getattr(candidate, setting): candidate for candidate in reversed(staged)}
        return dict(sorted(fastest.items()))

    by_band, stages = best_by("band"), list(staged[0].stages if staged else ())
    rows, lines = [], {name: list[tuple[int, float]]() for name in [*stages, "total"]}
    for width, best in by_band.items():
        cells = [duration(best.stages[stage]) if stage in best.stages else "" for stage in stages]
        rows.append([str(width), *cells, marked_time(best, chosen)])
        for name, seconds in (best.stages | {"total": best.seconds}).items():
            if seconds and name in lines:
                lines[name].append((width, seconds))
    widths = list(by_band) or [1]
    if lapack:
        rows.append(["LAPACK", *[""] * len(stages), marked_time(lapack, chosen)])
        lines["LAPACK"] = [(width, lapack.seconds) for width in widths]
    for setting, stage in ("model", "full to band"), ("depth", "divide and conquer"):
        if stage in stages and len(others := best_by(setting)) > 1 and not options.as_json:
            times = ", ".join(f"{value}: {duration(best.stages[stage])}" for value, best in others.items())
            report.notes.append(f"{stage}, by {setting}: {times}")
    if chosen.on_host:
        report.notes.append(f"the host alone is faster at {' and '.join(map(repr, chosen.on_host))}")
    summary = str(SvdChoice(*(getattr(chosen, name) for name in SvdChoice._fields)))
    lines = {name: points for name, points in lines.items() if points}
    save_files(report, options, summary, Curves("band width", lines, chosen.band or widths[0]))
    print_plan(report, options.as_json, summary, ["band", *stages, "total"], rows)
