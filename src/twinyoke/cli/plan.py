"""`twinyoke plan attention`, `twinyoke plan cholesky` and `twinyoke plan fused`"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .display import duration, open_console, table
from .inputs import Accelerators, AsJson, LowestPrecision, Model, Refinement, Trace, check_outputs, lowered
from .timelines import timeline_lines

if TYPE_CHECKING:
    from twinyoke.planning.report import Report

app = typer.Typer(help="Predict what work costs on a machine, and explain the choice.", no_args_is_help=True)

MachineName = Annotated[
    str, typer.Option(help="local, gaudi1, gaudi2, kunpeng920-ascend910, wormhole-n300, or a profile file.")
]
Plot = Annotated[Path | None, typer.Option(help="Plot the candidates' times to a .png, .svg or .pdf file.")]


@app.command()
def attention(
    heads: Annotated[int, typer.Option(help="Heads to split into window and linear ones.")] = 16,
    dim: Annotated[int, typer.Option(help="The size of a head.")] = 64,
    tokens: int = 4096,
    window: Annotated[int, typer.Option(help="The size of a window.")] = 128,
    causal: bool = True,
    batch: int = 1,
    dtype: Annotated[
        str | None, typer.Option(help="Default: the best that the machine has, from float32.")
    ] = None,
    machine: MachineName = "local",
    lowest_precision: LowestPrecision = None,
    plot: Plot = None,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Balance window heads on the vector engine against linear heads on the matrix engine."""
    from twinyoke.planning import plan_attention

    _check(plot, trace, machine)
    report = plan_attention(
        heads=heads, dim=dim, tokens=tokens, window=window, causal=causal, batch=batch,
        dtype=lowered(dtype), machine=machine, lowest_precision=lowered(lowest_precision),
    )  # fmt: skip
    chosen, splits = report.chosen, report.candidates
    rows = [
        [
            str(own.window_heads),
            str(own.linear_heads),
            f"{own.outer_product_share:.0%}",
            _time(own, chosen),
            own.bound,
        ]
        for own in splits
    ]
    columns = ["window", "linear", "outer products on vector", "predicted", "bound by"]
    summary = f"{chosen.window_heads} window and {chosen.linear_heads} linear heads"
    if causal:
        summary += f", {chosen.outer_product_share:.0%} of the outer products on the vector engine"
    lines = {
        "best share of outer products" if causal else "": [(own.window_heads, own.seconds) for own in splits]
    }
    _save(report, summary, plot, trace, lines, "window heads", chosen.window_heads)
    _print(report, summary, columns, rows, as_json)


@app.command()
def cholesky(
    size: Annotated[int | None, typer.Argument(metavar="[N]", help="The matrix's order.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", "--size", help="The same, as an option.")] = None,
    dtype: str = "float64",
    machine: MachineName = "local",
    model: Model = None,
    refinement: Refinement = None,
    accelerators: Accelerators = None,
    lowest_precision: LowestPrecision = None,
    plot: Plot = None,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Compare computation models, refinement levels and numbers of accelerators."""
    from twinyoke.planning import Plan, plan_cholesky
    from twinyoke.planning.refinement import Choice

    if (size is None) == (n is None):
        raise ValueError("give the matrix's order once, as in: twinyoke plan cholesky --n 8000")
    _check(plot, trace, machine)
    plan = Plan(
        model=lowered(model),
        refinement=refinement,
        accelerators=accelerators,
        lowest_precision=lowered(lowest_precision),
    )
    report = plan_cholesky(size or n or 0, dtype=lowered(dtype), machine=machine, plan=plan)
    series: dict[str, dict[int, Any]] = {}
    for own in report.candidates:
        where = f", {own.accelerators} acc." if own.accelerators else ""
        series.setdefault(own.model + where + " + panels" * own.offload_panels, {})[own.refinement] = own
    chosen, levels = report.chosen, sorted({own.refinement for own in report.candidates})
    rows = [[str(level), *(_time(own.get(level), chosen) for own in series.values())] for level in levels]
    summary = str(Choice(chosen.model, chosen.refinement, chosen.accelerators, chosen.offload_panels))
    lines = {name: [(level, one.seconds) for level, one in own.items()] for name, own in series.items()}
    _save(report, summary, plot, trace, lines, "refinement", chosen.refinement)
    _print(report, summary, ["refinement", *series], rows, as_json)


@app.command()
def fused(
    operator: Annotated[
        str, typer.Argument(help="matmul-leaky-relu, mlp or attention.")
    ] = "matmul-leaky-relu",
    rows: Annotated[int | None, typer.Option("--rows", "--m", "-m", help="Tokens, or queries.")] = None,
    depth: Annotated[int | None, typer.Option("--depth", "--k", "-k", help="Of the first product.")] = None,
    columns: Annotated[
        int | None, typer.Option("--columns", "--n", "-n", help="Hidden units, or keys.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Default: the best that the machine has, from float32.")
    ] = None,
    machine: MachineName = "local",
    lowest_precision: LowestPrecision = None,
    plot: Annotated[
        Path | None, typer.Option(help="Plot both timelines to a .png, .svg or .pdf file.")
    ] = None,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Compare a fused operator with its ops run one by one, and choose its tiles."""
    from twinyoke.fused.catalogue import plan_fused

    _check(plot, trace, machine)
    report = plan_fused(
        operator.lower(), (rows, depth, columns), lowered(dtype), machine, lowered(lowest_precision)
    )
    chosen, schedules = report.chosen, {"separate": report.separate, "fused": report.schedule}
    if plot:
        from .plots import plot_timelines

        plot_timelines(plot, f"{report.work}\npredicted for {report.machine.name}", schedules)
    if trace:
        from twinyoke.runtime.trace import Timeline, write_trace

        write_trace(
            trace,
            [
                Timeline(f"predicted, {name}", report.work, own.program, own.slots)
                for name, own in schedules.items()
            ],
        )
    lines = [[*map(str, dataclasses.astuple(own)[:4]), _time(own, chosen)] for own in report.candidates]
    summary = f"tiles of {chosen.rows} x {chosen.columns}, {chosen.depth} deep"
    more = {"separate_seconds": report.separate.seconds, "bytes_saved": report.bytes_saved}
    _print(
        report, summary, ["rows", "columns", "depth", "tasks to a block", "predicted"], lines, as_json, more
    )
    if not as_json:
        ratio = report.separate.seconds / chosen.seconds
        gain = f"Predicted: fused is {ratio:.2f}x as fast, and moves {report.bytes_saved:,} fewer bytes."
        open_console().print("\n".join(["", *timeline_lines(schedules), gain]))


def _time(candidate: Any, chosen: Any) -> str:
    return "" if candidate is None else duration(candidate.seconds) + " *" * (candidate is chosen)


def _check(plot: Path | None, trace: Path | None, machine: str) -> None:
    check_outputs([plot, trace], [Path(machine)])
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot {plot} must end in .png, .svg or .pdf")


def _save(
    report: Report[Any],
    summary: str,
    plot: Path | None,
    trace: Path | None,
    lines: dict[str, list[tuple[int, float]]],
    axis: str,
    chosen: int,
) -> None:
    if plot:
        from .plots import plot_times

        title = f"{report.work}\npredicted for {report.machine.name}"
        plot_times(
            plot, title, axis, lines, (chosen, report.chosen.seconds), logarithmic=axis == "refinement"
        )
    if trace:
        from twinyoke.runtime.trace import Timeline, write_trace

        schedule = report.schedule
        write_trace(
            trace, [Timeline("predicted", f"{report.work}: {summary}", schedule.program, schedule.slots)]
        )


def _print(
    report: Report[Any],
    summary: str,
    columns: list[str],
    rows: list[list[str]],
    as_json: bool,
    more: dict[str, float] | None = None,
) -> None:
    machine, chosen = report.machine, report.chosen
    if as_json:
        content = {
            "work": report.work,
            "machine": machine.name,
            "source": machine.source,
            "figures": "predicted",
            "chosen": dataclasses.asdict(chosen),
            "candidates": [dataclasses.asdict(own) for own in report.candidates],
            "notes": report.notes,
        }
        print(json.dumps(content | (more or {})))
        return
    console, candidates = open_console(), table(columns, rows)
    console.width = max(console.width, 16 * len(columns))
    console.print(f"Predicted for {machine.name}: {report.work}\nProfile: {machine.source}")
    console.print(candidates, soft_wrap=False)
    console.print(f"Chosen (*): {summary}; {duration(chosen.seconds)}, predicted.\nBound by {chosen.bound}.")
    for message in report.notes:
        console.print(f"Note: {message}.")
