"""Find a plan for a `Task`: score heads and number formats on one set, and try plans on another."""

import contextlib
import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.kinds import Full, Head, Window
from twinyoke.runtime import recording

from ..costs import work_share
from ..engine.dispatch import captured_part, dispatcher_of
from ..engine.graph import CannotCapture
from ..evaluate.examples import Batch
from ..evaluate.running import not_finite
from ..families import family_of
from ..integration import install
from ..progress import Progress
from ..tasks.measures import Measure, TaskBudget
from ..tasks.task import MAIN, QUERIES, Collector, ExampleSet, Outputs, Task
from .candidates import Candidates, exact_plan, head_choices
from .formats import FormatPrices
from .int8 import SHORT_TOKENS, SPARSE_OPTIONS, Int8Scoring, heads_can_pay
from .language import windows_for
from .rounding import calibrate_on
from .sensitivity import SCORING_WORK, by_option
from .trials import search

SMALLEST_WINDOW = 16
_CALIBRATED_EXAMPLES = 16
"""Of each part of the scoring set."""


class TaskSearch:
    """Needs a model with frozen weights, and leaves the last plan that it tried installed."""

    def __init__(
        self, model: PreTrainedModel, task: Task, scoring: ExampleSet, check: ExampleSet,
        context: int, budget: TaskBudget, progress: Progress,
    ) -> None:  # fmt: skip
        """`context` is the longest example's tokens."""
        self._model, self._task, self._scoring, self._check = model, task, scoring, check
        self._context, self._budget, self._progress = context, budget, progress
        self._exact, self._portions = exact_plan(model, context), list(task.portions(check))
        self._check_tokens = sum(portion.tokens for portion in self._portions)
        # Costs are those at the length of the example that a typical token is in.
        lengths = task.feeder.lengths(check.parts[MAIN])
        self._typical = round(sum(length**2 for length in lengths) / sum(lengths))

    def select(self) -> tuple[Candidates, int]:
        """The plans, and the number of the cheapest that passed."""
        model, task, budget, progress = self._model, self._task, self._budget, self._progress
        progress.expect(self._check_tokens, trial=self._check_tokens)
        install(model, self._exact)
        candidates = self._score()
        original = self._outputs("Measuring the original")

        def trial(number: int) -> float:
            install(model, plan := candidates.plan(number))
            progress.expect_trial(self._check_tokens)
            cost = f"{work_share(model, plan, self._context):.0%} of the attention scores"
            cost += f" and fewer bits in {len(plan.formats)} places" if plan.formats else ""
            measures = task.compare(self._check, original, self._outputs(f"Trying a plan with {cost}"))
            dispatcher = dispatcher_of(captured_part(model))
            if plan.formats and not (dispatcher and dispatcher.ran):
                raise ValueError(
                    "int8 cannot be measured, since the model ran uncaptured. Convert with --lossless"
                )
            progress.tell(f"With {cost}, {budget.outcome(measures, with_margin=True)}")
            return budget.spent(measures, with_margin=True)

        return candidates, search(
            candidates.frontier, task.allowed_sensitivity(self._check, original, budget), trial
        )

    def _outputs(self, title: str) -> Outputs:
        self._progress.start(title)
        collector = Collector(self._task, self._model)
        for portion in self._portions:
            collector.run(portion, self._task.batch(self._check, portion))
            self._progress.advance(portion.tokens)
        return collector.outputs()

    def _windows(self) -> Sequence[Head]:
        if family_of(self._model.config).causal:
            return windows_for(self._context)
        # They need no sinks: wherever an encoder has a class token, every window sees it.
        return [
            Window(SMALLEST_WINDOW << step) for step in range((self._context // SMALLEST_WINDOW).bit_length())
        ]

    def _budget_over_default(self) -> float:
        default = self._task.default_budget
        at_default = [
            Measure("", (default.max_loss or 0) / 100, 0, 1),
            Measure("", 1 - (default.min_cosine or 1), 0, 1, is_cosine=True),
        ]
        return 1 / max(self._budget.spent(at_default), 1e-9)

    def _score(self) -> Candidates:
        """Offer whatever can pay for this model, these inputs and this device."""
        model, progress, family = self._model, self._progress, family_of(self._model.config)
        takes_any_head = not family.distance_biases
        options: list[Head] = [Full(), *(self._windows() if takes_any_head else [])]
        try:
            prices = FormatPrices(model, self._typical)
        except CannotCapture as reason:
            if family.takes == "text" and model.device.type == "cpu":
                recording.note(f"int8 is not tried, because {reason}", logging.WARNING)
            else:
                progress.tell(f"Int8 is not tried, because {reason}")
            table = self._sensitivity(options, None)
            return Candidates(self._exact, (head_choices(model, options, table, self._typical),))
        can_pay = takes_any_head and heads_can_pay(prices, self._budget_over_default(), progress)
        options = [*options, *SPARSE_OPTIONS] if can_pay else options[:1]
        progress.start("Calibrating")
        int8 = Int8Scoring(
            model, prices, calibrate_on(model, prices.graph, self._run_short_examples), options
        )
        return Candidates(self._exact, int8.choices(self._sensitivity(options, int8), self._typical, 1.0))

    def _run_short_examples(self) -> None:
        feeder = self._task.feeder.cut_to(SHORT_TOKENS)
        for part, examples in self._scoring.parts.items():
            for example in examples[:_CALIBRATED_EXAMPLES]:
                self._task.run(self._model, feeder.batch([example], part == QUERIES))

    def _sensitivity(self, options: Sequence[Head], int8: Int8Scoring | None) -> Tensor:
        """[layers, heads, options], as a mean over the examples. They run one by one, so none has padding."""
        feeder = self._task.feeder if len(options) > 1 else self._task.feeder.cut_to(SHORT_TOKENS)
        examples, tables = self._scoring.parts[MAIN], []
        lengths = feeder.lengths(examples)
        self._progress.expect(SCORING_WORK * sum(lengths))
        self._progress.start("Scoring each head" if len(options) > 1 else "Scoring each layer")
        with int8.rounding.summing(1 / len(examples)) if int8 else contextlib.nullcontext():
            for seed, (example, length) in enumerate(zip(examples, lengths, strict=True)):
                tables.append(self._score_example(feeder.batch([example]), length, seed, options, int8))
        table = torch.stack(tables).mean(0)
        if len(options) > 1 and table[..., 1:].isnan().all():
            raise not_finite("gradient", self._model.dtype)
        return table

    def _score_example(
        self, batch: Batch, tokens: int, seed: int, options: Sequence[Head], int8: Int8Scoring | None
    ) -> Tensor:
        """With random signs as the gradient, E (g . d)^2 is the squared change that d causes."""
        model, task = self._model, self._task

        def loss() -> tuple[Tensor, Tensor | None]:
            (rows,) = task.run(model, batch)
            if not rows.isfinite().all():
                raise not_finite("output", model.dtype)
            watched, chance = task.watched(rows), torch.Generator().manual_seed(seed)
            signs = torch.randint(2, watched.shape, generator=chance, device="cpu") * 2 - 1
            return watched, signs.to(watched) / len(watched) ** 0.5

        def total(g: Tensor, d: Tensor) -> Tensor:
            """The tokens' errors add up before they are squared, since one output may read them all.

            One random g can miss d by chance. So half of the estimate is then its mean over all rotations
            of the head's output.
            """
            products = (g.mT @ d)[0]
            found = products.diagonal(dim1=1, dim2=2).sum(1).square()
            rotated = products.square().sum((1, 2)) / d.shape[3] if task.has_random_gradient else found
            return (found + rotated) / 4

        def advance(done: float) -> None:
            self._progress.advance(done * SCORING_WORK * tokens)

        return by_option(loss, model, options, advance, total, int8.watch if int8 else None)
