"""`--scheduler`: connect to a Dask cluster, and compute there with progress."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..display import progress_bars

Result = TypeVar("Result")


def require(*modules: str) -> None:
    if missing := [own for own in modules if not importlib.util.find_spec(own)]:
        raise ValueError(
            f"this needs {' and '.join(missing)}: install the extra, with pip install '.[cluster]'"
        )


@contextmanager
def connected(address: str | None, trace: Path | None) -> Iterator[None]:
    """Does nothing without an address."""
    if address is None:
        yield
        return
    require("dask", "distributed")
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    from ..cluster_client import client_of

    if trace:
        raise ValueError("--trace is for one machine; Dask's dashboard shows a cluster's timeline")
    with client_of(address) as client:
        client.wait_for_a_worker()
        ask = importlib.util.find_spec
        found = client.run(ask, "twinyoke") | {"the scheduler": client.run_on_scheduler(ask, "twinyoke")}
        if lacking := [name for name, own in found.items() if not own]:
            raise ValueError(f"twinyoke must be installed on {', '.join(lacking)}")
        try:
            yield
        except KilledWorker as error:
            raise MemoryError(
                f"a task ended every worker that ran it, most likely for memory: {error.task}"
            ) from None
        except CancelledError:
            raise ConnectionError(f"the scheduler at {address} was lost, or cancelled the work") from None


def computed(function: Callable[[], Result], work: str) -> tuple[Result, dict[str, Any]]:
    """The lazy arrays that `function` returns, held in the workers' memory; and the report."""
    import dask
    from distributed import futures_of, get_client

    from twinyoke.runtime.cluster.tiles import TOPIC, start_afresh

    client = get_client()
    client.run(start_afresh)
    earlier, start = set(client.get_events(TOPIC)), time.perf_counter()
    (result,) = dask.persist(function())
    futures = futures_of(result)
    with progress_bars() as update:
        update(work, 0, len(futures))
        while waiting := [own for own in futures if own.status != "finished"]:
            for own in waiting:
                if own.status in ("error", "cancelled"):
                    own.result()
            update(work, max(1, len(futures) - len(waiting)), len(futures))
            client.wait_for_a_worker()
            time.sleep(0.1)
    seconds, threads = time.perf_counter() - start, client.nthreads()
    run = {
        "work": work,
        "plan": f"overlap, on {len(threads)} workers with {sum(threads.values())} threads in all",
    }
    notes = list(dict.fromkeys(own[1] for own in client.get_events(TOPIC) if own not in earlier))
    return result, {"seconds": seconds, "runs": [run | {"seconds": seconds}], "notes": notes}
