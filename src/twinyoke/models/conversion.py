"""Find the cheapest plan that keeps a model's quality. docs/convert.md describes the method."""

import contextlib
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

from .families import check_predicts_tokens, head_counts, layers_of
from .frontier import Frontier, frontier
from .integration import Model, apply, confine, install, plan_restored
from .plan import Conversion, Plan
from .quality import Quality, evaluating, measure
from .sensitivity import harm
from .stretches import Stretch, check_context, check_vocabulary, cut, with_pass_keys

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


def convert(
    model: Model, tokenizer: PreTrainedTokenizerBase, text: str, *, context: int, max_loss: float = 5.0
) -> Model:
    """Give `model` the cheapest per-head plan found that keeps its quality, in place, and return it.

    On inputs of `context` tokens, perplexity rises by at most `max_loss` percent, and as many pass keys
    are retrieved as before. Both are checked on a part of `text` that calibration did not use, so `text`
    needs at least twice `context` tokens. No weight changes, and after an error the model is as it was.
    """
    check_predicts_tokens(model)
    check_budget(max_loss)
    context = check_context(model.config, context)
    check_vocabulary(model.config, tokenizer)
    calibration, check = cut(tokenizer, text, context, stretches_wanted(context))
    install(model, find_plan(model, tokenizer, calibration, check, max_loss, lambda *_: None))
    return model


def check_budget(max_loss: float) -> None:
    if not 0 <= max_loss < math.inf:
        raise ValueError(f"the loss budget must be a percentage of 0 or more, not {max_loss}")


def stretches_wanted(context: int) -> list[int]:
    """For calibration, and for the check."""
    counts = (max(1, CALIBRATION_TOKENS // context), max(2, CHECK_TOKENS // context))
    return [min(count, MOST_STRETCHES) for count in counts]


def _widths(model: PreTrainedModel, kinds: Sequence[Sequence[Head]], context: int) -> list[list[int]]:
    """Keys that each head's queries see. A linear head counts as a window of twice its features."""

    def width(kind: Head) -> int:
        if isinstance(kind, Linear):
            return 2 * (kind.features or 64)
        return kind.size + kind.sinks if isinstance(kind, Window) else context

    pairs = zip(layers_of(model), kinds, strict=True)
    return [[width(confine(kind, layer.local_window)) for kind in own] for layer, own in pairs]


def head_costs(model: PreTrainedModel, options: Sequence[Head], context: int) -> np.ndarray[Any, Any]:
    """Predicted seconds, as [layers, options]. A short window costs more for each score than a long one."""
    config, (heads, _) = model.config, head_counts(model.config)
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    widths = _widths(model, [options] * len(layers_of(model)), context)

    def costs(processor: Processor, dtype: DType, count: int) -> np.ndarray[Any, Any]:
        shape = Heads(dim, context, True, dtype)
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
        return sum(scores(context, width) for own in _widths(model, kinds, context) for width in own)

    return total(plan.layers) / total([[Full()] * len(layer) for layer in plan.layers])


def find_plan(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    calibration: list[Stretch],
    check: list[Stretch],
    max_loss: float,
    progress: Progress,
) -> Plan:
    if torch.is_inference_mode_enabled() or any(weight.is_inference() for weight in model.parameters()):
        raise ValueError("convert needs gradients: load and convert the model outside torch.inference_mode()")
    context, layers, (heads, _) = len(check[0].tokens), len(layers_of(model)), head_counts(model.config)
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
        steps = iter(range(layers * len(calibration) + 1))

        def advance() -> None:
            progress("Scoring each head", next(steps), layers * len(calibration))

        advance()
        harms = torch.stack([harm(model, stretch, options, advance) for stretch in calibration]).mean(0)
        costs = head_costs(model, options, context).repeat(heads, 0)
        # A gradient that overflowed says nothing, so it counts as a harm that is never accepted.
        chain = frontier(costs, harms.flatten(0, 1).nan_to_num(1e30, 1e30).numpy())

        def kinds(number: int) -> tuple[tuple[Head, ...], ...]:
            chosen = [options[option] for option in chain.choices(number)]
            return tuple(tuple(chosen[first : first + heads]) for first in range(0, len(chosen), heads))

        def try_plan(number: int) -> Trial:
            apply(model, kinds(number))
            return _compare(
                measure_all(f"Checking a plan with {chain.cost[number]:.0%} of the cost"), original
            )

        number, trial = search(chain, math.log1p(max_loss / 100), try_plan)
    loss = round(100 * math.expm1(trial.rise), 3)
    return Plan(kinds(number), Conversion(context=context, max_loss=float(max_loss), checked_loss=loss))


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


def search(chain: Frontier, budget: float, try_plan: Callable[[int], Trial]) -> tuple[int, Trial]:
    """The cheapest plan tried that passed: it keeps the keys, and its rise plus one error is in budget.

    Measured loss is close to proportional to estimated harm, so each trial rescales the estimate to aim
    the next. Plan 0 is the original, which needs no trial.
    """
    passed, best, failed = 0, Trial(0.0, 0.0, True), len(chain.cost)
    aim, trials = budget, 0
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
