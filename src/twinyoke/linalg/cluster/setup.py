"""From a call's Dask arrays, `devices=` and `plan=`, and the cluster in use, to a graph's builder."""

import math
import sys
from typing import Any

import dask.array as da
from dask.system import CPU_COUNT
from dask.tokenize import tokenize

from twinyoke.arrays import is_lazy, require_numbers
from twinyoke.devices.torch_device import TorchDevice
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.machine import DType
from twinyoke.planning.network import Cluster
from twinyoke.runtime.cluster.building import DaskGraphBuilder
from twinyoke.runtime.cluster.tiles import DeviceOffer

from ..operands import as_array
from ..running import as_list, as_plan

_ROOM = 1 / 8
"""The share of a thread's memory that one task may read."""
_USABLE = 0.8
"""The share of a worker's memory beyond which Dask pauses the worker."""


def as_lazy(given: Any, name: str, *dimensions: int) -> da.Array:
    array: da.Array = given if is_lazy(given) else da.from_array(as_array(given, name))
    require_numbers(array._meta, name)
    if array.ndim not in dimensions:
        raise ValueError(f"{name} has shape {array.shape}, and Dask arrays are taken one matrix at a time")
    if any(math.isnan(size) for size in array.shape):
        raise ValueError(f"the chunks of {name} have unknown sizes: call its compute_chunk_sizes() first")
    as_array(array._meta, name)  # Refuses sparse and masked chunks.
    return array


def plan_of(plan: Plan | str | None) -> Plan:
    plan = as_plan(plan)
    if plan.model not in (None, "overlap"):
        raise ValueError(
            f"on Dask a task waits only for its inputs, so the model is overlap, not {plan.model}"
        )
    return plan


def _workers() -> list[dict[str, Any]]:
    try:
        return list(sys.modules["distributed"].get_client().scheduler_info(n_workers=-1)["workers"].values())
    except (KeyError, ValueError):
        return []


def require_a_worker_for(needed_bytes: int, work: str) -> None:
    """Raise MemoryError if no worker is large enough. Dask would kill and restart one again and again."""
    limit = max((worker["memory_limit"] or math.inf for worker in _workers()), default=math.inf)
    if needed_bytes > _USABLE * limit:
        raise MemoryError(
            f"{work} needs {needed_bytes / 1e6:,.0f} MB on one worker, "
            f"and the largest may use {_USABLE:.0%} of {limit / 1e6:,.0f} MB"
        )


def cluster_in_use() -> Cluster:
    """The cluster of Dask's default client, or else this machine's threads."""
    workers = _workers()
    rooms = (worker["memory_limit"] / worker["nthreads"] for worker in workers if worker["memory_limit"])
    threads = sum(worker["nthreads"] for worker in workers) or CPU_COUNT
    return Cluster(threads, _ROOM * min(rooms, default=math.inf))


def _named(device: Any) -> tuple[str, int | None]:
    """(name, memory limit) of a device, which may exist only on the workers."""
    if isinstance(device, TorchDevice):
        return device._named()
    return (str(device[0]), device[1]) if isinstance(device, tuple) else (str(device), None)


def builder_for(dtype: DType, devices: Any, plan: Plan, room: float, *identity: object) -> DaskGraphBuilder:
    """`identity` holds everything else that the result depends on, and goes into the graph's Dask token."""
    named = None
    if devices is not None or plan.accelerators == 0:
        named = tuple(map(_named, as_list(devices or ())[: plan.accelerators]))
    offer = DeviceOffer(named, bool(plan.accelerators or plan.model), plan.lowest_precision)
    return DaskGraphBuilder(tokenize(dtype, tuple(offer), room, *identity), dtype, offer, room)
