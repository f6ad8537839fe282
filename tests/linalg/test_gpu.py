import pytest
from matrices import factor_ratio, normal, positive_definite, solve_ratio, svd_ratios
from support import needs_cuda

from twinyoke import linalg
from twinyoke.devices import TorchDevice
from twinyoke.runtime import record

pytestmark = [pytest.mark.gpu, needs_cuda]


@pytest.mark.parametrize("model", ["recursive", "iterative", "blocked", "overlap"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_a_matrix_larger_than_its_share_of_the_gpu(model, dtype):
    a, b = positive_definite(600, dtype), normal((600, 2), dtype)
    options = {"devices": [TorchDevice("cuda:0", memory_bytes=a.nbytes // 4)], "plan": model}
    with record() as recording:
        assert factor_ratio(a, linalg.cholesky(a, True, **options)) < 30
    assert recording.runs[0].steps["cuda:0 compute"] > 0
    assert solve_ratio(a, linalg.solve(a, b, assume_a="pos", **options), b) < 30


@pytest.mark.parametrize("model", ["iterative", "blocked", "overlap"])
@pytest.mark.parametrize(("shape", "dtype"), [((700, 700), "float64"), ((3000, 300), "complex64")])
def test_an_svd_with_its_products_on_the_gpu(model, shape, dtype):
    a = normal(shape, dtype)
    with record() as recording:
        assert (svd_ratios(a, *linalg.svd(a, False, devices=["cuda:0"], plan=model)) < 50).all()
    assert sum("cuda:0 compute" in run.steps for run in recording.runs) >= 4
