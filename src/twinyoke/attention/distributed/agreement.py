"""Before any data moves, all ranks learn whether all are making the same, valid call.

Every pass opens with one collective of one size, so ranks that are out of step still meet in it.
"""

from __future__ import annotations  # Builds of torch without `distributed` lack the types.

import hashlib
import json
from collections.abc import Sequence

import torch
import torch.distributed as dist

_FAULT = "fault"


def check_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """These errors are raised on one rank only: without a group, it cannot tell the others."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("attend_distributed needs torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")
    return group


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those whose tensors the group can send from rank to rank, accelerators first."""
    pairs = [entry.split(":") for entry in dist.get_backend_config(group).split(",")]
    # gloo lists CUDA too, but takes it only in collectives.
    types = [device for device, backend in pairs if device == "cpu" or backend != "gloo"]
    return sorted(types, key=lambda device: device == "cpu")


def agree(
    group: dist.ProcessGroup, terms: dict[str, str] | Exception, notes: Sequence[int]
) -> list[list[int]]:
    """Return every rank's `notes`, if all have the same `terms`. Otherwise every rank raises.

    A rank that cannot go on passes its exception, which is raised here once the others know of it.
    """
    text = json.dumps({_FAULT: str(terms)} if isinstance(terms, Exception) else terms).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
    records = _gather(group, [digest, len(text), *notes], torch.int64)
    texts = []
    if any(record[0] != digest for record in records):
        longest = max(record[1] for record in records)
        texts = _gather(group, list(text.ljust(longest)), torch.uint8)
    if isinstance(terms, Exception):
        raise terms
    if texts:
        raise ValueError(_difference([json.loads(bytes(sent)) for sent in texts]))
    return [record[2:] for record in records]


def _gather(group: dist.ProcessGroup, numbers: list[int], dtype: torch.dtype) -> list[list[int]]:
    # Not on q's device: on a rank with bad input, that could be any.
    sent = torch.tensor(numbers, dtype=dtype, device=device_types(group)[0])
    rows = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(rows, sent, group)
    return torch.stack(rows).tolist()


def _difference(everyone: list[dict[str, str]]) -> str:
    for rank, terms in enumerate(everyone):
        if _FAULT in terms:
            return f"attend_distributed failed on rank {rank}: {terms[_FAULT]}"
    name, first, rank, other = next(
        (name, first, rank, terms.get(name))
        for name, first in everyone[0].items()
        for rank, terms in enumerate(everyone)
        if terms.get(name) != first
    )
    return f"the ranks disagree on {name}: rank 0 has {first}, but rank {rank} has {other}"
