"""What `convert` and `evaluate` report, in the form of their JSON. docs/models/convert.md lists the keys."""

import logging
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedModel

from twinyoke.attention.dispatch import path_name
from twinyoke.headplan.kinds import Full
from twinyoke.headplan.plan import ModelPlan, head_to_json

from ..budget import Budget
from ..costs import work_share
from ..tasks.measures import TaskBudget, largest_change, least_cosine
from ..tasks.task import Task
from . import language, tasks

log = logging.getLogger("twinyoke")

Report: TypeAlias = dict[str, Any]


def variants_of(plan: ModelPlan | None) -> dict[str, ModelPlan | None]:
    """A language model's columns, by their keys."""
    if plan is None:
        return {"before": None}
    exact = ModelPlan(tuple((Full(),) * len(layer) for layer in plan.layers))
    untailed = {"without_tails": plan.without_tails()} if plan.without_tails() != plan else {}
    return {"before": None, "exact": exact, "after": plan, **untailed}


def describe(model: PreTrainedModel, plan: ModelPlan | None, context: int | None) -> Report:
    """What is known without measuring."""
    report = {
        "context": context,
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "kernels": path_name(model.device),
    }
    if plan is None:
        return report
    return report | {
        "work_share": work_share(model, plan, context or 1),
        "grows_after": plan.grows_after,
        "conversion": plan.conversion and plan.conversion.model_dump(exclude_defaults=True),
        "formats": dict(plan.formats),
        "plan": [[head_to_json(kind) for kind in layer] for layer in plan.layers],
    }


def language_report(
    model: PreTrainedModel, plan: ModelPlan | None, context: int, figures: Mapping[str, language.Figures]
) -> Report:
    report = describe(model, plan, context) | {name: column.as_json() for name, column in figures.items()}
    if plan is None:
        return report
    budget = Budget.of(plan.conversion) if plan.conversion else Budget()
    quality, before, after = figures["after"].quality, report["before"], report["after"]
    is_bounded = budget.max_kl is not None or budget.max_loss is not None
    largest, name = budget.largest_kl(quality)
    return report | {
        "speedup": before["prefill_seconds"] / after["prefill_seconds"],
        "loss_percent": 100 * (after["perplexity"] / before["perplexity"] - 1),
        # What an exact plan loses is the dtype's rounding, which no plan can avoid.
        "within_budget": plan.is_exact or budget.spent(quality) <= 1 if is_bounded else None,
        "max_kl": budget.max_kl,
        "largest_kl": largest,
        "largest_kl_on": name,
    }


def warn_if_no_probe_is_answered(report: Report) -> None:
    probes = report["before"].get("probes")
    if probes and not any(probe["right"] for probe in probes.values()):
        log.warning(
            "twinyoke: the original model gets no answer right in any probe (%s). KL on them still shows how "
            "closely a plan follows it, but nothing here shows that it can use a long input",
            ", ".join(probes),
        )


def task_report(
    model: PreTrainedModel,
    plan: ModelPlan | None,
    task: Task,
    context: int,
    figures: Mapping[str, tasks.Figures],
) -> Report:
    columns = {name: column.as_json() for name, column in figures.items()}
    report = {"task": task.name} | describe(model, plan, context) | columns
    if plan is None:
        return report
    measures, made, is_within = figures["after"].measures, plan.conversion, None
    if made and (made.task or "classifier") == task.name:  # Before format 6 there was no other task.
        is_within = plan.is_exact or TaskBudget(made.max_loss, made.min_cosine).spent(measures) <= 1
    return report | {
        "speedup": figures["before"].seconds / figures["after"].seconds,
        "loss_percent": largest_change(measures),
        "cosine": least_cosine(measures),
        "within_budget": is_within,
    }
