"""ggml's views, on a device that holds stacks of tiled matrices.

A view moves nothing until a kernel reads it. It is then gathered into a stack of its own, by a copy of whole
tiles. TT-Lang copies nothing smaller, so a view that cuts through tiles has no such route.
"""

import math
from typing import NamedTuple, Self

from twinyoke.devices.tenstorrent import Card, Stack
from twinyoke.kernels.tenstorrent.moving import Route, Walk
from twinyoke.planning.tensix import SIDE, tiles_of

from .device import Window

_ALONG_A_ROW, _DOWN_A_COLUMN = (0, 0, 1), (0, 1, 0)


def dense(shape: tuple[int, ...]) -> Window:
    return Window(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(4)), 0)


def narrowed(window: Window, axis: int, start: int, stop: int) -> Window:
    shape = (*window.shape[:axis], stop - start, *window.shape[axis + 1 :])
    return Window(shape, window.strides, window.offset + start * window.strides[axis])


class View(NamedTuple):
    stack: Stack
    window: Window
    """On the stack's elements in row-major order, without its padding."""

    @classmethod
    def of(cls, stack: Stack, shape: tuple[int, ...] | None = None) -> Self:
        return cls(stack, dense(shape or stack.shape))

    def narrow(self, axis: int, start: int, stop: int) -> "View":
        return View(self.stack, narrowed(self.window, axis, start, stop))

    @property
    def is_whole(self) -> bool:
        """It has all of the stack's elements, in their order."""
        shape, strides, _ = self.window
        axes = zip(shape, strides, dense(shape).strides, strict=True)
        return math.prod(shape) == math.prod(self.stack.shape) and all(n == 1 or a == b for n, a, b in axes)


class _Placement(NamedTuple):
    """Of a window in a stack. Each triple counts matrices, rows and columns."""

    origin: tuple[int, ...]
    steps: list[tuple[int, ...]]
    """For each of the window's axes."""
    shape: tuple[int, ...]
    """The stack's."""


def _placement(shape: tuple[int, ...], window: Window) -> _Placement | None:
    """None if an axis of the window runs past the end of a row or of a matrix."""

    def split(index: int) -> tuple[int, ...]:
        return *divmod(index // shape[3], shape[2]), index % shape[3]

    origin, steps = split(window.offset), [split(stride) for stride in window.strides]
    for side in (1, 2):
        span = sum((extent - 1) * step[side] for extent, step in zip(window.shape, steps, strict=True))
        if origin[side] + span >= shape[1 + side]:
            return None
    return _Placement(origin, steps, shape)


def _walk(place: _Placement, rectangle: tuple[int, int], others: list[int]) -> Walk | None:
    """A rectangle may end inside a tile only at its matrix's edge, where the rest of the tile is padding."""
    for start, extent, edge in zip(place.origin[1:], rectangle, place.shape[2:], strict=True):
        if extent % SIDE and start + extent != edge:
            return None
    moves = [place.origin, *(place.steps[axis] for axis in others)]
    if any(row % SIDE or column % SIDE for _, row, column in moves):
        return None
    height = tiles_of(place.shape[2])
    return Walk(*((matrix * height + row // SIDE, column // SIDE) for matrix, row, column in moves))


def route(source: tuple[int, ...], start: Window, destination: tuple[int, ...], end: Window) -> Route | None:
    """Between windows of one shape, in stacks of the shapes `source` and `destination`."""
    a, b = _placement(source, start), _placement(destination, end)
    if a is None or b is None:
        return None
    others = [axis for axis, extent in enumerate(start.shape) if extent > 1]

    def extent_along(step: tuple[int, ...]) -> int:
        axis = next((axis for axis in others if a.steps[axis] == b.steps[axis] == step), None)
        return 1 if axis is None else start.shape[others.pop(others.index(axis))]

    rectangle = extent_along(_DOWN_A_COLUMN), extent_along(_ALONG_A_ROW)
    if len(others) > 2:
        return None
    first, last = _walk(a, rectangle, others), _walk(b, rectangle, others)
    if first is None or last is None:
        return None
    outer, inner = [*(start.shape[axis] for axis in others), 1, 1][:2]
    return Route((outer, inner), (tiles_of(rectangle[0]), tiles_of(rectangle[1])), first, last)


def gather(card: Card, view: View, shape: tuple[int, ...]) -> Stack | None:
    """The view's elements in row-major order, as a stack of this shape. It may share the view's memory."""
    stack, window = view
    rows, columns = stack.shape[2:]
    if view.is_whole and columns == shape[3] and (rows == shape[2] or rows % SIDE == shape[2] % SIDE == 0):
        return Stack(stack.tensor, shape)
    found = route(stack.shape, window, shape, dense(window.shape))
    if not found and view.is_whole:  # A reshape may have merged axes that the stack's own shape keeps apart.
        found = route(stack.shape, dense(stack.shape), shape, dense(stack.shape))
    if found:
        return card.copy(stack, card.empty(*shape), found)
    transposed = Window(_transposed(window.shape), _transposed(window.strides), window.offset)
    if shape == window.shape and (
        found := route(stack.shape, transposed, transposed.shape, dense(transposed.shape))
    ):
        return card.transpose(card.copy(stack, card.empty(*transposed.shape), found))
    return None


def _transposed(axes: tuple[int, ...]) -> tuple[int, ...]:
    return *axes[:2], axes[3], axes[2]
