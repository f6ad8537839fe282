"""Full heads: keys and values go round a ring, and gradients go straight back to their owner.

Each shard travels as `LAPS` pieces, one a lap. A rank works on one piece while the next arrives, so it
holds two pieces of other ranks at most. If causal, a piece stops at the last rank.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .local import Block, Gradients, HeadGroup, Result, precise
from .ranks import Ranks, Transfer

LAPS = 4


class _Visit(NamedTuple):
    lap: int
    hops: int
    piece: Block
    """From the rank `hops` before this one. It has no tokens if that rank's keys lie in the future."""


@dataclass(frozen=True)
class Ring:
    heads: HeadGroup
    ranks: Ranks

    def forward(self, q: Tensor, local: Block) -> tuple[Tensor, ...]:
        total = self.heads.forward(q, local).sums()
        for visit in self._visits(local):
            if visit.piece.k.shape[2]:
                total = total.plus(self.heads.unordered().forward(q, visit.piece).sums())
            del visit  # Before the next buffer is made.
        return Result.of(total, q.dtype)

    def backward(self, q: Tensor, local: Block, grad_out: Tensor, *kept: Tensor) -> Gradients:
        ranks, whole = self.ranks, Result(*kept)
        dq, dk, dv = map(precise, self.heads.backward(q, local, whole, grad_out))
        for lap, hops, piece in self._visits(local):
            at_q, *at_piece = self.heads.unordered().backward(q, piece, whole, grad_out)
            del piece
            dq += at_q
            tokens = self._piece(ranks.rank, lap, hops)
            returned = local.buffer(tokens.stop - tokens.start)
            owner, reader = (ranks.rank - hops) % ranks.count, (ranks.rank + hops) % ranks.count
            ranks.start([(owner, at_piece)], [(reader, returned[:2])]).wait()
            dk[:, :, tokens] += returned.k
            dv[:, :, tokens] += returned.v
        return dq, dk, dv

    def _piece(self, owner: int, lap: int, hops: int) -> slice:
        """The owner's tokens that get as far as `hops` ranks on in this lap."""
        if self.heads.causal and owner + hops >= self.ranks.count:
            return slice(0, 0)
        tokens = len(self.ranks.shards[owner])
        return slice(tokens * lap // LAPS, tokens * (lap + 1) // LAPS)

    def _visits(self, local: Block) -> Iterator[_Visit]:
        """Each piece is yielded while the next is on its way."""
        held = None
        for lap, hops in itertools.product(range(LAPS), range(1, self.ranks.count)):
            arriving, transfer = self._pass_on(local, held, lap, hops)
            if held:
                yield held
            transfer.wait()
            held = arriving
        if held:
            yield held

    def _pass_on(self, local: Block, held: _Visit | None, lap: int, hops: int) -> tuple[_Visit, Transfer]:
        ranks = self.ranks
        after, before = (ranks.rank + 1) % ranks.count, (ranks.rank - 1) % ranks.count
        leaving = held.piece if held and hops > 1 else local.part(self._piece(ranks.rank, lap, 1))
        is_end = self.heads.causal and after == 0
        tokens = self._piece((ranks.rank - hops) % ranks.count, lap, hops)
        arriving = local.buffer(tokens.stop - tokens.start)
        sends = [] if is_end else [(after, leaving)]
        return _Visit(lap, hops, arriving), ranks.start(sends, [(before, arriving)])
