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

from twinyoke.attention.api import attend_checked
from twinyoke.attention.heads import Full, Head

from .families import Layer, layers_of
from .integration import confine
from .quality import final_hidden, predictions
from .stretches import Stretch


def harm(model: Any, stretch: Stretch, options: Sequence[Head], advance: Callable[[], None]) -> Tensor:
    """[layers, heads, options], in nats for each token. `model` has Full() heads and frozen weights.

    Only each block's input is kept. Blocks then run again from last to first, so memory holds the
    activations of one block. `advance` is called after each.
    """
    layers = layers_of(model)
    calls, gradient = _forward(model, layers, stretch)
    results = []
    for layer in reversed(layers):
        args, kwargs = calls.pop()
        probe = _Probe(options, layer.local_window)
        layer.attention.twinyoke.attend = probe
        try:
            with torch.enable_grad():
                hidden = args[0].detach().requires_grad_()
                output = _hidden_of(layer.block(hidden, *args[1:], **kwargs))
                gradient, at_heads = torch.autograd.grad(output, (hidden, probe.out), gradient)
        finally:
            layer.attention.twinyoke.attend = attend_checked
        results.append(probe.harm(at_heads).cpu().double() / int(stretch.is_text.sum()))
        advance()
    return torch.stack(results[::-1])


def _hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output[0] if isinstance(output, tuple) else output
    return hidden


def _forward(model: Any, layers: list[Layer], stretch: Stretch) -> tuple[list[Any], Tensor]:
    """Each block's arguments, and the gradient of the loss at the last block's output."""
    calls: list[Any] = []
    last: list[Tensor] = []

    def start_graph(module: Any, args: Any, output: Any) -> Any:
        last.append(_hidden_of(output).detach().requires_grad_())
        return (last[0], *output[1:]) if isinstance(output, tuple) else last[0]

    def record(module: Any, args: Any, kwargs: Any) -> None:
        calls.append((args, kwargs))

    hooks = [layer.block.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    hooks.append(layers[-1].block.register_forward_hook(start_graph))
    is_answer = torch.zeros_like(stretch.is_text)
    for answer in stretch.answers:
        is_answer[answer] = True
    try:
        with torch.enable_grad():
            normed = final_hidden(model, stretch)
            hidden = normed.detach().requires_grad_()
            for logits, targets, place in predictions(model, hidden, stretch):
                text, answers = (mask[place].to(logits.device) for mask in (stretch.is_text, is_answer))
                loss = F.cross_entropy(logits, targets, reduction="none")[text].sum()
                if answers.any():
                    loss = loss - _log_odds(logits[answers], targets[answers, None]).sum()
                loss.backward()
            return calls, torch.autograd.grad(normed, last[0], hidden.grad)[0]
    finally:
        for hook in hooks:
            hook.remove()


def _log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)


class _Probe:
    """Stands in for a layer's attention, and keeps what is needed to try the options afterwards."""

    def __init__(self, options: Sequence[Head], local_window: int | None) -> None:
        self._options = [confine(option, local_window) for option in options]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head],
        causal: bool, scale: float, mask: Tensor | None, softcap: float | None,
    ) -> Tensor:  # fmt: skip
        self._stock, self._inputs, self._settings = heads[0], (q, k, v), (causal, scale, mask, softcap)
        if heads[0] == Full() and not softcap:  # torch's fused backward pass is the fastest at hand.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            self.out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        else:
            self.out = attend_checked(q, k, v, heads, *self._settings)
        return self.out

    @torch.no_grad()
    def harm(self, gradient: Tensor) -> Tensor:
        gradient, out = gradient.float(), self.out.float()
        result = gradient.new_zeros(out.shape[1], len(self._options))
        for number, option in enumerate(self._options):
            if option != self._stock:
                q, k, v = self._inputs
                change = attend_checked(q, k, v, [option] * out.shape[1], *self._settings) - out
                result[:, number] = torch.linalg.vecdot(change, gradient).square().sum((0, 2)) / 2
        return result
