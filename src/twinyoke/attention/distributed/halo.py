"""Window heads: a rank fetches the keys in its queries' reach, and the sinks, from whichever ranks own them.

It attends to those and its own as one shortened sequence. That gives the whole sequence's result: the first
unmasked tokens are still first, and distances within the window are unchanged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .local import Block, Gradients, HeadGroup, Result, precise
from .ranks import Ranks


class _Loan(NamedTuple):
    """The tokens that one rank needs from another, as positions in the owner's shard."""

    near: range
    """Those within the window of some query."""
    far: range
    """The others, which all lie on one side."""
    sinks: int
    """How many tokens of `far` are sent too, as possible sinks: its first unmasked ones."""

    @property
    def tokens(self) -> int:
        return len(self.near) + self.sinks


_NOTHING = _Loan(range(0), range(0), 0)


@dataclass(frozen=True)
class Halo:
    heads: HeadGroup
    ranks: Ranks
    behind: int
    ahead: int
    sinks: int

    def forward(self, q: Tensor, local: Block) -> tuple[Tensor, ...]:
        lent = [(reader, _take(local, positions)) for reader, positions in self._lent(local)]
        borrowed = [local.buffer(tokens) for tokens in self._borrowed(local)]
        self.ranks.start(lent, enumerate(borrowed)).wait()
        halo = _joined(borrowed)
        result = self.heads.forward(self._padded(q, local), self._with_halo(local, halo))
        return *result, *(x for x in halo if x is not None)

    def backward(self, q: Tensor, local: Block, grad_out: Tensor, *kept: Tensor) -> Gradients:
        out, lse, halo_k, halo_v, *mask = kept
        keys = self._with_halo(local, Block(halo_k, halo_v, mask[0] if mask else None))
        dq, dk, dv = self.heads.backward(
            self._padded(q, local), keys, Result(out, lse), self._padded(grad_out, local)
        )

        sizes = self._borrowed(local)
        sizes[self.ranks.rank] = q.shape[2]
        by_owner = dict(enumerate(zip(dk.split(sizes, 2), dv.split(sizes, 2), strict=True)))
        dk, dv = map(precise, by_owner.pop(self.ranks.rank))
        lent = self._lent(local)
        returned = [(reader, local.buffer(positions.shape[1])[:2]) for reader, positions in lent]
        self.ranks.start(by_owner.items(), returned).wait()
        for (_, positions), (_, terms) in zip(lent, returned, strict=True):
            for total, term in zip((dk, dv), terms, strict=True):
                total.scatter_add_(2, positions[:, None, :, None].expand_as(term), precise(term))
        return dq[:, :, : q.shape[2]], dk, dv

    def _loan(self, owner: int, reader: int, is_masked: bool) -> _Loan:
        keys, queries = self.ranks.shards[owner], self.ranks.shards[reader]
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

    def _borrowed(self, local: Block) -> list[int]:
        """The number of tokens from each rank."""
        is_masked = local.mask is not None
        return [self._loan(owner, self.ranks.rank, is_masked).tokens for owner in range(self.ranks.count)]

    def _lent(self, local: Block) -> list[tuple[int, Tensor]]:
        """Readers, each with the [batch, tokens] positions that it gets."""
        is_masked = local.mask is not None
        loans = [self._loan(self.ranks.rank, reader, is_masked) for reader in range(self.ranks.count)]
        return [(reader, _positions(loan, local)) for reader, loan in enumerate(loans) if loan.tokens]

    def _with_halo(self, local: Block, halo: Block) -> Block:
        before = sum(self._borrowed(local)[: self.ranks.rank])
        return _joined([halo.part(slice(before)), local, halo.part(slice(before, None))])

    def _padded(self, x: Tensor, local: Block) -> Tensor:
        """Kernels put queries at the last positions, so keys from later ranks get queries of zeros."""
        after = sum(self._borrowed(local)[self.ranks.rank :])
        return F.pad(x, (0, 0, 0, after)) if after else x


def _positions(loan: _Loan, local: Block) -> Tensor:
    near, far, sinks = loan
    device, batch = local.k.device, len(local.k)
    if local.mask is None:
        first = torch.arange(sinks, device=device).expand(batch, -1)
    else:  # Where a row has too few real tokens, masked ones fill the places.
        first = (~local.mask[:, far.start : far.stop]).int().argsort(dim=1, stable=True)[:, :sinks]
    parts = [first + far.start, (torch.arange(len(near), device=device) + near.start).expand(batch, -1)]
    return torch.cat(parts if far.start < near.start else parts[::-1], 1)


def _take(local: Block, positions: Tensor) -> Block:
    k, v = (x.take_along_dim(positions[:, None, :, None], 2) for x in (local.k, local.v))
    return Block(k, v, None if local.mask is None else local.mask.gather(1, positions))


def _joined(blocks: list[Block]) -> Block:
    k, v, masks = zip(*blocks, strict=True)
    return Block(torch.cat(k, 2), torch.cat(v, 2), None if masks[0] is None else torch.cat(masks, 1))
