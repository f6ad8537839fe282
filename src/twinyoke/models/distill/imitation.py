"""Two ways to train toward the original's outputs. Neither sees which token comes next."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twinyoke.attention import learned
from twinyoke.attention.learned import FeatureMap, Solved
from twinyoke.attention.problem import Problem, empty_output
from twinyoke.headplan.growth import confine
from twinyoke.headplan.kinds import Head
from twinyoke.headplan.routes import Route, routes_of

from ..attending import attend_layer
from ..evaluate.running import LOGIT_ROWS, final_hidden, logits_of
from ..evaluate.sample import Sample
from ..families import blocks_of, layers_of
from ..search import blockwise

_SHARE_WEIGHT = 0.3
"""Scales the loss on the tail's share of the attention, which stops a poor tail from shrinking to zero."""


class TrialMap(FeatureMap):
    """A layer's feature map until its plan is chosen: every head has one as a tail, and one as a linear head.

    They act on standardised inputs, so that one learning rate suits every dimension and model.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, heads: int, dim: int, features: int) -> None:
        super().__init__(heads, dim, features)
        self.linear = FeatureMap(heads, dim, features)
        self.register_buffer("mean", torch.zeros(2, heads, 1, dim))
        self.register_buffer("spread", torch.ones(2, heads, 1, dim))

    def affine(self, routes: Sequence[Route]) -> tuple[Tensor, Tensor]:
        is_linear = [route.kind.kernel == "linear" for route in routes]
        weight, bias = self.linear.affine(routes) if all(is_linear) else super().affine(routes)
        if any(is_linear) and not all(is_linear):
            chosen = torch.tensor(is_linear, device=bias.device)[:, None, None]
            other = self.linear.affine(routes)
            weight, bias = other[0].where(chosen, weight), other[1].where(chosen, bias)
        # What all features share sets the tail's weight, and so gets larger steps.
        weight, bias = weight + weight.mean(3, keepdim=True), bias + bias.mean(3, keepdim=True)
        heads = [route.head for route in routes]
        weight = weight / self.spread[:, heads].mT
        return weight, bias - self.mean[:, heads] @ weight

    @torch.no_grad()
    def standardise(self, q: Tensor, k: Tensor) -> None:
        for side, x in enumerate((q[0], k[0].repeat_interleave(q.shape[1] // k.shape[1], 0))):
            spread, self.mean[side] = torch.std_mean(x.float(), 1, keepdim=True)
            self.spread[side] = spread + 1e-3 * spread.mean() + 1e-12

    @torch.no_grad()
    def settled(self, kinds: Sequence[Head]) -> FeatureMap:
        with torch.device("meta"):
            result = FeatureMap(*self.shape)
        result.weight, result.bias = map(nn.Parameter, self.affine(routes_of(kinds, 1)))
        return result


def match_heads(
    model: Any,
    sample: Sample,
    maps: Sequence[TrialMap],
    options: Sequence[Head],
    is_first: bool,
    descend: Callable[[Tensor], None],
) -> float:
    """One pass of the original, which has Full() heads. In each layer, each of `options` takes a step toward
    the heads' outputs. Returns the mean share of a window's error that its tail leaves."""
    left: list[float] = []

    def teacher(feature_map: TrialMap, local_window: int | None) -> Callable[..., Tensor]:
        trained = [option for option in options if confine(option, local_window).learned_features]
        random.Random(int(sample.tokens.sum())).shuffle(trained)

        def attend(q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head], *settings: Any) -> Tensor:
            def solve(kinds: Sequence[Head]) -> Solved:
                routes = routes_of(kinds, k.shape[1])
                return learned.solved(Problem(q, k, v, empty_output(q, v), routes, *settings[:4]))

            original = solve(heads)
            if is_first:
                feature_map.standardise(q, k)
            for number, option in enumerate(trained):
                routes = routes_of([option] * q.shape[1], k.shape[1])
                window = solve([option] * q.shape[1]) if option.kernel == "softmax" else None
                tokens = learned.leaving(routes, k, v, None, k.shape[2])
                with torch.enable_grad():
                    tail = learned.solve_tails(q, routes, tokens, feature_map.affine(routes), True)
                    follows_a_window = any(earlier.kernel == "softmax" for earlier in trained[:number])
                    if window and is_first and not follows_a_window:
                        _start_at_the_right_share(feature_map, original, window, tail)
                        continue
                    error, share_loss = _errors(original, window, tail)
                    descend((error + _SHARE_WEIGHT * share_loss).sum())
                if window:
                    left.append(float(error.detach().mean()))
            return original.out

        return attend

    layers = layers_of(model)
    try:
        for layer, feature_map in zip(layers, maps, strict=True):
            layer.attention.twinyoke.attend = teacher(feature_map, layer.local_window)
        with torch.no_grad():
            final_hidden(model, sample)
    finally:
        for layer in layers:
            layer.attention.twinyoke.attend = attend_layer
    return sum(left) / len(left) if left else math.nan


def _shares(original: Solved, window: Solved, tail: Solved) -> tuple[Tensor, Tensor, Tensor]:
    """The tail's log-odds, the share of the weight that it should have, and the queries that have a tail."""
    wanted = (1 - (window.lse - original.lse).exp2()).clamp(1e-4, 1 - 1e-4)
    return learned.tail_odds(window.lse, tail.lse), wanted, ~tail.lse[0, 0].isposinf()


@torch.no_grad()
def _start_at_the_right_share(feature_map: TrialMap, original: Solved, window: Solved, tail: Solved) -> None:
    odds, wanted, has_tail = _shares(original, window, tail)
    shift = wanted[0, :, has_tail].mean(1).logit() - odds[0, :, has_tail].mean(1) - 1
    feature_map.bias[0] += shift[:, None, None] / 2  # `affine` counts a shared bias twice.


def _errors(original: Solved, window: Solved | None, tail: Solved) -> tuple[Tensor, Tensor]:
    """For each head: its squared error over that with no learned features, and the loss on its share."""
    target = original.out.float()

    def error(out: Tensor) -> Tensor:
        return F.mse_loss(out, target, reduction="none").sum((0, 2, 3))

    floor = 1e-6 * target.square().sum((0, 2, 3)) + 1e-20
    if window is None:
        return error(tail.out) / (error(target.mean(2, keepdim=True).expand_as(target)) + floor), floor * 0
    odds, wanted, has_tail = _shares(original, window, tail)
    alone = window.out.float()
    shares = wanted[0, :, has_tail]
    share_loss = F.binary_cross_entropy_with_logits(odds[0, :, has_tail], shares, reduction="none")
    return error(alone.lerp(tail.out, odds.sigmoid()[..., None])) / (error(alone) + floor), share_loss.mean(1)


def match_predictions(model: Any, sample: Sample, original_hidden: Tensor) -> float:
    """The KL divergence of the model's predictions from the original's, in nats for each token. Its gradient
    is left in the weights that ask for one."""
    total, count = [], len(sample.tokens) - 1

    def loss() -> tuple[Tensor, Tensor | None]:
        normed = final_hidden(model, sample)
        hidden = normed.detach().requires_grad_()
        for start in range(0, count, LOGIT_ROWS):
            rows = slice(start, min(start + LOGIT_ROWS, count))
            found, wanted = (logits_of(model, x[rows]).log_softmax(1) for x in (hidden, original_hidden))
            part = F.kl_div(found, wanted, reduction="sum", log_target=True) / count
            part.backward()
            total.append(part.item())
        return normed, hidden.grad

    blocks = blocks_of(model)
    calls, gradient = blockwise.forward(loss, blocks)
    for block in reversed(blocks):
        hidden, output = blockwise.again(block, calls.pop())
        output.backward(gradient)
        assert hidden.grad is not None
        gradient = hidden.grad
    return sum(total)
