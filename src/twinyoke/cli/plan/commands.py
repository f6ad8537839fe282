"""`twinyoke plan`, with its commands for attention, Cholesky and fused operators"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from ..display import open_console
from ..inputs import (
    Accelerators,
    AsJson,
    LowestPrecision,
    MachineName,
    MatrixType,
    Model,
    Refinement,
    Trace,
    lowered,
)
from .predictions import Plot, check_files, marked_time, print_plan, save_files
from .scaling import Network, Nodes, link_of, show_scaling
from .svd import svd
from .timelines import timeline_lines

app = typer.Typer(help="Predict what work costs on a machine, and explain the choice.", no_args_is_help=True)


@app.command()
def attention(
    heads: Annotated[int, typer.Option(help="Heads to split into window and linear ones.")] = 16,
    dim: Annotated[int, typer.Option(help="The size of a head.")] = 64,
    tokens: Annotated[int, typer.Option(help="The length of the input.")] = 4096,
    window: Annotated[int, typer.Option(help="The size of a window.")] = 128,
    causal: Annotated[bool, typer.Option(help="Whether a query sees only earlier keys.")] = True,
    batch: Annotated[int, typer.Option(help="Inputs at once.")] = 1,
    dtype: Annotated[
        str | None, typer.Option(help="Default: the best that the machine has, from float32.")
    ] = None,
    machine: MachineName = "local",
    lowest_precision: LowestPrecision = None,
    nodes: Nodes = None,
    network: Network = None,
    full_heads: Annotated[int, typer.Option(help="With --nodes: further heads, which see every key.")] = 0,
    plot: Plot = None,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Balance window heads on the vector engine against linear heads on the matrix engine."""
    from twinyoke.planning import plan_attention
    from twinyoke.planning.network import scale_attention

    check_files(plot, trace, machine)
    work: dict[str, Any] = {
        "heads": heads, "dim": dim, "tokens": tokens, "window": window, "causal": causal, "batch": batch,
        "dtype": lowered(dtype), "machine": machine, "lowest_precision": lowered(lowest_precision),
    }  # fmt: skip
    link = link_of(nodes, network)
    if nodes is not None:
        return show_scaling(scale_attention(nodes, link, full_heads, **work), plot, trace, as_json)
    if full_heads:
        raise ValueError("--full-heads needs --nodes")
    report = plan_attention(**work)
    chosen, splits = report.chosen, report.candidates
    rows = [
        [
            str(own.window_heads),
            str(own.linear_heads),
            f"{own.outer_product_share:.0%}",
            marked_time(own, chosen),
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
    save_files(report, summary, plot, trace, lines, "window heads", chosen.window_heads)
    print_plan(report, summary, columns, rows, as_json)


@app.command()
def cholesky(
    size: Annotated[int | None, typer.Argument(metavar="[N]", help="The matrix's order.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", "--size", help="The same, as an option.")] = None,
    dtype: MatrixType = "float64",
    machine: MachineName = "local",
    model: Model = None,
    refinement: Refinement = None,
    accelerators: Accelerators = None,
    lowest_precision: LowestPrecision = None,
    nodes: Nodes = None,
    network: Network = None,
    plot: Plot = None,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Compare computation models, refinement levels and numbers of accelerators."""
    from twinyoke.planning import Plan, plan_cholesky
    from twinyoke.planning.linalg.cholesky import CholeskyChoice
    from twinyoke.planning.network import scale_cholesky

    if (size is None) == (n is None):
        raise ValueError("give the matrix's order once, as in: twinyoke plan cholesky --n 8000")
    check_files(plot, trace, machine)
    plan = Plan(
        model=lowered(model),
        refinement=refinement,
        accelerators=accelerators,
        lowest_precision=lowered(lowest_precision),
    )
    link = link_of(nodes, network)
    if nodes is not None:
        if accelerators or lowest_precision or plan.model not in (None, "overlap"):
            raise ValueError("with --nodes, the model is overlap and only the hosts compute")
        scaling = scale_cholesky(size or n or 0, nodes, link, lowered(dtype), machine, refinement)
        return show_scaling(scaling, plot, trace, as_json)
    report = plan_cholesky(size or n or 0, dtype=lowered(dtype), machine=machine, plan=plan)
    series: dict[str, dict[int, Any]] = {}
    for own in report.candidates:
        where = f", {own.accelerators} acc." if own.accelerators else ""
        series.setdefault(own.model + where + " + panels" * own.offload_panels, {})[own.refinement] = own
    chosen, levels = report.chosen, sorted({own.refinement for own in report.candidates})
    rows = [
        [str(level), *(marked_time(own.get(level), chosen) for own in series.values())] for level in levels
    ]
    summary = str(CholeskyChoice(chosen.model, chosen.refinement, chosen.accelerators, chosen.offload_panels))
    lines = {name: [(level, one.seconds) for level, one in own.items()] for name, own in series.items()}
    save_files(report, summary, plot, trace, lines, "refinement", chosen.refinement)
    print_plan(report, summary, ["refinement", *series], rows, as_json)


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

    check_files(plot, trace, machine)
    report = plan_fused(
        operator.lower(), (rows, depth, columns), lowered(dtype), machine, lowered(lowest_precision)
    )
    chosen, schedules = report.chosen, {"separate": report.separate, "fused": report.schedule}
    if plot:
        from ..plots import plot_timelines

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
    lines = [[*map(str, dataclasses.astuple(own)[:4]), marked_time(own, chosen)] for own in report.candidates]
    summary = f"tiles of {chosen.rows} x {chosen.columns}, {chosen.depth} deep"
    more = {"separate_seconds": report.separate.seconds, "bytes_saved": report.bytes_saved}
    print_plan(
        report, summary, ["rows", "columns", "depth", "tasks to a block", "predicted"], lines, as_json, more
    )
    if not as_json:
        ratio = report.separate.seconds / chosen.seconds
        gain = f"Predicted: fused is {ratio:.2f}x as fast, and moves {report.bytes_saved:,} fewer bytes."
        open_console().print("\n".join(["", *timeline_lines(schedules), gain]))


app.command()(svd)
