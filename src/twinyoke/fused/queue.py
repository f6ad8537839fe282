"""The bounded queue between a matrix stage and a vector stage."""

import math
import threading
from collections import deque

import torch
from torch import Tensor

from twinyoke.planning.report import check_count

from .product_tiles import ProductTile
from .tiling import QUEUE_DEPTH

MAX_DEPTH = 64


class QueueError(RuntimeError):
    """A queue was misused."""


class Queue:
    """A pool of `depth` buffers, each of which cycles through allocate, enqueue, dequeue and free.

    No call blocks. `pipeline` starts a stage once its buffer is ready, so a call that would block raises.
    """

    def __init__(self, depth: int = QUEUE_DEPTH) -> None:
        check_count("depth", depth, 1, MAX_DEPTH)
        self.depth = depth
        self._lock = threading.Lock()
        self._free: deque[Tensor | None] = deque([None] * depth)
        self._queued: deque[Tensor] = deque()
        self._taken: dict[int, tuple[str, Tensor, Tensor]] = {}
        """By a buffer's id: its state, the buffer, and the memory that it is a view of."""
        self._calls: dict[int, list[str]] = {}
        """What each thread that is in a pipeline's stage has done."""

    def allocate(self, tile: ProductTile) -> Tensor:
        """A buffer of the tile's shape and type, with nothing in it yet."""
        if not hasattr(tile, "multiply"):
            raise TypeError(f"allocate takes a tile from matmul_tiles, not a {type(tile).__name__}")
        with self._lock:
            if not self._free:
                raise QueueError(f"cannot allocate: all {self.depth} buffers are in use; free one first")
            size, dtype = math.prod(tile.shape), tile.dtype
            memory = self._free.popleft()
            if memory is None or memory.numel() < size or memory.dtype != dtype:
                memory = torch.empty(size, dtype=dtype, device="cpu")
            buffer = memory[:size].view(tile.shape)
            self._taken[id(buffer)] = ("allocated", buffer, memory)
            self._note("allocate")
            return buffer

    def enqueue(self, buffer: Tensor) -> None:
        with self._lock:
            self._move("enqueue", buffer, "allocated", "enqueued")
            self._queued.append(buffer)

    def dequeue(self) -> Tensor:
        """The buffer that was enqueued first."""
        with self._lock:
            if not self._queued:
                raise QueueError("cannot dequeue: the queue is empty")
            self._move("dequeue", self._queued[0], "enqueued", "dequeued")
            return self._queued.popleft()

    def free(self, buffer: Tensor) -> None:
        """Its memory will hold another tile, so copy what must be kept."""
        with self._lock:
            self._move("free", buffer, "dequeued", "free")
            self._free.append(self._taken.pop(id(buffer))[2])

    def _move(self, verb: str, buffer: Tensor, before: str, after: str) -> None:
        if id(buffer) not in self._taken:
            raise QueueError(f"cannot {verb} this buffer: it is free already, or is not one of this queue's")
        state, _, memory = self._taken[id(buffer)]
        if state != before:
            raise QueueError(f"cannot {verb} this buffer: it is {state}, and must be {before}")
        self._taken[id(buffer)] = (after, buffer, memory)
        self._note(verb)

    def _note(self, verb: str) -> None:
        self._calls.get(threading.get_ident(), []).append(verb)
