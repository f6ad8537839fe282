"""Estimate the harm of giving each head each option, from one backward pass.

If an option changes a head's output for a token by d, and the loss has gradient g there, the loss
changes by about g . d. Those terms have either sign, and half the sum of their squares estimates the
expected rise (it is the empirical Fisher form). The loss also holds the log-odds of the pass keys,
whose gradient, unlike the likelihood's, does not vanish when the model is sure of the answer.

That estimate takes each head alone. Heads also cover for each other, which `interplay` measures under a plan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.attention.heads import Head

from . import blockwise
from .blockwise import Loss
from .families import layers_of
from .integration import attend_layer, confine
from .quality import final_hidden, predictions
from .stretches import Stretch


def _answers(stretch: Stretch) -> Tensor:
    is_answer = torch.zeros_like(stretch.is_text)
    for answer in stretch.answers:
        is_answer[answer] = True
    return is_answer


def harm(model: Any, stretch: Stretch, options: Sequence[Head], advance: Callable[[], None]) -> Tensor:
    """Of a language model, in nats for each token."""
    is_answer = _answers(stretch)

    def loss() -> tuple[Tensor, Tensor | None]:
        normed = final_hidden(model, stretch)
        hidden = normed.detach().requires_grad_()
        for logits, targets, place in predictions(model, hidden, stretch):
            text, answers = (mask[place].to(logits.device) for mask in (stretch.is_text, is_answer))
            part = F.cross_entropy(logits, targets, reduction="none")[text].sum()
            if answers.any():
                part = part - log_odds(logits[answers], targets[answers, None]).sum()
            part.backward()
        return normed, hidden.grad

    return harm_to(loss, model, options, advance, each_token=True) / int(stretch.is_text.sum())


def slopes(
    model: Any, stretch: Stretch, original: Tensor, options: Sequence[Head], advance: Callable[[], None]
) -> Tensor:
    """Under the model's plan: the first-order change in its distance from the original, if a head had an
    option and not option 0. `original` is the original's `final_hidden`.

    The distance is what `harm` estimates: the KL divergence, and half the squared change in keys' log-odds.
    """
    is_answer = _answers(stretch)

    def loss() -> tuple[Tensor, Tensor | None]:
        normed = final_hidden(model, stretch)
        hidden = normed.detach().requires_grad_()
        both = zip(predictions(model, hidden, stretch), predictions(model, original, stretch), strict=True)
        for (logits, targets, place), (wanted, _, _) in both:
            text, answers = (mask[place].to(logits.device) for mask in (stretch.is_text, is_answer))
            part = F.cross_entropy(logits, wanted.softmax(1), reduction="none")[text].sum()
            if answers.any():
                ours, theirs = (log_odds(own[answers], targets[answers, None]) for own in (logits, wanted))
                part = part + (ours - theirs).square().sum() / 2
            part.backward()
        return normed, hidden.grad

    found = _by_option(loss, model, options, advance, lambda terms: terms.sum((0, 2)))
    return (found - found[..., :1]) / int(stretch.is_text.sum())


def interplay(harms: Tensor, slopes: Tensor, chosen: Tensor) -> Tensor:
    """What each option's harm gains from the other heads' `chosen` options, which is [layers, heads].

    A slope also holds the option's product with the head's own choice. The errors of nested windows are
    correlated, so that is put between the smaller harm and the geometric mean of the two.
    """
    own = harms.gather(2, chosen[..., None])
    return slopes - 2 * harms.minimum(own) ** 0.75 * harms.maximum(own) ** 0.25


def harm_to(
    loss: Loss, model: Any, options: Sequence[Head], advance: Callable[[], None], *, each_token: bool
) -> Tensor:
    """[layers, heads, options]. `model` has Full() heads and frozen weights. Unless `each_token` has a loss
    of its own, an example's terms are summed before they are squared.

    `advance` is called after each block.
    """

    def squared(terms: Tensor) -> Tensor:
        return (terms if each_token else terms.sum(2, True)).square().sum((0, 2)) / 2

    return _by_option(loss, model, options, advance, squared)


def _by_option(
    loss: Loss,
    model: Any,
    options: Sequence[Head],
    advance: Callable[[], None],
    total: Callable[[Tensor], Tensor],
) -> Tensor:
    """`total` takes the terms g . d, as [batch, heads, tokens], to one number for each head."""
    layers = layers_of(model)
    calls, gradient = blockwise.forward(loss, layers)
    results = []
    for layer in reversed(layers):
        probe = _Probe(options, layer.local_window)
        layer.attention.twinyoke.attend = probe
        try:
            hidden, output = blockwise.again(layer, calls.pop())
            gradient, at_heads = torch.autograd.grad(output, (hidden, probe.out), gradient)
        finally:
            layer.attention.twinyoke.attend = attend_layer
        results.append(probe.totals(at_heads, total).cpu().double())
        advance()
    return torch.stack(results[::-1])


def log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)


class _Probe:
    """Stands in for a layer's attention, and keeps what is needed to try the options afterwards."""

    def __init__(self, options: Sequence[Head], local_window: int | None) -> None:
        self._options = [confine(option, local_window) for option in options]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head], *settings: Any) -> Tensor:
        self._heads, self._inputs, self._settings = set(heads), (q, k, v), settings
        self.out = attend_layer(q, k, v, heads, *self._settings)
        return self.out

    @torch.no_grad()
    def totals(self, gradient: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
        gradient, out = gradient.float(), self.out.float()
        result = gradient.new_zeros(out.shape[1], len(self._options))
        for number, option in enumerate(self._options):
            if {option} != self._heads:
                q, k, v = self._inputs
                change = attend_layer(q, k, v, [option] * out.shape[1], *self._settings).float() - out
                result[:, number] = total(torch.linalg.vecdot(change, gradient))
        return result
