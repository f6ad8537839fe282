import numpy as np
import pytest
import scipy.io
import scipy.sparse
from matrices import normal

from twinyoke.io.matrix_files import read_matrix


@pytest.mark.parametrize(
    "text",
    [
        "%%MatrixMarket matrix array real general\n2 2\n+4.5\n-2\n-2\n0.325D+01 ",
        "\n \t%%MatrixMarket matrix array real symmetric\n 2 2\n 4.5\n -2\n 3.25\n",
        "\ufeff%%MATRIXMARKET Matrix Array Integer Symmetric\r\n% note\r\n\r\n2 2\r\n4.5\r\n-2\r\n3.25\r",
        "%%MatrixMarket matrix coordinate real symmetric\n2 2 4\n1 1 4.5\n1 2 -2\n2 1 -2\n2 2 3.25\n",
        "%%MatrixMarket matrix coordinate real symmetric\n2 2 4\n1 1 4\n1 2 -2\n1 1 .5\n2 2 3.25\n",
    ],
)
def test_matrix_market_as_people_save_it(tmp_path, text):
    (path := tmp_path / "a.mtx").write_bytes(text.encode())
    assert read_matrix(path).tolist() == [[4.5, -2.0], [-2.0, 3.25]]


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "hermitian", "skew-symmetric"])
def test_matrix_market_as_scipy_writes_it(tmp_path, layout, dtype, symmetry):
    g = normal((5, 5), dtype)
    kinds = {"general": g[:3], "symmetric": g + g.T, "hermitian": g + g.conj().T, "skew-symmetric": g - g.T}
    a = kinds[symmetry]
    scipy.io.mmwrite(tmp_path / "a.mtx", layout(a), symmetry=symmetry)
    np.testing.assert_array_equal(read_matrix(tmp_path / "a.mtx"), a)
