"""ggml's ops as planning's `Work`, and what offloading them saves. planning/cost.py gives every price."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from twinyoke.planning.cost import Work, price, streaming_seconds, transfer_seconds
from twinyoke.planning.machine import Link, Machine, Processor
from twinyoke.planning.profiles import host_of

from .devices.device import Op

_MARGIN = 1.1
"""A predicted gain below this is within the error of the rates."""


def tokens_of(op: Op) -> int:
    return op.output.shape[1 if op.name == "FLASH_ATTN_EXT" else 2]


def work_of(op: Op) -> Work:
    """Only products count as operations. Attention's include masked keys, which both sides skip alike."""
    operations = 0.0
    if op.name in ("MUL_MAT", "MUL_MAT_ID"):
        operations = 2.0 * op.output.elements * op.input(0).shape[3]
    elif op.name == "FLASH_ATTN_EXT":
        q, v = op.input(0), op.input(2)
        operations = 2.0 * math.prod(q.shape[:3]) * v.shape[2] * (q.shape[3] + v.shape[3])
    sizes = [tensor.dense_bytes for tensor in dict.fromkeys((*op.inputs, op.output)) if tensor]
    # These ops read and write only the rows that they pick: the smaller of their first input and result.
    size = 2 * min(sizes[0], sizes[-1]) if op.name in ("GET_ROWS", "SET_ROWS") else sum(sizes)
    work = Work("matmul", "float32", operations, max(1, tokens_of(op)), size)
    return work._replace(otherwise=work._replace(op="elementwise"))


def op_seconds(processor: Processor, op: Op) -> float:
    """On all of the processor's units, in the best precision that it has."""
    work = work_of(op)
    if not work.operations:
        return streaming_seconds(processor, work.bytes)
    return price(processor, work, "bfloat16", all_units=True).seconds


def kernel_seconds(profile: Machine, op: Op, threads: int) -> tuple[float, float]:
    """(ggml's, ours) by a profile from calibration.py, whose rates are those of one thread.

    Only the weights, or the keys and values, come from memory. ggml computes while they arrive. Our kernels
    wait for them, so for us they are a transfer over the link.
    """
    whole, ours = work_of(op), profile.accelerators[0]
    share = Work(whole.op, whole.dtype, whole.operations / threads, whole.size)
    fetched = sum(op.input(index).dense_bytes for index in ((0,) if op.name == "MUL_MAT" else (1, 2)))
    theirs = price(host_of(profile), share._replace(bytes=fetched)).seconds
    return theirs, price(ours, share).seconds + transfer_seconds(ours.link, fetched)


def pays(theirs: float, ours: float) -> bool:
    return theirs > _MARGIN * ours


class Read(NamedTuple):
    producer: int
    tensor: str
    bytes: int


class NodeCost(NamedTuple):
    on_cpu: float
    on_device: float
    reads: tuple[Read, ...]


def pass_seconds(nodes: Sequence[NodeCost], offloaded: Collection[int], link: Link | None) -> float:
    """ggml runs its splits one after another, so times add. A tensor crosses the link at most once."""
    total = sum(node.on_device if index in offloaded else node.on_cpu for index, node in enumerate(nodes))
    crossing = {
        read
        for index, node in enumerate(nodes)
        for read in node.reads
        if (read.producer in offloaded) != (index in offloaded)
    }
    return total + (sum(transfer_seconds(link, read.bytes) for read in crossing) if link else 0.0)
