"""Window heads: a rank fetches the keys in its queries' reach, and the sinks, from whichever ranks own them.

It attends to those and its own as one shortened sequence. That gives the whole sequence's result: the first
unmasked tokens are still first, and distances within the window are unchanged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .local import Block, Gradients, Heads, Result, precise
from .ranks import Ranks


class _Loan(NamedTuple):
    """What a reader needs of one owner's tokens, in the owner's own positions."""

    near: range
    """Those within the window of some query."""
    far: range
    """The others, which all lie on one side."""
    sinks: int
    """How many of `far` go too: its first unmasked ones."""

    @property
    def tokens(self) -> int:
        return len(self.near) + self.sinks


_NOTHING = _Loan(range(0), range(0), 0)


@dataclass(frozen=True)
class Halo:
    heads: Heads
    ranks: Ranks
    behind: int
    ahead: int
    sinks: int

    def forward(self, q: Tensor, own: Block) -> tuple[Tensor, ...]:
        lent = [(reader, _take(own, positions)) for reader, positions in self._lent(own)]
        borrowed = [own.buffer(tokens) for tokens in self._borrowed(own)]
        self.ranks.start(lent, enumerate(borrowed)).wait()
        halo = _joined(borrowed)
        result = self.heads.forward(self._padded(q, own), self._with_halo(own, halo))
        return *result, *(x for x in halo if x is not None)

    def backward(self, q: Tensor, own: Block, g: Tensor, *kept: Tensor) -> Gradients:
        out, lse, halo_k, halo_v, *mask = kept
        keys = self._with_halo(own, Block(halo_k, halo_v, mask[0] if mask else None))
        dq, dk, dv = self.heads.backward(self._padded(q, own), keys, Result(out, lse), self._padded(g, own))

        sizes = self._borrowed(own)
        sizes[self.ranks.own] = q.shape[2]
        by_owner = dict(enumerate(zip(dk.split(sizes, 2), dv.split(sizes, 2), strict=True)))
        dk, dv = map(precise, by_owner.pop(self.ranks.own))
        lent = self._lent(own)
        returned = [(reader, own.buffer(positions.shape[1])[:2]) for reader, positions in lent]
        self.ranks.start(by_owner.items(), returned).wait()
        for (_, positions), (_, terms) in zip(lent, returned, strict=True):
            for total, term in zip((dk, dv), terms, strict=True):
                total.scatter_add_(2, positions[:, None, :, None].expand_as(term), precise(term))
        return dq[:, :, : q.shape[2]], dk, dv

    def _loan(self, owner: int, reader: int, is_masked: bool) -> _Loan:
        keys, queries = self.ranks.stretches[owner], self.ranks.stretches[reader]
        if owner == reader or not queries or (self.heads.causal and owner > reader):
            return _NOTHING
        tokens = range(len(keys))
        if owner < reader:
            cut = max(0, queries.start - self.behind - keys.start)
            near, far = tokens[cut:], tokens[:cut]
        else:
            cut = max(0, queries.stop + self.ahead - keys.start)
            near, far = tokens[:cut], tokens[cut:]
        # Under a mask any rank may own sinks, so each sends its candidates.
        wanted = self.sinks if is_masked else max(0, self.sinks - keys.start - far.start)
        return _Loan(near, far, min(wanted, len(far)))

    def _borrowed(self, own: Block) -> list[int]:
        """The number of tokens from each rank."""
        is_masked = own.mask is not None
        return [self._loan(owner, self.ranks.own, is_masked).tokens for owner in range(self.ranks.count)]

    def _lent(self, own: Block) -> list[tuple[int, Tensor]]:
        """Readers, each with the [batch, tokens] positions that it gets."""
        is_masked = own.mask is not None
        loans = [self._loan(self.ranks.own, reader, is_masked) for reader in range(self.ranks.count)]
        return [(reader, _positions(loan, own)) for reader, loan in enumerate(loans) if loan.tokens]

    def _with_halo(self, own: Block, halo: Block) -> Block:
        before = sum(self._borrowed(own)[: self.ranks.own])
        return _joined([halo.part(slice(before)), own, halo.part(slice(before, None))])

    def _padded(self, x: Tensor, own: Block) -> Tensor:
        """Kernels put queries at the last positions, so keys from later ranks get queries of zeros."""
        after = sum(self._borrowed(own)[self.ranks.own :])
        return F.pad(x, (0, 0, 0, after)) if after else x


def _positions(loan: _Loan, own: Block) -> Tensor:
    near, far, sinks = loan
    device, batch = own.k.device, len(own.k)
    if own.mask is None:
        first = torch.arange(sinks, device=device).expand(batch, -1)
    else:  # Where a row has too few real tokens, masked ones fill the places.
        first = (~own.mask[:, far.start : far.stop]).int().argsort(dim=1, stable=True)[:, :sinks]
    parts = [first + far.start, (torch.arange(len(near), device=device) + near.start).expand(batch, -1)]
    return torch.cat(parts if far.start < near.start else parts[::-1], 1)


def _take(own: Block, positions: Tensor) -> Block:
    k, v = (x.take_along_dim(positions[:, None, :, None], 2) for x in (own.k, own.v))
    return Block(k, v, None if own.mask is None else own.mask.gather(1, positions))


def _joined(blocks: list[Block]) -> Block:
    k, v, masks = zip(*blocks, strict=True)
    return Block(torch.cat(k, 2), torch.cat(v, 2), None if masks[0] is None else torch.cat(masks, 1))
