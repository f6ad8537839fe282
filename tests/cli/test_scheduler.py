"""`--scheduler`, with real workers on loopback."""

import importlib.util
import json
import socket
from pathlib import Path

import clusters
import numpy as np
import pytest
import zarr
from matrices import factor_ratio, normal, only, positive_definite, solve_ratio, svd_ratios

from twinyoke.cli import cluster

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


def test_solve_with_zarr_and_a_table(run):
    zarr.create_array("a.zarr", data=A, chunks=(250, 170))
    np.savetxt("b.csv", b := normal((600, 2)), delimiter=",")
    status, out, err = run("solve a.zarr b.csv --out x.csv")
    assert status == 0 and "measured" in out and "b.csv is read here" in err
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


def test_an_unreachable_scheduler_and_one_with_no_workers(cli, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, err = cli(f"svd a.npy --scheduler tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert status == 1 and "cannot reach a Dask scheduler" in err
    monkeypatch.setattr(cluster, "PATIENCE", 2)
    with clusters.workers(0) as empty:
        status, _, err = cli(f"svd a.npy --scheduler {empty.scheduler.address}")
    assert status == 1 and "has no workers" in err


def test_what_is_missing_is_named(cli, monkeypatch):
    assert "needs --scheduler" in cli("svd a.zarr")[2]
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "[cluster]" in cli("svd a.npy --scheduler tcp://127.0.0.1:1")[2]
