"""The explicit form: a product's tiles, handed through a queue to any Python as its vector stage."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from twinyoke.planning.cost import Work
from twinyoke.planning.graph import Region
from twinyoke.planning.profiles import local_machine
from twinyoke.planning.program import Step
from twinyoke.runtime import recording
from twinyoke.runtime.executor import run_steps

from . import costs
from .product_tiles import ProductTile
from .queue import Queue, QueueError
from .tiling import QUEUE_DEPTH, queued_program

StageFunction = Callable[[ProductTile, Queue], object]


def _multiply(tile: ProductTile, queue: Queue) -> None:
    buffer = queue.allocate(tile)
    tile.multiply(buffer)
    queue.enqueue(buffer)


def _works(tiles: list[ProductTile]) -> Iterator[tuple[Region, Work]]:
    for tile in tiles:
        if not isinstance(tile, ProductTile):
            raise TypeError(f"tiles must come from matmul_tiles, and one is a {type(tile).__name__}")
        region = Region("product", (tile.rows.start, tile.rows.stop), (tile.columns.start, tile.columns.stop))
        yield region, Work("fused", "float32", 2 * region.elements * tile._left.shape[1], tile.shape[0])


def pipeline(
    tiles: Iterable[ProductTile],
    *,
    vector: StageFunction,
    matrix: StageFunction = _multiply,
    depth: int = QUEUE_DEPTH,
) -> None:
    """Call `matrix(tile, queue)` and `vector(tile, queue)` for each tile in order, and overlap the two.

    `matrix` allocates a buffer, fills it and enqueues it; by default, with the tile. It runs on a thread of
    its own, up to `depth` tiles ahead. `vector` runs on this thread, and dequeues the buffer and frees it.
    """
    tiles, queue = list(tiles), Queue(depth)
    stages = {"matrix": (matrix, ["allocate", "enqueue"]), "vector": (vector, ["dequeue", "free"])}
    host = costs.host(local_machine(), max(1, torch.get_num_threads() - 1))
    program = queued_program(host, list(_works(tiles)), depth)
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def perform(step: Step) -> None:
        assert step.task
        (stage, wanted), tile = stages[step.name], tiles[dict(step.task.options)["tile"]]
        calls = queue._calls[threading.get_ident()] = []
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            stage(tile, queue)
        if calls != wanted:
            raise QueueError(
                f"the {step.name} stage must {' and then '.join(wanted)} one buffer for each tile; "
                f"for {step.region} its calls were: {', '.join(calls) or 'none'}"
            )

    if tiles:
        plan = f"{len(tiles)} tiles through a queue of {depth}"
        recording.observe("matmul tiles", plan, program, functools.partial(run_steps, program, perform))
