"""Connect to a Dask cluster and compute there, with an error wherever Dask itself would wait for ever."""

import asyncio
import importlib.util
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import dask
from distributed import Client, KilledWorker, Security, futures_of, get_client
from distributed.comm import connect

from .tiles import TOPIC, start_afresh

Result = TypeVar("Result")

CONNECT_TIMEOUT = 5.0
"""Seconds to wait for the scheduler's first answer, or for a worker."""
REPLY_TIMEOUT = 120.0
"""Seconds to wait for a later answer. A scheduler gives none while it takes in a large graph."""


class TimeoutClient(Client):  # type: ignore[misc]
    """Raises ConnectionError when the cluster has no worker, or its scheduler stops answering."""

    def sync(self, func: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        """Every call that waits for the cluster comes through here."""

        async def watched(*args: Any, **kwargs: Any) -> Any:
            work = asyncio.ensure_future(func(*args, **kwargs))
            try:
                while not (await asyncio.wait([work], timeout=0.5))[0]:
                    await self._await_a_worker()
                return work.result()
            finally:
                work.cancel()

        return super().sync(watched, *args, **kwargs)

    def wait_for_a_worker(self) -> None:
        super().sync(self._await_a_worker)

    async def _await_a_worker(self) -> None:
        deadline = time.monotonic() + CONNECT_TIMEOUT
        while not await self._threads():
            if time.monotonic() > deadline:
                raise ConnectionError(f"the scheduler at {self.scheduler.address} has no workers")
            await asyncio.sleep(0.1)

    async def _threads(self) -> Any:
        if (scheduler := self.scheduler) is None:
            raise ConnectionError("the scheduler was lost")
        try:
            return await asyncio.wait_for(scheduler.ncores(), REPLY_TIMEOUT)
        except (TimeoutError, OSError):
            raise ConnectionError(f"the scheduler at {scheduler.address} was lost, or is silent") from None


async def _handshake(address: str) -> None:
    connecting = connect(address, CONNECT_TIMEOUT, **Security().get_connection_args("client"))
    await (await asyncio.wait_for(connecting, CONNECT_TIMEOUT + 1)).close()


@contextmanager
def open_client(address: str) -> Iterator[TimeoutClient]:
    for name in ("distributed.client", "asyncio"):  # They log, with tracebacks, what is also raised.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        asyncio.run(_handshake(address))
        client = TimeoutClient(address, timeout=CONNECT_TIMEOUT)
    except (TimeoutError, OSError, ValueError, MemoryError) as error:
        # The first bytes of another kind of server are taken for the length of a huge message.
        reason = "" if isinstance(error, MemoryError) else str(error)
        reason = reason or "what listens there does not answer as one"
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {reason}") from None
    try:
        with client.as_current():
            yield client
    finally:
        with suppress(OSError, asyncio.TimeoutError):
            client.close(CONNECT_TIMEOUT)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Within this, Dask arrays are computed on the cluster, and its failures become errors for a user."""
    with open_client(address) as client:
        client.wait_for_a_worker()
        find_spec = importlib.util.find_spec
        specs = client.run(find_spec, "twinyoke")
        specs["the scheduler"] = client.run_on_scheduler(find_spec, "twinyoke")
        if lacking := [name for name, spec in specs.items() if not spec]:
            raise ValueError(f"twinyoke must be installed on {', '.join(lacking)}")
        try:
            yield
        except KilledWorker as error:
            raise MemoryError(
                f"a task ended every worker that ran it, most likely for memory: {error.task}"
            ) from None
        except CancelledError:
            raise ConnectionError(f"the scheduler at {address} was lost, or cancelled the work") from None


class ClusterRun(NamedTuple):
    seconds: float
    worker_threads: list[int]
    notes: list[str]
    """What the workers said during this run, such as why a device got no work."""


def persist(
    function: Callable[[], Result], progress: Callable[[int, int], None]
) -> tuple[Result, ClusterRun]:
    """Compute the Dask arrays that `function` returns, and keep them in the workers' memory.

    Call it within `connected`. `progress` is given the chunks done (0 only at first) and their total.
    """
    client = get_client()
    client.run(start_afresh)
    earlier, start = set(client.get_events(TOPIC)), time.perf_counter()
    (result,) = dask.persist(function())
    futures = futures_of(result)
    progress(0, len(futures))
    while waiting := [future for future in futures if future.status != "finished"]:
        for future in waiting:
            if future.status in ("error", "cancelled"):
                future.result()  # Raises the task's error.
        progress(max(1, len(futures) - len(waiting)), len(futures))
        client.wait_for_a_worker()
        time.sleep(0.1)
    seconds, worker_threads = time.perf_counter() - start, list(client.nthreads().values())
    notes = dict.fromkeys(event[1] for event in client.get_events(TOPIC) if event not in earlier)
    return result, ClusterRun(seconds, worker_threads, list(notes))
