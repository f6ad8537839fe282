import os
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from twinyoke.attention import portable
from twinyoke.cli import main
from twinyoke.kernels.gpu import target
from twinyoke.linalg import running
from twinyoke.planning import profiles

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if target.HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    import interpreter

    interpreter.install()

BEYOND_THE_KERNELS = "float64|head size|features|through a cache|torch.func|gradients of gradients"


@pytest.fixture
def triton(monkeypatch):
    """New tensors go to the GPU. With none, Triton's interpreter takes calls on the CPU."""
    if not target.HAS_TRITON:
        pytest.skip("Triton is not installed")
    reasons = []
    monkeypatch.setattr(portable, "announce", reasons.append)
    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield reasons
    else:
        monkeypatch.setattr(target, "DEVICE_TYPE", "cpu")
        # Memory that nothing has written then holds NaN.
        torch.use_deterministic_algorithms(True)
        yield reasons
        torch.use_deterministic_algorithms(False)
    assert not [reason for reason in reasons if not re.search(BEYOND_THE_KERNELS, reason)]


@pytest.fixture(params=["host", pytest.param("triton", marks=pytest.mark.gpu)])
def kernels(request):
    """Runs a test on each set of kernels."""
    if request.param == "triton":
        request.getfixturevalue("triton")
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def profile_path(monkeypatch, tmp_path_factory):
    """Tests plan with the assumed profile, whatever this machine's calibration and cores."""
    monkeypatch.setattr(profiles, "blas_threads", lambda: 2)
    path = tmp_path_factory.mktemp("cache") / "machine.json"
    monkeypatch.setattr(profiles, "local_profile_path", lambda: path)
    profiles.local_machine.cache_clear()
    running._warn_once.cache_clear()
    return path


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns (status, out, err)."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["twinyoke", *command.split(), *more])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def data():
    if not os.environ.get("TWINYOKE_DATA"):
        pytest.skip("TWINYOKE_DATA is not set")
    return Path(os.environ["TWINYOKE_DATA"])
