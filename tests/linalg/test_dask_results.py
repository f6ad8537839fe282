"""Dask arrays, computed in this process. `test_dask_cluster.py` has real workers."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import (
    DTYPES,
    factor_ratio,
    normal,
    only,
    positive_definite,
    solve_ratio,
    svd_ratios,
    with_values,
)

from twinyoke import linalg
from twinyoke.linalg import Plan
from twinyoke.linalg.cluster import singular
from twinyoke.runtime.cluster import tiles


@pytest.fixture(autouse=True)
def _in_this_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(a, seed=0):
    """A read-only Dask array with uneven chunks, different on each axis, some of them empty."""
    rng, a = np.random.default_rng(seed), a.view()
    a.flags.writeable = False
    cuts = (np.sort(rng.integers(0, side + 1, rng.integers(1, 5))) for side in a.shape)
    chunks = [tuple(np.diff([0, *edges, side]).tolist()) for edges, side in zip(cuts, a.shape, strict=True)]
    return da.from_array(a, tuple(chunks), name=False)


@pytest.mark.parametrize("seed", range(16))
def test_factors_and_solutions(seed):
    rng, dtype, lower = np.random.default_rng(seed), DTYPES[seed % 4], seed % 8 < 4
    n, plan = int(rng.integers(1, 150)), Plan(refinement=[None, 1, 3, 9][seed // 4])
    a, b = positive_definite(n, dtype, seed=seed), normal((n, int(rng.integers(1, 200))), dtype)
    lazy = chunked(only(a, lower), seed)
    factor = linalg.cholesky(lazy, lower, plan=plan)
    assert isinstance(factor, da.Array) and factor.dtype == a.dtype
    dense = factor.compute() if lower else factor.compute().conj().T
    assert factor_ratio(a, dense) < 30 and not np.triu(dense, 1).any()
    for x in (
        linalg.solve(lazy, chunked(b, seed + 1), lower, assume_a="pos", plan=plan),
        linalg.cho_solve(linalg.cho_factor(lazy, lower), b, plan=plan),
    ):
        assert x.shape == b.shape and x.dtype == a.dtype and solve_ratio(a, x.compute(), b) < 30


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("trans", ["N", "T", "C"])
@pytest.mark.parametrize(("lower", "unit"), [(True, False), (False, False), (True, True), (False, True)])
def test_triangular_solves(dtype, trans, lower, unit):
    t, b = only(normal((70, 70), dtype) / 70 + np.eye(70), lower), normal((70,), dtype)
    x = linalg.solve_triangular(chunked(t), b, trans, lower, unit, plan=Plan(refinement=3))
    expected = scipy.linalg.solve_triangular(t, b, trans, lower, unit, check_finite=False)
    np.testing.assert_allclose(x.compute(), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "dtype", "full", "plan"),
    [
        ((300, 300), "float64", True, None),
        ((130, 290), "float32", True, Plan(band=8, refinement=5)),
        ((290, 130), "complex128", False, Plan(band=8, refinement=3)),
        ((40, 1200), "complex128", True, Plan(band=8)),
        ((20_000, 70), "float64", False, Plan(band=8)),
        ((70, 20_000), "complex128", False, Plan(band=8)),
        ((1, 1), "float64", True, None),
        ((5, 1), "float64", True, None),
        ((2, 3), "float64", False, None),
    ],
)
def test_the_svd_of_a_matrix_chunked_on_both_axes(shape, dtype, full, plan):
    a = normal(shape, dtype)
    lazy = linalg.svd(chunked(a), full, plan=plan)
    u, s, vh = dask.compute(*lazy)
    expected = scipy.linalg.svd(a, full)
    for ours, promised, theirs in zip((u, s, vh), lazy, expected, strict=True):
        assert (ours.shape, ours.dtype) == (promised.shape, promised.dtype) == (theirs.shape, theirs.dtype)
    assert svd_ratios(a, u, s, vh).max() < 50
    values = linalg.svdvals(chunked(a, 1), plan=plan).compute()
    assert np.abs(values - expected[1]).max() < 50 * np.finfo(dtype).eps * s[0]


def test_no_task_of_the_svd_reads_much_more_than_a_strip(monkeypatch):
    a = normal((256, 900))
    monkeypatch.setattr(singular, "_STRIP_BYTES", a.nbytes // 16)
    lazy = linalg.svdvals(da.from_array(a, 128), plan=Plan(band=8))
    chains = [
        task.func for task in lazy.dask.values() if isinstance(getattr(task, "func", None), tiles.TaskChain)
    ]
    assert max(sum(np.prod(tile.shape) for tile in chain.tiles) for chain in chains) < a.size / 4
    np.testing.assert_allclose(lazy.compute(), scipy.linalg.svdvals(a), atol=1e-12)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
@pytest.mark.parametrize("full", [False, True])
def test_the_svd_of_an_empty_matrix(shape, full):
    a = np.zeros(shape, np.complex64)
    for ours, theirs in zip(
        dask.compute(*linalg.svd(da.from_array(a), full)), linalg.svd(a, full), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert linalg.svdvals(da.from_array(a)).compute().shape == (0,)


@pytest.mark.parametrize("shape", [(120, 90), (400, 400)])
def test_the_svd_with_its_products_on_a_device(shape, caplog):
    tiles.start_afresh()
    a = normal(shape)
    lazy = linalg.svd(chunked(a), False, devices=["cpu"], plan=Plan(band=8, accelerators=1))
    assert svd_ratios(a, *dask.compute(*lazy)).max() < 50 and "products run on cpu" in caplog.text


@pytest.mark.parametrize("scale", [0, 1e-300, 1e300])
def test_the_svd_at_any_scale(scale):
    values = np.geomspace(1, 1e-3, 60)
    a = np.pad(with_values(values, (60, 60)) * scale, (0, 30))
    got = linalg.svdvals(da.from_array(a, 30), plan=Plan(band=8)).compute()
    np.testing.assert_allclose(got, np.pad(values, (0, 30)) * scale, atol=1e-14 * scale, rtol=0)


def test_integers_are_computed_as_scipy_would():
    a = da.from_array(np.array([[4, 2], [2, 5]]), 1)
    assert linalg.cholesky(a).compute().tolist() == [[2, 1], [0, 2]]
    assert linalg.solve(a, [6, 7], assume_a="pos").compute().tolist() == [1, 1]
    assert linalg.cholesky(a[:0, :0]).compute().shape == (0, 0)


def test_nothing_runs_until_compute_and_the_other_triangle_is_never_read():
    read = []

    def chunk(block_id):
        read.append(block_id)
        return np.eye(300) if block_id[0] == block_id[1] else np.zeros((300, 300))

    factor = linalg.cholesky(da.map_blocks(chunk, chunks=((300,) * 3,) * 2, meta=np.empty((0, 0))), True)
    assert not read and factor.chunks == ((300,) * 3,) * 2
    assert factor.sum().compute() == 900
    assert sorted(read) == [(i, j) for i in range(3) for j in range(i + 1)]


def test_results_of_different_calls_do_not_mix():
    a = da.from_array(normal((50, 50)) / 50 + np.eye(50), 20)
    lower, upper = dask.compute(linalg.cholesky(a, True), linalg.cholesky(a, False))
    assert np.abs(lower - upper.T).max() > 1e-3


def spoiled(value):
    a = np.eye(100)
    a[70, 70] = value
    return da.from_array(a, 30)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: linalg.cholesky(spoiled(-1), plan=Plan(refinement=4)),
            np.linalg.LinAlgError,
            "71-th leading",
        ),
        (lambda: linalg.solve(spoiled(0), np.ones(100), assume_a="pos"), np.linalg.LinAlgError, "71-th"),
        (lambda: linalg.solve_triangular(spoiled(0), np.ones(100)), np.linalg.LinAlgError, "diagonal 70"),
        (lambda: linalg.cholesky(spoiled(np.inf)), ValueError, "infs or NaNs"),
        (lambda: linalg.solve_triangular(spoiled(np.inf), np.ones(100)), ValueError, "infs or NaNs"),
        (lambda: linalg.cho_solve((np.eye(100), True), spoiled(np.nan)), ValueError, "b must not"),
        (lambda: linalg.svdvals(spoiled(np.nan)), ValueError, "infs or NaNs"),
    ],
)
def test_bad_values_raise_at_compute(call, error, message):
    lazy = call()
    with pytest.raises(error, match=message):
        lazy.compute()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: linalg.cholesky(a[:5]), "square"),
        (lambda a: linalg.cholesky(a[None]), "one matrix at a time"),
        (lambda a: linalg.svd(a[a[:, 0] > 0]), "compute_chunk_sizes"),
        (lambda a: linalg.solve(a, np.ones(3), assume_a="pos"), "incompatible"),
        (lambda a: linalg.solve(a, a), "assume_a='pos'"),
        (lambda a: linalg.cholesky(a, plan="lapack"), "the model is overlap"),
        (lambda a: linalg.cholesky(a.astype(str)), "must hold numbers"),
        (lambda a: linalg.pca(a), "would gather"),
    ],
)
def test_bad_shapes_and_options_raise_at_once(call, message):
    with pytest.raises(ValueError, match=message):
        call(spoiled(1))
