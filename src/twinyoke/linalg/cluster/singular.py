"""The SVD. Stages with products run in strips. Those from the band to the bidiagonal's vectors are one task.

Of a matrix whose shorter side is m, that task holds the band, about 3 m b elements; and with vectors also the
chase's reflectors and the bidiagonal's vectors, about 6 m^2.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import dask.array as da
import numpy as np

from twinyoke.arrays import Array, check_size, common_type
from twinyoke.devices import householder
from twinyoke.devices.host import has_kernels
from twinyoke.devices.products import parts_of
from twinyoke.planning.cost import ITEM_BYTES, real_type
from twinyoke.planning.graph import Region, Task
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.linalg.svd.compressing import levels
from twinyoke.planning.linalg.svd.search import SvdChoice, SvdPlanner
from twinyoke.planning.linalg.svd.shapes import SIDES, SvdShape, steps_of
from twinyoke.planning.linalg.tilings import Workers
from twinyoke.planning.machine import DType
from twinyoke.planning.profiles import assumed_machine, host_of
from twinyoke.runtime.cluster.building import ChunkMap, DaskGraphBuilder, Key, ResultArray, spans_of

from ..operands import NAMES, require_finite_values
from ..running import Setup
from ..singular.routes import laid_out
from ..singular.stages import StageRunner, exponent_of, from_band
from .setup import as_lazy, builder_for, cluster_in_use, plan_of, require_a_worker_for

_BAND = 64
"""Each round of stage 1 waits for the scheduler five times, so a band is wider than on one machine."""
_STRIP_BYTES = 64 << 20


def svd(given: Any, full: bool, compute_uv: bool, devices: Any, plan: Plan | str | None) -> Any:
    a, plan, cluster = as_lazy(given, "a", 2), plan_of(plan), cluster_in_use()
    dtype, (small, large), is_tall = NAMES[common_type(a._meta).char], sorted(a.shape), len(a) > a.shape[1]
    if not small:
        return _of_nothing(a.shape, dtype, full) if compute_uv else da.zeros(0, dtype=real_type(dtype))
    if compute_uv:
        require_a_worker_for(_vector_bytes(small, dtype), "finding the singular vectors")
    if not has_kernels():
        raise ValueError("the SVD of a Dask array needs a processor with AVX2 or NEON")
    shape = SvdShape.of(a.shape, dtype, compute_uv, full)
    room = min(_STRIP_BYTES, cluster.room)
    builder = builder_for(dtype, devices, plan, room, "svd", a.name, repr(shape), repr(plan), cluster.threads)
    builder.take("source", a, transposed=is_tall)
    rows, columns = map(spans_of, a.chunks[:: -1 if is_tall else 1])
    chunks = [Region("source", *spans) for spans in itertools.product(rows, columns)]
    exponents = [builder.read("exponent", _exponent, chunk) for chunk in chunks if chunk.elements]
    exponent = builder.call("exponent", _largest, *exponents)
    scaling = {("load", "scale"): builder.call("scale", _scale, exponent)}

    # Shrink a long matrix by blockwise LQ first. A level of one block would gather it in one task: skip it.
    workers, compressing, blocks = Workers(cluster.threads, cluster.threads), [], []
    for level in (level for level in levels(shape) if level.blocks > 1):
        builder.add(level.graph(workers).tasks, householder.OPERATIONS, scaling)
        builder.arrays["source"], scaling = builder.arrays.pop("triangles"), {}
        blocks.append({name: builder.arrays.pop(name) for name in list(builder.arrays) if "block" in name})
        compressing.append(level)
    width = compressing[-1].blocks * small if compressing else large
    core = SvdShape(small, width, dtype, shape.left, min(shape.right, width))
    planner = SvdPlanner(core, host_of(assumed_machine()), (), Plan(depth=plan.depth))
    strips = plan.refinement or max(2, cluster.threads, math.ceil(small * width * ITEM_BYTES[dtype] / room))
    choice = SvdChoice("blocked", plan.band or min(_BAND, max(1, small // 4)), planner.depths()[0], strips)
    stages = planner.stages(choice)
    banding = stages.banding
    summed = _with_sums_in_trees(banding.graph(workers).tasks, room / ITEM_BYTES[dtype])
    builder.add(summed, {**householder.OPERATIONS, "add": _add}, scaling)

    panels = [banding.panel(side, number) for side in SIDES for number in range(banding.rounds)]
    panels.append(banding.panel("right", banding.rounds))
    triangles = [builder.read("triangle", _triangle, panel) for panel in panels]
    solve_band = functools.partial(_middle, core, choice, panels)
    middle = builder.call("bidiagonal", solve_band, *triangles, seconds=1.0)
    small_values = builder.call("values", functools.partial(_taken, "values", slice(None)), middle)
    scaled = functools.partial(_values, real_type(dtype)), [small_values, exponent]
    values = ResultArray("values", {(0,): scaled}, ((small,),), real_type(dtype))
    if not stages.restoring:
        return builder.finish(values)[0]

    unchasing, unbanding = stages.restoring
    tasks = unchasing.graph(workers).tasks
    regions = dict.fromkeys(region for task in tasks for region in (task.changes, *task.reads))
    _scatter(builder, middle, list(regions))
    builder.add((task for task in tasks if task.op != "spread"), householder.OPERATIONS)
    if rest := [(small + top, small + stop) for top, stop in steps_of(core.right - small, 1024)]:
        ones = [builder.call("identity", functools.partial(np.eye, stop - top)) for top, stop in rest]
        diagonal = [Region("right", span, span) for span in rest]
        builder.arrays["right"].append(ChunkMap.of(dict(zip(diagonal, ones, strict=True))))
    builder.add(unbanding.graph(workers).tasks, householder.OPERATIONS)
    for level in reversed(compressing):
        builder.arrays |= {"short": builder.arrays.pop("right"), **blocks.pop()}
        builder.add(level.undone(shape.right).graph(workers).tasks, householder.OPERATIONS)
        builder.arrays["right"] = builder.arrays.pop("long")

    builder.mirror("short side", "left", transposed=not is_tall, conjugated=True)
    builder.mirror("long side", "right", transposed=is_tall, conjugated=False)
    short = builder.result("short side", (small, small))
    long = builder.result("long side", (large, shape.right) if is_tall else (shape.right, large))
    return tuple(builder.finish(*((long, values, short) if is_tall else (short, values, long))))


def _vector_bytes(size: int, dtype: DType) -> int:
    return 6 * size * size * ITEM_BYTES[dtype]


def _of_nothing(shape: tuple[int, int], dtype: DType, full: bool) -> tuple[da.Array, da.Array, da.Array]:
    u, vh = (da.eye(n, dtype=dtype) if n and full else da.zeros((n, 0), dtype=dtype) for n in shape)
    return u, da.zeros(0, dtype=real_type(dtype)), vh.T


def _with_sums_in_trees(tasks: Iterable[Task], room: float) -> Iterator[Task]:
    """Turn each round's sum over strips into a tree, so that no task reads more than `room` elements."""
    names = (f"sum {number}" for number in itertools.count())
    for task in tasks:
        if task.op == "add_up":
            right, *shares = task.reads
            most = max(2, int(room // shares[0].elements))
            while len(shares) > most:
                groups = [tuple(shares[at : at + most]) for at in range(0, len(shares), most)]
                shares = [group[0]._replace(array=next(names)) for group in groups]
                for total, group in zip(shares, groups, strict=True):
                    yield task._replace(op="add", changes=total, reads=group)
            task = task._replace(reads=(right, *shares))
        yield task


def _add(total: Array, *shares: Array, left: int) -> None:
    for share in shares:
        total[:, left:] += share[:, left:]


def _scatter(builder: DaskGraphBuilder, middle: Key, regions: list[Region]) -> None:
    for name in dict.fromkeys(region.array for region in regions):
        keys = {
            region: builder.call("scatter", functools.partial(_taken, name, slice(*region.rows)), middle)
            for region in regions
            if region.array == name
        }
        builder.arrays[name] = [ChunkMap.of(keys)]


def _exponent(chunk: Array) -> int | None:
    return exponent_of(chunk) if chunk.any() else None


def _largest(*exponents: int | None) -> int:
    return max((exponent for exponent in exponents if exponent is not None), default=0)


def _scale(exponent: int) -> float:
    return math.ldexp(1.0, -exponent)


def _triangle(panel: Array) -> Array:
    return np.array(parts_of(panel)[2])


def _middle(shape: SvdShape, choice: SvdChoice, panels: list[Region], *triangles: Array) -> dict[str, Array]:
    size, setup = shape.rows, Setup(None, None)
    if shape.left:
        check_size((size, size), _vector_bytes(size, shape.dtype))
    route = laid_out(shape, setup.resources, choice, (), only_middle=True)
    assert route.stages
    with np.errstate(all="ignore"):
        triangle_of = dict(zip(panels, triangles, strict=True)).__getitem__
        values, spread, arrays = from_band(triangle_of, route.stages, StageRunner(route, setup))
        for side, name in enumerate(SIDES if spread else ()):
            assert spread
            spread(arrays.setdefault(name, np.empty((size, size), shape.dtype)), rows=(0, size), side=side)
    return arrays | {"values": values}


def _taken(name: str, rows: slice, arrays: dict[str, Array]) -> Array:
    return np.array(arrays[name][rows])


def _values(dtype: str, values: Array, exponent: int) -> Array:
    with np.errstate(all="ignore"):
        result: Array = np.ldexp(values, exponent).astype(dtype)
    require_finite_values(result)
    return result
