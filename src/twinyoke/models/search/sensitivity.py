"""Estimate what giving each head each option would lose, from one backward pass.

If an option changes a head's output for a token by d, the KL divergence of the predictions is about
E (g . d)^2 / 2. Here g is the gradient at that output when the logits are given random gradients whose
covariance is the Fisher information, diag(p) - p p^T. The terms are summed over the tokens.

A plan must also hold on inputs where d points another way. So half of a language model's estimate is what the
term would be for a d of that length in a random direction, |g|^2 |d|^2 / dim.

That estimate takes each head alone. Heads also cover for each other, which `interplay` measures under a plan.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from twinyoke.headplan.growth import confine
from twinyoke.headplan.kinds import Head

from ..attending import attend_layer
from ..evaluate.running import LOGIT_ROWS, final_hidden, logits_of
from ..evaluate.sample import Sample
from ..families import blocks_of, layers_of
from . import blockwise
from .blockwise import Loss

SCORING_WORK = 4.0
"""About how many forward passes it takes to score a sample."""
_FORWARD_SHARE = 0.3

Advance: TypeAlias = Callable[[float], None]
"""A progress callback, which gets each share of the work as it is done."""
Total: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From g and d, each [batch, heads, tokens, dim], to one number for each head."""


class Attended(NamedTuple):
    """One layer's attention on a sample."""

    layer: int
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    softcap: float | None
    total_for: Callable[[Tensor, Tensor, Tensor], float]
    """The layer's total, if it attended with this q, k and v instead."""


Operands: TypeAlias = Callable[[Attended], None]


def gradient_scale(sample: Sample) -> int:
    """What the loss is multiplied by, which keeps 16-bit gradients from underflowing."""
    return len(sample.tokens)


def _token_weights(sample: Sample) -> Tensor:
    """The weights sum to 1: over the later half of a text, or in equal parts for each kind of probe."""
    weights, counts = sample.is_late_text.float(), Counter[str]()
    for probe, place in sample.answers:
        counts[probe] += place.stop - place.start
    for probe, place in sample.answers:
        weights[place] = 1 / counts[probe]
    return weights / weights.sum()


def _made_unsure(logits: Tensor, original: Tensor) -> Tensor:
    """For answers: lower the original's likeliest token until it has at most half of the probability.

    A sure answer's KL hardly moves at first, yet it shows which heads a less sure one would need.
    """
    likeliest = original.argmax(1, keepdim=True)
    lead = log_odds(original, likeliest).clamp(min=0)
    return logits.scatter_add(1, likeliest, -lead[:, None])


def _weighted_loss(
    model: Any, sample: Sample, weights: Tensor, gradient: Callable[[Tensor, Tensor], Tensor]
) -> Loss:
    """`gradient` takes some tokens' positions and logits to the loss's gradient at those logits."""

    def loss() -> tuple[Tensor, Tensor | None]:
        hidden = final_hidden(model, sample)
        result = torch.zeros_like(hidden)
        for positions in weights.nonzero()[:, 0].split(LOGIT_ROWS):
            rows = hidden.detach()[positions - 1].requires_grad_()
            logits = logits_of(model, rows)
            result[positions - 1] = torch.autograd.grad(logits, rows, gradient(positions, logits.detach()))[0]
        return hidden, result

    return loss


def sensitivity(
    model: Any, sample: Sample, options: Sequence[Head], advance: Advance, operands: Operands | None = None
) -> Tensor:
    """Each option's estimated mean KL, in nats, as [layers, heads, options]. The heads must be exact."""
    chance, weights = torch.Generator().manual_seed(int(sample.tokens.sum())), _token_weights(sample)
    scale = gradient_scale(sample)

    def random_gradient(positions: Tensor, logits: Tensor) -> Tensor:
        p = (_made_unsure(logits, logits) if sample.answers else logits).softmax(1)
        signs = torch.randint(2, p.shape, generator=chance, dtype=torch.int8, device="cpu") * 2 - 1
        noise = p.sqrt() * signs.to(p.device)
        return (noise - p * noise.sum(1, keepdim=True)) * (scale * weights[positions, None]).sqrt().to(p)

    def total(g: Tensor, d: Tensor) -> Tensor:
        any_direction = (g.norm(dim=3) * d.norm(dim=3)).square() / d.shape[3]
        result: Tensor = (torch.linalg.vecdot(g, d).square() + any_direction).sum((0, 2)) / 4
        return result

    loss = _weighted_loss(model, sample, weights, random_gradient)
    return by_option(loss, model, options, advance, total, operands) / scale


def slopes(model: Any, sample: Sample, original: Tensor, options: Sequence[Head], advance: Advance) -> Tensor:
    """Under the model's plan: the first-order change in the distance that `sensitivity` estimates, if a head
    had an option and not option 0. `original` is the original's `final_hidden`."""
    weights, scale = _token_weights(sample), gradient_scale(sample)

    def gradient(positions: Tensor, logits: Tensor) -> Tensor:
        wanted = logits_of(model, original[positions - 1])
        q, p = ((_made_unsure(x, wanted) if sample.answers else x).softmax(1) for x in (logits, wanted))
        return (q - p) * (scale * weights[positions, None]).to(p)

    def total(g: Tensor, d: Tensor) -> Tensor:
        return (g * d).sum((0, 2, 3))

    found = by_option(_weighted_loss(model, sample, weights, gradient), model, options, advance, total)
    return (found - found[..., :1]) / scale


def interplay(alone: Tensor, slopes: Tensor, chosen: Tensor) -> Tensor:
    """What each option's sensitivity `alone` gains from the other heads' `chosen` options, [layers, heads].

    A slope also holds the option's product with the head's present choice. The errors of nested windows are
    correlated, so that is put between the smaller sensitivity and the geometric mean of the two.
    """
    present = alone.gather(2, chosen[..., None])
    return slopes - 2 * alone.minimum(present) ** 0.75 * alone.maximum(present) ** 0.25


def by_option(
    loss: Loss,
    model: Any,
    options: Sequence[Head],
    advance: Advance,
    total: Total,
    operands: Operands | None = None,
) -> Tensor:
    """[layers, heads, options]. `model` has a plan and frozen weights."""
    blocks, layers = blocks_of(model), {layer.place: layer for layer in layers_of(model)}
    calls, gradient = blockwise.forward(loss, blocks)
    advance(_FORWARD_SHARE)
    results = []
    for place, block in reversed(list(enumerate(blocks))):
        advance((1 - _FORWARD_SHARE) / len(blocks))
        if (layer := layers.get(place)) is None:
            hidden, output = blockwise.again(block, calls.pop())
            (gradient,) = torch.autograd.grad(output, hidden, gradient)
            continue
        recorder = _Recorder(options, layer.local_window)
        layer.attention.twinyoke.attend = recorder
        try:
            hidden, output = blockwise.again(block, calls.pop())
            gradient, at_heads = torch.autograd.grad(output, (hidden, recorder.out), gradient)
        finally:
            layer.attention.twinyoke.attend = attend_layer
        results.append(recorder.totals(at_heads, total).cpu().double())
        if operands:
            recorder.offer(operands, layer.attention.twinyoke.index, at_heads, total)
    return torch.stack(results[::-1])


def log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)


class _Recorder:
    """Stands in for a layer's attention, and keeps what is needed to try the options afterwards."""

    def __init__(self, options: Sequence[Head], local_window: int | None) -> None:
        self._options = [confine(option, local_window) for option in options]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head], *settings: Any) -> Tensor:
        self._heads, self._inputs, self._settings = heads, (q, k, v), settings
        self.out = attend_layer(q, k, v, heads, *self._settings)
        return self.out

    @torch.no_grad()
    def offer(self, receive: Operands, layer: int, gradient: Tensor, total: Total) -> None:
        def total_for(q: Tensor, k: Tensor, v: Tensor) -> float:
            return float(
                total(gradient, attend_layer(q, k, v, self._heads, *self._settings) - self.out).sum()
            )

        (q, k, v), (_, scale, _, softcap) = (x.detach() for x in self._inputs), self._settings[:4]
        receive(Attended(layer, q, k, v, scale, softcap, total_for))

    @torch.no_grad()
    def totals(self, gradient: Tensor, total: Total) -> Tensor:
        gradient, out = gradient.float(), self.out.float()
        result = gradient.new_zeros(out.shape[1], len(self._options))
        for number, option in enumerate(self._options):
            if {option} != {kind.without_skipping() for kind in self._heads}:  # No key is skipped in `out`.
                q, k, v = self._inputs
                change = attend_layer(q, k, v, [option] * out.shape[1], *self._settings).float() - out
                result[:, number] = total(gradient, change)
        return result
