"""Linear algebra with the strict device as an accelerator, and on tensors that live there."""

import numpy as np
import pytest
import scipy.linalg
import strict_device
import torch
from matrices import MODELS, factor_ratio, normal, positive_definite, solve_ratio, svd_ratios

from twinyoke import linalg
from twinyoke.calibration import accelerators
from twinyoke.calibration import machine as calibration
from twinyoke.devices import TorchDevice, torch_device
from twinyoke.linalg import systems
from twinyoke.planning import Plan, profiles
from twinyoke.runtime import record

DEVICE = strict_device.register()

SINGLE, DOUBLE = ["float32", "complex64"], ["float64", "complex128"]


def tasks_on_device(recording):
    return sum(run.steps.get(f"{DEVICE} compute", 0) for run in recording.runs)


def on_device(array):
    return torch.from_numpy(array).to(DEVICE)


def from_device(x):
    assert x.device == DEVICE
    return x.cpu().numpy()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", SINGLE)
def test_a_system_larger_than_the_device(model, dtype):
    a, b = positive_definite(150, dtype), normal((150, 40), dtype)
    options = {"devices": [TorchDevice("strict", memory_bytes=a.nbytes // 2)], "plan": model}
    with record() as recording:
        assert factor_ratio(a, linalg.cholesky(a, True, **options)) < 30
    assert tasks_on_device(recording)
    assert solve_ratio(a, linalg.solve(a, b, assume_a="pos", **options), b) < 30


@pytest.mark.parametrize("model", ["iterative", "blocked", "overlap"])
@pytest.mark.parametrize(("shape", "dtype"), [((150, 150), "float32"), ((400, 90), "complex64")])
def test_an_svd_with_its_products_on_the_device(model, shape, dtype):
    a = normal(shape, dtype)
    with record() as recording:
        assert (svd_ratios(a, *linalg.svd(a, False, devices=["strict"], plan=model)) < 50).all()
    assert tasks_on_device(recording)


@pytest.mark.parametrize("dtype", DOUBLE)
def test_double_precision_stays_on_the_host_and_says_so(dtype):
    a, options = positive_definite(150, dtype), {"devices": ["strict"], "plan": "overlap"}
    with record() as factoring:
        assert factor_ratio(a, linalg.cholesky(a, True, **options)) < 30
    with record() as decomposing:
        assert (svd_ratios(a, *linalg.svd(a, **options)) < 50).all()
    for recording in (factoring, decomposing):
        assert not tasks_on_device(recording)
        assert any("strict:0 gets no work" in note and dtype in note for note in recording.notes)
    with pytest.raises(ValueError, match=f"strict:0 gets no work.*{dtype}"):
        linalg.cholesky(a, devices=["strict"], plan=Plan(accelerators=1))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", DOUBLE)
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_double_precision_is_multiplied_in_single_if_that_is_allowed(dtype, model, scale, caplog):
    torch_device._warn_of_host_tiles.cache_clear()
    a, plan = positive_definite(150, dtype), Plan(model=model, lowest_precision="float32")
    with record() as recording:
        factor = linalg.cholesky(a * scale**2, True, devices=["strict"], plan=plan) / scale
    assert caplog.text.count(f"strict:0 has no {dtype}, so tiles stay on the host") == 1
    assert tasks_on_device(recording) and any("as allowed" in note for note in recording.notes)
    # The host's own product would leave an error of 1e-16.
    assert factor.dtype == dtype and 1e-12 < np.abs(factor @ factor.conj().T - a).max() < 1e-6


@pytest.mark.parametrize("dtype", DOUBLE)
def test_an_svd_in_double_precision_is_multiplied_in_single_if_that_is_allowed(dtype):
    a, plan = normal((150, 150), dtype), Plan(model="overlap", lowest_precision="float32")
    with record() as recording:
        u, s, vh = linalg.svd(a, devices=["strict"], plan=plan)
    assert tasks_on_device(recording) and np.abs((u * s) @ vh - a).max() < 1e-4


def test_singular_values_that_single_precision_cannot_tell_apart_keep_orthogonal_vectors():
    left, _, right = scipy.linalg.svd(normal((150, 150)))
    a = (left * (1 + 1e-9 * np.arange(150))) @ right
    with record() as recording:
        u, _, vh = linalg.svd(
            a, devices=["strict"], plan=Plan(model="overlap", depth=2, lowest_precision="float32")
        )
    assert tasks_on_device(recording)
    assert max(np.abs(x @ x.T - np.eye(150)).max() for x in (u, vh)) < 1e-5


@pytest.fixture
def without_complex_types(monkeypatch):
    monkeypatch.setattr(strict_device, "LACKS", {*strict_device.LACKS, torch.complex64})
    for cache in (torch_device._tried_abilities, torch_device.assumed_profile):
        monkeypatch.setattr(torch_device, cache.__name__, cache.__wrapped__)


@pytest.mark.usefixtures("without_complex_types")
@pytest.mark.parametrize("model", ["blocked", "overlap"])
def test_a_device_with_no_complex_types_multiplies_pairs_of_reals(model):
    a, options = positive_definite(150, "complex64"), {"devices": ["strict"], "plan": model}
    with record() as factoring:
        assert factor_ratio(a, linalg.cholesky(a, True, **options)) < 30
    with record() as decomposing:
        assert (svd_ratios(a, *linalg.svd(a, **options)) < 50).all()
    assert tasks_on_device(factoring) and tasks_on_device(decomposing)


def test_a_double_system_is_factored_on_the_device_and_refined_on_the_host(monkeypatch):
    monkeypatch.setattr(systems, "_refining_pays", lambda *_: True)
    a, b = positive_definite(150), normal((150, 1))
    with record() as recording:
        assert solve_ratio(a, linalg.solve(a, b, assume_a="pos", devices=["strict"], plan="overlap"), b) < 30
    assert tasks_on_device(recording) and any("refined to float64" in note for note in recording.notes)


@pytest.mark.parametrize("plan", [None, "overlap"])
@pytest.mark.parametrize("dtype", SINGLE)
def test_tensors_on_the_device_give_tensors_there(dtype, plan):
    a, b = positive_definite(150, dtype), normal((150, 3), dtype)
    with record() as recording:
        factor = linalg.cholesky(on_device(a), True, plan=plan)
    assert factor_ratio(a, from_device(factor)) < 30 and (not plan or tasks_on_device(recording))
    assert any("strict:0 is copied to the host" in note for note in recording.notes)
    solutions = [
        linalg.cho_solve((factor, True), on_device(b), plan=plan),
        linalg.solve(on_device(a), b, assume_a="pos", plan=plan),
        linalg.solve(a, on_device(b)),
        linalg.solve_triangular(factor.mH, linalg.solve_triangular(factor, b, lower=True), plan=plan),
    ]
    assert all(solve_ratio(a, from_device(x), b) < 30 for x in solutions)
    assert (svd_ratios(a, *map(from_device, linalg.svd(on_device(a), plan=plan))) < 50).all()


@pytest.mark.parametrize("plan", [None, "overlap"])
def test_principal_components_of_a_tensor(plan):
    x = normal((300, 70), "float32") * 0.8 ** np.arange(70, dtype="float32")
    for found, expected in zip(
        linalg.pca(on_device(x), 4, plan=plan), linalg.pca(x.astype("d"), 4), strict=True
    ):
        assert np.linalg.norm(from_device(found) - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (lambda a: linalg.solve(a, np.ones(3), assume_a="pos"), torch.eye(3)),
        (lambda a: linalg.solve(np.eye(3), a), torch.eye(3)),
        (lambda a: linalg.cho_solve((a, True), np.ones(3)), torch.eye(3)),
        (lambda a: linalg.solve_triangular(a, np.ones(3, "D")), torch.eye(3)),
        (linalg.cholesky, torch.eye(3, dtype=torch.int64)),
        (linalg.svdvals, torch.eye(3, dtype=torch.int64)),
        (lambda a: linalg.pca(a).scores, torch.eye(3, dtype=torch.int8)),
    ],
)
def test_a_result_in_double_precision_is_never_rounded_to_fit_the_device(function, matrix):
    assert function(matrix).dtype in (torch.float64, torch.complex128)
    with pytest.raises(TypeError, match=r"the result is (float64|complex128), which strict:0 cannot hold"):
        function(matrix.to(DEVICE))


def test_it_may_be_torch_s_default_device():
    a = positive_definite(150, "float32")
    with DEVICE:
        assert factor_ratio(a, from_device(linalg.cholesky(on_device(a), True, plan="overlap"))) < 30
        assert (svd_ratios(a, *linalg.svd(a, devices=["strict"], plan="overlap")) < 50).all()


def test_a_matrix_that_is_not_positive_definite_names_its_minor():
    a = positive_definite(150, "float32")
    a[120, 120] = -1
    with pytest.raises(scipy.linalg.LinAlgError, match="121-th leading minor"):
        linalg.cholesky(on_device(a), plan="overlap")


def test_calibration_finds_the_device_and_its_rates_are_planned_with(monkeypatch, profile_path):
    monkeypatch.setattr(calibration, "SECONDS", 0.1)
    monkeypatch.setattr(calibration, "_measure_host", lambda *_: calibration.assumed_machine().host)
    monkeypatch.setattr(accelerators, "_PRODUCT_SIDE", 64)
    machine = calibration.calibrate()
    (card,) = machine.accelerators
    rates = card.engines[0].rates
    assert card.name == "strict:0" and set(rates["factor"]) == set(SINGLE)
    assert set(rates["matmul"]) == {*SINGLE, "float16", "bfloat16"}
    profiles.write_profile(machine, profile_path)
    profiles.local_machine.cache_clear()
    assert TorchDevice("strict")._profile().engines == card.engines
    a, plan = positive_definite(150), Plan(model="overlap", lowest_precision="float16")
    with record() as recording:
        factor = linalg.cholesky(a, True, devices=["strict"], plan=plan)
    assert tasks_on_device(recording) and np.abs(factor @ factor.T - a).max() < 1e-2
