"""A Dask client that gives up. Dask's own waits for ever for a worker, or for a silent scheduler."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Security
from distributed.comm import connect

PATIENCE = 5.0
"""Seconds to wait for the scheduler's first answer, or for a worker."""
SILENCE = 120.0
"""Seconds to wait for a later answer. A scheduler gives none while it takes in a large graph."""


class Watchful(Client):  # type: ignore[misc]
    def sync(self, func: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        """Every call that waits for the cluster comes through here."""

        async def watched(*args: Any, **kwargs: Any) -> Any:
            work = asyncio.ensure_future(func(*args, **kwargs))
            try:
                while not (await asyncio.wait([work], timeout=0.5))[0]:
                    await self._find_a_worker()
                return work.result()
            finally:
                work.cancel()

        return super().sync(watched, *args, **kwargs)

    def wait_for_a_worker(self) -> None:
        super().sync(self._find_a_worker)

    async def _find_a_worker(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while not await self._threads():
            if time.monotonic() > deadline:
                raise ConnectionError(f"the scheduler at {self.scheduler.address} has no workers")
            await asyncio.sleep(0.1)

    async def _threads(self) -> Any:
        if (scheduler := self.scheduler) is None:
            raise ConnectionError("the scheduler was lost")
        try:
            return await asyncio.wait_for(scheduler.ncores(), SILENCE)
        except (TimeoutError, OSError):
            raise ConnectionError(f"the scheduler at {scheduler.address} was lost, or is silent") from None


async def _greet(address: str) -> None:
    greeting = connect(address, PATIENCE, **Security().get_connection_args("client"))
    await (await asyncio.wait_for(greeting, PATIENCE + 1)).close()


@contextmanager
def client_of(address: str) -> Iterator[Watchful]:
    for name in ("distributed.client", "asyncio"):  # They log, with tracebacks, what is also raised.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        asyncio.run(_greet(address))
        client = Watchful(address, timeout=PATIENCE)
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
            client.close(PATIENCE)
