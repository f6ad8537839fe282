"""What `twinyoke ggml report` and `diff` print."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..display import duration, show, table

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


def device_title(name: str, emulated: bool, simulated: bool) -> str:
    from twinyoke.ggml.devices.device import title

    return f"Device {title(name, emulated, simulated)}"


def _listed(counts: list[Taken]) -> str:
    return ", ".join(f"{taken.count} {taken.op}" for taken in counts) or "none"


def print_report(report: Report) -> None:
    device = device_title(report.device, report.emulated, report.simulated)
    show(f"{device}; one forward pass of {report.tokens} tokens.")
    show(f"Taken: {_listed(report.taken)}.")
    if report.left_on_cpu:
        show(
            f"Left on the CPU by llama.cpp: {_listed(report.left_on_cpu)}. It runs an op beside its weights "
            "or its neighbours, and moves a weight only if the device takes its op for 512 tokens."
        )
    if report.rejected:
        rows = []
        for rejected in report.rejected:
            saving = ("-" if rejected.predicted_saving < 0 else "") + duration(abs(rejected.predicted_saving))
            rows.append([rejected.op, str(rejected.count), saving, rejected.reason])
        show(table(("Rejected", "Count", "Predicted saving", "Reason"), rows))
    else:
        show("Rejected: none.")
    for detour in report.through_host:
        show(f"Rearranged by the host: {detour.count} for {detour.op}, since {detour.reason}.")
    show(
        f"{report.splits} splits. Uploads: {report.uploads}, {decimal(report.bytes_up)}. "
        f"Downloads: {report.downloads}, {decimal(report.bytes_down)}."
    )
    show(f"The pass is predicted to take {duration(report.predicted_seconds)}, with {report.predicted_with}.")


def print_diff(diff: Diff) -> None:
    device = device_title(diff.device, diff.emulated, diff.simulated)
    show(f"{device}; {diff.tokens} tokens, {diff.offloaded} ops offloaded, {diff.checks} checks.")
    show(f"The logits differ from those of ggml's CPU by {diff.logit_error:.2g} (limit {diff.logit_limit}).")
    if finding := diff.finding:
        tensor = f"{finding.tensor} ({finding.op})" if finding.op else finding.tensor
        place = f"{tensor}, by {finding.error:.2g} (limit {finding.limit:.2g})"
        if diff.diverges:
            show(f"First to diverge: {place}.\n{_VERDICTS[finding.kind]}: {finding.detail}.")
        else:
            show(f"The largest difference is rounding: {place}.")
    if found := diff.bisection:
        show(
            f"Bisection: --only {','.join(found.ops)} is enough to diverge. With ops offloaded in order, "
            f"{found.tensor} ({found.op}) takes the logits "
            f"from {found.error_before:.2g} to {found.error_after:.2g}."
        )
    if diff.unchecked:
        show(f"Never ran on the device, and so not checked: {', '.join(diff.unchecked)}.")
    if not diff.diverges:
        show(
            "No divergence." if diff.offloaded else "Nothing was offloaded: `twinyoke ggml report` says why."
        )
