"""How far a language model's predictions are from the original's, on text and on each kind of probe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .running import LOGIT_ROWS, not_finite
from .sample import Sample
from .variant import Predictions

TEXT = "text"
"""The name of the text's result among the probes'."""

_KL, _AGREES, _LOSS, _RISE, _RIGHT = range(5)
_RUNS = 16
"""Neighbouring tokens are not independent, so the error on text is taken over this many long runs of them."""


class Mean(NamedTuple):
    """A mean over tokens."""

    value: float
    error: float
    """The standard error."""

    @staticmethod
    def of(groups: Sequence[Tensor]) -> "Mean":
        """Each group, such as one answer's tokens, counts as one independent draw."""
        mean, count = torch.cat(list(groups)).mean(), sum(map(len, groups))
        deviations = torch.stack([(group - mean).sum() for group in groups])
        return Mean(float(mean), float(deviations.norm()) / count)


class TextQuality(NamedTuple):
    kl: Mean
    """Nats from the original's predictions, in the later half of each sample."""
    agreement: float
    """The share of those tokens at which both find the same token likeliest."""
    perplexity: float
    """Over every token, not only the later half."""
    loss_rise: Mean
    """The rise from the original's loss, in nats."""


class ProbeQuality(NamedTuple):
    kl: Mean
    """On the tokens of the answers."""
    agreement: float
    right: int
    """Answers of which greedy decoding would give every token."""
    asked: int


@dataclass(frozen=True)
class Quality:
    text: TextQuality | None
    probes: dict[str, ProbeQuality]

    @property
    def loss_percent(self) -> float:
        """The rise in the text's perplexity."""
        assert self.text
        return 100 * math.expm1(self.text.loss_rise.value)

    @property
    def divergences(self) -> dict[str, Mean]:
        text = {TEXT: self.text.kl} if self.text else {}
        return text | {name: probe.kl for name, probe in self.probes.items()}


@torch.no_grad()
def compare(sample: Sample, original: Predictions, variants: Sequence[Predictions]) -> Tensor:
    """The scores that `summarise` takes, as [variants, judged tokens, scores]."""
    targets, parts = sample.tokens[sample.judged, None].to(original.hidden.device), []
    for start in range(0, len(targets), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        wanted = original.logits_of(original.hidden[rows]).log_softmax(1)
        probabilities, likeliest = wanted.exp(), wanted.max(1).indices
        original_loss, scores = -wanted.gather(1, targets[rows])[:, 0], []
        for variant in variants:
            found = wanted if variant is original else variant.logits_of(variant.hidden[rows]).log_softmax(1)
            loss, top = -found.gather(1, targets[rows])[:, 0], found.max(1).indices
            kl = (wanted - found).mul_(probabilities).sum(1)
            columns = [kl, top == likeliest, loss, loss - original_loss, top == targets[rows, 0]]
            scores.append(torch.stack(columns, 1))
        parts.append(torch.stack(scores).cpu())
    result = torch.cat(parts, 1)
    if not result.isfinite().all():
        raise not_finite("loss", original.hidden.dtype)
    return result


def summarise(samples: Sequence[Sample], scores: Sequence[Tensor]) -> Quality:
    """`scores` has one variant's, for each of the first samples."""
    texts, late, answers = [], [], dict[str, list[Tensor]]()
    for sample, table in zip(samples, (table.double() for table in scores), strict=False):
        lengths = [answer.place.stop - answer.place.start for answer in sample.answers]
        if lengths:
            for answer, rows in zip(sample.answers, table.split(lengths), strict=True):
                answers.setdefault(answer.probe, []).append(rows)
        else:
            texts.append(table)
            late.append(table[sample.is_late_text[sample.judged]])
    text = None
    if texts:
        whole, later = torch.cat(texts), torch.cat(late)
        text = TextQuality(
            _divergence(later.chunk(_RUNS)),
            float(later[:, _AGREES].mean()),
            math.exp(whole[:, _LOSS].mean()),
            Mean.of(whole[:, _RISE].chunk(_RUNS)),
        )
    probes = {
        name: ProbeQuality(
            _divergence(groups),
            float(torch.cat(groups)[:, _AGREES].mean()),
            sum(bool(rows[:, _RIGHT].all()) for rows in groups),
            len(groups),
        )
        for name, groups in answers.items()
    }
    return Quality(text, probes)


def _divergence(groups: Sequence[Tensor]) -> Mean:
    mean = Mean.of([rows[:, _KL] for rows in groups])
    return mean._replace(value=max(0.0, mean.value))  # Rounding can take it just below zero.
