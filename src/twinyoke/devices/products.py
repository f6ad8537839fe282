"""The SVD's products, written once for NumPy views on the host and for torch tensors on a device.

A panel of h rows is [V | T | L]. V holds a reflector in each row, I - V^H T V is their product, and L is
the triangle that they left. T and L are h x h. `planning/linalg/svd` says how the tasks fit together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Tile: TypeAlias = Any
Span: TypeAlias = tuple[int, int]


class Algebra(NamedTuple):
    zeros: Callable[[Tile, int, int], Tile]
    """Of the tile's type and in its memory."""
    subtract: Callable[[Tile, Tile, Tile], None]
    """c -= a b"""

    def negated(self, a: Tile, b: Tile) -> Tile:
        """-a b"""
        c = self.zeros(a, len(a), b.shape[1])
        self.subtract(c, a, b)
        return c


def parts_of(panel: Tile) -> tuple[Tile, Tile, Tile]:
    height = len(panel)
    return panel[:, : -2 * height], panel[:, -2 * height : -height], panel[:, -height:]


def reflect(algebra: Algebra, x: Tile, panel: Tile, *, columns: Span, backward: bool) -> None:
    """x = x (I - V^H T V) in the given columns, or the inverse of that."""
    v, t, _ = parts_of(panel)
    x, v = x[:, slice(*columns)], v[:, columns[0] - columns[1] :]
    weights = algebra.negated(algebra.negated(x, v.conj().T), t.conj().T if backward else t)
    algebra.subtract(x, weights, v)


def project(algebra: Algebra, sides: Tile, strip: Tile, right: Tile, *, top: int, left: int) -> None:
    """sides = [X | the first columns of W - X V], where X = W V^H T and W is what is left of the strip."""
    v, t, _ = parts_of(right)
    w, sides, band = strip[top:, left:], sides[top:], len(right)
    sides[:, :band] = x = algebra.negated(algebra.negated(w, v.conj().T), t)
    sides[:, band:] = w[:, :band]
    algebra.subtract(sides[:, band:], x, v[:, :band])


def gather(
    algebra: Algebra, partial: Tile, strip: Tile, sides: Tile, panel: Tile, *, top: int, left: int, first: int
) -> None:
    """This strip's share of -U [X | W], for the left reflectors U. Its rows are those from `first` of U's."""
    band = len(panel)
    u = panel[:, first : first + len(strip) - top]
    partial[:, left:] = 0
    algebra.subtract(partial[:, left : left + band], u, sides[top:, :band])
    algebra.subtract(partial[:, left + band :], u, strip[top:, left + band :])


def transform(
    algebra: Algebra, strip: Tile, sides: Tile, panel: Tile, pair: Tile, *, top: int, left: int, first: int
) -> None:
    """Both panels' reflectors at once: W -= [X - U^H T^H U X | U^H T^H] [V; U W]."""
    _transform(algebra, strip[top:, left + len(panel) :], sides[top:], panel, pair[:, left:], first)


def look_ahead(
    algebra: Algebra, into: Tile, strip: Tile, sides: Tile, panel: Tile, pair: Tile, *, top: int, left: int
) -> None:
    """The same for the rows of the next right panel, which are written there."""
    rows, w = slice(top, top + len(into)), parts_of(into)[0]
    w[:] = strip[rows, left + len(panel) :]
    _transform(algebra, w, sides[rows], panel, pair[:, left:], 0)


def _transform(algebra: Algebra, w: Tile, sides: Tile, panel: Tile, pair: Tile, first: int) -> None:
    (u, t, _), band = parts_of(panel), len(panel)
    factors = algebra.zeros(w, len(w), 2 * band)
    algebra.subtract(factors[:, band:], u[:, first : first + len(w)].conj().T, t.conj().T)
    factors[:, :band] = sides[:, :band]
    algebra.subtract(factors[:, :band], factors[:, band:], pair[band:, :band])
    algebra.subtract(w, factors, pair[:, band:])


def merge(algebra: Algebra, out: Tile, kept: Tile, table: Tile, *, top: int, side: int, half: int) -> None:
    """Rows from `top` of a merged node's vectors, within one half. See `linalg/singular/merging.py`."""
    counts, poles, z, origins, offsets, roots, scales = table
    before, mixed, count = (int(number) for number in counts[:3])
    solved = max(0, min(count - top, len(out)))
    out[solved:] = kept[top + solved : top + len(out)]
    if not solved:
        return
    rows, used = slice(top, top + solved), slice(before, count) if half else slice(0, before + mixed)
    # A root is known as an offset from its nearest pole, so that these differences keep all their digits.
    weights = poles[used] - origins[rows, None]
    weights -= offsets[rows, None]
    weights *= poles[used] + roots[rows, None]
    weights = (z[used] if side else z[used] * poles[used]) / weights
    if not side:
        weights[:, before - used.start] = -1
    weights *= (scales[rows] if side else scales[rows] / roots[rows])[:, None]
    out[:solved] = 0
    algebra.subtract(out[:solved], weights, kept[used])


OPERATIONS: dict[str, Callable[..., None]] = {
    function.__name__: function for function in (reflect, project, gather, transform, look_ahead, merge)
}
