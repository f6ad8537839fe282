"""Linear heads: states are summed along the chain of ranks, and their gradients along the way back.

A rank's queries attend to its own keys through the kernels, and to all others through one state. A state
carries an exponent for each feature, the largest among its keys. If causal, those are keys of earlier ranks
alone, so the stabiliser leaks nothing from the future.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.headplan.kinds import Linear
from twinyoke.kernels.cpu.attention.operands import FLOOR

from ..sums import Sums, absorb, log2_features, read
from .local import Block, Gradients, HeadGroup, Result, gradient_at_sums, leaf, precise
from .ranks import Ranks


@dataclass(frozen=True)
class Chain:
    """It works in at least float32: a 16-bit output's rounding would swamp the gradient."""

    heads: HeadGroup
    ranks: Ranks
    kind: Linear

    def forward(self, q: Tensor, local: Block) -> tuple[Tensor, ...]:
        q, local = precise(q), Block(precise(local.k), precise(local.v), local.mask)
        log_q, state = self._features_and_state(q, local)
        others = self._sum_of_others(state, 1)
        total = self.heads.forward(q, local).sums().plus(self._read(log_q, others))
        return *Result.of(total, q.dtype), *others

    def backward(self, q: Tensor, local: Block, grad_out: Tensor, *kept: Tensor) -> Gradients:
        q, k, v, sums = map(leaf, (q, local.k, local.v, kept[2]))
        whole, others, local = Result(*kept[:2]), Sums(sums, kept[3]), Block(k, v, local.mask)
        with torch.enable_grad():
            log_q, state = self._features_and_state(q, local)
            remote = self._read(log_q, others)
        at_remote = gradient_at_sums(remote, whole, grad_out)
        far_q, at_others = torch.autograd.grad(remote.sums, (q, sums), at_remote)
        # A gradient has the opposite exponent to its state. Every state that it comes from holds this
        # rank's keys, so the factor below is at most 1.
        at_state = self._sum_of_others(Sums(at_others, -others.exponent), -1)
        factor = (at_state.exponent + state.exponent).exp2()
        far_k, far_v = torch.autograd.grad(state.sums, (k, v), at_state.sums * factor)
        dq, dk, dv = self.heads.backward(q, local, whole, precise(grad_out))
        return dq + far_q, dk + far_k, dv + far_v

    def _features_and_state(self, q: Tensor, local: Block) -> tuple[Tensor, Sums]:
        k, v, mask = local
        if mask is not None:  # Padding may hold anything, NaN included.
            k, v = (x.masked_fill(~mask[:, None, :, None], 0) for x in (k, v))
        log_q, log_k = log2_features(self.kind, q, k, self.heads.scale)
        if mask is not None:
            log_k = log_k.masked_fill(~mask[:, None, :, None], -math.inf)
        v = F.pad(v, (0, 1), value=1.0)
        if not k.shape[2]:  # A maximum needs a term: one key of no weight.
            log_k, v = F.pad(log_k, (0, 0, 0, 1), value=-math.inf), F.pad(v, (0, 0, 0, 1))
        return log_q, absorb(log_k, v)

    def _read(self, log_q: Tensor, state: Sums) -> Sums:
        return read(log_q, Sums(state.sums[:, self.heads.source], state.exponent[:, self.heads.source]))

    def _sum_of_others(self, state: Sums, direction: int) -> Sums:
        """If causal, only of the ranks that come before this one in `direction`."""
        total = self._scan(state, direction)
        return total if self.heads.causal else total.plus(self._scan(state, -direction))

    def _scan(self, state: Sums, direction: int) -> Sums:
        ranks, message = self.ranks, torch.cat(state, 2).zero_().contiguous()
        message[:, :, -1] = FLOOR
        if 0 <= (before := ranks.rank - direction) < ranks.count:
            ranks.start(receives=[(before, [message])]).wait()
        earlier = Sums(message[:, :, :-1], message[:, :, -1:])
        if 0 <= (after := ranks.rank + direction) < ranks.count:
            ranks.start(sends=[(after, [torch.cat(earlier.plus(state), 2)])]).wait()
        return earlier
