"""Full heads: keys and values go round a ring, and gradients go straight back to their owner.

Each stretch travels as `LAPS` pieces, one a lap. A rank works on one piece while the next arrives, so it
holds two pieces of other ranks at most. If causal, a piece stops at the last rank.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .local import Block, Gradients, Heads, Result, precise
from .ranks import Ranks, Transfer

LAPS = 4


class _Visit(NamedTuple):
    lap: int
    hops: int
    piece: Block
    """From the rank `hops` before this one. It has no tokens if that rank's keys lie in the future."""


@dataclass(frozen=True)
class Ring:
    heads: Heads
    ranks: Ranks

    def forward(self, q: Tensor, own: Block) -> tuple[Tensor, ...]:
        total = self.heads.forward(q, own).sums()
        for visit in self._visits(own):
            if visit.piece.k.shape[2]:
                total = total.plus(self.heads.unordered().forward(q, visit.piece).sums())
            del visit  # Before the next buffer is made.
        return Result.of(total, q.dtype)

    def backward(self, q: Tensor, own: Block, g: Tensor, *kept: Tensor) -> Gradients:
        ranks, whole = self.ranks, Result(*kept)
        dq, dk, dv = map(precise, self.heads.backward(q, own, whole, g))
        for lap, hops, piece in self._visits(own):
            at_q, *at_piece = self.heads.unordered().backward(q, piece, whole, g)
            del piece
            dq += at_q
            tokens = self._piece(ranks.own, lap, hops)
            returned = own.buffer(tokens.stop - tokens.start)
            owner, reader = (ranks.own - hops) % ranks.count, (ranks.own + hops) % ranks.count
            ranks.start([(owner, at_piece)], [(reader, returned[:2])]).wait()
            dk[:, :, tokens] += returned.k
            dv[:, :, tokens] += returned.v
        return dq, dk, dv

    def _piece(self, owner: int, lap: int, hops: int) -> slice:
        """The owner's tokens that get as far as `hops` ranks on in this lap."""
        if self.heads.causal and owner + hops >= self.ranks.count:
            return slice(0, 0)
        tokens = len(self.ranks.stretches[owner])
        return slice(tokens * lap // LAPS, tokens * (lap + 1) // LAPS)

    def _visits(self, own: Block) -> Iterator[_Visit]:
        """Each piece is yielded while the next is on its way."""
        held = None
        for lap, hops in itertools.product(range(LAPS), range(1, self.ranks.count)):
            arriving, transfer = self._pass_on(own, held, lap, hops)
            if held:
                yield held
            transfer.wait()
            held = arriving
        if held:
            yield held

    def _pass_on(self, own: Block, held: _Visit | None, lap: int, hops: int) -> tuple[_Visit, Transfer]:
        ranks = self.ranks
        after, before = (ranks.own + 1) % ranks.count, (ranks.own - 1) % ranks.count
        leaving = held.piece if held and hops > 1 else own.part(self._piece(ranks.own, lap, 1))
        is_end = self.heads.causal and after == 0
        tokens = self._piece((ranks.own - hops) % ranks.count, lap, hops)
        arriving = own.buffer(tokens.stop - tokens.start)
        return _Visit(lap, hops, arriving), ranks.start(
            [] if is_end else [(after, leaving)], [(before, arriving)]
        )
