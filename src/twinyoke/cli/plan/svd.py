"""`twinyoke plan svd`"""

from typing import Annotated

import typer

from .. import inputs
from ..inputs import MachineName, lowered
from .predictions import Plot, check_files, marked_time, print_plan, save_files


def svd(
    size: Annotated[int | None, typer.Argument(metavar="[N]", help="The matrix's columns.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", "--columns", help="The same, as an option.")] = None,
    m: Annotated[int | None, typer.Option("--m", "-m", "--rows", help="Its rows. Default: N.")] = None,
    vectors: Annotated[bool, typer.Option("--vectors/--values-only")] = True,
    full: Annotated[bool, typer.Option("--full", help="Square U and Vh.")] = False,
    dtype: inputs.MatrixType = "float64",
    machine: MachineName = "local",
    model: inputs.SvdModel = None,
    band: inputs.Band = None,
    depth: inputs.Depth = None,
    refinement: inputs.Strips = None,
    accelerators: inputs.Accelerators = None,
    lowest_precision: inputs.LowestPrecision = None,
    plot: Plot = None,
    trace: inputs.Trace = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Show how the band's width trades stage 1 against the later stages, and choose it."""
    from twinyoke.planning import Plan, plan_svd
    from twinyoke.planning.linalg.svd.search import SvdCandidate, SvdChoice

    from ..display import duration

    if (size is None) == (n is None):
        raise ValueError("give the matrix's size once, as in: twinyoke plan svd --n 4000")
    if plot and lowered(model) == "lapack":
        raise ValueError("--plot shows the band's width, and --model lapack has no band")
    check_files(plot, trace, machine)
    plan = Plan(
        model=lowered(model), refinement=refinement, accelerators=accelerators,
        lowest_precision=lowered(lowest_precision), band=band, depth=depth,
    )  # fmt: skip
    columns = size or n or 0
    report = plan_svd(
        columns if m is None else m, columns, dtype=lowered(dtype), compute_uv=vectors, full_matrices=full,
        machine=machine, plan=plan,
    )  # fmt: skip
    chosen = report.chosen
    ranked = sorted(report.candidates, key=lambda own: (own is not chosen, own.seconds))
    staged, lapack = (
        [own for own in ranked if (own.model == "lapack") == wanted] for wanted in (False, True)
    )

    def best_by(setting: str) -> list[SvdCandidate]:
        best = {getattr(own, setting): own for own in reversed(staged)}
        return [best[value] for value in sorted(best)]

    bands, names = best_by("band"), list(staged[0].stages if staged else ())
    rows = [
        [
            str(own.band),
            *(duration(own.stages[name]) if name in own.stages else "" for name in names),
            marked_time(own, chosen),
        ]
        for own in bands
    ]
    rows += [["LAPACK", *[""] * len(names), marked_time(own, chosen)] for own in lapack]
    for setting, stage in ("model", "full to band"), ("depth", "divide and conquer"):
        if stage in names and len(others := best_by(setting)) > 1 and not as_json:
            times = ", ".join(f"{getattr(own, setting)}: {duration(own.stages[stage])}" for own in others)
            report.notes.append(f"{stage}, by {setting}: {times}")
    if chosen.on_host:
        report.notes.append(f"the host alone is faster at {' and '.join(map(repr, chosen.on_host))}")
    lines = {name: [(own.band, own.stages[name]) for own in bands if own.stages.get(name)] for name in names}
    lines["total"], edges = [(own.band, own.seconds) for own in bands], [own.band for own in bands] or [1]
    lines["LAPACK"] = [(edge, own.seconds) for own in lapack for edge in edges]
    summary = str(SvdChoice(*(getattr(chosen, name) for name in SvdChoice._fields)))
    lines = {name: points for name, points in lines.items() if points}
    save_files(report, summary, plot, trace, lines, "band width", chosen.band or edges[0])
    print_plan(report, summary, ["band", *names, "total"], rows, as_json)
