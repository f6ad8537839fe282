"""The tests that are installed with SciPy, run against our functions by the plugin `as_scipy.py`."""

import os
import subprocess
import sys
from pathlib import Path

import scipy.linalg

THEIRS = Path(scipy.linalg.__file__).with_name("tests")
TESTS = [
    "test_decomp_cholesky.py",
    "test_batch.py",
    *(f"test_basic.py::Test{name}" for name in ("Solve", "SolveTriangular", "Overwrite")),
    *(f"test_decomp.py::Test{name}" for name in ("SVD_GESDD", "SVD_GESVD", "SVDVals", "Overwrite")),
]


def test_scipy_s_own_tests_pass(tmp_path):
    """In a process of their own, because SciPy's conftest changes Hypothesis's settings."""
    (tmp_path / "pytest.ini").touch()
    options = ["-c", "pytest.ini", "-p", "as_scipy", "-p", "no:cacheprovider", "--assert=plain", "-q"]
    options += ["--tb=short", "--disable-warnings", "-k", "(chol or cho_ or solve or svd) and not banded"]
    paths = [Path(__file__).parents[1], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", *options, *(str(THEIRS / name) for name in TESTS)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "never called: []" in done.stdout, done.stdout + done.stderr
