"""Run the stages of `planning/linalg/svd` on a wide matrix. Each array lives only as long as it is needed."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinyoke.arrays import Array
from twinyoke.devices import householder
from twinyoke.devices.products import parts_of
from twinyoke.planning.graph import Region
from twinyoke.planning.linalg.svd.dividing import Dividing
from twinyoke.planning.linalg.svd.search import SvdStages
from twinyoke.planning.linalg.svd.shapes import SIDES, SvdStage

from ..running import Setup, announce
from . import bidiagonal
from .merging import DivideAndConquer, NoRoot
from .routes import SvdRoute


class Factors(NamedTuple):
    """a = left^H diag(values) right"""

    left: Array | None
    values: Array
    right: Array | None


class StageRunner(NamedTuple):
    route: SvdRoute
    setup: Setup

    def __call__(
        self,
        stage: SvdStage,
        given: Mapping[str, Array],
        scale: float = 1.0,
        **operations: Callable[..., None],
    ) -> dict[str, Array]:
        """Run a stage. Arrays that it needs beyond `given` are allocated as zeros, and returned."""
        decision, extents = self.route.programs[stage]
        missing = {name: shape for name, shape in extents.items() if name not in given}
        made = {name: householder.workspace(*shape, np.dtype(stage.dtype)) for name, shape in missing.items()}
        if decision.program.steps:
            settings = {"load": {"scale": scale}}
            self.setup.run(decision, {**given, **made}, settings, householder.OPERATIONS | operations)
        return made


def decompose(a: Array, route: SvdRoute, setup: Setup) -> Factors:
    """The SVD of a wide matrix. The singular values are float64, in descending order."""
    stages, run, exponent = route.stages, StageRunner(route, setup), exponent_of(a)
    assert stages
    scale, blocks = math.ldexp(1.0, -exponent), []
    for level in stages.compressing:
        made = run(level, {"source": a}, scale)
        a, scale = made.pop("triangles"), 1.0
        blocks.append(made if stages.expanding else {})
        del made
    left, values, right = _two_stages(a, scale, stages, run)
    for undoing in stages.expanding:
        assert right is not None
        long = _completed(undoing.vectors, undoing.rows, undoing.columns, a.dtype)
        run(undoing, {"short": right, "long": long, **blocks.pop()})
        right = long
    return Factors(left, np.ldexp(values, exponent), right)


def exponent_of(a: Array) -> int:
    """The binary exponent of the largest entry. Scaling by it is exact, and no square then overflows."""
    extremes = [x for part in householder.planes_of(a) for x in (float(part.max()), -float(part.min()))]
    if not all(map(math.isfinite, extremes)):
        raise ValueError("a must not contain infs or NaNs")
    limit = np.finfo(a.dtype).maxexp - 2
    return max(-limit, min(math.frexp(max(extremes))[1], limit))


def _completed(vectors: int, known: int, length: int, dtype: np.dtype[Any]) -> Array:
    """Zeros for the known vectors, and rows of the identity for those that complete the basis."""
    rows = np.zeros((vectors, length), dtype)
    np.fill_diagonal(rows[known:, known:], 1)
    return rows


def _two_stages(a: Array, scale: float, stages: SvdStages, run: StageRunner) -> Factors:
    banding = stages.banding
    panels = {
        group.array: householder.workspace(group.rows[1], group.columns[1], a.dtype)
        for side in SIDES
        for group in banding.groups(side)
    }
    run(banding, {"source": a, **panels}, scale)

    def triangle(panel: Region) -> Array:
        lower: Array = parts_of(panels[panel.array][slice(*panel.rows), slice(*panel.columns)])[2]
        return lower

    values, spread, sweeps = from_band(triangle, stages, run)
    if not stages.restoring:
        return Factors(None, values, None)
    assert spread
    unchasing, unbanding = stages.restoring
    shapes = zip(SIDES, unbanding.vectors, a.shape, strict=True)
    vectors = {side: _completed(count, len(a), length, a.dtype) for side, count, length in shapes}
    run(unchasing, vectors | sweeps, spread=spread)
    del spread, sweeps
    run(unbanding, vectors | panels)
    return Factors(vectors["left"], values, vectors["right"])


def from_band(
    triangle: Callable[[Region], Array], stages: SvdStages, run: StageRunner
) -> tuple[Array, Callable[..., None] | None, dict[str, Array]]:
    """Stages 2 and 3. Returns the singular values, the op that writes their vectors, and the reflectors."""
    banding = stages.banding
    band = householder.Band(banding.rows, banding.band, np.dtype(banding.dtype))
    for number in range(banding.rounds + 1):
        corner = number * banding.band
        band.put(corner, corner, triangle(banding.panel("right", number)))
        if number:
            band.put(corner, corner - banding.band, triangle(banding.panel("left", number - 1)).conj().T)
    sweeps = run(stages.chasing, {}, chase=band.chase)
    d, e = band.diagonal(0), band.diagonal(-1)
    if isinstance(stages.bidiagonal, Dividing):
        return *_vectors(d, e, stages.bidiagonal, run), sweeps
    return _values(np.abs(d), np.abs(e), stages.bidiagonal, run), None, sweeps


def _values(d: Array, e: Array, stage: SvdStage, run: StageRunner) -> Array:
    values, notes = np.empty((1, len(d))), list[str]()

    def dqds(into: Array) -> None:
        into[:] = bidiagonal.singular_values(d, e, notes.append)

    run(stage, {"values": values}, dqds=dqds)
    for message in notes:
        announce(message)
    return values.ravel()


def _phases(d: Array, e: Array) -> tuple[Array, Array]:
    """The lower bidiagonal is diag(p) R diag(q), where R is real and not negative."""
    phases = [np.exp(1j * np.angle(x)) if x.dtype.kind == "c" else np.copysign(1.0, x) for x in (d, e)]
    p = np.cumprod(np.concatenate([[1.0], phases[1] / phases[0][:-1]]))
    p /= np.abs(p)
    return p, phases[0] / p


def _vectors(d: Array, e: Array, stage: Dividing, run: StageRunner) -> tuple[Array, Callable[..., None]]:
    """The sorted values, and the op that writes their vectors."""
    solver = DivideAndConquer(np.abs(d), np.abs(e), np.dtype(stage.dtype))
    sides = dict(zip(SIDES, solver.sides, strict=True))
    try:
        run(stage, sides, leaf=solver.leaf, secular=solver.secular, arrange=solver.arrange)
    except NoRoot:
        solver.by_qr_iteration()
    for message in solver.notes:
        announce(message)
    order, (p, q) = np.argsort(-solver.values, kind="stable"), _phases(d, e)

    def spread(into: Array, *, rows: tuple[int, int], side: int) -> None:
        # What was solved is the transpose, so the sides change places.
        np.multiply(solver.sides[1 - side][order[slice(*rows)]], q if side else p.conj(), out=into)

    unit = solver.unit if d.any() or e.any() else 0.0  # The solver raised a zero diagonal to eps.
    return solver.values[order] * unit, spread
