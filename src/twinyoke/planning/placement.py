"""Decide where each task of a graph runs."""

from collections import Counter
from collections.abc import Sequence

from .cost import PRODUCTS, CannotRun, Price, Work, price
from .graph import Graph, Region, Task
from .machine import Accelerator, DType, Host, Processor
from .program import HOST


class Places:
    """A host and the accelerators in use, with their prices. Only products may lose precision."""

    def __init__(self, host: Host, accelerators: Sequence[Accelerator], lowest: DType | None = None) -> None:
        self.host, self.accelerators, self._lowest = host, accelerators, lowest
        self._prices: dict[tuple[int, Work], Price] = {}

    def __getitem__(self, place: int) -> Processor:
        return self.host if place == HOST else self.accelerators[place]

    def price(self, place: int, work: Work) -> Price:
        if (known := self._prices.get((place, work))) is None:
            lowest = self._lowest if place != HOST and work.op in PRODUCTS else None
            known = self._prices[place, work] = price(self[place], work, lowest)
        return known

    def can(self, place: int, work: Work) -> bool:
        try:
            self.price(place, work)
        except CannotRun:
            return False
        return True


def in_rounds(graph: Graph, places: Places) -> list[int]:
    """Spread each phase's products evenly over the accelerators, keeping regions in place if it can."""
    count = len(places.accelerators)
    owners: dict[Region, int] = {}
    placement = []
    for phase in graph.phases:
        products = [task.changes for task in phase if task.work.op == "matmul"] if count else []
        quota = -(-len(products) // max(count, 1))
        dealt = Counter(dict.fromkeys(range(count), 0))
        for region in sorted(products, key=lambda region: region not in owners):
            if region not in owners or dealt[owners[region]] >= quota:
                owners[region] = min(dealt, key=dealt.__getitem__)
            dealt[owners[region]] += 1
        placement += [owners[task.changes] if count and task.work.op == "matmul" else HOST for task in phase]
    return placement


def by_owner(graph: Graph, places: Places, offload_panels: bool, host_shares: bool = True) -> list[int]:
    """Each region gets one owner for its products, and maybe its panel work too, so that it moves once.

    Regions go, heaviest first, to the place that would finish soonest. The host may take its share.
    """
    devices = range(len(places.accelerators))
    tasks = graph.tasks
    if not devices:
        return [HOST] * len(tasks)
    offloaded = PRODUCTS | {"triangular", "factor"} if offload_panels else PRODUCTS
    loads = dict.fromkeys((*devices, HOST), 0.0)
    movable: dict[Region, list[Task]] = {}
    for task in tasks:
        if task.work.op in offloaded:
            movable.setdefault(task.home or task.changes, []).append(task)
        else:
            loads[HOST] += places.price(HOST, task.work).seconds

    owners: dict[Region, int] = {}
    heaviest = sorted(movable, key=lambda region: -sum(task.work.operations for task in movable[region]))
    for rank, region in enumerate(heaviest):
        costs = {
            place: sum(places.price(place, task.work).seconds for task in movable[region])
            for place in ([rank] if rank in devices else loads if host_shares else devices)
        }
        _, owner = min((max((loads[p] + cost) / places[p].units, cost), p) for p, cost in costs.items())
        owners[region] = owner
        loads[owner] += costs[owner]
    return [owners[task.home or task.changes] if task.work.op in offloaded else HOST for task in tasks]
