"""A command replaces all of its files or none, and leaves nothing else behind."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from matrices import normal, positive_definite

resource = pytest.importorskip("resource")

LINES = [
    "svd a.npy --out r.csv --trace t.json --plot p.svg",
    "pca a.npy --out r.npy --trace t.json --plot p.svg",
    "cholesky a.npy --out l.mtx --trace t.json",
    "solve a.npy a.npy --out x.csv --trace t.json",
    "plan cholesky 300 --refinement 2 --trace t.json --plot p.svg",
    "plan fused -m 64 --machine gaudi1 --trace t.json --plot p.svg",
]


def contents(folder=Path()):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def old_results(cli, line):
    np.save("a.npy", positive_definite(6))
    assert cli(line)[0] == 0
    for name in contents().keys() - {"a.npy"}:
        Path(name).write_text("old")
    return contents()


def at_call(monkeypatch, name, number, action):
    """Do `action` before that call of os.`name`."""
    function, calls = getattr(os, name), []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            action()
        return function(*arguments)

    monkeypatch.setattr(os, name, counted)


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(("fault", "status"), [(no_space, 1), (ctrl_c, 130)])
def test_a_fault_in_the_last_file_keeps_every_old_one(cli, line, fault, status, monkeypatch):
    before = old_results(cli, line)
    at_call(monkeypatch, "fsync", len(before) - 1, fault)
    found, out, err = cli(line)
    assert (found, out) == (status, "") and contents() == before
    assert fault is ctrl_c or any(f"error: {name}: No space left on device" in err for name in before)


@pytest.mark.parametrize("rename", range(1, 6))
def test_a_rename_that_fails_is_undone(cli, rename, monkeypatch):
    old_results(cli, line := "svd a.npy --out r.csv")
    Path("r.u.csv").unlink()
    before = contents()
    at_call(monkeypatch, "replace", rename, no_space)
    status, _, err = cli(line)
    assert status == 1 and "csv: No space left" in err and contents() == before


@pytest.mark.parametrize("rename", range(1, 7))
def test_old_is_never_beside_new_and_ctrl_c_waits_for_the_renames(cli, rename, monkeypatch):
    before = old_results(cli, line := "svd a.npy --out r.csv")

    def look():
        assert len({path.read_text() == "old" for path in Path().glob("r*.csv")}) < 2
        ctrl_c()

    at_call(monkeypatch, "replace", rename, look)
    assert cli(line)[0] == 130 and contents().keys() == before.keys() and b"old" not in contents().values()


@contextmanager
def largest_file(size):
    """The system then refuses a write as it does on a full disk, but with EFBIG."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "output",
    [
        *(f"--out r.{kind}" for kind in ("csv", "npy", "mtx", "npz")),
        *(f"--plot r.{kind}" for kind in ("png", "svg", "pdf")),
    ],
)
@pytest.mark.parametrize("share", [0.3, 0.999])
def test_each_writer_names_the_file_and_the_cause(cli, output, share):
    np.save("a.npy", normal((400, 9)))
    assert cli(f"svd a.npy {output}")[0] == 0
    before = contents()
    name = max(before.keys() - {"a.npy"}, key=lambda name: len(before[name]))
    with largest_file(int(share * len(before[name]))):
        status, _, err = cli(f"svd a.npy {output}")
    assert status == 1 and err.endswith(f"error: {name}: File too large\n") and contents() == before


def test_the_longest_name(cli):
    np.save("a.npy", np.eye(2))
    assert cli(f"cholesky a.npy --out {'l' * 251}.npy")[0] == 0


def run_after(setup, line, folder):
    program = f"import os, signal\n{setup}\nfrom twinyoke.cli import main\nmain()"
    command, environment = (
        [sys.executable, "-c", program, *line.split()],
        os.environ | {"TMPDIR": str(folder)},
    )
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_while_writing_and_again_while_cleaning_up(name, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3))
    (tmp_path / "r.csv").write_text("old")
    before = contents(tmp_path)
    setup = f"""
signal.signal(signal.{name}, signal.SIG_DFL)
stop, calls, unlink = lambda: signal.raise_signal(signal.{name}), [], os.unlink
os.fsync = lambda _: (calls.append(1), len(calls) == 3 and stop())
os.unlink = lambda path: (len(calls) == 3 and stop(), unlink(path))
"""
    done = run_after(setup, "svd a.npy --out r.csv", tmp_path)
    assert done.returncode == -getattr(signal, name) and "Traceback" not in done.stderr
    assert contents(tmp_path) == before


def test_sigterm_while_a_compiler_has_a_temporary_folder(tmp_path):
    (tmp_path / "k.c").write_text("void f(void) {}")
    setup = """
from twinyoke.analysis.llvm import sources
sources.compiler = lambda _: ["sh", "-c", "kill $PPID; exec sleep 60"]
"""
    done = run_after(setup, "analyze k.c", tmp_path)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "") and list(contents(tmp_path)) == ["k.c"]


def test_sigterm_while_a_model_s_folder_is_staged(tmp_path):
    setup = """
from pathlib import Path
from twinyoke.cli import commands
from twinyoke.models.saving import staged

@commands.app.command()
def save():
    with staged(Path("fast")) as folder:
        (folder / "weights").touch()
        signal.raise_signal(signal.SIGTERM)
"""
    assert run_after(setup, "save", tmp_path).returncode == -signal.SIGTERM
    assert not list(tmp_path.glob("*fast*"))


def test_under_nohup_a_hangup_is_still_ignored(cli, monkeypatch):
    np.save("a.npy", np.eye(3))
    handlers = signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_call(monkeypatch, "fsync", 1, lambda: signal.raise_signal(signal.SIGHUP))
    try:
        assert cli("svd a.npy --out r.csv")[0] == 0 and signal.getsignal(signal.SIGTERM) == handlers[0]
    finally:
        signal.signal(signal.SIGHUP, handlers[1])
