"""Print the report of `convert` or `evaluate`: the verdict, the figures, and then the plan."""

from collections import Counter
from typing import Any

from rich.table import Table

from ..display import duration, print_json, show, table

Report = dict[str, Any]

_TITLES = {
    "before": "original",
    "exact": "exact kernels",
    "after": "this plan",
    "without_tails": "tails removed",
}


def print_report(report: Report, as_json: bool, show_heads: bool) -> None:
    if as_json:
        print_json(report)
        return
    if "before" not in report:
        show("Every head is exact, so the model answers as the original does, to rounding.")
        show("Nothing was measured. `twinyoke evaluate` gives its speed on your inputs.")
    else:
        is_language = "probes" in report["before"]
        figures = _language_table(report) if is_language else _task_table(report)
        show(_verdict(report, is_language), figures, *_notes(report, is_language))
    if show_heads and "plan" in report:
        show(f"\n{_map_of_heads(report['plan'])}")


def _verdict(report: Report, is_language: bool) -> str:
    if "after" not in report:
        return f"{report['model']} is not converted, so these are the original's figures alone."
    conversion, is_within = report["conversion"] or {}, report["within_budget"]
    max_kl, max_loss = report.get("max_kl"), conversion.get("max_loss")
    loss_budget = "" if max_loss is None else f", against a budget of {max_loss:g}%"
    if is_language:
        found = "KL from the original" + ("" if max_loss is None else " on the probes")
        found += f" is at most {report['largest_kl']:.4f} ({report['largest_kl_on']})"
        found += "" if max_kl is None else f", against a budget of {max_kl:g}"
        if loss_budget:
            found += f". Perplexity changes by {report['loss_percent']:+z.1f}%{loss_budget}"
        work = f"Prefill of {report['context']} tokens"
    else:
        found, work = _task_findings(report, conversion, loss_budget), "It"
    if _is_exact(report):
        opening = f"Exact, but for rounding in {report['dtype']}"
    else:
        opening = {True: "Within the budget", False: "OVER THE BUDGET", None: "No quality budget"}[is_within]
    lines = [f"{opening}: {found}.", f"{work} runs at {report['speedup']:.2f}x the original's speed."]
    if is_within is False and max_kl != conversion.get("max_kl"):
        lines.append("This plan was made with no KL budget, so the default one is applied. Convert it again.")
    elif is_within is False:
        lines.append("For inputs like these, convert again with them as the data.")
    return "\n".join(lines)


def _task_findings(report: Report, conversion: Report, loss_budget: str) -> str:
    """The worst cosine, and the worst share of changes."""
    measures, parts = report["after"]["measures"], []
    if cosines := [(x["cosine"], name) for name, x in measures.items() if "cosine" in x]:
        budget = f", against a budget of {conversion['min_cosine']:g}" if "min_cosine" in conversion else ""
        cosine, name = min(cosines)
        parts.append(f"the mean cosine is at least {cosine:.4f} ({name}){budget}")
    if changes := [(x["changed"], name) for name, x in measures.items() if "changed" in x]:
        changed, name = max(changes)
        parts.append(f"{changed:.1%} of the {name} change{loss_budget}")
    return "; ".join(parts) or "there are too few examples to compare"


def _is_exact(report: Report) -> bool:
    return not report["formats"] and all(head["kind"] == "full" for layer in report["plan"] for head in layer)


def _columns(report: Report) -> dict[str, Report]:
    return {title: report[key] for key, title in _TITLES.items() if key in report}


def _timed(figures: Report, original: Report, key: str) -> str:
    return duration(figures[key]) + ("" if figures is original else f" ({original[key] / figures[key]:.2f}x)")


def _language_table(report: Report) -> Table:
    original = report["before"]

    def column(figures: Report) -> list[str]:
        is_original = figures is original
        change = "" if is_original else f" ({figures['perplexity'] / original['perplexity'] - 1:+z.1%})"
        return [
            _timed(figures, original, "prefill_seconds"),
            _timed(figures, original, "decode_seconds"),
            f"{figures['weight_bytes'] / 1e6:.0f} + {figures['cache_bytes'] / 1e6:.0f} MB",
            "" if is_original else f"{figures['kl']:.4f}",
            "" if is_original else f"{figures['agreement']:.1%}",
            f"{figures['perplexity']:.2f}{change}",
            "",
            *(
                f"{probe['right']}/{probe['asked']}" + ("" if is_original else f", {probe['kl']:.4f}")
                for probe in figures["probes"].values()
            ),
            *[""] * (len(original["probes"]) - len(figures["probes"])),
        ]

    names = ["prefill", "decode, a token", "memory: weights + cache", "KL on text", "top-1 agreement"]
    names += ["perplexity", "probes: right, KL", *(f"  {name}" for name in original["probes"])]
    columns = _columns(report)
    return table(["", *columns], zip(names, *map(column, columns.values()), strict=True))


def _task_table(report: Report) -> Table:
    original, columns = report["before"], _columns(report)
    rows = [["time for one", *(_timed(figures, original, "seconds") for figures in columns.values())]]
    if "agreeing" in original:
        right = (
            "no labels" if x["right"] is None else f"{x['right'] / x['examples']:.1%}"
            for x in columns.values()
        )
        agreeing = (f"{x['agreeing']} of {x['examples']}" for x in columns.values())
        rows += [["accuracy", *right], ["as the original predicts", *agreeing]]
    elif "after" in report:
        for name, x in report["after"]["measures"].items():
            if "cosine" in x:
                rows.append([f"mean cosine of {x['count']} {name}", "", f"{x['cosine']:.4f}"])
            else:
                rows.append([f"{name} kept", "", f"{round((1 - x['changed']) * x['count'])} of {x['count']}"])
    return table(["", *columns], rows)


def _notes(report: Report, is_language: bool) -> list[str]:
    original, context = report["before"], report["context"]
    data = f"at {context}" if is_language else f"on {original['examples']} examples of up to {context}"
    place = f"{report['threads']} threads" if report["device"] == "cpu" else report["device"]
    lines = [f"Measured {data} tokens ({report['dtype']}, {place}, {report['kernels']} kernels)."]
    if failed := [name for name, probe in original.get("probes", {}).items() if not probe["right"]]:
        names = "any probe" if len(failed) == len(original["probes"]) else ", ".join(failed)
        lines.append(f"The original gets no answer right in {names}. Only KL tells anything there.")
    if "out" in report and report.get("conversion") and "your questions" in original.get("probes", {}):
        lines.append("Your questions also guided the search. The text and the other probes did not.")
    if "plan" not in report:
        return lines
    conversion = report["conversion"] or {}
    lines.append(f"Numbers that ran: {report['after']['numbers']}.")
    if conversion and _is_exact(report):
        lines.append("No cheaper plan was found that keeps the budget, so the plan is exact.")
    else:
        kinds = Counter(
            head["kind"] + (" with a tail (+)" if "tail" in head else "")
            for layer in report["plan"]
            for head in layer
        )
        heads = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        bound = f", of {conversion['max_work']:g}% allowed" if "max_work" in conversion else ""
        if context > (report["grows_after"] or context):
            bound = f", as its heads widen past the {report['grows_after']} tokens that it was checked at"
        lines.append(
            f"The plan computes {report['work_share']:.0%} of the attention scores{bound}. Heads: {heads}."
        )
    if distilled := conversion.get("distilled"):
        adapters = f", with adapters of rank {distilled['rank']}" if distilled["rank"] else ""
        lines.append(f"Distilled for {distilled['minutes']:g} minutes, {distilled['steps']} steps{adapters}.")
    return lines


def _map_of_heads(layers: list[list[dict[str, Any]]]) -> str:
    def cell_of(head: dict[str, Any]) -> str:
        if "threshold" in head:
            return f"<{100 * head['threshold']:.2g}%"
        return str(head.get("size", head["kind"])) + ("+" if "tail" in head else "")

    cells = [list(map(cell_of, layer)) for layer in layers]
    width = 1 + max(len(cell) for row in cells for cell in row)
    rows = [("layer", [str(head) for head in range(len(cells[0]))]), *enumerate(cells)]
    lines = (f"{label:>5} |" + "".join(cell.rjust(width) for cell in row) for label, row in rows)
    return "\n".join(
        [
            "Plan, layers x heads. A number is the size of a window, and a percentage is a sparse threshold.",
            *lines,
        ]
    )
