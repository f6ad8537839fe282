"""Find the cheapest plan that keeps a model's quality. docs/convert.md describes the method."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from twinyoke.attention.heads import Full, Head, Linear, Window
from twinyoke.planning.cost import CannotRun, price
from twinyoke.planning.head_split import Heads, scores
from twinyoke.planning.machine import DType, Processor
from twinyoke.planning.profiles import assumed_machine, host_of, local_machine

from .families import family_of, head_counts, layers_of
from .frontier import Frontier, frontier
from .integration import apply, confine, plan_restored
from .plan import Conversion, Plan
from .quality import Quality, evaluating, measure
from .sensitivity import harm
from .stretches import Stretch, with_pass_keys

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a stage's name, its steps done, and its steps in all."""

SINKS = 4
SMALLEST_WINDOW = 32
CALIBRATION_TOKENS = 4096
CHECK_TOKENS = 8192
MOST_STRETCHES = 8
TRIALS = 3
"""Plans to measure, once one has passed."""
CLOSE_ENOUGH = 0.02
"""A saving, as a share of the original attention's cost, that is not worth another trial."""


def budget_for(config: Any, max_loss: float | None) -> float:
    if max_loss is None:
        return 5.0 if family_of(config).causal else 1.0
    if not 0 <= max_loss < math.inf:
        raise ValueError(f"the loss budget must be a percentage of 0 or more, not {max_loss}")
    return max_loss


def check_gradients(model: PreTrainedModel) -> None:
    if torch.is_inference_mode_enabled() or any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("convert needs gradients: load and convert the model outside torch.inference_mode()")


def scoring_heads(progress: Progress, steps: int) -> Callable[[], None]:
    """Starts the stage, and returns what advances it."""
    done = itertools.count()

    def advance() -> None:
        progress("Scoring each head", next(done), steps)

    advance()
    return advance


def stretches_wanted(context: int) -> list[int]:
    """For calibration, and for the check."""
    counts = (max(1, CALIBRATION_TOKENS // context), max(2, CHECK_TOKENS // context))
    return [min(count, MOST_STRETCHES) for count in counts]


def _widths(model: PreTrainedModel, kinds: Sequence[Sequence[Head]], context: int) -> list[list[int]]:
    """Keys that each head's queries see. A linear head counts as a window of twice its features."""

    def width(kind: Head) -> int:
        if isinstance(kind, Linear):
            return 2 * (kind.features or 64)
        return kind.size + kind.sinks if isinstance(kind, Window) else 2 * context

    pairs = zip(layers_of(model), kinds, strict=True)
    return [[width(confine(kind, layer.local_window)) for kind in own] for layer, own in pairs]


def head_costs(model: PreTrainedModel, options: Sequence[Head], context: int) -> np.ndarray[Any, Any]:
    """Predicted seconds, as [layers, options]. A short window costs more for each score than a long one."""
    config, (heads, _) = model.config, head_counts(model.config)
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    widths = _widths(model, [options] * len(layers_of(model)), context)

    def costs(processor: Processor, dtype: DType, count: int) -> np.ndarray[Any, Any]:
        shape = Heads(dim, context, family_of(config).causal, dtype)
        return np.array(
            [[price(processor, shape.window(count, w)).seconds / count for w in own] for own in widths]
        )

    # Only ratios matter, so a GPU that has not been calibrated, or a CPU without kernels, borrows rates.
    for processor in local_machine().accelerators:
        if processor.name == str(model.device):
            with contextlib.suppress(CannotRun):  # One launch serves a whole layer's heads.
                return costs(processor, "bfloat16", heads)
    try:
        return costs(host_of(local_machine()), "float32", 1)
    except CannotRun:
        return costs(host_of(assumed_machine()), "float32", 1)


def work_share(model: PreTrainedModel, plan: Plan, context: int) -> float:
    """The plan's attention scores, as a share of the original's."""

    def total(kinds: Sequence[Sequence[Head]]) -> int:
        causal = family_of(model.config).causal
        return sum(scores(context, width, causal) for own in _widths(model, kinds, context) for width in own)

    return total(plan.layers) / total([[Full()] * len(layer) for layer in plan.layers])


class Chain:
    """Ever cheaper plans for a model. `harms` is [layers, heads, options]."""

    def __init__(
        self, model: PreTrainedModel, options: Sequence[Head], harms: torch.Tensor, context: int
    ) -> None:
        self._options, self._heads = options, harms.shape[1]
        costs = head_costs(model, options, context).repeat(self._heads, 0)
        # A gradient that overflowed says nothing, so it counts as a harm that is never accepted.
        self.frontier = frontier(costs, harms.flatten(0, 1).nan_to_num(1e30, 1e30).numpy())

    def kinds(self, number: int) -> tuple[tuple[Head, ...], ...]:
        chosen, heads = [self._options[option] for option in self.frontier.choices(number)], self._heads
        return tuple(tuple(chosen[first : first + heads]) for first in range(0, len(chosen), heads))

    def apply(self, model: PreTrainedModel, number: int) -> str:
        """Returns the name of the stage that checks it."""
        apply(model, self.kinds(number))
        return f"Checking a plan with {self.frontier.cost[number]:.0%} of the cost"


def find_plan(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    calibration: list[Stretch],
    check: list[Stretch],
    max_loss: float,
    progress: Progress,
) -> Plan:
    check_gradients(model)
    context = len(check[0].tokens)
    calibration = [with_pass_keys(tokenizer, stretch, 100 + i) for i, stretch in enumerate(calibration)]
    check = [with_pass_keys(tokenizer, stretch, 200 + i) for i, stretch in enumerate(check)]
    sizes = [SMALLEST_WINDOW << step for step in range((context // (2 * SMALLEST_WINDOW)).bit_length())]
    options: list[Head] = [Full(), *(Window(size, SINKS) for size in sizes)]

    def measure_all(stage: str) -> Quality:
        parts = []
        for done, stretch in enumerate(check):
            progress(stage, done, len(check))
            parts.append(measure(model, stretch))
        progress(stage, len(check), len(check))
        return Quality.total(parts)

    with plan_restored(model), evaluating(model):
        apply(model, Full())
        original = measure_all("Measuring the original")
        advance = scoring_heads(progress, len(layers_of(model)) * len(calibration))
        harms = torch.stack([harm(model, stretch, options, advance) for stretch in calibration]).mean(0)
        chain = Chain(model, options, harms, context)

        def try_plan(number: int) -> Trial:
            return _compare(measure_all(chain.apply(model, number)), original)

        number, trial = search(chain.frontier, math.log1p(max_loss / 100), try_plan)
    loss = round(100 * math.expm1(trial.rise), 3)
    return Plan(chain.kinds(number), Conversion(context=context, max_loss=float(max_loss), checked_loss=loss))


@dataclass(frozen=True)
class Trial:
    rise: float
    """Of the mean loss, in nats."""
    error: float
    """The standard error of that."""
    keeps_keys: bool


def _compare(quality: Quality, original: Quality) -> Trial:
    rises = quality.losses - original.losses
    # Neighbouring tokens are not independent, so the error is taken over long runs of them.
    runs = torch.stack([run.mean() for run in rises.chunk(16)])
    error = float(runs.std()) / math.sqrt(len(runs))
    return Trial(float(rises.mean()), error, quality.keys_found >= original.keys_found)


def search(
    chain: Frontier, budget: float, try_plan: Callable[[int], Trial], aim: float | None = None
) -> tuple[int, Trial]:
    """The cheapest plan tried that passed: it keeps the keys, and its rise plus one error is in budget.

    Measured loss is close to proportional to estimated harm, so each trial rescales the estimate to aim
    the next. The first aims at `aim`, or at the budget. Plan 0 is the original, which needs no trial.
    """
    passed, best, failed = 0, Trial(0.0, 0.0, True), len(chain.cost)
    aim, trials = budget if aim is None else aim, 0
    while failed - passed > 1 and (trials < TRIALS or (passed == 0 and trials < 3 * TRIALS)):
        number = min(chain.last_within(aim), failed - 1)
        if number <= passed or (passed and chain.cost[passed] - chain.cost[number] < CLOSE_ENOUGH):
            break
        trial = try_plan(number)
        trials += 1
        bound = trial.rise + trial.error
        if trial.keeps_keys and bound <= budget:
            passed, best = number, trial
        else:
            failed = number
        factor = min(0.93 * budget / bound, 8.0) if bound > 0 else 8.0
        aim = chain.harm[number] * (factor if trial.keeps_keys else min(factor, 0.4))
        if failed < len(chain.cost) and not chain.harm[passed] < aim < chain.harm[failed]:
            aim = (chain.harm[passed] + chain.harm[failed]) / 2
    return passed, best
