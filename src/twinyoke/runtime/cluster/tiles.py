"""On a worker: make a tile from its parts, and run a chain of tasks on it.

No input is ever changed, so that Dask may run any task again after it has lost a worker.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinyoke.arrays import Array
from twinyoke.devices import host
from twinyoke.devices.torch_device import Attached, TorchDevice, present
from twinyoke.planning.cost import PRODUCTS, CannotRun
from twinyoke.planning.graph import Graph, Region, Task
from twinyoke.planning.lowering import lower
from twinyoke.planning.machine import DType
from twinyoke.planning.placement import Places
from twinyoke.planning.profiles import host_of, local_machine
from twinyoke.planning.program import HOST, Program
from twinyoke.planning.simulator import simulate

from ..executor import execute
from ..recording import log

TOPIC = "twinyoke"
"""The topic of the Dask events in which workers report what ran where."""
_DRIVERS = "/dev/nvidiactl", "/dev/kfd"


class TilePart(NamedTuple):
    """A rectangle of one of a Dask task's arguments, and where it goes in a tile."""

    argument: int
    transposed: bool
    conjugated: bool
    taken: tuple[slice, slice]
    into: tuple[slice, slice]


class TileRecipe(NamedTuple):
    """How to assemble a tile: start with zeros, and copy each part in, later ones over earlier ones."""

    shape: tuple[int, int]
    parts: tuple[TilePart, ...]

    def made(self, arguments: Sequence[Any], dtype: DType, *, fresh: bool) -> Array:
        """Assemble the tile. Unless `fresh`, it may be a view of an argument."""
        views = []
        for part in self.parts:
            view = np.asarray(arguments[part.argument])
            view = (view.T if part.transposed else view)[part.taken]
            if view.shape != tuple(span.stop - span.start for span in part.into):
                raise ValueError("a chunk of the Dask array does not have the shape that the array gives it")
            views.append(view.conj() if part.conjugated else view)
        if len(views) == 1 and views[0].shape == self.shape:
            if fresh:
                return np.array(views[0], dtype, order="C")
            return np.require(views[0], dtype, ["A", "C"] if dtype.startswith("complex") else ["A"])
        tile = np.zeros(self.shape, dtype)
        for part, view in zip(self.parts, views, strict=True):
            tile[part.into] = view
        return tile


class DeviceOffer(NamedTuple):
    """The devices that a worker may use."""

    devices: tuple[tuple[str, int | None], ...] | None = None
    """(name, memory limit) of each device. None means all the GPUs that the worker has."""
    forced: bool = False
    """Whether products go there even if that is predicted to be slower."""
    lowest: DType | None = None


@dataclass(frozen=True)
class TaskChain:
    """Tasks that update one tile in turn. Their arrays are named by index in `tiles`; "0" is that tile."""

    tasks: tuple[Task, ...]
    tiles: tuple[TileRecipe, ...]
    dtype: DType
    operations: Mapping[str, Callable[..., None]]
    offer: DeviceOffer
    settings: tuple[tuple[str, str, int], ...]
    """An op, its option, and the argument that gives it."""

    def __call__(self, *arguments: Any) -> Array:
        arrays = {str(i): tile.made(arguments, self.dtype, fresh=i == 0) for i, tile in enumerate(self.tiles)}
        settings = {op: {option: arguments[at]} for op, option, at in self.settings}
        if placed := _placed(self.tasks, self.offer):
            execute(placed[0], arrays, [placed[1]], settings, operations=self.operations)
            return arrays["0"]
        for task in self.tasks:
            operation = self.operations.get(task.op) or getattr(host, task.op)
            tiles = (arrays[region.array] for region in (task.changes, *task.reads))
            operation(*tiles, **dict(task.options), **settings.get(task.op, {}))
        return arrays["0"]


def numbered(number: int, region: Region) -> Region:
    rows, columns = region.shape
    return Region(str(number), (0, rows), (0, columns))


def _placed(tasks: tuple[Task, ...], offer: DeviceOffer) -> tuple[Program, Attached] | None:
    """A program that runs the products on one of this worker's devices, or None if none is to be used."""
    if not (any(task.work.op in PRODUCTS for task in tasks) and (devices := _devices(offer.devices))):
        return None
    device, graph = devices[_turn() % len(devices)], Graph([list(tasks)], True)
    places = Places(host_of(local_machine()).with_units(1), [device.profile], offer.lowest)
    name = device.profile.name
    try:
        program = lower(graph, [0 if task.work.op in PRODUCTS else HOST for task in tasks], places)
    except CannotRun as reason:
        tell(f"products stay on the host: {reason}")
        return None
    on_host = lower(graph, [HOST] * len(tasks), places)
    if not offer.forced and simulate(on_host).seconds <= simulate(program).seconds:
        tell(f"some products stay on the host, which is predicted to be faster than {name}")
        return None
    lowered = {step.precision for step in program.steps if step.precision}
    tell(f"products run on {name}" + "".join(f", in {dtype} as allowed" for dtype in lowered))
    return program, device


_turn = itertools.count().__next__


@functools.cache
def _devices(named: tuple[tuple[str, int | None], ...] | None) -> list[Attached]:
    if named is None:  # torch takes seconds and much memory to import, so look for a driver first.
        are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        may_have_gpus = any(Path(driver).exists() for driver in _DRIVERS) and not are_hidden
        named = tuple((name, None) for name in present()) if may_have_gpus else ()
    devices = []
    for name, memory in named:
        try:
            devices.append(Attached(TorchDevice(name, memory_bytes=memory)))
        except ValueError as reason:
            tell(f"no work goes to {name}: {reason}")
    return devices


@functools.lru_cache(maxsize=256)
def tell(message: str) -> None:
    """Send `message` to the worker's log and to the cluster's events, once."""
    log.warning("twinyoke: %s", message)
    if worker := current_worker():
        worker.log_event(TOPIC, f"worker {worker.name}: {message}")


def current_worker() -> Any:
    """The Dask worker that runs this task, or None."""
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):  # This is no worker.
            return distributed.get_worker()
    return None


def start_afresh() -> None:
    """Forget the devices found and the messages sent, so that this worker reports them again."""
    _devices.cache_clear()
    tell.cache_clear()
