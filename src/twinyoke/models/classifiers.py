"""Find a plan for an encoder that classifies. The budget is the share of predictions that may change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.attention.heads import Full, Head, Window

from .chain import Chain, Trial, search
from .conversion import Progress, check_gradients, scoring_heads
from .examples import Example, Feeder
from .families import layers_of
from .integration import apply, plan_restored
from .plan import Conversion, Plan
from .quality import evaluating, not_finite
from .sensitivity import harm_to, log_odds

CALIBRATION, CHECK, REPORT = 16, 96, 48
"""The most examples in each set."""
FEWEST = 20
SMALLEST_WINDOW = 16


def check_classifies(name: str, config: Any) -> None:
    """`name` is that of the model's class."""
    if not name.endswith(("ForImageClassification", "ForSequenceClassification")) or config.num_labels < 2:
        raise ValueError(
            f"{name} picks no class for an input, so there are no predictions to keep: "
            "give a model that is fine-tuned to classify, or choose the heads yourself with apply"
        )
    if getattr(config, "problem_type", None) == "multi_label_classification":
        raise ValueError(
            f"{name} gives an input several labels, and the budget would guard only the first: "
            "choose the heads yourself with apply"
        )


def logits_for(model: Any, batch: dict[str, Tensor]) -> Tensor:
    inputs = {name: own.to(model.device) for name, own in batch.items()}
    extra = {"interpolate_pos_encoding": True} if "pixel_values" in batch else {}
    logits: Tensor = model(**inputs, **extra, return_dict=True).logits.float()
    if not logits.isfinite().all():
        raise not_finite("output", model.dtype)
    return logits


def changes(logits: Tensor, original: Tensor) -> tuple[float, float]:
    """The share of predictions that changed, and the share to expect on more data, plus one standard error.

    A count of one or two says little. So each example's lead over the next class is also set against the loss
    of lead of every example.
    """
    best = original.argmax(1, keepdim=True)
    before, after = (
        own.gather(1, best)[:, 0] - own.scatter(1, best, -torch.inf).amax(1) for own in (original, logits)
    )
    counted = (logits.argmax(1) != best[:, 0]).double().mean()
    overturns = ((before - after)[:, None] > before).double()
    variance = sum(overturns.mean(side).var(correction=0) for side in range(2)) / len(before)
    return float(counted), float(overturns.mean() + variance**0.5)


def find_plan(
    model: PreTrainedModel,
    feeder: Feeder,
    calibration: Sequence[Example],
    check: Sequence[Example],
    max_loss: float,
    progress: Progress,
) -> Plan:
    check_gradients(model)
    context = feeder.tokens([*calibration, *check])
    sizes = [SMALLEST_WINDOW << step for step in range((context // SMALLEST_WINDOW).bit_length())]
    options: list[Head] = [Full(), *(Window(size, 1) for size in sizes)]

    @torch.no_grad()
    def measure(stage: str) -> Tensor:
        parts, batches = [], feeder.batches(check, context)
        for done, batch in enumerate(batches):
            progress(stage, done, len(batches))
            parts.append(logits_for(model, feeder.batch(batch)).cpu())
        progress(stage, len(batches), len(batches))
        return torch.cat(parts)

    def harm(batch: Sequence[Example]) -> Tensor:
        def lead() -> tuple[Tensor, Tensor | None]:
            logits = logits_for(model, feeder.batch(batch))
            return log_odds(logits, logits.argmax(1, keepdim=True)).sum(), None

        return harm_to(lead, model, options, advance, each_token=False)

    with plan_restored(model), evaluating(model):
        apply(model, Full())
        original, batches = measure("Measuring the original"), feeder.batches(calibration, context)
        advance = scoring_heads(progress, len(layers_of(model)) * len(batches))
        harms = torch.stack([harm(batch) for batch in batches]).sum(0) / len(calibration)
        chain, counted = Chain(model, options, harms, context), {0: 0.0}
        budget = max_loss / 100

        def try_plan(number: int) -> Trial:
            apply(model, chain.kinds(number))
            logits = measure(chain.stage(number))
            counted[number], expected = changes(logits, original)
            # Harm is a square, and changes grow with its root.
            return Trial(expected**2, 0.0, counted[number] <= budget)

        number, _ = search(chain.frontier, budget**2, try_plan, aim=_first_aim(original, budget))
    conversion = Conversion(
        context=context, max_loss=float(max_loss), checked_loss=round(100 * counted[number], 3)
    )
    return Plan(chain.kinds(number), conversion)


def _first_aim(original: Tensor, budget: float) -> float:
    """Harm is half the variance of the lead. Noise of size s overturns about 0.4 of the leads below s."""
    first, second = original.topk(2).values.T
    return float((first - second).quantile(min(1.0, 2.5 * budget))) ** 2 / 2
