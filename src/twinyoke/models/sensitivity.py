"""Estimate the harm of giving each head each option, from one backward pass.

If an option changes a head's output for a token by d, and the loss has gradient g there, the loss
changes by about g . d. Those terms have either sign, and half the sum of their squares estimates the
expected rise (it is the empirical Fisher form). The loss also holds the log-odds of the pass keys,
whose gradient, unlike the likelihood's, does not vanish when the model is sure of the answer.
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


def harm(model: Any, stretch: Stretch, options: Sequence[Head], advance: Callable[[], None]) -> Tensor:
    """Of a language model, in nats for each token."""
    is_answer = torch.zeros_like(stretch.is_text)
    for answer in stretch.answers:
        is_answer[answer] = True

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


def harm_to(
    loss: Loss, model: Any, options: Sequence[Head], advance: Callable[[], None], *, each_token: bool
) -> Tensor:
    """[layers, heads, options]. `model` has Full() heads and frozen weights. Unless `each_token` has a loss
    of its own, an example's terms are summed before they are squared.

    `advance` is called after each block.
    """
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
        results.append(probe.harm(at_heads, each_token).cpu().double())
        advance()
    return torch.stack(results[::-1])


def log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)


class _Probe:
    """Stands in for a layer's attention, and keeps what is needed to try the options afterwards."""

    def __init__(self, options: Sequence[Head], local_window: int | None) -> None:
        self._options = [confine(option, local_window) for option in options]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head], *settings: Any) -> Tensor:
        self._stock, self._inputs, self._settings = heads[0], (q, k, v), settings
        self.out = attend_layer(q, k, v, heads, *self._settings)
        return self.out

    @torch.no_grad()
    def harm(self, gradient: Tensor, each_token: bool) -> Tensor:
        gradient, out = gradient.float(), self.out.float()
        result = gradient.new_zeros(out.shape[1], len(self._options))
        for number, option in enumerate(self._options):
            if option != self._stock:
                q, k, v = self._inputs
                change = attend_layer(q, k, v, [option] * out.shape[1], *self._settings) - out
                terms = torch.linalg.vecdot(change, gradient)
                result[:, number] = (terms if each_token else terms.sum(2, True)).square().sum((0, 2)) / 2
        return result
