"""Divide and conquer on a real upper bidiagonal, after Gu and Eisenstat: the host's part.

In the vectors of its two halves, a node is an arrow: its middle row is z, and the rest is diag(poles), the
halves' singular values, with the pole 0 for the middle. A pole is deflated, and is a singular value as it
stands, if its z is negligible, or can be rotated into that of a pole as good as equal. The other values
are the roots s of 1 + sum(z^2 / (poles^2 - s^2)). z is then computed anew from those roots, so that

    right vector = z / (poles^2 - s^2) / rho       left vector = (-1, poles z / (poles^2 - s^2)) / (s rho)

are orthogonal however close the roots are. `products.merge` multiplies them into the old vectors, which
`arrange` sorted: those in the first half's columns alone, in both, in the second alone, and the deflated.
"""

import math
from typing import NamedTuple

import numpy as np

from twinyoke.arrays import Array
from twinyoke.planning.graph import Span
from twinyoke.planning.linalg.svd.dividing import middle

from . import bidiagonal

_FIRST, _BOTH, _SECOND, _DEFLATED = range(4)
_EPS = float(np.finfo(np.float64).eps)
_ALIKE = 32 * _EPS
"""The relative gap below which two poles count as equal. With LAPACK's 4 eps, its solver can fail."""


class NoRoot(ArithmeticError):
    """The secular solver failed."""


class _Rotation(NamedTuple):
    """Row `into` becomes cosine times itself plus sine times row `out`."""

    into: int
    out: int
    cosine: float
    sine: float

    def apply(self, rows: Array) -> None:
        into, out = rows[self.into], rows[self.out]
        into[:], out[:] = self.cosine * into + self.sine * out, self.cosine * out - self.sine * into


def _rotate(z: Array, into: int, out: int) -> _Rotation:
    """Move z[out] into z[into]."""
    size = math.hypot(z[into], z[out])
    rotation = _Rotation(into, out, float(z[into] / size), float(z[out] / size))
    z[into], z[out] = size, 0
    return rotation


def _deflate(poles: Array, z: Array, centre: int, tolerance: float) -> tuple[Array, list[_Rotation]]:
    """Which of _FIRST to _DEFLATED each row is, and the rotations that z has had."""
    kinds = np.where(np.abs(z) <= tolerance, _DEFLATED, np.where(np.arange(len(z)) < centre, _FIRST, _SECOND))
    kinds[centre] = _DEFLATED
    rising = np.flatnonzero(kinds != _DEFLATED)
    rising = rising[np.argsort(poles[rising], kind="stable")]
    rotations = []
    are_alike = np.diff(poles[rising]) <= np.maximum(tolerance, _ALIKE * poles[rising[1:]])
    for place in np.flatnonzero(are_alike).tolist():
        out, into = rising[place : place + 2].tolist()
        rotations.append(_rotate(z, into, out))
        kinds[into], kinds[out] = kinds[into] if kinds[into] == kinds[out] else _BOTH, _DEFLATED
    kinds[centre] = _BOTH
    return kinds, rotations


def _roots(poles: Array, z: Array) -> tuple[Array, Array, Array, Array]:
    """For ascending poles: (each root's nearest pole, its offset from that, the root, rho). Recomputes z."""
    count = len(poles)
    if count == 1:
        return poles, np.abs(z), np.abs(z), 1 / np.abs(z)
    roots, from_below = np.empty(count), np.empty(count)
    unused, work = np.zeros((2, count)), np.empty(3 * count)
    from_above, rho = pair = np.zeros((2, count))
    solved = bidiagonal.converges("lasd8", 1, count, roots, z, *unused, from_below, pair, count, poles, work)
    if not (solved and np.isfinite(rho).all()):
        raise NoRoot
    above = np.abs(from_above) < from_below
    above[-1] = False
    return poles[np.arange(count) + above], np.where(above, from_above, from_below), roots, rho


class DivideAndConquer:
    """The ops of `planning/linalg/svd/dividing.py`. `values[i]` belongs to row i of both sides' vectors."""

    def __init__(self, d: Array, e: Array, dtype: np.dtype[np.floating]) -> None:
        self.unit = math.ldexp(1.0, math.frexp(max(np.abs(d).max(), np.abs(e).max(initial=0)))[1])
        self.d, self.e = np.maximum(d / self.unit, _EPS), e / self.unit  # So that no node is all zeros.
        self.sides = np.zeros((len(d),) * 2, dtype), np.zeros((len(d),) * 2, dtype)
        self.values, self.notes = np.zeros(len(d)), list[str]()
        self._floor = float(np.finfo(dtype).eps) / 2
        """The least z of the middle row, and the least pole of the others: the solver takes no zeros."""
        self._arrangements: dict[Span, tuple[Array, list[_Rotation]]] = {}

    def _block(self, side: int, node: Span) -> Array:
        span = slice(node[0], node[1] + side)
        return self.sides[side][span, span]

    def _store(self, node: Span, solved: bidiagonal.BidiagonalSvd) -> None:
        self._block(0, node)[:], self.values[slice(*node)], self._block(1, node)[:] = solved

    def leaf(self, _: Array, *, node: Span) -> None:
        d, e = self.d[slice(*node)], self.e[slice(*node)]
        self._store(node, bidiagonal.solve_leaf(d, e, self.notes.append))

    def by_qr_iteration(self) -> None:
        self.notes.append("the secular equation did not converge, so QR iteration solved the bidiagonal")
        self._store((0, len(self.d)), bidiagonal.by_qr_iteration(self.d, self.e))

    def secular(self, table: Array, *, node: Span) -> None:
        values, right, row = self.values[slice(*node)], self._block(1, node), middle(node)
        size, centre, floor = len(values), row - node[0], self._floor
        self.sides[0][row, row], values[centre] = 1, 0
        unit = math.ldexp(1.0, math.frexp(max(values.max(), self.d[row], self.e[row]))[1])
        z = np.concatenate([right[: centre + 1, centre], right[centre + 1 :, centre + 1]], dtype=np.float64)
        z[: centre + 1] *= self.d[row] / unit
        z[centre + 1 :] *= self.e[row] / unit
        if len(z) > size and math.hypot(z[centre], z[size]) > floor:
            _rotate(z, centre, size).apply(right)  # Of the two halves' null vectors, one stays null.
        if abs(z[centre]) < floor:
            z[centre] = floor
        # In the table's precision, so that the differences taken there are the solver's.
        poles = (values / unit).astype(table.dtype).astype(np.float64)
        kinds, rotations = _deflate(poles, z[:size], centre, 4 * floor)
        order = np.lexsort((np.arange(size) != centre, kinds))
        before, mixed, after, _ = np.bincount(kinds, minlength=4)
        kept = order[: (count := before + mixed + after)]
        poles = np.maximum(poles, floor)
        poles[centre] = 0
        rising = kept[np.argsort(poles[kept])]
        renewed = z[rising]
        origins, offsets, roots, rho = _roots(poles[rising], renewed)
        z[rising] = renewed
        table[0, :3] = before, mixed, count
        table[1:, :count] = poles[kept], z[kept], origins, offsets, roots, 1 / rho
        values[:] = np.concatenate([roots * unit, values[order[count:]]])
        self._arrangements[node] = np.argsort(order), rotations

    def arrange(self, kept: Array, _: Array, *, node: Span, side: int) -> None:
        (places, rotations), rows = self._arrangements[node], self._block(side, node)[: len(kept)]
        for rotation in rotations:
            rotation.apply(rows)
        kept[places] = rows
