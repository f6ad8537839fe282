"""The reports of the linear algebra commands, as text."""

from pathlib import Path
from typing import Any

from ..display import duration, print_json, show, show_notes

MOST_VALUES_SHOWN = 10


def print_runs(report: dict[str, Any]) -> None:
    """Runs of the same work under the same plan share a line."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in report["runs"]:
        groups.setdefault((run["work"], run["plan"]), []).append(run)
    for (work, plan), runs in groups.items():
        keys = {"seconds": "measured", "predicted_seconds": "predicted"}
        figures = (f"{duration(sum(run[key] for run in runs))} {keys[key]}" for key in keys if key in runs[0])
        times = f", {len(runs)} times" if len(runs) > 1 else ""
        show(f"{work}{times}\n  {plan}: {', '.join(figures)}")
    show_notes(report["notes"])


def print_solution(report: dict[str, Any], formula: str, written: str, as_json: bool) -> None:
    """The report of `cholesky` or `solve`. `formula` is that of the residual."""
    if as_json:
        print_json(report)
        return
    print_runs(report)
    show(f"Relative residual {formula}: {report['residual']:.2g}")
    show(f"Wrote {written} to {report['out']}")


def print_written(paths: dict[str, Path]) -> None:
    for path in dict.fromkeys(paths.values()):
        show(f"Wrote {', '.join(name for name in paths if paths[name] == path)} to {path}")
