"""What a language model's plan may lose, and how much of that a measured plan has spent."""

import math
from dataclasses import dataclass
from numbers import Real

from twinyoke.headplan.plan import Conversion

from .evaluate.metrics import TEXT, Quality

DEFAULT_KL = 0.01
_MARGINS = 2, 1
"""In standard errors, for KL and for loss. A probe's KL comes from a few answers, so it needs more."""


@dataclass(frozen=True)
class Budget:
    max_kl: float | None = None
    """Nats, on the answers of each kind of probe; and on text, unless `max_loss` is given."""
    max_loss: float | None = None
    """Percent of perplexity."""
    max_work: float | None = None
    """Percent of the attention scores. It excludes the other bounds, so quality is then unbounded."""

    @staticmethod
    def of(conversion: Conversion) -> "Budget":
        """A language model's stored budget. A plan made with no KL budget is judged by the default one."""
        has_none = conversion.max_kl is None and conversion.max_work is None
        max_kl = DEFAULT_KL if has_none else conversion.max_kl
        return Budget(max_kl, conversion.max_loss, conversion.max_work)

    def largest_kl(self, quality: Quality) -> tuple[float, str]:
        """The largest KL, and what it was measured on. The text is left out if `max_loss` bounds it."""
        means = quality.divergences
        if self.max_loss is not None and quality.probes:
            means.pop(TEXT, None)
        return max((mean.value, name) for name, mean in means.items())

    def spent(self, quality: Quality, *, with_margin: bool = False) -> float:
        """The largest share of any bound that is used, so a plan is within the budget up to 1."""
        shares, (kl_errors, loss_errors) = [0.0], _MARGINS if with_margin else (0, 0)
        if self.max_kl is not None:
            shares += [
                share(mean.value + kl_errors * mean.error, self.max_kl)
                for name, mean in quality.divergences.items()
                if name != TEXT or self.max_loss is None
            ]
        if self.max_loss is not None and quality.text:
            rise, error = quality.text.loss_rise
            shares.append(share(rise + loss_errors * error, math.log1p(self.max_loss / 100)))
        return max(shares)

    def outcome(self, quality: Quality, *, with_margin: bool = False) -> str:
        """A trial's result, in words."""
        words = "the largest KL is {:.4f} ({})".format(*self.largest_kl(quality))
        if self.max_loss is not None and quality.text:
            words += f" and perplexity changes by {quality.loss_percent:+.1f}%"
        if self.max_work is not None:
            return words
        if self.spent(quality) > 1:
            return f"{words}: over the budget"
        is_close = self.spent(quality, with_margin=with_margin) > 1
        return f"{words}: {'too close to' if is_close else 'within'} the budget"


def share(used: float, bound: float) -> float:
    if bound > 0:
        return used / bound
    return math.inf if used > 0 else 0.0


def check_loss(max_loss: float | None) -> None:
    if max_loss is not None and not (isinstance(max_loss, Real) and 0 <= max_loss < math.inf):
        raise ValueError(f"the loss budget must be a percentage of 0 or more, not {max_loss!r}")


def budget_for(max_kl: float | None, max_loss: float | None, max_work: float | None) -> Budget:
    """Check what a user gave, and fill in the defaults."""
    if max_kl is not None and not (isinstance(max_kl, Real) and 0 <= max_kl < math.inf):
        raise ValueError(f"the KL budget must be 0 or more nats, not {max_kl!r}")
    check_loss(max_loss)
    if max_work is None:
        loss = None if max_loss is None else float(max_loss)
        return Budget(DEFAULT_KL if max_kl is None else float(max_kl), loss)
    if max_loss is not None or max_kl is not None:
        raise ValueError(
            f"give a budget for the {'loss' if max_kl is None else 'KL'} or for the work, not both"
        )
    if not (isinstance(max_work, Real) and 0 < max_work <= 100):
        raise ValueError(f"the work budget must be a percentage above 0 and up to 100, not {max_work!r}")
    return Budget(max_work=float(max_work))
