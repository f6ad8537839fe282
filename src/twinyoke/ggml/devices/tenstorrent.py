"""A Tenstorrent card, or the vendor's simulator of one, running the kernels of `kernels/tenstorrent`.

Floats of every type are held as float32. Integers, which are positions and indices, stay on the host. It
turns them into the operands that the kernels need: the cosines and sines of ROPE, and the one-hot matrices
whose products pick or place rows.
"""

import functools
import math
import re
from collections import Counter
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from twinyoke.devices.tenstorrent import PROFILE, Card, Stack
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.tensix import SIDE, tiles_of

from . import operations, rope
from .device import FLOATS, Device, Op, Tensor, Window
from .stack_views import View, dense, gather, narrowed, route

Value: TypeAlias = View | torch.Tensor

_FUNCTIONS = {"RELU": "relu", "SILU": "silu", "GELU": "gelu_tanh", "GELU_ERF": "gelu", "TANH": "tanh"}
_GATES = {name: _FUNCTIONS[gate] for name, gate in operations.GATES.items() if gate in _FUNCTIONS}
_BINARY = ("ADD", "SUB", "MUL")
_OTHERS = ("MUL_MAT", "RMS_NORM", "SOFT_MAX", "SCALE", "ROPE", "GET_ROWS", "SET_ROWS", "VIEW")
_CUTS_TILES = "its operand is a view or reshape that cuts through tiles, and TT-Lang copies only whole ones"
_NOT_FINITE = "the rows hold an infinity or a NaN, which a product with a one-hot matrix would spread"


def _is_float(tensor: Tensor) -> bool:
    return tensor.type in FLOATS or tensor.block > 1


class Tenstorrent(Device):
    ops = frozenset({*_FUNCTIONS, *_GATES, *_BINARY, *_OTHERS, *operations.COPIES})
    machine = PROFILE
    emulated = simulated = Card.is_simulated
    # A card's matrix engine reads 10 bits of a mantissa. The simulator does not model that.
    rounding = 2.0**-24 if simulated else 2.0**-11

    def __init__(self, grid: str = "") -> None:
        """`grid` is such as "4x2": the columns and rows of cores to use."""
        if not (found := re.fullmatch(r"(?:(\d+)x(\d+))?", grid)):
            raise ValueError(f"the device tenstorrent takes a grid of cores such as 4x2, not {grid!r}")
        self.card = Card((int(found[1]), int(found[2])) if grid else None)
        self.name = f"tenstorrent:{grid}" if grid else "tenstorrent"
        self._moved: Counter[str] = Counter()
        self._detoured: Counter[tuple[str, str]] = Counter()
        self._running = ""
        """The op that a detour through the host is counted for."""
        # Every layer rotates by the same positions.
        self._rotation = functools.lru_cache(4)(self._make_rotation)

    def refuses(self, op: Op) -> str | None:
        inputs = [tensor for tensor in op.inputs if tensor]
        indices = op.inputs[1] if op.name in ("ROPE", "GET_ROWS", "SET_ROWS") else None
        if not all(_is_float(tensor) for tensor in (*inputs, op.output) if tensor is not indices):
            return "the kernels hold only floats"
        if op.output.elements and not all(tensor.elements for tensor in inputs):
            return "an input is empty"
        return self._refuses_case(op, inputs[0].shape)

    def _refuses_case(self, op: Op, shape: tuple[int, ...]) -> str | None:
        if op.name in _BINARY and op.input(1).shape[2:] not in (shape[2:], (1, shape[3])):
            return "its second operand repeats within a tile, other than as one whole row"
        if op.name == "SCALE" and op.options["bias"]:
            return "it adds a constant, which the kernel does not keep out of the padding"
        if op.name == "SOFT_MAX" and (op.inputs[2] or op.options["max_bias"]):
            return "the kernel has no ALiBi slopes and no sinks"
        if op.name == "GET_ROWS" and shape[3] == 1:
            return "it picks single numbers, and TT-Lang copies only whole tiles"
        if op.name == "SET_ROWS" and not _is_whole(op.options.get("window"), op.output.root or op.output):
            return "its destination is only part of a tensor"
        if op.name == "ROPE":
            try:
                self.card.planner.rope(1, 1, tiles_of(shape[3]))
            except CannotRun as error:
                return str(error)
        return operations.refusal(op)

    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> Value:
        copy = torch.from_numpy(np.array(array, order="C"))
        return View.of(self.card.upload(copy)) if copy.is_floating_point() and copy.numel() else copy

    def download(self, value: Value, into: npt.NDArray[Any]) -> None:
        if isinstance(value, View):
            value = operations.part(self.card.download(value.stack), value.window)
        np.copyto(into, value.to(getattr(torch, into.dtype.name)).numpy())

    def run(self, op: Op, inputs: list[Any]) -> Value:
        x, self._running = inputs[0], op.name
        if op.name == "VIEW":
            window = op.options["window"]
            return View(x.stack, window) if isinstance(x, View) else operations.part(x, window)
        return View.of(self._compute(op, inputs), op.output.shape)

    def _compute(self, op: Op, inputs: list[Any]) -> Stack:
        """The result's elements in row-major order, in a stack of any shape."""
        card, options, x = self.card, op.options, inputs[0]
        if op.name in _FUNCTIONS or op.name == "SCALE":
            stack = x.stack if x.is_whole else self._stack(x)
            return card.elementwise(stack, _FUNCTIONS.get(op.name, "identity"), scale=options.get("scale", 1))
        if op.name in _GATES:
            gate, values = inputs if inputs[1] else _halves(x, options["swapped"])
            return card.elementwise(self._stack(gate), _GATES[op.name], "multiply", self._stack(values))
        if op.name in _BINARY:
            a, b = map(self._stack, inputs)
            if op.name == "MUL":
                return card.elementwise(a, combine="multiply", other=b)
            return card.elementwise(a, combine="add", other=b, scale=-1 if op.name == "SUB" else 1)
        match op.name:
            case "MUL_MAT":
                return card.matmul(self._stack(inputs[1]), self._stack(x))
            case "RMS_NORM":
                return card.rms_norm(self._stack(x), options["eps"])
            case "SOFT_MAX":
                return card.softmax(self._stack(x), inputs[1] and self._stack(inputs[1]), options["scale"])
            case "ROPE":
                return self._rope(x, inputs[1], inputs[2], options)
            case "GET_ROWS":
                return self._get_rows(x, inputs[1][0].long()) or self._on_host(op, inputs)
            case "SET_ROWS":
                changed = self._set_rows(x, inputs[1][0].long(), inputs[2], options["window"].shape)
                return changed or self._on_host(op, inputs)
        return self._copy(x, op.output.shape)

    def _transfers(self) -> Counter[str]:
        return self._moved.copy()

    def _detours(self) -> Counter[tuple[str, str]]:
        return self._detoured.copy()

    def _send(self, x: torch.Tensor) -> Stack:
        self._moved.update(uploads=1, bytes_up=4 * x.numel())
        return self.card.upload(x)

    def _fetch(self, view: View) -> torch.Tensor:
        whole = self.card.download(view.stack)
        self._moved.update(downloads=1, bytes_down=whole.nbytes)
        return operations.part(whole, view.window)

    def _stack(self, view: View, shape: tuple[int, ...] | None = None) -> Stack:
        shape = shape or view.window.shape
        if stack := gather(self.card, view, shape):
            return stack
        self._detoured[self._running, _CUTS_TILES] += 1
        return self._send(self._fetch(view).reshape(shape))

    def _is_finite(self, x: Stack) -> bool:
        """Only the sums of its rows are downloaded."""
        sums = self.card.matmul(x, self._send(torch.ones(x.shape[3])))
        return bool(self._fetch(View.of(sums)).isfinite().all())

    def _on_host(self, op: Op, inputs: list[Any]) -> Stack:
        self._detoured[op.name, _NOT_FINITE] += 1
        fetched = [self._fetch(value) if isinstance(value, View) else value for value in inputs]
        return self._send(operations.compute(op, list(fetched)))

    def _copy(self, x: View, shape: tuple[int, ...]) -> Stack:
        """It must share no memory with `x`, which SET_ROWS may change later."""
        if x.is_whole:
            return self.card.elementwise(x.stack)
        return gather(self.card, x, shape) or self._stack(x)

    def _rope(self, x: View, positions: torch.Tensor, factors: View | None, options: dict[str, Any]) -> Stack:
        batch, tokens, heads, size = x.window.shape
        rows_of_a_token = heads if size % SIDE else 1
        rotation = self._rotation(
            tuple(positions.flatten()[:tokens].repeat_interleave(rows_of_a_token).tolist()),
            factors,
            size,
            **options,
        )
        shape = batch, 1, tokens * rows_of_a_token, heads // rows_of_a_token * size
        return self.card.rope(self._stack(x, shape), *rotation)

    def _make_rotation(
        self, positions: tuple[int, ...], factors: View | None, size: int, **options: Any
    ) -> tuple[Stack, Stack, Stack]:
        """`cos`, `sin` and `turn` of the kernel. Dimensions in no pair are left as they are."""
        angles = rope.cos_and_sin(torch.tensor(positions), self._fetch(factors) if factors else None, options)
        cos, sin = torch.ones(len(positions), size), torch.zeros(len(positions), size)
        turn = torch.zeros(size, size)
        first, second = (torch.arange(size)[half] for half in rope.paired(options))
        for half in (first, second):
            cos[:, half], sin[:, half] = angles
        turn[first, second], turn[second, first] = 1, -1
        return self._send(cos), self._send(sin), self._send(turn)

    def _get_rows(self, table: View, indices: torch.Tensor) -> Stack | None:
        start, stop = _tiles_that_hold(indices, table.window.shape[2])
        one_hot = self._send(indices[..., None] == torch.arange(start, stop))
        rows = self.card.matmul(one_hot, self.card.transpose(self._stack(table.narrow(2, start, stop))))
        return rows if self._is_finite(rows) else None

    def _set_rows(
        self, rows: View, indices: torch.Tensor, root: View, shape: tuple[int, ...]
    ) -> Stack | None:
        """new = old * is_kept + one_hot @ rows, on only the tiles that hold the rows' places.

        None if the result is not finite.
        """
        card = self.card
        shape, axis, places = _destination(indices, rows.window.shape, shape, root.window.shape)
        whole = self._stack(root, shape)
        length, size = shape[2:] if axis == 2 else (shape[3], shape[2])
        transposed = card.transpose(self._stack(rows, (1, 1, len(places), size)))
        for matrix in (places // length).unique().tolist():
            cells = places - matrix * length
            start, stop = _tiles_that_hold(cells[places // length == matrix], length)
            one_hot = torch.arange(start, stop)[:, None] == cells
            # If several rows go to one place, the last wins.
            one_hot &= one_hot.cumsum(1) == one_hot.sum(1, keepdim=True)
            window = Window((1, 1, *shape[2:]), dense(shape).strides, matrix * math.prod(shape[2:]))
            window, is_kept = narrowed(window, axis, start, stop), ~one_hot.any(1)
            if axis == 2:
                new = card.matmul(self._send(one_hot), transposed)
                is_kept = is_kept[:, None].expand(-1, size)
            else:
                new = card.matmul(transposed, self._send(one_hot))
            kept = card.elementwise(
                self._stack(View(whole, window)), "identity", "multiply", self._send(is_kept)
            )
            if not self._is_finite(updated := card.elementwise(kept, "identity", "add", new)):
                return None
            back = route(new.shape, dense(new.shape), shape, window)
            assert back, "the window was cut at the edges of tiles"
            card.copy(updated, whole, back)
        return whole


def _is_whole(window: Window | None, root: Tensor) -> bool:
    return bool(window and window == dense(window.shape) and math.prod(window.shape) == root.elements)


def _halves(x: View, swapped: bool) -> list[View]:
    half = x.window.shape[3] // 2
    return [x.narrow(3, 0, half), x.narrow(3, half, 2 * half)][:: -1 if swapped else 1]


def _tiles_that_hold(indices: torch.Tensor, length: int) -> tuple[int, int]:
    """The range of rows, in whole tiles, that has all of the indices."""
    low, high = int(indices.min()), int(indices.max())
    if low < 0 or high >= length:
        raise IndexError(f"the indices run from {low} to {high}, and there are {length} rows")
    return low // SIDE * SIDE, min(length, (high // SIDE + 1) * SIDE)


def _destination(
    indices: torch.Tensor, rows: tuple[int, ...], window: tuple[int, ...], root: tuple[int, ...]
) -> tuple[tuple[int, ...], int, torch.Tensor]:
    """How SET_ROWS sees its root: a stack's shape, the axis that indices count, and each vector's place.

    Places are counted on through all of the matrices. llama.cpp keeps its cache of values transposed, and
    writes it a number at a time. Those indices are recognised as whole columns.
    """
    _tiles_that_hold(indices, window[2])  # Raises for an index that is out of range.
    firsts = window[2] * torch.arange(math.prod(window[:2])).reshape(*window[:2], 1)
    places = (operations.repeated(indices, rows[:3]) + firsts).flatten()
    cells, width = root[2:]
    if window[3] == 1 < width and len(places) % width == 0:
        columns = places.reshape(-1, width)
        matrices, within = columns[:, 0] // (width * cells), columns[:, 0] % (width * cells)
        if (within < cells).all() and torch.equal(columns, columns[:, :1] + cells * torch.arange(width)):
            return (*root[:2], width, cells), 3, matrices * cells + within
    return (root if width == window[3] else window), 2, places
