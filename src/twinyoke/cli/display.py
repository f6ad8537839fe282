"""Progress goes to standard error, and reports to standard output."""

from __future__ import annotations

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from twinyoke.models.conversion import Progress
    from twinyoke.models.report import Figures


def open_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(message: str) -> None:
    open_console(stderr=True).print(message)


def duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:.3g} {unit}" if seconds / size < 999 else f"{seconds / size:,.0f} {unit}"


def table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    result = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        result.add_row(*row)
    return result


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage on a terminal, and a line for each elsewhere, with a remark every half minute."""
    console = open_console(stderr=True)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn())
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        last_remark = time.monotonic()

        def update(stage: str, done: int, steps: int) -> None:
            nonlocal last_remark
            if done == 0:
                bars.add_task(stage, total=steps)
                if not console.is_terminal:
                    console.print(f"{stage} ...")
            elif ":" in stage and not console.is_terminal and time.monotonic() > last_remark + 30:
                console.print(f"{stage} ({done / steps:.0%} done)")
                last_remark = time.monotonic()
            bars.update(bars.task_ids[-1], description=stage, completed=done)

        yield update


def describe_run(model: PreTrainedModel, context: int) -> dict[str, Any]:
    import torch

    from twinyoke.attention.dispatch import path_name

    return {
        "context": context,
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "kernels": path_name(model.device),
    }


def describe_plan(model: PreTrainedModel, context: int) -> dict[str, Any]:
    from twinyoke.models.costs import work_share
    from twinyoke.models.integration import plan_of
    from twinyoke.models.plan import head_to_json

    plan = plan_of(model)
    assert plan
    return {
        "work_share": work_share(model, plan, context),
        "conversion": plan.conversion and plan.conversion.model_dump(exclude_defaults=True),
        "plan": [[head_to_json(kind) for kind in layer] for layer in plan.layers],
    }


def build_report(model: PreTrainedModel, context: int, figures: list[Figures]) -> dict[str, Any]:
    columns = zip(("before", "after", "without_tails"), map(dataclasses.asdict, figures), strict=False)
    report = describe_run(model, context) | dict(columns)
    if len(figures) > 1:
        before, after = figures[:2]
        report |= describe_plan(model, context) | {
            "speedup": before.prefill_seconds / after.prefill_seconds,
            "loss_percent": 100 * (after.perplexity / before.perplexity - 1),
        }
    return report


def plan_summary(report: dict[str, Any], measured: str) -> str:
    """What stands above the table of figures."""
    lines = []
    if "plan" in report:
        lines.append(_plan_map(report["plan"]))
        lines.append(f"The plan computes {report['work_share']:.0%} of the original's attention scores.")
        if report["conversion"] and report["work_share"] == 1:
            keys = " and the pass keys" * ("keys_found" in report["before"])
            lines.append(f"No cheaper plan was found that keeps the budget{keys}.")
    place = f"{report['threads']} threads" if report["device"] == "cpu" else report["device"]
    return "\n".join(
        [*lines, f"\nMeasured {measured} ({report['dtype']}, {place}, {report['kernels']} kernels):"]
    )


def print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    console = open_console()
    console.print(plan_summary(report, f"at {report['context']} tokens"))
    console.print(_figures_table(report), soft_wrap=False)
    if conversion := report.get("conversion"):
        max_loss = conversion["max_loss"]
        budget = f"{conversion.get('max_work', 0):g}% of the scores" if max_loss is None else f"{max_loss:g}%"
        console.print(
            f"On the text that checked the plan, perplexity changed by {conversion['checked_loss']:+.1f}% "
            f"at {conversion['context']} tokens; the budget was {budget}."
        )
        if distilled := conversion.get("distilled"):
            adapters = f", with adapters of rank {distilled['rank']}" * (distilled["rank"] > 0)
            console.print(
                f"Distilled for {distilled['minutes']:g} minutes, {distilled['steps']} steps{adapters}."
            )
        if max_loss is not None and round(report["loss_percent"], 1) > max_loss:
            console.print(
                "The text above lost more than the budget. For more margin, convert with a lower --max-loss."
            )
    if report["before"]["keys_found"] == 0:
        console.print("The original retrieves no pass key here, so that row says nothing about retrieval.")


def _plan_map(layers: list[list[dict[str, Any]]]) -> str:
    cells = [
        [str(head.get("size", head["kind"])) + "+" * ("tail" in head) for head in layer] for layer in layers
    ]
    width = 1 + max(len(cell) for row in cells for cell in row)
    rows = [("layer", [str(head) for head in range(len(cells[0]))]), *enumerate(cells)]
    kinds = Counter(
        head["kind"] + " with a tail (+)" * ("tail" in head) for layer in layers for head in layer
    )
    return "\n".join(
        [
            "Plan, layers x heads. A number is the size of a window.",
            *(f"{label:>5} |" + "".join(cell.rjust(width) for cell in row) for label, row in rows),
            "Heads: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) + ".",
        ]
    )


def _figures_table(report: dict[str, Any]) -> Table:
    def column(figures: dict[str, Any]) -> list[str]:
        return [
            f"{figures['prefill_seconds']:.3g} s",
            f"{figures['cache_bytes'] / 1e6:.1f} MB",
            f"{figures['perplexity']:.2f}",
            f"{figures['keys_found']} of {figures['keys_asked']}",
        ]

    before, after = report["before"], report.get("after")
    columns = {"": ["prefill time", "cache size", "perplexity", "pass-key accuracy"]}
    columns["before" if after else "stock"] = column(before)
    if after:
        columns["after"] = column(after)
        columns["change"] = [
            f"{report['speedup']:.2f}x the speed",
            f"{after['cache_bytes'] / before['cache_bytes'] - 1:+.0%}",
            f"{report['loss_percent']:+.1f}%",
            f"{after['keys_found'] - before['keys_found']:+d}",
        ]
    if "without_tails" in report:
        columns["tails removed"] = column(report["without_tails"])
    return table(columns, zip(*columns.values(), strict=True))
