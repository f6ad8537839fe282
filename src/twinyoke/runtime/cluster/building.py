"""Turn tile graphs into one Dask graph, in which each version of a tile has a key.

Tasks that change a tile in turn, with no other reading it between them, become one Dask task. Its priority
is the longest path from it to the end, which is the rule of the simulator and of the local runtime.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef

from twinyoke.arrays import Array
from twinyoke.planning.cost import ITEM_BYTES, PRODUCTS, price
from twinyoke.planning.graph import Region, Span, Task
from twinyoke.planning.machine import SVD_CLASSES, DType
from twinyoke.planning.profiles import assumed_machine, host_of, with_assumed
from twinyoke.planning.program import Program, Step

from .tiles import DeviceOffer, TaskChain, TilePart, TileRecipe, numbered

Key: TypeAlias = Any


class ChunkMap(NamedTuple):
    """Disjoint rectangles of an array, and the key of each."""

    edges: Array
    """Top, bottom, left and right of each."""
    keys: Sequence[Key]
    transposed: bool = False
    conjugated: bool = False
    """Whether a key's value must be transposed, and conjugated, to give its rectangle."""

    @classmethod
    def of(cls, keys: Mapping[Region, Key]) -> "ChunkMap":
        edges = np.array([(*region.rows, *region.columns) for region in keys], np.int64).reshape(-1, 4)
        return cls(edges, list(keys.values()))

    def turned(self, *, transposed: bool, conjugated: bool) -> "ChunkMap":
        edges = self.edges[:, [2, 3, 0, 1]] if transposed else self.edges
        return ChunkMap(edges, self.keys, self.transposed ^ transposed, self.conjugated ^ conjugated)


@dataclass
class _OpenChain:
    """A chain that may still grow."""

    tasks: list[Task] = field(default_factory=list)
    tiles: list[TileRecipe] = field(default_factory=list)
    numbers: dict[Hashable, int] = field(default_factory=dict)
    arguments: dict[Key, int] = field(default_factory=dict)
    elements: int = 0


class DaskGraphBuilder:
    """`name` is unique to the computation. A chain ends once it reads `room` bytes."""

    def __init__(self, name: str, dtype: DType, offer: DeviceOffer, room: float) -> None:
        self.name, self.dtype, self._offer, self._room = name, dtype, offer, room / ITEM_BYTES[dtype]
        self.arrays: defaultdict[str, list[ChunkMap]] = defaultdict(list)
        """What each array holds, the latest writes last."""
        self._inputs: list[da.Array] = []
        self._tasks: dict[Key, DaskTask] = {}
        self._seconds: dict[Key, float] = {}
        self._host = with_assumed(host_of(assumed_machine()), SVD_CLASSES, dtype)[0]

    def take(self, name: str, array: da.Array, *, transposed: bool, conjugated: bool = False) -> None:
        """Add a Dask matrix, chunked in any way, as the array `name`."""
        self._inputs.append(array)
        rows, columns = (list(enumerate(spans_of(sizes))) for sizes in array.chunks)
        keys = {Region(name, a, b): (array.name, i, j) for i, a in rows for j, b in columns}
        self.arrays[name] = [ChunkMap.of(keys).turned(transposed=transposed, conjugated=conjugated)]

    def mirror(self, name: str, of: str, *, transposed: bool, conjugated: bool) -> None:
        flips = {"transposed": transposed, "conjugated": conjugated}
        self.arrays[name] = [chunks.turned(**flips) for chunks in self.arrays[of]]

    def call(self, label: str, function: Callable[..., Any], *keys: Key, seconds: float = 0.0) -> Key:
        key = f"{label}-{self.name}", len(self._tasks)
        self._tasks[key], self._seconds[key] = DaskTask(key, function, *map(TaskRef, keys)), seconds
        return key

    def read(self, label: str, function: Callable[[Array], Any], region: Region) -> Key:
        arguments: dict[Key, int] = {}
        tile = self._tile(region, self.arrays[region.array], arguments)
        return self.call(label, _Applied(function, tile, self.dtype), *arguments)

    def add(
        self,
        tasks: Iterable[Task],
        operations: Mapping[str, Callable[..., None]],
        settings: Mapping[tuple[str, str], Key] | None = None,
    ) -> None:
        """Add tasks whose regions are equal or disjoint. `settings` maps (op, option) to a Dask key."""
        latest: dict[Region, Key] = {}
        growing: dict[Region, _OpenChain] = {}

        def close(region: Region) -> None:
            if ended := growing.pop(region, None):
                ops = dict.fromkeys(task.op for task in ended.tasks)
                given = tuple(
                    (op, option, ended.arguments.setdefault(key, len(ended.arguments)))
                    for (op, option), key in (settings or {}).items()
                    if op in ops
                )
                used = {op: operations[op] for op in ops if op in operations}
                contents = tuple(ended.tasks), tuple(ended.tiles)
                chain = TaskChain(*contents, self.dtype, used, self._offer, given)
                seconds = sum(price(self._host, task.work).seconds for task in ended.tasks)
                latest[region] = self.call(ended.tasks[-1].op, chain, *ended.arguments, seconds=seconds)

        def joined(chain: _OpenChain, region: Region) -> Region:
            if (version := (region, latest.get(region))) not in chain.numbers:
                chain.numbers[version] = len(chain.tiles)
                if region in latest:
                    tile = _whole(region, chain.arguments.setdefault(latest[region], len(chain.arguments)))
                else:
                    tile = self._tile(region, self.arrays[region.array], chain.arguments)
                chain.tiles.append(tile)
                chain.elements += region.elements
            return numbered(chain.numbers[version], region)

        for task in tasks:
            for region in task.reads:
                close(region)
            chain = growing.get(task.changes)
            if chain and task.work.op in PRODUCTS and chain.elements >= self._room:
                close(task.changes)
            chain = growing.setdefault(task.changes, _OpenChain())
            changes, *reads = (joined(chain, region) for region in (task.changes, *task.reads))
            chain.tasks.append(task._replace(changes=changes, reads=tuple(reads), home=None))
        for region in list(growing):
            close(region)
        written = defaultdict[str, dict[Region, Key]](dict)
        for region, key in latest.items():
            written[region.array][region] = key
        for name, keys in written.items():
            self.arrays[name].append(ChunkMap.of(keys))

    @staticmethod
    def _tile(region: Region, writes: Sequence[ChunkMap], arguments: dict[Key, int]) -> TileRecipe:
        (top, bottom), (left, right), parts = region.rows, region.columns, list[TilePart]()
        for held in reversed(writes):
            shared = np.clip(held.edges, (top, top, left, left), (bottom, bottom, right, right))
            areas = (shared[:, 1] - shared[:, 0]) * (shared[:, 3] - shared[:, 2])
            for at in np.flatnonzero(areas).tolist():
                corner = held.edges[at, 0], held.edges[at, 2]
                taken, into = (_slices(shared[at], *origin) for origin in (corner, (top, left)))
                number = arguments.setdefault(held.keys[at], len(arguments))
                parts.append(TilePart(number, held.transposed, held.conjugated, taken, into))
            if areas.sum() == region.elements:
                break
        return TileRecipe(region.shape, tuple(reversed(parts)))

    def result(
        self,
        name: str,
        shape: tuple[int, int],
        function: Callable[[Array], Array] = np.asarray,
        after: Sequence[Key] = (),
    ) -> "ResultArray":
        """Export the array `name`, chunked as it was last written. `function` is applied to each chunk.

        Each chunk also waits for the tasks `after`, so those run whichever chunk is computed.
        """
        edges, sides = self.arrays[name][-1].edges, []
        for length, cuts in zip(shape, (edges[:, :2], edges[:, 2:]), strict=True):
            sides.append(list(itertools.pairwise(sorted({0, length, *map(int, cuts[cuts < length])}))))
        tasks: dict[tuple[int, ...], tuple[Callable[..., Array], list[Key]]] = {}
        for (i, rows), (j, columns) in itertools.product(*map(enumerate, sides)):
            arguments: dict[Key, int] = {}
            tile = self._tile(Region(name, rows, columns), self.arrays[name], arguments)
            tasks[i, j] = _Applied(function, tile, self.dtype), [*arguments, *after]
        return ResultArray(name, tasks, tuple(tuple(b - a for a, b in spans) for spans in sides), self.dtype)

    def finish(self, *results: "ResultArray") -> list[da.Array]:
        numbers = {key: number for number, key in enumerate(self._tasks)}
        steps = [
            Step("compute", tuple(numbers[key] for key in task.dependencies if key in numbers), "", seconds)
            for task, seconds in zip(self._tasks.values(), self._seconds.values(), strict=True)
        ]
        priorities = dict(zip(numbers, Program(steps, {}).remaining, strict=True))
        layer = MaterializedLayer(self._tasks, annotations={"priority": _Priorities(priorities)})
        graph = HighLevelGraph.from_collections(self.name, layer, self._inputs)
        arrays = []
        for result in results:
            name = f"{result.name}-{self.name}"
            outputs = {
                (name, *index): DaskTask((name, *index), function, *map(TaskRef, keys))
                for index, (function, keys) in result.tasks.items()
            }
            whole = HighLevelGraph({**graph.layers, name: outputs}, {**graph.dependencies, name: {self.name}})
            meta = np.empty((0,) * len(result.chunks), result.dtype)
            arrays.append(Prioritised(whole, name, result.chunks, meta=meta))
        return arrays


class Prioritised(da.Array):  # type: ignore[misc]
    """Dask's fusing of tasks would drop their priorities, so it is left out when this array is computed."""

    __slots__ = ()

    @staticmethod
    def __dask_optimize__(graph: HighLevelGraph, keys: list[Key], **options: Any) -> HighLevelGraph:
        with dask.config.set({"optimization.fuse.active": False}):
            return da.Array.__dask_optimize__(graph, keys, **options)


class ResultArray(NamedTuple):
    name: str
    tasks: Mapping[tuple[int, ...], tuple[Callable[..., Array], list[Key]]]
    chunks: tuple[tuple[int, ...], ...]
    dtype: DType


@dataclass(frozen=True)
class _Applied:
    function: Callable[[Array], Any]
    tile: TileRecipe
    dtype: DType

    def __call__(self, *arguments: Any) -> Any:
        if not self.tile.parts:  # Zeros that take no memory.
            return self.function(np.broadcast_to(np.zeros((), self.dtype), self.tile.shape))
        return self.function(self.tile.made(arguments, self.dtype, fresh=False))


@dataclass
class _Priorities:
    seconds: dict[Key, float]

    def __call__(self, key: Key) -> int:
        return round(1e6 * self.seconds.get(key, 0))


def spans_of(chunks: Sequence[int]) -> list[Span]:
    return list(itertools.pairwise(itertools.accumulate(map(int, chunks), initial=0)))


@functools.lru_cache(maxsize=4096)
def _whole(region: Region, argument: int) -> TileRecipe:
    everything = slice(0, region.shape[0]), slice(0, region.shape[1])
    return TileRecipe(region.shape, (TilePart(argument, False, False, everything, everything),))


def _slices(edges: Array, top: int, left: int) -> tuple[slice, slice]:
    a, b, c, d = map(int, edges - (top, top, left, left))
    return slice(a, b), slice(c, d)
