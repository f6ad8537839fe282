"""Perplexity and pass-key retrieval, without ever holding the logits of a whole context."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .stretches import Stretch

LOGIT_ROWS = 256


@dataclass(frozen=True)
class Quality:
    losses: Tensor
    """The negative log-likelihood of each token of text."""
    keys_found: int
    keys_asked: int

    @property
    def perplexity(self) -> float:
        return float(self.losses.mean().exp())

    @staticmethod
    def total(parts: Iterable["Quality"]) -> "Quality":
        parts = list(parts)
        return Quality(
            torch.cat([part.losses for part in parts]),
            sum(part.keys_found for part in parts),
            sum(part.keys_asked for part in parts),
        )


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, and no gradients for the weights, until the block ends."""
    modes = [(module, module.training) for module in model.modules()]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for weight in trained:
            weight.requires_grad_(True)


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = model.get_output_embeddings()(hidden).float()
    cap = getattr(model.config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits


def final_hidden(model: Any, stretch: Stretch) -> Tensor:
    """[context, hidden size]. Row t predicts token t + 1."""
    hidden: Tensor = model.base_model(
        stretch.tokens[None].to(model.device), use_cache=False, return_dict=True
    )[0][0]
    return hidden


def predictions(model: Any, hidden: Tensor, stretch: Stretch) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """Logits, the tokens that they should predict, and where those stand, a few rows at a time."""
    for start in range(1, len(stretch.tokens), LOGIT_ROWS):
        place = slice(start, min(start + LOGIT_ROWS, len(stretch.tokens)))
        logits = logits_of(model, hidden[start - 1 : place.stop - 1])
        yield logits, stretch.tokens[place].to(logits.device), place


def not_finite(what: str, dtype: torch.dtype) -> ValueError:
    cause = "try bfloat16 or float32" if dtype == torch.float16 else "its weights may be damaged"
    return ValueError(f"the model's {what} is not finite in {dtype}; {cause}")


@torch.no_grad()
def score(model: Any, hidden: Tensor, stretch: Stretch) -> Quality:
    """A key counts as found if greedy decoding would give all its tokens."""
    losses = torch.zeros(len(stretch.tokens), dtype=torch.float64)
    right = torch.zeros(len(stretch.tokens), dtype=torch.bool)
    for logits, targets, place in predictions(model, hidden, stretch):
        losses[place] = F.cross_entropy(logits, targets, reduction="none").cpu()
        if any(answer.start < place.stop and place.start < answer.stop for answer in stretch.answers):
            right[place] = (logits.argmax(1) == targets).cpu()
    if not math.isfinite(losses.sum()):
        raise not_finite("loss", hidden.dtype)
    found = sum(bool(right[answer].all()) for answer in stretch.answers)
    return Quality(losses[stretch.is_text], found, len(stretch.answers))


@torch.no_grad()
def measure(model: Any, stretch: Stretch) -> Quality:
    return score(model, final_hidden(model, stretch), stretch)
