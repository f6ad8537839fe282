import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import DTYPES, eps, normal, svd_ratios, with_values

from twinyoke import linalg
from twinyoke.devices import TorchDevice
from twinyoke.io.matrix_files import read_matrix
from twinyoke.linalg import Plan
from twinyoke.runtime import record

MODELS = ["iterative", "blocked", "overlap"]
DEEP = Plan(band=8, depth=4)


def check(a, full=False, **options):
    before = a.copy()
    with record() as recording:
        u, s, vh = linalg.svd(a, full, **options)
    (m, n), count = a.shape, min(a.shape)
    assert (u.shape, vh.shape) == (((m, m), (n, n)) if full else ((m, count), (count, n)))
    assert u.dtype == vh.dtype == a.dtype and s.dtype == a.real.dtype and (a == before).all()
    assert (svd_ratios(a, u, s, vh) < 50).all()
    values = linalg.svdvals(a, **options)
    for found in (s, values):
        assert found.shape == (count,) and (np.diff(found) <= 0).all() and found[-1] >= 0
    assert np.abs(values - s).max() <= 10 * count * eps(a.dtype) * s[0]
    return recording


def spectrum(name, count, dtype):
    ulp = 2 * eps(dtype)
    return {
        "evenly spread": np.linspace(1, ulp, count),
        "geometric": np.geomspace(1, ulp, count),
        "one large": np.r_[1, np.full(count - 1, ulp)],
        "one small": np.r_[np.ones(count - 1), ulp],
        "clusters": np.resize([1, 0.5, 1e-3], count) * (1 + 5 * ulp * np.arange(count)),
        "rank-deficient": np.linspace(1, 0.1, count) * (np.arange(count) <= count // 3),
    }[name]


SPECTRA = ["evenly spread", "geometric", "one large", "one small", "clusters", "rank-deficient"]
SIDES = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 17, 31, 33, 64, 65, 100, 131])


@settings(max_examples=150)
@given(
    SIDES, SIDES, st.sampled_from(DTYPES), st.sampled_from(SPECTRA), st.booleans(), st.sampled_from(MODELS),
    st.sampled_from([1, 2, 3, 7, 8, 16]), st.integers(0, 7), st.integers(1, 5),
)  # fmt: skip
def test_any_shape_spectrum_and_plan(m, n, dtype, name, full, model, band, depth, strips):
    a = with_values(spectrum(name, min(m, n), dtype), (m, n), dtype)
    recording = check(a, full, plan=Plan(model=model, band=band, depth=depth, refinement=strips))
    assert "LAPACK" not in recording.runs[0].plan and not recording.notes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECTRA)
def test_spectra_over_several_chunks_of_sweeps(name, dtype):
    check(with_values(spectrum(name, 300, dtype), (300, 300), dtype), plan=Plan(band=16, depth=5))


@pytest.mark.parametrize("band", [33, 100, 256])
def test_wide_bands(band):
    check(normal((600, 620)), plan=Plan(band=band))


def test_more_chunks_than_one_task_takes():
    check(normal((1100, 1100)), plan="overlap")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (50, 50), (90, 20)])
def test_matrices_with_exact_zeros(shape, dtype):
    ones = np.ones(shape, dtype)
    for a in (0 * ones, np.eye(*shape, dtype=dtype), -np.eye(*shape, 1, dtype=dtype), ones, np.triu(ones)):
        check(a, True, plan=DEEP)
    assert not linalg.svd(0 * ones, plan=DEEP)[1].any()


@pytest.mark.parametrize("plan", [DEEP, "lapack"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_near_overflow_and_underflow(dtype, plan):
    limits = np.finfo(dtype)
    for shape in (40, 40), (100, 20):
        a = with_values(np.linspace(1, 0.1, min(shape)), shape, dtype)
        for scale in (limits.max / 2, np.sqrt(limits.max), np.sqrt(limits.tiny), limits.tiny / limits.eps):
            check(a * scale, plan=plan)
    graded = normal((40, 40), dtype) * np.geomspace(limits.tiny, limits.max / 100, 40, dtype=float)
    check(graded.astype(dtype), plan=plan)
    least = limits.smallest_subnormal
    assert (linalg.svdvals(np.array([[0, 3], [0, 4]], dtype) * least, plan=plan) == [5 * least, 0]).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [12, 50])
def test_zero_values_stay_under_the_usual_threshold_for_the_rank(size, dtype):
    for seed in range(5):
        a = normal((size, 3), dtype, seed) @ normal((3, size), dtype, seed + 9)
        s = linalg.svd(a, plan=Plan(band=4, depth=2))[1]
        assert np.count_nonzero(s > s[0] * size * 2 * eps(dtype)) == 3


@pytest.mark.parametrize("plan", [None, "overlap"])
def test_a_diagonal_with_a_complex_entry(plan):
    a = np.diag([-1, -1 - 1j])
    np.testing.assert_allclose(linalg.svdvals(a, plan=plan), [2**0.5, 1], 1e-15)
    check(a, plan=plan)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_glued_and_graded_bidiagonals(dtype):
    wilkinson = np.abs(np.arange(21) - 10.0) + 1
    for d, e in [
        (np.tile(wilkinson, 8), np.tile(np.r_[np.ones(20), 1e-9], 8)[:-1]),
        (np.geomspace(1, 1e-30, 120), np.geomspace(1, 1e-30, 119)),
        (np.resize([0, 1, 1e-20], 100), np.ones(99)),
        (np.ones(150), np.full(149, 1e-8)),
    ]:
        for depth in (0, 2, 6):
            check((np.diag(d) + np.diag(e, -1)).astype(dtype), plan=Plan(band=1, depth=depth))


@pytest.mark.parametrize(
    "name",
    [
        "1138_bus",
        "494_bus",
        "ash219",
        "bcsstk03",
        "bcsstk14",
        "illc1033",
        "illc1033_rhs1",
        "lp_e226",
        "young1c",
    ],
)
def test_matrices_from_practice(data, name):
    check(read_matrix(data / "matrices" / f"{name}.mtx"), plan="overlap")


@pytest.mark.parametrize("name", ["B_bug316_gesdd", "B_bug414"])
def test_the_bidiagonals_that_broke_lapack(data, name):
    _, d, e = np.loadtxt(data / "matrices" / f"{name}.dat", skiprows=1, unpack=True)
    a = np.diag(d) + np.diag(e[:-1], 1)
    for plan in [None, *(Plan(band=band, depth=depth) for band in (1, 4) for depth in range(4))]:
        for view in (a, a.T, a.astype(complex) * 1j):
            check(view, plan=plan)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("shape", [(17000, 70), (70, 17000)])
def test_a_long_matrix_is_factored_first_in_blocks(shape, dtype):
    recording = check(normal(shape, dtype), plan="overlap")
    assert [run.work.endswith(": QR first") for run in recording.runs[:3]] == [True, True, False]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize(("shape", "count"), [((290, 290), 1), ((700, 130), 2)])
def test_every_stage_with_products_runs_on_devices(shape, count, dtype, model):
    a = normal(shape, dtype)
    recording = check(
        a, count > 1, devices=["cpu"] * count, plan=Plan(model=model, accelerators=count, band=16)
    )
    for run in recording.runs:
        assert ("cpu compute" in run.steps) != run.work.endswith("band to bidiagonal")
    assert count == 1 or any("cpu #2 compute" in run.steps for run in recording.runs)


@pytest.mark.parametrize("model", MODELS)
def test_a_device_smaller_than_the_matrix(model):
    a = normal((560, 560))
    recording = check(a, devices=[TorchDevice("cpu", memory_bytes=a.nbytes * 2 // 3)], plan=model)
    assert sum("cpu compute" in run.steps for run in recording.runs) == 4


def test_an_idle_device_is_explained():
    recording = check(normal((200, 200)), devices=[TorchDevice("cpu", memory_bytes=100)], plan=Plan(band=8))
    assert "no work goes to cpu" in recording.notes[0] and "room for 100" in recording.notes[0]


@pytest.mark.parametrize("plan", [None, DEEP])
def test_any_layout_and_type(plan):
    a = np.round(normal((30, 21)) * 9)
    expected, frozen = scipy.linalg.svdvals(a), np.broadcast_to(a, a.shape)
    views = [a.T, a[::-1, ::-1], a.repeat(2, 1)[:, ::2], frozen, a.astype(">f8"), a.astype(int), a.tolist()]
    for view in [*views, (a * 1j).T[::-1]]:
        np.testing.assert_allclose(linalg.svdvals(view, plan=plan), expected, 1e-13)
    assert linalg.svdvals(a.astype("float16"), plan=plan).dtype == np.float32
    u, s, vh = linalg.svd(torch.from_numpy(a), False, plan=plan)
    torch.testing.assert_close(u * s @ vh, torch.from_numpy(a))


@pytest.mark.parametrize("full", [False, True])
def test_a_batch(full):
    a = normal((2, 3, 9, 5), "complex64")
    results = linalg.svd(a, full, plan=DEEP)
    assert [(part.shape, part.dtype) for part in results] == [
        (part.shape, part.dtype) for part in np.linalg.svd(a, full)
    ]
    assert (svd_ratios(a[1, 2], *(part[1, 2] for part in results)) < 50).all()


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (0, 2, 3), (2, 0, 3)])
@pytest.mark.parametrize("full", [False, True])
def test_empty_input(shape, full):
    a = np.empty(shape, "float32")
    for ours, theirs in zip(linalg.svd(a, full, plan=DEEP), np.linalg.svd(a, full), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert linalg.svdvals(a).shape == (*shape[:-2], min(shape[-2:]))


def test_gesvd_is_lapacks():
    with record() as recording:
        s = linalg.svd(a := normal((9, 7)), lapack_driver="gesvd")[1]
    assert (s == scipy.linalg.svd(a, lapack_driver="gesvd")[1]).all()
    assert recording.runs[0].plan == "one LAPACK call"


@pytest.mark.parametrize("plan", [None, DEEP])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("shape", "count"), [((300, 12), 3), ((40, 40), 7), ((15, 90), 4), ((50, 6), None)])
def test_pca_is_the_eigenvectors_of_the_covariance(shape, count, dtype, plan):
    x = normal(shape, dtype) * np.linspace(1, 3, shape[1]) + 100
    components, variance, scores = linalg.pca(x, count, plan=plan)
    values, vectors = np.linalg.eigh(np.cov(x.T))
    expected = vectors.T[::-1][:count]
    largest = expected[range(len(expected)), np.abs(expected).argmax(1)]
    np.testing.assert_allclose(components, expected * (abs(largest) / largest)[:, None], atol=1e-10)
    np.testing.assert_allclose(variance, values[::-1][:count], 1e-11)
    np.testing.assert_allclose(scores, (x - x.mean(0)) @ components.conj().T, atol=1e-10)


def test_pca_gives_the_figures_in_scikit_learns_manual():
    x = np.array([[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1], [3, 2]], "int8")
    result = linalg.pca(x, 2)
    np.testing.assert_allclose(np.sqrt(5 * result.explained_variance), [6.30061, 0.54980], atol=1e-5)
    assert result.scores.dtype == np.float64 and (result.components.diagonal() > 0).all()
