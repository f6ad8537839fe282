import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from support import run_python

from twinyoke.analysis.llvm import sources
from twinyoke.attention.cpu import forward
from twinyoke.devices.host import has_kernels
from twinyoke.doctor import packages, system
from twinyoke.kernels.cpu import target
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.linalg.singular import routes
from twinyoke.planning import profiles

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]


def by_name(out):
    return {finding["name"]: finding for section in json.loads(out).values() for finding in section}


@pytest.fixture
def doctor(cli, monkeypatch):
    """Returns the status, and the findings by name."""
    monkeypatch.setattr(system, "accelerators", list)

    def run():
        status, out, err = cli("doctor --json")
        assert not err
        return status, by_name(out)

    return run


@pytest.fixture
def new_cpu():
    """For a test that changes which targets there are."""
    caches = target.host_target, target.host_byte_target, has_kernels, routes._search, routes.route_for
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_a_sound_installation(cli, doctor, monkeypatch):
    monkeypatch.setattr(jit, "load", None)
    status, found = doctor()
    assert status == 0 and found["torch"]["value"] == torch.__version__
    assert found["attend on cpu"]["value"] == found["fuse on cpu"]["value"]
    assert found["attend on cpu"]["value"] == f"{target.host_target().name} kernels"
    assert "two stages" in found["svd"]["value"] and "host only" in found["cholesky"]["value"]
    assert found["profile"]["status"] == "missing" and "twinyoke calibrate" in found["profile"]["reason"]
    status, out, _ = cli("doctor")
    assert status == 0 and all(name in out for name in found) and out.endswith("Nothing is broken.\n")


def test_the_paths_follow_the_dispatch(doctor, monkeypatch):
    monkeypatch.setattr(forward, "MAX_DIM", 8)
    status, found = doctor()
    assert (status, found["attend on cpu"]["value"], found["fuse on cpu"]["status"]) == (0, "portable", "ok")
    assert "head sizes up to 8" in found["attend on cpu"]["reason"]


def test_a_cpu_without_kernels(doctor, monkeypatch, new_cpu):
    monkeypatch.delenv("TWINYOKE_CPU", raising=False)
    monkeypatch.setattr(target, "host_targets", lambda *_: [])
    status, found = doctor()
    assert status == 0
    for name in ("attend on cpu", "fuse on cpu", "svd", "svdvals"):
        assert found[name]["status"] == "slow" and "AVX2 or NEON" in found[name]["reason"]


def test_a_target_that_the_cpu_lacks(doctor, monkeypatch, new_cpu):
    monkeypatch.setenv("TWINYOKE_CPU", "abacus")
    status, found = doctor()
    assert status == 3 and "'abacus'" in found["cpu kernels"]["reason"] and found["cpu"]["status"] == "ok"


def test_a_device_without_kernels(doctor, monkeypatch):
    monkeypatch.setattr(system, "accelerators", lambda: ["meta", "warp"])
    monkeypatch.setattr("twinyoke.devices.torch_device.usable_device", torch.device)
    status, found = doctor()
    assert "no kernels for meta devices. Sparse runs as Full" in found["attend on meta"]["reason"]
    assert "Sparse runs as Full" not in found["attend on cpu"]["reason"]
    assert (status, found["warp"]["status"]) == (3, "broken") and "attend on warp" not in found


def test_the_profile_in_use(doctor, profile_path):
    profiles.write_profile(profiles.assumed_machine().model_copy(update={"source": "A test."}), profile_path)
    found = doctor()[1]["profile"]
    assert (found["status"], found["value"], found["reason"]) == ("ok", str(profile_path), "A test.")


def test_another_cpu_s_profile_is_no_fault(doctor, profile_path):
    machine = profiles.assumed_machine()
    host = machine.host.model_copy(update={"hardware": "abacus"})
    profiles.write_profile(machine.model_copy(update={"host": host}), profile_path)
    found = doctor()[1]["profile"]
    assert found["status"] == "missing" and "another CPU (abacus)" in found["reason"]


def test_a_damaged_profile_and_a_cache_that_cannot_be_written(doctor, profile_path, monkeypatch):
    profile_path.write_text('{"format": ')
    monkeypatch.setenv("TWINYOKE_CACHE", str(profile_path / "cache"))
    status, found = doctor()
    assert status == 3 and "not JSON" in found["profile"]["reason"]
    assert "TWINYOKE_CACHE" in found["cache"]["reason"] and found["cholesky"]["status"] == "ok"


def test_a_missing_package_says_what_to_install_and_is_no_fault(doctor, monkeypatch):
    for package in packages.OPTIONAL:
        monkeypatch.setitem(sys.modules, package.modules[0], None)
    monkeypatch.setattr(sources.shutil, "which", lambda _: None)
    status, found = doctor()
    assert status == 0 and "ggml host" not in found
    for package in packages.OPTIONAL:
        assert found[package.name]["status"] == "missing"
        assert f"pip install {package.requirements}" in found[package.name]["reason"].replace("'", "")


def test_damaged_packages_leave_the_rest_answered(tmp_path):
    for name in ("torch", "llvmlite", "scipy", "transformers", "numba", "triton", "dask", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise OSError('file too short')")
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from twinyoke.cli import main
        sys.argv = ["twinyoke", "doctor", "--json"]
        try:
            main()
        except SystemExit as stop:
            assert stop.code == 3
    """
    found = by_name(run_python(program).stdout)
    for name in ("torch", "cpu", "numba", "attend on cpu", "cholesky"):
        assert found[name]["status"] == "broken" and "file too short" in found[name]["reason"]
    assert found["numpy"]["status"] == found["cache"]["status"] == "ok"


def test_the_lists_are_those_of_the_project():
    declared = {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"] if ";" not in line}
    assert declared == set(packages.REQUIRED)
    extras = {name: lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"}
    assert extras == {
        package.extra: package.requirements.split() for package in packages.OPTIONAL if package.extra
    }
