"""`twinyoke plan attention`, `cholesky` and `fused`"""

import dataclasses
from typing import Annotated, Any

import typer

from ..display import show
from ..inputs import Model, Refinement, lowered
from . import predictions
from .predictions import Curves, PlanOptions, marked_time, print_plan, save_files
from .scaling import Network, Nodes, link_of, show_scaling
from .timelines import timeline_lines


def attention(
    *,
    heads: Annotated[int, typer.Option(help="Heads to split into window and linear ones.")] = 16,
    dim: Annotated[int, typer.Option(help="The size of a head.")] = 64,
    tokens: Annotated[int, typer.Option(help="The length of the input.")] = 4096,
    window: Annotated[int, typer.Option(help="The size of a window.")] = 128,
    causal: Annotated[bool, typer.Option(help="Whether a query sees only earlier keys.")] = True,
    batch: Annotated[int, typer.Option(help="Inputs at once.")] = 1,
    dtype: predictions.TensorType = None,
    nodes: Nodes = None,
    network: Network = None,
    full_heads: Annotated[int, typer.Option(help="With --nodes: further heads, which see every key.")] = 0,
    options: PlanOptions,
) -> None:
    """Balance window heads on the vector engine against linear heads on the matrix engine."""
    from twinyoke.planning import plan_attention
    from twinyoke.planning.network import scale_attention

    work: dict[str, Any] = {
        "heads": heads, "dim": dim, "tokens": tokens, "window": window, "causal": causal, "batch": batch,
        "dtype": lowered(dtype), "machine": options.machine, "lowest_precision": options.lowest,
    }  # fmt: skip
    link = link_of(nodes, network)
    if nodes is not None:
        return show_scaling(scale_attention(nodes, link, full_heads, **work), options)
    if full_heads:
        raise ValueError("--full-heads needs --nodes")
    report = plan_attention(**work)
    chosen, rows, points = report.chosen, [], []
    for split in report.candidates:
        share, seconds = f"{split.outer_product_share:.0%}", marked_time(split, chosen)
        rows.append([str(split.window_heads), str(split.linear_heads), share, seconds, split.bound])
        points.append((split.window_heads, split.seconds))
    columns = ["window", "linear", "outer products on vector", "predicted", "bound by"]
    summary = f"{chosen.window_heads} window and {chosen.linear_heads} linear heads"
    if causal:
        summary += f", {chosen.outer_product_share:.0%} of the outer products on the vector engine"
    lines = {"best share of outer products" if causal else "": points}
    curves = Curves("window heads", lines, chosen.window_heads, logarithmic=False)
    save_files(report, options, summary, curves)
    print_plan(report, options.as_json, summary, columns, rows)


def cholesky(
    *,
    size: Annotated[int | None, typer.Argument(metavar="[N]", help="The matrix's order.")] = None,
    n: Annotated[int | None, typer.Option("--n", "-n", "--size", help="The same, as an option.")] = None,
    dtype: predictions.MatrixType = "float64",
    model: Model = None,
    refinement: Refinement = None,
    accelerators: predictions.Accelerators = None,
    nodes: Nodes = None,
    network: Network = None,
    options: PlanOptions,
) -> None:
    """Compare computation models, refinement levels and numbers of accelerators."""
    from twinyoke.planning import Plan, plan_cholesky
    from twinyoke.planning.linalg.cholesky import CholeskyChoice
    from twinyoke.planning.network import scale_cholesky

    if (size is None) == (n is None):
        raise ValueError("give the matrix's order once, as in: twinyoke plan cholesky --n 8000")
    order, link = size or n or 0, link_of(nodes, network)
    plan = Plan(
        model=lowered(model),
        refinement=refinement,
        accelerators=accelerators,
        lowest_precision=options.lowest,
    )
    if nodes is not None:
        if accelerators or options.lowest or plan.model not in (None, "overlap"):
            raise ValueError("with --nodes, the model is overlap and only the hosts compute")
        scaling = scale_cholesky(order, nodes, link, lowered(dtype), options.machine, refinement)
        return show_scaling(scaling, options)
    report = plan_cholesky(order, dtype=lowered(dtype), machine=options.machine, plan=plan)
    series: dict[str, dict[int, Any]] = {}
    lines: dict[str, list[tuple[int, float]]] = {}
    for candidate in report.candidates:
        name = candidate.model + (f", {candidate.accelerators} acc." if candidate.accelerators else "")
        name += " + panels" if candidate.offload_panels else ""
        series.setdefault(name, {})[candidate.refinement] = candidate
        lines.setdefault(name, []).append((candidate.refinement, candidate.seconds))
    chosen = report.chosen
    rows = [
        [str(level), *(marked_time(by_level.get(level), chosen) for by_level in series.values())]
        for level in sorted({candidate.refinement for candidate in report.candidates})
    ]
    summary = str(CholeskyChoice(chosen.model, chosen.refinement, chosen.accelerators, chosen.offload_panels))
    save_files(report, options, summary, Curves("refinement", lines, chosen.refinement))
    print_plan(report, options.as_json, summary, ["refinement", *series], rows)


def fused(
    *,
    operator: Annotated[
        str, typer.Argument(help="matmul-leaky-relu, mlp or attention.")
    ] = "matmul-leaky-relu",
    m: Annotated[int | None, typer.Option("--rows", "--m", "-m", help="Tokens, or queries.")] = None,
    k: Annotated[int | None, typer.Option("--depth", "--k", "-k", help="Of the first product.")] = None,
    n: Annotated[int | None, typer.Option("--columns", "--n", "-n", help="Hidden units, or keys.")] = None,
    dtype: predictions.TensorType = None,
    options: PlanOptions,
) -> None:
    """Compare a fused operator with its ops run one by one, and choose its tiles."""
    from twinyoke.files import replaced_together
    from twinyoke.fused.catalogue import plan_fused

    report = plan_fused(operator.lower(), (m, k, n), lowered(dtype), options.machine, options.lowest)
    chosen, schedules = report.chosen, {"separate": report.separate, "fused": report.schedule}
    with replaced_together([options.plot, options.trace]):
        if options.plot:
            from ..plots import plot_timelines

            plot_timelines(options.plot, predictions.plot_title(report), schedules)
        if options.trace:
            tracks = {f"predicted, {name}": schedule for name, schedule in schedules.items()}
            predictions.save_trace(options.trace, report.work, tracks)
    columns = ["rows", "columns", "depth", "tasks to a block", "predicted"]
    rows = [
        [*map(str, dataclasses.astuple(tile)[:4]), marked_time(tile, chosen)] for tile in report.candidates
    ]
    summary = f"tiles of {chosen.rows} x {chosen.columns}, {chosen.depth} deep"
    more = {"separate_seconds": report.separate.seconds, "bytes_saved": report.bytes_saved}
    print_plan(report, options.as_json, summary, columns, rows, **more)
    if not options.as_json:
        ratio = report.separate.seconds / chosen.seconds
        gain = f"Predicted: fused is {ratio:.2f}x as fast, and moves {report.bytes_saved:,} fewer bytes."
        show("", *timeline_lines(schedules), gain)
