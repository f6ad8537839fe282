"""What `twinyoke ggml report` and `diff` print."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from ..display import duration, open_console, table

if TYPE_CHECKING:
    from twinyoke.ggml.diff import Diff
    from twinyoke.ggml.report import Report, Taken

_VERDICTS = {
    "rounding": "Rounding",
    "op": "A wrong op",
    "upload": "A wrong transfer, to the device",
    "download": "A wrong transfer, from the device",
    "transfer": "A wrong transfer, to the device or back",
    "overwrite": "A write in place",
    "boundary": "A fault at the boundary",
}


def print_json(result: Report | Diff) -> None:
    """JSON has no infinity, so an error that is not finite is null."""

    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: None if isinstance(own, float) and not math.isfinite(own) else own for name, own in fields
        }

    print(json.dumps(dataclasses.asdict(result, dict_factory=finite), indent=2))


def _device(result: Report | Diff) -> str:
    return f"Device {result.device}{', emulated' * result.emulated}"


def _listed(counts: list[Taken]) -> str:
    return ", ".join(f"{own.count} {own.op}" for own in counts) or "none"


def print_report(report: Report) -> None:
    console = open_console()
    console.print(f"{_device(report)}; one forward pass of {report.tokens} tokens.")
    console.print(f"Taken: {_listed(report.taken)}.")
    if report.left_on_cpu:
        console.print(
            f"Left on the CPU by llama.cpp: {_listed(report.left_on_cpu)}. It runs an op beside its weights "
            "or its neighbours, and moves a weight only if the device takes its op for 512 tokens."
        )
    if report.rejected:
        rows = [
            (
                own.op,
                str(own.count),
                "-" * (own.predicted_saving < 0) + duration(abs(own.predicted_saving)),
                own.reason,
            )
            for own in report.rejected
        ]
        console.print(table(("Rejected", "Count", "Predicted saving", "Reason"), rows), soft_wrap=False)
    else:
        console.print("Rejected: none.")
    console.print(
        f"{report.splits} splits. Uploads: {report.uploads}, {decimal(report.bytes_up)}. "
        f"Downloads: {report.downloads}, {decimal(report.bytes_down)}."
    )
    console.print(
        f"The pass is predicted to take {duration(report.predicted_seconds)}, with {report.predicted_with}."
    )


def print_diff(diff: Diff) -> None:
    console = open_console()
    console.print(
        f"{_device(diff)}; {diff.tokens} tokens, {diff.offloaded} ops offloaded, {diff.checks} checks."
    )
    console.print(
        f"The logits differ from those of ggml's CPU by {diff.logit_error:.2g} (limit {diff.logit_limit})."
    )
    if own := diff.finding:
        place = f"{own.tensor}{f' ({own.op})' if own.op else ''}, by {own.error:.2g} (limit {own.limit:.2g})"
        if diff.diverges:
            console.print(f"First to diverge: {place}.\n{_VERDICTS[own.kind]}: {own.detail}.")
        else:
            console.print(f"The largest difference is rounding: {place}.")
    if found := diff.bisection:
        console.print(
            f"Bisection: --only {','.join(found.ops)} is enough to diverge. With ops offloaded in order, "
            f"{found.tensor} ({found.op}) takes the logits "
            f"from {found.error_before:.2g} to {found.error_after:.2g}."
        )
    if diff.unchecked:
        console.print(f"Never ran on the device, and so not checked: {', '.join(diff.unchecked)}.")
    if not diff.diverges:
        console.print(
            "No divergence." if diff.offloaded else "Nothing was offloaded: `twinyoke ggml report` says why."
        )
