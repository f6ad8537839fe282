"""How far a plan's outputs are from the original's, and how far they may be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..budget import share

_UNSEEN_OVER_CHECKED = 1.5
"""Text of another kind than was checked may lose this many times as much cosine."""


class Measure(NamedTuple):
    name: str
    loss: float
    """One minus a mean cosine, or the share of some decisions that changed."""
    cautious: float
    """The loss to allow for on other data. A trial goes by this."""
    size: int
    """How many vectors or decisions there are."""
    is_cosine: bool = False

    def in_words(self) -> str:
        if self.is_cosine:
            return f"the mean cosine of the {self.name} is {1 - self.loss:.4f}"
        return f"{self.loss:.1%} of the {self.name} change"


@dataclass(frozen=True)
class TaskBudget:
    """A bound that is None does not apply."""

    max_loss: float | None = None
    """Percent of each kind of decision."""
    min_cosine: float | None = None

    def spent(self, measures: Sequence[Measure], *, with_margin: bool = False) -> float:
        """The largest share of any bound that is used, so a plan is within the budget up to 1.

        It grows as the errors' variance, like sensitivity. Changed decisions grow as the root of that, so
        their share is squared.
        """
        shares = [0.0]
        for measure in measures:
            loss = max(measure.loss, measure.cautious) if with_margin else measure.loss
            if measure.is_cosine and self.min_cosine is not None:
                shares.append(share(loss, 1 - self.min_cosine))
            elif not measure.is_cosine and self.max_loss is not None:
                shares.append(share(loss, self.max_loss / 100) ** 2)
        return max(shares)

    def outcome(self, measures: Sequence[Measure], *, with_margin: bool = False) -> str:
        """A trial's result, in words."""
        is_close = self.spent(measures, with_margin=with_margin) > 1
        verdict = "over" if self.spent(measures) > 1 else "too close to" if is_close else "within"
        return f"{', '.join(measure.in_words() for measure in measures)}: {verdict} the budget"


def largest_change(measures: Sequence[Measure]) -> float:
    """In percent."""
    return 100 * max((measure.loss for measure in measures if not measure.is_cosine), default=0.0)


def least_cosine(measures: Sequence[Measure]) -> float | None:
    return min((1 - measure.loss for measure in measures if measure.is_cosine), default=None)


def _standard_error(values: Tensor) -> float:
    return float(values.std() / len(values) ** 0.5) if len(values) > 1 else 0.0


def cosine(name: str, original: Tensor, found: Tensor) -> Measure:
    """Of rows of length 1. Half their squared distance is one minus their cosine, without cancellation."""
    losses = (original - found).square().sum(1).double() / 2
    mean = float(losses.mean())
    cautious = _UNSEEN_OVER_CHECKED * (mean + 2 * _standard_error(losses))
    return Measure(name, mean, cautious, len(losses), is_cosine=True)


def changed(name: str, groups: Sequence[Tensor]) -> list[Measure]:
    """One measure, or none if there are no decisions. Each group has a flag for each of its decisions.

    Those of one query move together, so the standard error is taken over the groups.
    """
    if not (groups := [flags for flags in groups if len(flags)]):
        return []
    every = torch.cat(groups).double()
    error = _standard_error(torch.stack([flags.double().mean() for flags in groups]))
    return [Measure(name, float(every.mean()), float(every.mean()) + error, len(every))]


def leads(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much each row's logit for its class exceeds all its others."""
    return logits.gather(1, classes[:, None])[:, 0] - logits.scatter(1, classes[:, None], -torch.inf).amax(1)


def changed_classes(name: str, original: Tensor, found: Tensor, count: int) -> Measure:
    """The rows whose largest logit is another, as a share of `count`.

    One or two changes say little. So to find the share to expect on more data, each row's lead is also set
    against the loss of lead of every row, and one standard error is added.
    """
    best, rows = original.argmax(1), len(original)
    before = leads(original, best)
    losses = before - leads(found, best)
    overturning = torch.searchsorted(before.sort().values, losses).double() / rows
    overturned = 1 - torch.searchsorted(losses.sort().values, before, right=True).double() / rows
    error = ((overturning.var(correction=0) + overturned.var(correction=0)) / rows) ** 0.5
    expected = float(overturning.mean() + error) * rows
    return Measure(name, int((found.argmax(1) != best).sum()) / count, min(1.0, expected / count), count)


def variance_that_overturns(margins: Tensor, part: float) -> float:
    """Half the variance of noise that overturns that part of the decisions with these margins.

    Noise of size s overturns about 0.4 of those whose margin is below s.
    """
    if not len(margins):
        return 0.0
    return float(margins.sort().values[int(min(1.0, 2.5 * part) * (len(margins) - 1))]) ** 2 / 2
