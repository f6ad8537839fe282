"""Find the cheapest plan that keeps a model's quality. docs/convert.md describes the method."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from twinyoke.attention.heads import Full, Head, Window

from .chain import Chain, Kinds, Trial, search
from .costs import work_share
from .families import family_of, head_counts, layers_of
from .integration import install, plan_restored
from .learned import Learned
from .plan import Conversion, Plan
from .quality import Quality, evaluating, final_hidden, measure
from .sensitivity import harm, interplay, slopes
from .stretches import Stretch, with_pass_keys

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a stage's name, its steps done, and its steps in all. A remark may follow a colon."""

SINKS = 4
SMALLEST_WINDOW = 32
CALIBRATION_TOKENS = 4096
CHECK_TOKENS = 8192
MOST_STRETCHES = 8
ROUNDS = 4
"""Of refining a plan, each on about CALIBRATION_TOKENS of its own."""
LEAST_HARM = 0.3
"""Refining leaves an option this share of its harm, as a slope holds only near its plan."""


class Goal(NamedTuple):
    """One of the two, in percent."""

    max_loss: float | None
    max_work: float | None = None


def goal_for(config: Any, max_loss: float | None, max_work: float | None = None) -> Goal:
    if max_work is not None:
        if max_loss is not None:
            raise ValueError("give a budget for the loss or for the work, not both")
        if not 0 < max_work <= 100:
            raise ValueError(f"the work budget must be a percentage above 0 and up to 100, not {max_work}")
        return Goal(None, float(max_work))
    if max_loss is None:
        return Goal(5.0 if family_of(config).causal else 1.0)
    if not 0 <= max_loss < math.inf:
        raise ValueError(f"the loss budget must be a percentage of 0 or more, not {max_loss}")
    return Goal(float(max_loss))


def check_gradients(model: PreTrainedModel) -> None:
    if torch.is_inference_mode_enabled() or any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("convert needs gradients: load and convert the model outside torch.inference_mode()")


def scoring_heads(progress: Progress, steps: int, title: str = "Scoring each head") -> Callable[[], None]:
    """Starts the stage, and returns what advances it."""
    done = itertools.count()

    def advance() -> None:
        progress(title, next(done), steps)

    advance()
    return advance


def stretches_wanted(context: int, rounds: int = 1) -> list[int]:
    """For calibration, and for the check."""
    counts = (rounds * max(1, CALIBRATION_TOKENS // context), max(2, CHECK_TOKENS // context))
    return [min(count, MOST_STRETCHES) for count in counts]


def windows_for(context: int, halfway_too: bool = False) -> list[Window]:
    steps = range((context // (2 * SMALLEST_WINDOW)).bit_length())
    firsts = [SMALLEST_WINDOW, 3 * SMALLEST_WINDOW // 2][: 1 + halfway_too]
    return [Window(first << step, SINKS) for step in steps for first in firsts]


class Search:
    """Scores and tries plans on a frozen language model, and leaves any of them in it.

    `remember` may serve a result from an earlier run. A `version` names the state of the learned weights.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        calibration: list[Stretch],
        check: list[Stretch],
        goal: Goal,
        progress: Progress,
        remember: Callable[[str, Callable[[], Tensor]], Tensor] = lambda _, compute: compute(),
    ) -> None:
        self._model, self._goal, self._progress, self._remember = model, goal, progress, remember
        self._context = len(check[0].tokens)
        self._calibration = [with_pass_keys(tokenizer, own, 100 + i) for i, own in enumerate(calibration)]
        self._check = [with_pass_keys(tokenizer, own, 200 + i) for i, own in enumerate(check)]
        self._full = ((Full(),) * head_counts(model.config)[0],) * len(layers_of(model))
        if goal.max_work is not None:
            least = work_share(model, Plan(_each_head(self._full, windows_for(self._context))), self._context)
            if 100 * least > goal.max_work:
                raise ValueError(
                    f"no plan does as little as {goal.max_work:g}% of the work at {self._context} tokens: "
                    f"the least is {math.ceil(1000 * least) / 10}%"
                )

    def _measure(self, plan: Plan, stage: str, version: str) -> Quality:
        def packed(stretch: Stretch) -> Tensor:
            own = measure(self._model, stretch)
            return F.pad(own.losses, (0, 1), value=own.keys_found)

        install(self._model, plan)
        name, parts = f"{version}/{hashlib.sha256(repr(plan.layers).encode()).hexdigest()[:16]}", []
        for done, stretch in enumerate(self._check):
            self._progress(stage, done, len(self._check))
            own = self._remember(f"check/{name}/{done}", functools.partial(packed, stretch))
            parts.append(Quality(own[:-1], int(own[-1]), len(stretch.answers)))
        self._progress(stage, len(parts), len(parts))
        return Quality.total(parts)

    @functools.cached_property
    def _original(self) -> Quality:
        return self._measure(Plan(self._full), "Measuring the original", "")

    def chain(self, options: Sequence[Head], feature_maps: Learned, version: str = "") -> Chain:
        assert self._original  # A model that is not finite is refused here.
        model = self._model
        install(model, Plan(self._full, learned=feature_maps))
        advance = scoring_heads(self._progress, len(layers_of(model)) * len(self._calibration))
        harms = [
            self._remember(f"harm/{version}/{i}", functools.partial(harm, model, own, options, advance))
            for i, own in enumerate(self._calibration)
        ]
        return Chain(
            model, options, torch.stack(harms).mean(0), self._context, self._goal.max_work is not None
        )

    def refined_chain(self, max_work: float) -> Chain:
        """A work budget fixes the plan's place in the chain, so heads can be scored again under that plan."""
        options: list[Head] = [Full(), *windows_for(self._context, halfway_too=True)]
        model, chain = self._model, self.chain(options, {})
        harms, together = chain.harms, torch.zeros_like(chain.harms)
        count = math.ceil(len(self._calibration) / ROUNDS)
        stretches = itertools.cycle(self._calibration)
        for done in range(ROUNDS if chain.first_within(max_work) else 0):
            number, found = chain.first_within(max_work), []
            title = f"Refining the plan, round {done + 1} of {ROUNDS}"
            advance = scoring_heads(self._progress, len(harms) * count, title)
            for stretch in itertools.islice(stretches, count):
                install(model, Plan(self._full))
                with torch.no_grad():
                    original = final_hidden(model, stretch)
                install(model, Plan(chain.kinds(number)))
                found.append(slopes(model, stretch, original, options, advance))
            chosen = torch.tensor(chain.frontier.choices(number)).view(harms.shape[:2])
            together += interplay(harms, torch.stack(found).mean(0), chosen)
            # The mean over the plans so far, the original included, keeps the plan from swinging.
            corrected = (harms + together / (done + 2)).maximum(LEAST_HARM * harms)
            chain = Chain(model, options, corrected, self._context, by_scores=True)
        return chain

    def best(self, chain: Chain, learned: Learned, version: str = "") -> Plan:
        def try_plan(number: int) -> Trial:
            plan = Plan(chain.kinds(number), learned=learned)
            return _compare(self._measure(plan, chain.stage(number), version), self._original)

        max_loss, max_work = self._goal
        if max_work is None:
            assert max_loss is not None
            number, trial = search(chain.frontier, math.log1p(max_loss / 100), try_plan)
        else:
            number = chain.first_within(max_work)
            trial = try_plan(number) if number else Trial(0.0, 0.0, True)
        loss = round(100 * math.expm1(trial.rise), 3)
        record = Conversion(context=self._context, max_loss=max_loss, max_work=max_work, checked_loss=loss)
        return Plan(chain.kinds(number), record, learned if number else {})


def _each_head(layers: Kinds, windows: Sequence[Window]) -> Kinds:
    return tuple((windows[0],) * len(layer) for layer in layers) if windows else layers


def find_plan(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    calibration: list[Stretch],
    check: list[Stretch],
    goal: Goal,
    progress: Progress,
) -> Plan:
    """With no training."""
    check_gradients(model)
    searching = Search(model, tokenizer, calibration, check, goal, progress)
    with plan_restored(model), evaluating(model):
        if goal.max_work is not None:
            return searching.best(searching.refined_chain(goal.max_work), {})
        return searching.best(searching.chain([Full(), *windows_for(len(check[0].tokens))], {}), {})


def _compare(quality: Quality, original: Quality) -> Trial:
    rises = quality.losses - original.losses
    # Neighbouring tokens are not independent, so the error is taken over long runs of them.
    runs = torch.stack([run.mean() for run in rises.chunk(16)])
    error = float(runs.std()) / math.sqrt(len(runs))
    return Trial(float(rises.mean()), error, quality.keys_found >= original.keys_found)
