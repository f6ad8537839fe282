"""The limits of control groups, on copies of the files in which Linux gives them."""

import numpy as np
import psutil
import pytest

from twinyoke import linalg
from twinyoke.arrays import memory

MB = 10**6


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """`levels` maps a folder below the mount to its limit, its usage and its cached files, in MB."""

    def make(version, group, levels, root="/"):
        mount = tmp_path / "the groups"
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        point = str(mount).replace(" ", "\\040")
        (tmp_path / "cgroup").write_text(
            f"0::{group}\n" if version == 2 else f"4:memory:{group}\n1:cpu:/\n0::/\n"
        )
        (tmp_path / "mountinfo").write_text(
            f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:3 {root} {point} rw shared:4 - {kind}\n"
        )
        names = ("max", "current") if version == 2 else ("limit_in_bytes", "usage_in_bytes")
        none, prefix = ("max", "") if version == 2 else (2**63 - 4096, "total_")
        for name, (limit, usage, cached) in levels.items():
            (folder := mount / name).mkdir(parents=True, exist_ok=True)
            (folder / f"memory.{names[0]}").write_text(f"{limit * MB if limit else none}\n")
            (folder / f"memory.{names[1]}").write_text(f"{usage * MB}\n")
            half = cached * MB // 2
            (folder / "memory.stat").write_text(
                f"shmem 7\n{prefix}inactive_file {half}\n{prefix}active_file {half}\n"
            )

    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    return make


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "root", "levels", "free"),
    [
        pytest.param("/", "/", {"": (100, 60, 0)}, 40, id="a container with its own namespace"),
        pytest.param("/docker/a", "/docker/a", {"": (100, 60, 0)}, 40, id="a container without"),
        pytest.param("/job/step", "/", {"job": (100, 70, 0), "job/step": (None, 5, 0)}, 30, id="a batch job"),
        pytest.param("/a/b", "/", {"a": (100, 20, 0), "a/b": (30, 20, 0)}, 10, id="the tighter limit"),
        pytest.param("/", "/", {"": (100, 99, 50)}, 51, id="cached files"),
        pytest.param("/", "/", {"": (100, 101, 0)}, 0, id="over the limit"),
    ],
)
def test_a_limit_bounds_the_free_memory(groups, version, group, root, levels, free):
    groups(version, group, levels, root)
    assert memory.free_bytes() == free * MB


@pytest.mark.parametrize("version", [1, 2, None])
def test_without_a_limit_it_is_the_system_s(groups, version, monkeypatch):
    system = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: system)
    if version:
        groups(version, "/a", {"a": (None, 60, 0)})
    assert memory.free_bytes() == system.available


def test_a_matrix_beyond_the_limit_is_refused_before_it_is_allocated(groups):
    groups(2, "/", {"": (100, 60, 0)})
    with pytest.raises(MemoryError, match="72 MB of memory, and 40 MB are free"):
        linalg.cholesky(np.broadcast_to(1.0, (3000, 3000)))
