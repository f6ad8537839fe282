import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from twinyoke.cli import main
from twinyoke.linalg import running
from twinyoke.planning import profiles

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
