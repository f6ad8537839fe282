"""A Tenstorrent card, or the vendor's simulator of one: stacks of matrices, and the kernels on them.

Each method checks its operands, has the planner choose the blocks, and launches one kernel. The module of
that name in `kernels/tenstorrent` gives the formula.
"""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from twinyoke.kernels.tenstorrent import (
    elementwise,
    linear_attention,
    matmul,
    moving,
    rms_norm,
    rope,
    softmax,
    window_attention,
)
from twinyoke.kernels.tenstorrent.language import IS_SIMULATED, Grid, Operation, ttnn
from twinyoke.planning import load_machine
from twinyoke.planning.tensix import SIDE, Blocks, Planner, reach_of, tiles_of

PROFILE = "wormhole-n300"
_KEPT = 512
_launching = threading.Lock()
"""The simulator has one context in a process, whatever the number of cards."""


@dataclass(frozen=True, eq=False)
class Stack:
    tensor: Any
    """A `ttnn` tensor: the matrices one below the other, each padded with zeros to whole tiles."""
    shape: tuple[int, ...]
    """Outer and inner counts of matrices, rows and columns."""

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def tiles(self) -> tuple[int, int]:
        """Of one matrix."""
        return tiles_of(self.shape[2]), tiles_of(self.shape[3])


def _require(holds: bool, what: str, *stacks: Stack) -> None:
    if not holds:
        raise ValueError(f"{what}; the shapes are {', '.join(str(stack.shape) for stack in stacks)}")


def _divides(part: Stack, whole: Stack) -> bool:
    return whole.shape[0] % part.shape[0] == whole.shape[1] % part.shape[1] == 0


class Card:
    is_simulated = IS_SIMULATED

    def __init__(self, grid: Grid | None = None) -> None:
        """`grid` is the columns and rows of cores to use: by default, all."""
        self._device, whole = self._open()
        self.grid = grid or whole
        if not all(1 <= used <= most for used, most in zip(self.grid, whole, strict=True)):
            raise ValueError(
                "the chip has {} x {} cores, so it has no grid of {} x {}".format(*whole, *self.grid)
            )
        self.planner = Planner(load_machine(PROFILE).accelerators[0], math.prod(self.grid))
        self.predicted: Counter[str] = Counter()
        """The tiles that each kernel's launches have been predicted to move."""
        # The compiler keeps its code with each program, so a program is made once.
        self._program = functools.lru_cache(_KEPT)(lambda make, *arguments: make(*arguments))
        self._constant = functools.lru_cache(_KEPT)(lambda make, *arguments: self.upload(make(*arguments)))

    def _open(self) -> tuple[Any, Grid]:
        device = ttnn.open_device(device_id=0)
        size = device.compute_with_storage_grid_size()
        return device, (size.x, size.y)

    def upload(self, x: torch.Tensor) -> Stack:
        """Of up to four axes."""
        if not (x.numel() and x.ndim <= 4):
            raise ValueError(f"a stack has up to four axes and some elements, unlike {tuple(x.shape)}")
        x = x.detach().to("cpu", torch.float32).reshape(*[1] * (4 - x.ndim), *x.shape)
        padded = F.pad(x, (0, -x.shape[3] % SIDE, 0, -x.shape[2] % SIDE)).flatten(0, 2)
        return Stack(ttnn.from_torch(padded.contiguous(), **self._placement()), tuple(x.shape))

    def download(self, x: Stack) -> torch.Tensor:
        padded: torch.Tensor = ttnn.to_torch(x.tensor).reshape(*x.shape[:2], -1, SIDE * x.tiles[1])
        return padded[:, :, : x.shape[2], : x.shape[3]].clone(memory_format=torch.contiguous_format)

    def empty(self, *shape: int) -> Stack:
        padded = shape[0] * shape[1] * tiles_of(shape[2]) * SIDE, tiles_of(shape[3]) * SIDE
        return Stack(self._allocate(padded), shape)

    def _allocate(self, shape: tuple[int, int]) -> Any:
        return ttnn.empty(shape, **self._placement())

    def _placement(self) -> dict[str, Any]:
        memory = ttnn.DRAM_MEMORY_CONFIG
        return {
            "dtype": ttnn.float32,
            "layout": ttnn.TILE_LAYOUT,
            "device": self._device,
            "memory_config": memory,
        }

    def _launch(
        self, make: Callable[..., Operation], blocks: Blocks, arguments: tuple[Any, ...], *stacks: Stack
    ) -> Stack:
        """The last stack is the result. Only as many rows of cores start as have work."""
        width = min(self.grid[0], blocks.items)
        grid = width, min(self.grid[1], math.ceil(blocks.items / width))
        tensors: list[Any] = []
        for stack in stacks:  # The compiler tells tensors apart by identity, so a repeated one is copied.
            is_repeated = any(stack.tensor is tensor for tensor in tensors)
            tensors.append((self.elementwise(stack) if is_repeated else stack).tensor)
        with _launching:
            self._program(make, grid, *arguments)(*tensors)
        self.predicted[make.__module__.rpartition(".")[2]] += blocks.moved
        return stacks[-1]

    def _real_rows(self, x: Stack) -> Stack:
        return self._constant(torch.ones, (x.shape[2], 1))

    def _unused(self) -> Stack:
        """For an optional operand."""
        return self._constant(torch.zeros, (1, 1))

    def matmul(
        self, x: Stack, weights: Stack, bias: Stack | None = None, activation: str = "identity"
    ) -> Stack:
        _require(
            x.shape[3] == weights.shape[3] and _divides(weights, x),
            "x and the weights do not match",
            x,
            weights,
        )
        if bias:
            _require(
                bias.shape == (1, 1, 1, weights.shape[2]),
                "the bias is not a row of the result",
                bias,
                weights,
            )
        if activation not in matmul.ACTIVATIONS:
            raise ValueError(f"the activation is one of {', '.join(matmul.ACTIVATIONS)}, not {activation!r}")
        tiles = x.tiles[0], *weights.tiles
        blocks = self.planner.matmul(x.count, *tiles, bool(bias))
        arguments = blocks.shape, tiles, x.shape[:2], weights.shape[:2], bool(bias), activation
        out = self.empty(*x.shape[:3], weights.shape[2])
        return self._launch(
            matmul.program, blocks, arguments, x, weights, bias or self._unused(), self._real_rows(x), out
        )

    def elementwise(
        self,
        x: Stack,
        function: str = "identity",
        combine: elementwise.Combine = None,
        other: Stack | None = None,
        scale: float = 1.0,
    ) -> Stack:
        if function not in elementwise.FUNCTIONS:
            raise ValueError(f"the function is one of {', '.join(elementwise.FUNCTIONS)}, not {function!r}")
        if combine not in (("add", "multiply") if other else (None,)):
            raise ValueError(
                f"combine is 'add' or 'multiply' with a second operand, and None without: not {combine!r}"
            )
        if combine == "multiply" and scale != 1:
            raise ValueError("a product of two operands takes no scale")
        if other:
            fits = other.shape[2] in (1, x.shape[2]) and other.shape[3] == x.shape[3] and _divides(other, x)
            _require(fits, "the second operand does not repeat to the first's shape", x, other)
        is_row = bool(other and other.shape[2] < x.shape[2])
        blocks = self.planner.elementwise(x.count * x.tiles[0], x.tiles[1], 2 if other else 1, is_row)
        other = other or self._unused()
        arguments = (
            *blocks.shape,
            x.tiles,
            x.shape[:2],
            other.shape[:2],
            is_row,
            function,
            combine,
            float(scale),
        )
        return self._launch(
            elementwise.program, blocks, arguments, x, other, self._real_rows(x), self.empty(*x.shape)
        )

    def rms_norm(self, x: Stack, eps: float) -> Stack:
        tiles = x.count * x.tiles[0], x.tiles[1]
        blocks = self.planner.rms_norm(*tiles)
        arguments = *blocks.shape, tiles, x.shape[3], float(eps)
        return self._launch(rms_norm.program, blocks, arguments, x, self.empty(*x.shape))

    def softmax(self, x: Stack, mask: Stack | None = None, scale: float = 1.0) -> Stack:
        if mask:
            fits = mask.shape[2] >= x.shape[2] and mask.shape[3] == x.shape[3] and _divides(mask, x)
            _require(fits, "the mask does not cover the scores", x, mask)
        blocks = self.planner.softmax(x.count * x.tiles[0], x.tiles[1], bool(mask))
        mask_rows, mask = mask.tiles[0] if mask else 0, mask or self._unused()
        arguments = *blocks.shape, x.tiles, x.shape[:2], mask.shape[:2], mask_rows, float(scale)
        constants = self._constant(_key_padding, x.shape[3]), self._real_rows(x)
        return self._launch(softmax.program, blocks, arguments, x, mask, *constants, self.empty(*x.shape))

    def rope(self, x: Stack, cos: Stack, sin: Stack, turn: Stack) -> Stack:
        """Several heads may share a row only if each is whole tiles."""
        size = turn.shape[3]
        fits = cos.shape == sin.shape == (1, 1, x.shape[2], size) and turn.shape == (1, 1, size, size)
        is_tiled = size == x.shape[3] or size % SIDE == x.shape[3] % size == 0
        _require(fits and is_tiled, "the tables do not match the heads", x, cos, sin, turn)
        heads = x.shape[3] // size
        blocks = self.planner.rope(x.count * x.tiles[0], heads, tiles_of(size))
        arguments = x.count, x.tiles[0], heads, tiles_of(size)
        return self._launch(rope.program, blocks, arguments, x, cos, sin, turn, self.empty(*x.shape))

    def window_attention(self, q: Stack, k: Stack, v: Stack, before: int, after: int, scale: float) -> Stack:
        tiles, group = _check_heads(q, k, v)
        if min(before, after) < 0:
            raise ValueError(f"a window cannot reach {before} tokens before a query and {after} after it")
        before, after = min(before, q.shape[2] - 1), min(after, q.shape[2] - 1)
        blocks = self.planner.window_attention(q.count, *tiles, before, after)
        (height,) = blocks.shape
        reach = reach_of(height, before, after)
        band = self._constant(window_attention.band_of, SIDE * height, reach, before, after)
        constants = band, self._constant(_key_padding, q.shape[2]), self._real_rows(q)
        arguments, out = (
            (height, tiles, q.count, group, reach, float(scale)),
            self.empty(*q.shape[:3], v.shape[3]),
        )
        return self._launch(window_attention.program, blocks, arguments, q, k, v, *constants, out)

    def linear_attention(self, q: Stack, k: Stack, v: Stack) -> Stack:
        tiles, group = _check_heads(q, k, v)
        blocks = self.planner.linear_attention(q.count, *tiles)
        triangle, out = (
            self._constant(_triangle, SIDE * blocks.shape[0]),
            self.empty(*q.shape[:3], v.shape[3]),
        )
        arguments = blocks.shape, tiles, q.count, group
        return self._launch(linear_attention.program, blocks, arguments, q, k, v, triangle, out)

    def transpose(self, x: Stack) -> Stack:
        blocks = self.planner.move(x.count * x.tiles[0], x.tiles[1])
        out = self.empty(*x.shape[:2], x.shape[3], x.shape[2])
        return self._launch(moving.transpose_program, blocks, (*blocks.shape, x.count, x.tiles), x, out)

    def copy(self, x: Stack, out: Stack, route: moving.Route) -> Stack:
        blocks = self.planner.move(math.prod(route.rectangles) * route.tiles[0], route.tiles[1])
        return self._launch(moving.copy_program, blocks, (*blocks.shape, route), x, out)


def _check_heads(q: Stack, k: Stack, v: Stack) -> tuple[tuple[int, int, int], int]:
    """The tiles of the tokens, of a key and of a value; and how many query heads share a key head."""
    fits = k.shape[:3] == v.shape[:3] and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
    _require(fits and _divides(k, q), "the queries, keys and values do not match", q, k, v)
    return (*q.tiles, v.tiles[1]), q.count // k.count


def _key_padding(keys: int) -> torch.Tensor:
    return F.pad(torch.zeros(keys), (0, -keys % SIDE), value=-math.inf)


def _triangle(tokens: int) -> torch.Tensor:
    return torch.ones(tokens, tokens).tril()
