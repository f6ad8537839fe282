"""Find a plan for an encoder that classifies. The budget is the share of predictions that may change."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.kinds import Full, Head, Window

from ..budget import share
from ..costs import work_share
from ..evaluate.classifiers import logits_for
from ..evaluate.examples import Example, Feeder
from ..integration import install
from ..progress import Progress
from .candidates import Candidates, exact_plan, head_choices
from .sensitivity import SCORING_WORK, by_option, log_odds
from .trials import search

SMALLEST_WINDOW = 16


def changes(logits: Tensor, original: Tensor) -> tuple[float, float]:
    """The share of predictions that changed, and the share to expect on more data, plus one standard error.

    A count of one or two says little. So each example's lead over the next class is also set against the loss
    of lead of every example.
    """
    best = original.argmax(1, keepdim=True)
    before, after = (
        x.gather(1, best)[:, 0] - x.scatter(1, best, -torch.inf).amax(1) for x in (original, logits)
    )
    counted = (logits.argmax(1) != best[:, 0]).double().mean()
    overturns = ((before - after)[:, None] > before).double()
    variance = sum(overturns.mean(side).var(correction=0) for side in range(2)) / len(before)
    return float(counted), float(overturns.mean() + variance**0.5)


def spent_by(changed: float, max_loss: float) -> float:
    """The share of the budget used, squared: sensitivity is a variance, and changes grow with its root."""
    return share(changed, max_loss / 100) ** 2


def select(
    model: PreTrainedModel,
    feeder: Feeder,
    scoring: Sequence[Example],
    check: Sequence[Example],
    context: int,
    max_loss: float,
    progress: Progress,
) -> tuple[Candidates, int]:
    """The plans, and the number of the cheapest that passed. `context` is the longest example's tokens."""
    sizes = [SMALLEST_WINDOW << step for step in range((context // SMALLEST_WINDOW).bit_length())]
    options: list[Head] = [Full(), *(Window(size, 1) for size in sizes)]

    @torch.no_grad()
    def measure(title: str) -> Tensor:
        progress.start(title)
        parts = []
        for batch in feeder.batches(check, context):
            parts.append(logits_for(model, feeder.batch(batch)).cpu())
            progress.advance(len(batch) * context)
        return torch.cat(parts)

    def sensitivity(batch: Sequence[Example]) -> Tensor:
        def lead() -> tuple[Tensor, Tensor | None]:
            logits = logits_for(model, feeder.batch(batch))
            return log_odds(logits, logits.argmax(1, keepdim=True)).sum(), None

        def total(g: Tensor, d: Tensor) -> Tensor:
            return (g * d).sum((2, 3)).square().sum(0) / 2

        work = SCORING_WORK * len(batch) * context
        return by_option(lead, model, options, lambda done: progress.advance(done * work), total)

    def trial(number: int) -> float:
        install(model, plan := candidates.plan(number))
        progress.expect_trial(len(check) * context)
        cost = f"{work_share(model, plan, context):.0%} of the attention scores"
        counted, expected = changes(measure(f"Trying a plan with {cost}"), original)
        spent = spent_by(max(counted, expected), max_loss)
        progress.tell(
            f"With {cost}, {counted:.1%} of the predictions change, and {expected:.1%} are expected to on "
            f"more data: {'within' if spent <= 1 else 'over'} the budget"
        )
        return spent

    progress.expect(context * (SCORING_WORK * len(scoring) + len(check)), trial=len(check) * context)
    install(model, exact := exact_plan(model, context))
    original = measure("Measuring the original")
    progress.start("Scoring each head")
    table = torch.stack([sensitivity(batch) for batch in feeder.batches(scoring, context)]).sum(0)
    candidates = Candidates(exact, (head_choices(model, options, table / len(scoring), context),))
    return candidates, search(candidates.frontier, _first_estimate(original, max_loss / 100), trial)


def _first_estimate(original: Tensor, budget: float) -> float:
    """Sensitivity is half the lead's variance. Noise of size s overturns about 0.4 of the leads below s."""
    first, second = original.topk(2).values.T
    return float((first - second).quantile(min(1.0, 2.5 * budget))) ** 2 / 2
