"""Triangular solves with one matrix, and right-hand sides as the columns of another."""

import numpy as np

from twinyoke.arrays import Array, check_size
from twinyoke.planning.linalg.tilings import VECTOR_SOLVES, Substitution

from .factoring import routine
from .operands import NAMES
from .running import Setup

PLAIN, TRANSPOSED, CONJUGATED = range(3)


def substitute(t: Array, x: Array, lower: bool, how: int, setup: Setup, *, unit: bool = False) -> None:
    """Replace x, whose columns are contiguous, with op(t)^-1 x."""
    size, sides = x.shape
    decision = setup.decide(Substitution(size, NAMES[x.dtype.char], sides, lower == (how == PLAIN)))
    direct = decision.choice.model == "lapack"
    if direct:
        flip = not t.flags.f_contiguous
        conjugate = flip and how == CONJUGATED
    else:
        # Tiles solve x^T = x^T s^-H, which needs s = conj(op(t)): conjugating x costs less.
        flip, conjugate = how != PLAIN, how != CONJUGATED
    if flip:
        t, lower, how = t.T, not lower, TRANSPOSED if how == PLAIN else PLAIN
    conjugate = conjugate and x.dtype.kind == "c"
    if conjugate:
        np.conjugate(x, out=x)
    if direct:
        setup.call(decision, lambda: _lapack(t, x, lower, how, unit))
    else:
        setup.run(decision, {"t": t, "x": x.T}, {"solve": {"unit": unit}})
    if conjugate:
        np.conjugate(x, out=x)


def _lapack(t: Array, x: Array, lower: bool, how: int, unit: bool) -> None:
    if not t.flags.f_contiguous:
        check_size(t.shape, t.nbytes)
    t, sides, trtrs = np.asfortranarray(t), x.shape[1], routine("trtrs", x.dtype)
    for part in [x[:, i : i + 1] for i in range(sides)] if 1 < sides <= VECTOR_SOLVES else [x]:
        part[...] = trtrs(t, part, lower=lower, trans=how, unitdiag=unit, overwrite_b=True)[0]


def substitute_twice(factor: Array, x: Array, lower: bool, setup: Setup) -> None:
    """Replace x with A^-1 x, given the Cholesky factor of A."""
    for how in (PLAIN, CONJUGATED) if lower else (CONJUGATED, PLAIN):
        substitute(factor, x, lower, how, setup)
