"""Where each rank's tokens lie, and messages between ranks."""

from __future__ import annotations  # Builds of torch without `distributed` lack the types.

from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

_TAG = 0x7969
"""Keeps these messages apart from the caller's own, on backends that have tags."""

Messages = Iterable[tuple[int, Iterable[Tensor | None]]]
"""Peers, each with its tensors. Absent and empty ones do not travel."""


@dataclass(frozen=True)
class Transfer:
    works: list[dist.Work]
    operations: list[dist.P2POp]
    """They keep the tensors alive."""

    def wait(self) -> None:
        while self.works:
            self.works.pop().wait()
        self.operations.clear()


@dataclass(frozen=True)
class Ranks:
    group: dist.ProcessGroup
    rank: int
    """That of this process."""
    shards: tuple[range, ...]
    """Each rank's positions in the whole sequence."""

    @property
    def count(self) -> int:
        return len(self.shards)

    def start(self, sends: Messages = (), receives: Messages = ()) -> Transfer:
        """Both ends must list their tensors in the same order, and those that receive must be contiguous.

        They form one batch, since under NCCL two ranks that each send first would wait for each other.
        """
        operations = [
            dist.P2POp(operation, x.contiguous(), group=self.group, tag=_TAG, group_peer=peer)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensors in messages
            for x in tensors
            if x is not None and x.numel()
        ]
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], operations)
