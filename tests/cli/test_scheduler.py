"""`--scheduler`, with real workers on loopback."""

import importlib.util
import json
import os
import socket
import threading
import warnings
from pathlib import Path

import clusters
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import get_client
from matrices import factor_ratio, normal, only, positive_definite, solve_ratio, svd_ratios
from scipy.linalg import LinAlgWarning, hilbert

from twinyoke import linalg
from twinyoke.linalg.cluster.files import read_lazily
from twinyoke.runtime.cluster import client as cluster_client

A = positive_definite(600)


@pytest.fixture(scope="module")
def address():
    with clusters.workers() as client:
        yield client.scheduler.address


@pytest.fixture
def run(cli, address):
    return lambda command: cli(f"{command} --scheduler {address}")


def test_workers_read_an_npy_file_themselves(run, monkeypatch):
    np.save("a.npy", np.asfortranarray(only(A, lower=False)))
    with monkeypatch.context() as here:
        here.setattr(np, "load", None)
        status, out, _ = run("cholesky a.npy --triangle upper --upper --out u.npy --json")
    report = json.loads(out)
    assert status == 0 and report["residual"] < 1e-14 and "2 workers" in report["runs"][0]["plan"]
    assert factor_ratio(A, np.load("u.npy").T) < 30


def test_solve_with_zarr_and_a_table(run, caplog):
    zarr.create_array("a.zarr", data=A, chunks=(250, 170))
    np.savetxt("b.csv", b := normal((600, 2)), delimiter=",")
    status, out, _ = run("solve a.zarr b.csv --out x.csv")
    assert status == 0 and "measured" in out and "b.csv is read here" in caplog.text
    assert solve_ratio(A, np.loadtxt("x.csv", delimiter=","), b) < 30


def test_svd(run):
    np.save("a.npy", a := normal((300, 280)))
    status, _, err = run("svd a.npy --out r.npz")
    assert status == 0, err
    with np.load("r.npz") as result:
        assert svd_ratios(a, result["u"], result["s"], result["vh"]).max() < 50


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((500, 3), 9, "not symmetric: row 501, column 4 is 9"),
        ((400, 400), -1, "401-th leading"),
        ((5, 9), np.nan, "NaNs"),
    ],
)
def test_a_bad_matrix_is_named_and_nothing_is_written(place, value, message, run):
    spoiled = A.copy()
    spoiled[place] = value
    np.save("a.npy", spoiled)
    status, _, err = run("cholesky a.npy --out l.npy")
    assert status == 1 and message in err and not Path("l.npy").exists()


def test_a_worker_s_warning_reaches_the_caller(run):
    np.save("a.npy", hilbert(12))
    np.save("b.npy", np.ones(12))
    with pytest.warns(LinAlgWarning):
        status, out, _ = run("solve a.npy b.npy --out x.npy --json")
    assert status == 0 and "Ill-conditioned" in json.loads(out)["notes"][0]
    with warnings.catch_warnings(), pytest.raises(LinAlgWarning):
        warnings.simplefilter("error", LinAlgWarning)
        linalg.solve(da.from_array(hilbert(12)), np.ones(12), assume_a="pos").compute()


def save(path, a):
    """Any two such files of one shape have the same sizes and modification times."""
    if path.suffix == ".npy":
        np.save(path, a)
    else:
        zarr.create_array(path, data=a, chunks=(300, 300), compressors=None, overwrite=True)
    for file in [path, *path.rglob("*")]:
        os.utime(file, (0, 0))


CHANGED = A + np.diag(np.arange(600) == 599)


@pytest.mark.parametrize("name", ["a.npy", "a.zarr"])
def test_a_file_that_changes_after_the_client_has_seen_it(name, address, tmp_path):
    save(tmp_path / name, A)
    lazy = read_lazily(tmp_path / name)
    save(tmp_path / name, CHANGED)
    with pytest.raises(ValueError, match="changed during the run"):
        lazy.compute()


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="no path differs from process to process")
@pytest.mark.parametrize("name", ["a.npy", "a.zarr"])
@pytest.mark.parametrize(
    ("theirs", "message"), [(A, ""), (CHANGED, "is not the one here"), (None, "does not see")]
)
def test_workers_with_disks_of_their_own(name, theirs, message, run, tmp_path, monkeypatch):
    """/proc/self/cwd is one path that leads to another folder in each process, as on separate nodes."""
    save(tmp_path / name, A)
    (node := tmp_path / "node").mkdir()
    if theirs is not None:
        save(node / name, theirs)
    get_client().run(os.chdir, node)
    monkeypatch.setattr(Path, "resolve", lambda path, strict=False: path.absolute())
    status, _, err = run(f"cholesky /proc/self/cwd/{name} --out l.npy")
    assert status == bool(message) and message in err
    assert not Path("l.npy").exists() if message else factor_ratio(A, np.load("l.npy")) < 30


def test_an_unreachable_scheduler_and_one_with_no_workers(cli, monkeypatch):
    monkeypatch.setattr(cluster_client, "CONNECT_TIMEOUT", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, err = cli(f"svd a.npy --scheduler tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert status == 1 and "cannot reach a Dask scheduler" in err
    monkeypatch.setattr(cluster_client, "CONNECT_TIMEOUT", 2)
    with clusters.workers(0) as empty:
        status, _, err = cli(f"svd a.npy --scheduler {empty.scheduler.address}")
    assert status == 1 and "has no workers" in err


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
def test_a_server_that_is_no_scheduler(answer, cli, monkeypatch):
    monkeypatch.setattr(cluster_client, "CONNECT_TIMEOUT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        kept = []

        def serve():
            kept.append(server.accept()[0])
            kept[0].sendall(answer)

        threading.Thread(target=serve, daemon=True).start()
        status, _, err = cli(f"svd a.npy --scheduler 127.0.0.1:{server.getsockname()[1]}")
        kept[0].close()
    assert status == 1 and "does not answer as one" in err


def test_any_wait_ends_when_the_last_worker_has_left(monkeypatch):
    monkeypatch.setattr(cluster_client, "CONNECT_TIMEOUT", 2)
    with (
        clusters.workers(0) as empty,
        cluster_client.open_client(empty.scheduler.address),
        pytest.raises(ConnectionError, match="has no workers"),
    ):
        da.ones(3).sum().compute()


def test_zarr_in_single_rows_and_with_a_damaged_chunk(run):
    zarr.create_array("a.zarr", data=A, chunks=(1, 600))
    assert run("cholesky a.zarr --out l.npy")[0] == 0 and factor_ratio(A, np.load("l.npy")) < 30
    Path("a.zarr/c/1/0").write_bytes(b"junk")
    status, _, err = run("svd a.zarr")
    assert status == 1 and "cannot read chunk data of a.zarr" in err


@pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
def test_each_run_reports_its_own_notes(run):
    np.save("a.npy", positive_definite(600, "complex128"))
    for number, device in enumerate(["--device cuda:99", "", "--device cuda:99"]):
        out = run(f"cholesky a.npy --triangle upper --out {number}.npy --json {device}")[1]
        assert any("cuda:99" in note for note in json.loads(out)["notes"]) == bool(device)


def test_what_is_missing_is_named(cli, monkeypatch):
    assert "needs --scheduler" in cli("svd a.zarr")[2]
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "[cluster]" in cli("svd a.npy --scheduler tcp://127.0.0.1:1")[2]
