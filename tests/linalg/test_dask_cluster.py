"""On real worker processes."""

import os
import signal
import time
from pathlib import Path

import clusters
import dask
import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream, wait
from matrices import factor_ratio, normal, positive_definite, solve_ratio, svd_ratios

from twinyoke import linalg
from twinyoke.linalg import Plan


@pytest.fixture(scope="module")
def client():
    with clusters.workers() as started:
        yield started


def largest_result(function):
    """The result, the bytes of the largest task result as Dask holds it, and the workers that ran tasks."""
    with get_task_stream() as stream:
        result = function()
    return (
        result,
        max(record["nbytes"] for record in stream.data),
        {record["worker"] for record in stream.data},
    )


def test_both_workers_share_a_system_and_no_task_holds_more_than_a_tile(client):
    a, b = positive_definite(600), normal((600, 3))
    lazy, plan = da.from_array(a, (170, 130)), Plan(refinement=6)
    results = linalg.cholesky(lazy, True, plan=plan), linalg.solve(lazy, b, assume_a="pos", plan=plan)
    (factor, x), largest, used = largest_result(lambda: wait(held := dask.persist(*results)) and held)
    assert largest <= 8 * 170 * 130 and len(used) == 2
    assert factor_ratio(a, factor.compute()) < 30 and solve_ratio(a, x.compute(), b) < 30


def test_the_scheduler_is_given_the_longest_path_first(client):
    factor = linalg.cholesky(clusters.positive_definite(1200, 300), True).persist()
    wait(factor)
    priorities = client.run_on_scheduler(
        lambda dask_scheduler: {
            key[1]: -task.priority[0]
            for key, task in dask_scheduler.tasks.items()
            if key[0].startswith("factor-")
        }
    )
    falling = [priorities[number] for number in sorted(priorities)]
    assert len(falling) == 4 and falling == sorted(set(falling), reverse=True) and falling[-1] > 0


def test_the_svd_and_values_without_gathering(client):
    a, plan = normal((500, 400)), Plan(band=64, refinement=4)
    lazy = da.from_array(a, 128)
    values, largest, _ = largest_result(linalg.svdvals(lazy, plan=plan).compute)
    assert largest < a.nbytes / 2
    u, s, vh = dask.compute(*linalg.svd(lazy, False, plan=plan))
    assert svd_ratios(a, u, s, vh).max() < 50
    np.testing.assert_allclose(values, s, atol=1e-12)


def test_a_matrix_that_is_not_positive_definite_raises_at_compute(client):
    factor = linalg.cholesky(-clusters.positive_definite(600, 200))
    with pytest.raises(np.linalg.LinAlgError, match="1-th leading minor"):
        factor.compute()


def test_workers_use_the_devices_that_they_have_and_say_so(client):
    a = positive_definite(300)
    factor = linalg.cholesky(
        da.from_array(a, 100), True, devices=["cuda:99", "cpu"], plan=Plan(model="overlap", refinement=4)
    )
    assert factor_ratio(a, factor.compute()) < 30
    deadline, said = time.monotonic() + 10, ""
    while "products run on cpu" not in said and time.monotonic() < deadline:
        said = " ".join(message for _, message in client.get_events("twinyoke"))
    assert "products run on cpu" in said and "no work goes to cuda:99" in said


def test_a_worker_that_is_killed_halfway_changes_nothing(client, tmp_path):
    a, mark = clusters.positive_definite(1500, 250), tmp_path / "killed"
    expected = linalg.cholesky(a, True, plan=Plan(refinement=6)).compute()

    def fatal(chunk, block_id):
        if block_id == (3, 3) and not Path(mark).exists():
            Path(mark).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    before = set(client.run(os.getpid).values())
    factor = linalg.cholesky(a, True, plan=Plan(refinement=6))
    held = factor.map_blocks(fatal, meta=factor._meta).persist()
    np.testing.assert_array_equal(held.compute(), expected)
    client.wait_for_workers(2)
    assert mark.exists() and set(client.run(os.getpid).values()) != before


def test_vectors_that_no_worker_can_hold_are_refused_at_once():
    a = da.ones((6000, 6000), chunks=2000)
    with clusters.workers(1, memory_limit="1GB"), pytest.raises(MemoryError, match="1,728 MB on one worker"):
        linalg.svd(a)
