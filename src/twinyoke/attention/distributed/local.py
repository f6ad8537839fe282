"""Some heads' attention to one block of keys, on one rank.

A block's output is normalised by itself, and comes with the log2 of its denominators, by which blocks are
merged. Given the merged output and lse, a backward kernel yields the block's terms of the whole gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.headplan.kinds import Head
from twinyoke.headplan.routes import Route, routes_of
from twinyoke.kernels.cpu.attention.operands import FLOOR

from .. import portable
from ..dispatch import why_no_kernels
from ..encoding import encode, problem_of
from ..problem import Problem, empty_lse
from ..sums import Sums

Gradients = tuple[Tensor, Tensor, Tensor]
"""At q, k and v."""
_Arguments = tuple[Tensor, Tensor, Tensor, list[int], bool, float, Tensor | None, None]
"""Those of the operators: see `encoding`."""


class Block(NamedTuple):
    k: Tensor
    v: Tensor
    mask: Tensor | None

    def part(self, tokens: slice) -> "Block":
        mask = None if self.mask is None else self.mask[:, tokens]
        return Block(self.k[:, :, tokens], self.v[:, :, tokens], mask)

    def buffer(self, tokens: int) -> "Block":
        """Room for that many tokens of another rank."""
        k, v = (x.new_empty(*x.shape[:2], tokens, x.shape[3]) for x in (self.k, self.v))
        return Block(k, v, None if self.mask is None else self.mask.new_empty(len(k), tokens))


class Result(NamedTuple):
    out: Tensor
    lse: Tensor
    """As in `Problem`."""

    def sums(self) -> Sums:
        blind = self.lse.isposinf()[..., None]
        sums = F.pad(self.out.to(self.lse.dtype), (0, 1), value=1.0).masked_fill_(blind, 0)
        return Sums(sums, self.lse[..., None].masked_fill(blind, FLOOR))

    @staticmethod
    def of(sums: Sums, dtype: torch.dtype) -> "Result":
        out, lse = sums.normalised()
        return Result(out.to(dtype), lse.squeeze(3).contiguous())


def precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def leaf(x: Tensor) -> Tensor:
    return precise(x).detach().requires_grad_()


def gradient_at_sums(sums: Sums, whole: Result, grad_out: Tensor) -> Tensor:
    """The gradient at one block's `sums`, from that at `whole`, the result merged from all blocks."""
    grad_out = precise(grad_out)
    dots = (grad_out * whole.out).sum(3, keepdim=True)
    return torch.cat([grad_out, -dots], 3) * (sums.exponent.detach() - whole.lse[..., None]).exp2()


@dataclass(frozen=True)
class HeadGroup:
    """Query heads that need the same from other ranks. Methods take tensors that hold these heads alone."""

    heads: list[int]
    kv_heads: list[int]
    source: list[int]
    """For each head, its place in `kv_heads`."""
    kinds: list[Head]
    causal: bool
    scale: float

    @staticmethod
    def of(routes: Sequence[Route], causal: bool, scale: float) -> "HeadGroup":
        kv_heads = sorted({route.kv_head for route in routes})
        source = [kv_heads.index(route.kv_head) for route in routes]
        heads, kinds = [route.head for route in routes], [route.kind for route in routes]
        return HeadGroup(heads, kv_heads, source, kinds, causal, scale)

    def unordered(self) -> "HeadGroup":
        """For a block that every query sees whole."""
        return replace(self, causal=False)

    def forward(self, q: Tensor, block: Block) -> Result:
        if not (q.shape[2] and block.k.shape[2]):
            return Result(q.new_zeros(*q.shape[:3], block.v.shape[3]), empty_lse(q).fill_(math.inf))
        arguments = self._arguments(q, block)
        if _has_kernels(problem := problem_of(*arguments)):
            return Result(*torch.ops.twinyoke.attend_for_backward(*arguments))
        return _solve_portably(problem)

    def backward(self, q: Tensor, block: Block, whole: Result, grad_out: Tensor) -> Gradients:
        if not (q.shape[2] and block.k.shape[2]):
            return torch.zeros_like(q), torch.zeros_like(block.k), torch.zeros_like(block.v)
        arguments = self._arguments(q, block)
        if _has_kernels(problem := problem_of(*arguments)):
            dq, dk, dv = torch.ops.twinyoke.attend_backward(grad_out, None, *whole, *arguments)
        else:
            dq, dk, dv = _differentiate_portably(problem, whole, grad_out)
        return dq.to(q.dtype), self._collect(dk).to(q.dtype), self._collect(dv).to(q.dtype)

    def _arguments(self, q: Tensor, block: Block) -> _Arguments:
        k, v, mask = block
        if not self._is_even():
            k, v = k[:, self.source], v[:, self.source]
        return q, k, v, encode(self.kinds), self.causal, self.scale, mask, None

    def _is_even(self) -> bool:
        """Backward kernels need as many query heads for each key/value head."""
        even = [route.kv_head for route in routes_of(self.kinds, len(self.kv_heads))]
        return len(self.heads) % len(self.kv_heads) == 0 and self.source == even

    def _collect(self, gradient: Tensor) -> Tensor:
        if self._is_even():
            return gradient
        gradient = precise(gradient)
        total = gradient.new_zeros(len(gradient), len(self.kv_heads), *gradient.shape[2:])
        return total.index_add_(1, torch.tensor(self.source, device=total.device), gradient)


def _has_kernels(problem: Problem) -> bool:
    if reason := why_no_kernels(problem):
        portable.announce(reason)
    return not reason


def _solve_portably(problem: Problem) -> Result:
    problem.lse = empty_lse(problem.q)
    portable.run(problem)
    return Result(problem.out, problem.lse)


def _differentiate_portably(problem: Problem, whole: Result, grad_out: Tensor) -> tuple[Tensor, ...]:
    leaves = problem.q, problem.k, problem.v = [leaf(x) for x in (problem.q, problem.k, problem.v)]
    problem.out = problem.q.new_empty(problem.out.shape)
    with torch.enable_grad():
        block_sums = _solve_portably(problem).sums()
        # The lse has a gradient too. A factor whose value is 1 folds it into that of the sums.
        sums = block_sums.sums * (block_sums.exponent - block_sums.exponent.detach()).exp2()
    return torch.autograd.grad(sums, leaves, gradient_at_sums(block_sums, whole, grad_out))
