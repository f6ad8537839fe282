"""Real gloo ranks on loopback. Each group starts once, and runs all of `rank_cases.py`."""

import os
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from support import qkv

from twinyoke.attention import Full, attend_distributed

PROGRAM = Path(__file__).with_name("rank_cases.py")
ROOT = PROGRAM.parents[2]
CASES = list(runpy.run_path(str(PROGRAM))["CASES"])
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(sys.path),
}


def run_together(commands, folder):
    """What each printed, with its exit status. None outlives the call."""
    paths, processes = [folder / f"{number}.log" for number in range(len(commands))], []
    try:
        for command, path in zip(commands, paths, strict=True):
            with path.open("w") as log:
                options = {"env": ENVIRONMENT, "stdout": log, "stderr": log}
                processes.append(psutil.Popen([sys.executable, *map(str, command)], **options))
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in filter(psutil.Process.is_running, processes):
            for member in [*process.children(recursive=True), process]:
                member.kill()
    return [(path.read_text(), status) for path, status in zip(paths, statuses, strict=True)]


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def lse(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("ranks"), request.param
    return [log for log, _ in run_together([[PROGRAM, folder, rank, ranks] for rank in range(ranks)], folder)]


@pytest.mark.parametrize("name", CASES)
def test_on_every_rank(lse, name):
    """A rank prints the name of each case that passes, and stops at the first that fails."""
    assert all(f"{name} passed" in log for log in lse), "\n".join(lse)


def test_the_example_runs_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    [(log, status)] = run_together([[*launcher, ROOT / "examples/distributed_attention.py"]], tmp_path)
    assert status == 0, log
    assert sorted(re.findall(r"rank (\d) agrees", log)) == ["0", "1"]


def test_the_example_in_the_docs_runs(monkeypatch):
    """As a group of one."""
    page = (ROOT / "docs/operators/distributed.md").read_text(encoding="utf-8")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["k"].grad.any()


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend_distributed(*qkv(5), Full())
