"""The conversion pipeline: check the request, score and search, confirm on unseen data, install the plan."""

import dataclasses
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from transformers import PreTrainedModel

from twinyoke.headplan.plan import Conversion, Distilled, ModelPlan

from .budget import Budget, budget_for
from .data import Data
from .distill.training import TRAINING_TOKENS, Training, distill, settled, training_for
from .evaluate import language, tasks
from .evaluate.corpus import cut
from .evaluate.probe_kinds import ALL_KINDS
from .evaluate.probes import PROBE_TOKENS, probe_samples
from .evaluate.questions import question_samples
from .evaluate.report import (
    Report,
    language_report,
    task_report,
    variants_of,
    warn_if_no_probe_is_answered,
)
from .evaluate.running import check_logits, evaluating
from .evaluate.sample import Sample
from .families import check_context, check_vocabulary, family_of, token_limit
from .integration import install, plan_restored
from .progress import Progress
from .search.candidates import Candidates, exact_plan
from .search.language import ROUNDS, SCORING_TOKENS, LanguageSearch, texts_in
from .search.tasks import TaskSearch
from .search.trials import step_back
from .tasks.finding import DESCRIPTIONS, budget_for_task
from .tasks.measures import TaskBudget, largest_change, least_cosine
from .tasks.sets import conversion_sets, fitted_to, longest
from .tasks.task import ExampleSet, Task


@dataclass(frozen=True)
class Options:
    """As `twinyoke.models.convert` describes them."""

    context: int | None = None
    max_kl: float | None = None
    max_loss: float | None = None
    max_work: float | None = None
    distill: float | None = None
    rank: int = 0
    checkpoint: str | os.PathLike[str] | None = None
    lossless: bool = False
    min_cosine: float | None = None


class Selection(NamedTuple):
    candidates: Candidates
    number: int
    distilled: Distilled | None = None


class Confirmation(NamedTuple):
    plan: ModelPlan
    """Includes the record of its conversion."""
    spent: float
    """The share of the quality budget that the plan uses."""
    report: Report


class Job(Protocol):
    """A conversion whose options and data have been checked, for one sort of model."""

    def select(self, model: PreTrainedModel, progress: Progress) -> Selection: ...

    def confirm(
        self, model: PreTrainedModel, selection: Selection, attempt: int, progress: Progress
    ) -> Confirmation:
        """Measure the plan on data that neither the search nor an earlier attempt used, while that lasts."""


def check_options(config: Any, task: type[Task] | None, options: Options) -> None:
    """`task` is None for a language model."""
    if options.lossless:
        for name in ("max_kl", "max_loss", "max_work", "min_cosine", "distill"):
            if getattr(options, name) is not None:
                raise ValueError(f"a lossless conversion keeps every head exact, so it takes no {name}")
    if family_of(config).takes == "images" and options.context is not None:
        raise ValueError("an image's tokens follow from the processor's size: leave context unset")
    if task is None:
        if options.min_cosine is not None:
            raise ValueError("a least cosine is for embedders, and this is a language model")
        budget_for(options.max_kl, options.max_loss, options.max_work)
    else:
        given = {
            "distilling": options.distill,
            "a KL budget": options.max_kl,
            "a work budget": options.max_work,
        }
        for what in (what for what, value in given.items() if value is not None):
            raise ValueError(f"{what} is for language models, and this is {DESCRIPTIONS[task]}")
        budget_for_task(task, options.max_loss, options.min_cosine)
    _training(options)


def _training(options: Options) -> Training | None:
    if options.checkpoint is not None and options.distill is None:
        raise ValueError("a checkpoint keeps the work of distilling: give its minutes as well")
    checkpoint = None if options.checkpoint is None else Path(options.checkpoint)
    return training_for(options.distill, options.rank, checkpoint)


def language_job(config: Any, tokenizer: Any, data: Data, options: Options, *, reports: bool) -> Job:
    """Refuses bad data, which needs no weights. With `reports`, the job holds out text for the report, and
    times the stock model too."""
    check_vocabulary(config, tokenizer)
    budget = budget_for(options.max_kl, options.max_loss, options.max_work)
    context = check_context(config, options.context)
    return _LanguageJob.of(config, tokenizer, data, context, budget, _training(options), reports)


def task_job(task: Task, data: Data, options: Options) -> Job:
    """Refuses bad data, which needs no weights."""
    task = fitted_to(task, data)
    scoring, check, *unseen = conversion_sets(task, data)
    longest(task, unseen)
    context = task.feeder.most_tokens if data.sources else longest(task, [scoring, check])
    budget = budget_for_task(type(task), options.max_loss, options.min_cosine)
    return _TaskJob(task, scoring, check, unseen, context, budget)


def run(model: PreTrainedModel, job: Job | None, progress: Progress) -> Report:
    """Leave the plan in `model`; with no job, the exact one. After an error it is as it was."""
    if job is None:
        install(model, exact_plan(model))
        return {}
    if torch.is_inference_mode_enabled() or any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("convert needs gradients: load and convert the model outside torch.inference_mode()")
    with plan_restored(model), evaluating(model):
        selection = job.select(model, progress)
        for attempt in itertools.count():
            progress.start("Confirming the plan")
            plan, spent, report = job.confirm(model, selection, attempt, progress)
            if spent <= 1 or selection.number == 0:
                break
            progress.tell("That is over the budget, so a safer plan is tried")
            number = step_back(selection.candidates.frontier, selection.number, spent, attempt)
            selection = selection._replace(number=number)
    warn_if_no_probe_is_answered(report)
    install(model, plan)
    return report


@dataclass(frozen=True)
class _LanguageJob:
    tokenizer: Any
    texts: list[list[Sample]]
    """The sets of samples for scoring, for checking, and for training if there is any."""
    unseen: list[list[Sample]]
    """A held-out set for each attempt at confirming. If the text is short, the last is reused."""
    questions: list[Sample]
    budget: Budget
    training: Training | None
    reports: bool

    @staticmethod
    def of(
        config: Any, tokenizer: Any, data: Data, context: int,
        budget: Budget, training: Training | None, reports: bool,
    ) -> "_LanguageJob":  # fmt: skip
        few, more = texts_in(SCORING_TOKENS, context), texts_in(2 * SCORING_TOKENS, context, least=2)
        if training:
            # A checkpoint holds a hash of these sets. If they changed, saved ones could not resume.
            wanted, spare = [few, more, max(1, TRAINING_TOKENS // context)], 0
        else:
            scoring = few if budget.max_work is None else ROUNDS * few
            wanted, spare = [scoring, few if budget.max_loss is None else more], 2
        counts = [*wanted, *[few] * (spare + 1 if reports else spare)]
        shuffle = bool(training)
        sets = cut(tokenizer, data.sources, context, counts, optional=spare, shuffle=shuffle, name=data.name)
        probe_samples(tokenizer, sets[1], ALL_KINDS, "check")  # Refuses a context that is too short.
        unseen = [samples for samples in sets[len(wanted) :] if samples] or [sets[1]]
        questions = question_samples(tokenizer, data.questions, token_limit(config))
        return _LanguageJob(tokenizer, sets[: len(wanted)], unseen, questions, budget, training, reports)

    def select(self, model: PreTrainedModel, progress: Progress) -> Selection:
        check_logits(model)
        scoring, check = self.texts[:2]
        unseen_tokens = PROBE_TOKENS + sum(len(sample.tokens) for sample in self.unseen[0] + self.questions)
        progress.expect(2 * unseen_tokens + self.reports * len(check[0].tokens))  # A pass for each variant.
        search = LanguageSearch(model, self.tokenizer, scoring, check, self.questions, self.budget, progress)
        if self.training:
            progress.tell(f"There are {len(self.texts[2])} samples of text to train on")
            return Selection(*distill(search, self.tokenizer, self.texts, self.training, progress))
        if self.budget.max_work is None:
            candidates = search.score_heads_and_formats()
        else:
            candidates = search.refine(self.budget.max_work)
        return Selection(candidates, search.select(candidates)[0])

    def confirm(
        self, model: PreTrainedModel, selection: Selection, attempt: int, progress: Progress
    ) -> Confirmation:
        plan = settled(selection.candidates.plan(selection.number))
        texts = self.unseen[min(attempt, len(self.unseen) - 1)]
        samples = [*texts, *probe_samples(self.tokenizer, texts, ALL_KINDS, f"unseen {attempt}")]
        # Without a report the stock model need not be timed, so our exact kernels are the baseline.
        variants = variants_of(plan) if self.reports else {"before": exact_plan(model), "after": plan}
        figures = language.measure(model, variants, [*samples, *self.questions], progress, "exact")
        quality, context = figures["after"].quality, len(texts[0].tokens)
        progress.tell(f"In confirming, {self.budget.outcome(quality)}")
        distilled = selection.distilled
        if distilled and not plan.learned:
            distilled = distilled.model_copy(update={"rank": 0})
        conversion = Conversion(
            context=context,
            **dataclasses.asdict(self.budget),
            checked_kl=round(self.budget.largest_kl(quality)[0], 6),
            checked_loss=round(quality.loss_percent, 3),
            distilled=distilled,
        )
        plan = dataclasses.replace(plan, conversion=conversion)
        return Confirmation(plan, self.budget.spent(quality), language_report(model, plan, context, figures))


@dataclass(frozen=True)
class _TaskJob:
    task: Task
    scoring: ExampleSet
    check: ExampleSet
    unseen: list[ExampleSet]
    """A held-out set for each attempt at confirming. If the data is short, the last is reused."""
    context: int
    budget: TaskBudget

    def select(self, model: PreTrainedModel, progress: Progress) -> Selection:
        progress.expect(2 * sum(portion.tokens for portion in self.task.portions(self.unseen[0])))
        search = TaskSearch(model, self.task, self.scoring, self.check, self.context, self.budget, progress)
        return Selection(*search.select())

    def confirm(
        self, model: PreTrainedModel, selection: Selection, attempt: int, progress: Progress
    ) -> Confirmation:
        plan = selection.candidates.plan(selection.number)
        examples = self.unseen[min(attempt, len(self.unseen) - 1)]
        figures = tasks.measure(model, {"before": None, "after": plan}, self.task, examples, progress)
        measures = figures["after"].measures
        progress.tell(f"In confirming, {self.budget.outcome(measures)}")
        cosine = least_cosine(measures)
        conversion = Conversion(
            context=self.context,
            task=self.task.name,
            **dataclasses.asdict(self.budget),
            checked_loss=round(largest_change(measures), 3),
            checked_cosine=cosine and round(cosine, 6),
        )
        plan = dataclasses.replace(plan, conversion=conversion)
        report = task_report(model, plan, self.task, longest(self.task, [examples]), figures)
        return Confirmation(plan, self.budget.spent(measures), report)
