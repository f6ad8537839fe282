import json
from pathlib import Path

import numpy as np
import pytest
from matrices import factor_ratio, normal, positive_definite, solve_ratio

from twinyoke.calibration import machine as calibration
from twinyoke.io.matrix_files import read_matrix, write_matrix
from twinyoke.planning import load_machine


@pytest.mark.parametrize("suffix", ["npy", "mtx", "CSV", "tsv", "txt"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_cholesky_and_solve_through_files(cli, dtype, suffix):
    a, b = positive_definite(30, dtype), normal((30, 2), dtype)
    write_matrix(Path(f"a.{suffix}"), a)
    write_matrix(Path(f"b.{suffix}"), b)
    status, out, err = cli(f"cholesky a.{suffix} --out new/l.{suffix}")
    assert status == 0 and "residual" in out and "predicted" in out and "cholesky, n = 30" in err
    assert factor_ratio(a, read_matrix(Path(f"new/l.{suffix}"))) < 30
    status, out, _ = cli(f"solve a.{suffix} b.{suffix} --out x.{suffix} --json")
    ratio = solve_ratio(a, read_matrix(Path(f"x.{suffix}")), b)
    assert ratio < 30 and ratio / 5 < json.loads(out)["residual"] * 2**53 < ratio * 5


def test_devices_models_and_a_trace(cli):
    np.save("a.npy", a := positive_definite(60, "float32"))
    status, out, _ = cli(
        "cholesky a.npy --out u.npy --upper --device cpu --device-memory 4e-6 --model Blocked "
        "--trace t.json --json"
    )
    factor, report = np.load("u.npy").astype(float), json.loads(out)
    residual = np.linalg.norm(factor.T @ factor - a) / np.linalg.norm(a)
    assert status == 0 and residual / 2 < report["residual"] < 1e-6
    assert report["runs"][0]["steps"]["cpu upload"] > 0
    assert {event.get("cat") for event in json.loads(Path("t.json").read_text())["traceEvents"]} > {
        "predicted",
        "measured",
    }


@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_a_file_with_one_triangle(cli, triangle):
    a = positive_definite(300, "complex128")
    np.save("a.npy", np.tril(a) if triangle == "lower" else np.triu(a))
    status, _, err = cli("cholesky a.npy --out l.npy")
    assert status == 1 and "not Hermitian" in err and "--triangle" in err
    assert cli(f"cholesky a.npy --out l.npy --triangle {triangle}")[0] == 0
    assert factor_ratio(a, np.load("l.npy")) < 30


def test_an_empty_matrix_and_a_right_hand_side_in_a_row(cli):
    np.save("a.npy", np.empty((0, 0)))
    assert cli("cholesky a.npy --out l.npy")[0] == 0 and np.load("l.npy").shape == (0, 0)
    assert cli("solve a.npy a.npy --out x.npy")[0] == 0
    Path("a.csv").write_text("2,0\n0,4\n")
    Path("b.csv").write_text("2,2\n")
    assert cli("solve a.csv b.csv --out x.csv")[0] == 0
    np.testing.assert_allclose(np.loadtxt("x.csv"), [1, 0.5])


@pytest.mark.parametrize(
    ("triangle", "text"),
    [("lower", "4,\n2,10\n"), ("lower", "4 NA\n2 10\n"), ("upper", "4,2\n,10\n"), ("upper", "4,2\nNA,10\n")],
)
def test_a_table_with_one_triangle_left_blank(cli, triangle, text):
    Path("a.csv").write_text(text)
    assert cli(f"cholesky a.csv --out l.npy --triangle {triangle}")[0] == 0
    assert np.load("l.npy").tolist() == [[2, 0], [1, 3]]
    other = "upper" if triangle == "lower" else "lower"
    assert "NaNs" in cli(f"cholesky a.csv --out l.npy --triangle {other}")[2]


def test_each_of_solves_tables_has_its_own_options(cli):
    Path("a.csv").write_text("7;8\n2;0\n0;4\n")
    Path("b.csv").write_text("id;load\n1;2,000\n2;2\n")
    line = "solve a.csv b.csv --out x.csv --json"
    for option in ("--header", "--b-index", "--b-decimal comma"):
        status, _, err = cli(line)
        assert status == 1 and option in err
        line += f" {option}"
    assert "b.csv: column 1 ('id')" in json.loads(cli(line)[1])["skipped"]
    np.testing.assert_allclose(np.loadtxt("x.csv"), [1, 0.5])


def test_the_residual_of_a_solution_near_overflow(cli):
    np.save("a.npy", positive_definite(50, "float64"))
    np.save("b.npy", np.full(50, 1e306 / 4))
    np.save("small.npy", np.ones(50))
    large, small = (
        json.loads(cli(f"solve a.npy {b}.npy --out x.npy --json")[1])["residual"] for b in ("b", "small")
    )
    assert small / 10 < large < small * 10


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ("--model lapack", "the plan says so"),
        ("--model blocked --refinement 1", "the plan says so"),
        ("--device-memory 1e-9", "no tile fits there"),
    ],
)
def test_an_idle_device_is_explained(cli, options, why):
    np.save("a.npy", np.eye(600))
    report = json.loads(cli(f"cholesky a.npy --out l.npy --device cpu {options} --json")[1])
    assert f"no work goes to cpu, because {why}" in report["notes"]
    assert "accelerator" not in report["runs"][0]["plan"]


def npy_claiming(shape):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


MARKET = b"%%MatrixMarket matrix coordinate real symmetric\n"
DENSE = b"%%MatrixMarket matrix array real symmetric\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"4,2\n2,0\n", "2-th leading minor"),
        ("a.csv", b"4,2\n1,9\n", "row 1, column 2 is 2, and row 2, column 1 is 1"),
        ("a.csv", b"4,2\n2,nan\n", "infs or NaNs"),
        ("a.csv", b"4,2,1\n2\n1,1,9\n", "line 2 has 1 values"),
        ("a.csv", b"4,2x\n2,9\n", "line 1, value 2: '2x' is not a number"),
        ("a.csv", b"4x,2\n2,9\n", "line 1, value 1: '4x' is not a number"),
        ("a.csv", b",2,1\n2,5,3\n1,3,6\n", "line 1, value 1 is empty"),
        ("a.csv", b"4,2,1\n2,,1\n1,1,9\n", "line 2, value 2"),
        ("a.csv", b"1,000;2\n2;9\n", "decimal mark or separate thousands"),
        ("a.csv", b"4,2,1\n2,9,1\n", "square"),
        ("a.csv", b"x,y\n", "no rows of numbers"),
        ("a.csv", b"", "empty"),
        ("a.xlsx", b"", "must end in"),
        ("a.npy", b"junk", "cannot read a.npy"),
        ("a.npy", npy_claiming((10**6, 10**6)), "too large"),
        ("a.npy", npy_claiming((9, 9)), "too short"),
        ("a.npy", npy_claiming((2, 2, 2)), "no matrix"),
        ("a.npy", npy_claiming((2, 2)).replace(b"<f8", b"|O8"), "allow_pickle"),
        ("a.mtx", MARKET + b"1000000 1000000 1\n1 1 1\n", "too large"),
        ("a.mtx", MARKET + b"2 2 99999999999\n1 1 1\n", "too short"),
        ("a.mtx", MARKET + b"2 2 1\n3 1 1\n", "cannot read a.mtx"),
        ("a.mtx", MARKET + b"2 2 1\n1.5 1 1\n", "row 1.5"),
        ("a.mtx", MARKET + b"1 1 1\n1 1 4 5\n", "4 numbers each"),
        ("a.mtx", MARKET + b"2 2 2\n1 2 1\n2 1 3\n", "break the symmetry"),
        ("a.mtx", DENSE + b"1 1\n4,84\n", "'4,84'"),
        ("a.mtx", DENSE + b"1 1\n4.0e", "'4.0e'"),
        ("a.mtx", DENSE + b"2 2\n4\n1\n", "holds 2 entries"),
        ("a.mtx", DENSE + b"2 3\n" + b"1\n" * 6, "not square"),
        ("a.mtx", DENSE + b"1000000 1000000\n1\n", "too large"),
        ("a.mtx", DENSE, "size line"),
        ("a.csv", b"(4),2\n(2),9\n", "'(4)' is not a number"),
        ("a.csv", b"NA,2\nNA,9\n", "'NA' is not a number"),
        ("a.csv", b"4,2\n#DIV/0!,9\n", "'#DIV/0!' is not a number"),
        ("a.csv", b"4+1j,1\n1,3\n", "its diagonal holds 4+1j in row 1"),
        ("a.mtx", b"junk", "cannot read a.mtx"),
    ],
)
def test_a_bad_matrix_is_named_and_the_old_output_stays(cli, name, content, message):
    Path(name).write_bytes(content)
    Path("l.csv").write_text("old")
    status, _, err = cli(f"cholesky {name} --out l.csv")
    assert status == 1 and message in err and Path("l.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cholesky a.npy --out ./a.npy", "also an input"),
        ("cholesky a.npy --out l.npy --trace a.npy", "also an input"),
        ("cholesky a.npy --out a.npy/l.npy", "not a writable folder"),
        ("cholesky b.npy --out l.npy", "not a file"),
        ("cholesky a.npy --out l.png", "must end in"),
        ("cholesky a.npy --out l.npy --device-memory 1", "needs --device"),
        ("plan cholesky", "order"),
        ("plan cholesky 0", "n must be from 1"),
        ("plan cholesky 9 --dtype int8", "dtype"),
        ("plan cholesky 9 --plot p.doc", "must end in"),
        ("plan attention --heads 0", "heads must be from 1"),
        ("plan attention --machine tpu", "gaudi1"),
        ("calibrate --device warp", "cannot use the device"),
    ],
)
def test_a_bad_command_is_named(cli, command, message):
    np.save("a.npy", np.eye(2))
    status, _, err = cli(command)
    assert status == 1 and message in err and (np.load("a.npy") == np.eye(2)).all()


def test_plan_attention(cli):
    command = "plan attention --machine gaudi1 --heads 16 --dim 64 --tokens 4096 --window 64 --no-causal"
    report = json.loads(cli(f"{command} --json")[1])
    assert report["chosen"]["window_heads"] == 4 and len(report["candidates"]) == 17
    out = cli(f"{command} --plot p.png --trace t.json")[1]
    assert "4 window and 12 linear heads" in out and "Bound by Gaudi MME" in out
    assert Path("p.png").read_bytes().startswith(b"\x89PNG") and "Gaudi TPC" in Path("t.json").read_text()


def test_plan_cholesky_on_a_users_profile(cli):
    profile = load_machine("kunpeng920-ascend910").model_copy(update={"name": r"[red]$\nope$"})
    Path("mine.json").write_text(profile.model_dump_json())
    command = "plan cholesky --n 32000 --machine mine.json --refinement 8 --lowest-precision float16"
    report = json.loads(cli(f"{command} --accelerators 2 --json")[1])
    models = {candidate["model"] for candidate in report["candidates"]}
    assert models == {"recursive", "iterative", "blocked", "overlap"}
    assert report["chosen"] == min(report["candidates"], key=lambda candidate: candidate["seconds"])
    status, out, _ = cli(f"{command} --plot p.svg")
    assert status == 0 and profile.name in out and "multiplies in float16" in out and Path("p.svg").exists()


def test_calibrate_writes_a_profile_that_plans_then_use(cli, monkeypatch, profile_path):
    monkeypatch.setattr(calibration, "SECONDS", 1.0)
    status, out, _ = cli("calibrate --device cpu")
    machine = load_machine()
    assert status == 0 and "matmul" in out and machine == load_machine(profile_path)
    assert machine.source.startswith("Measured") and machine.accelerators[0].name == "cpu"
    assert machine.host.hardware and machine.accelerators[0].hardware == machine.host.hardware
    assert set(machine.host.engines[0].rates["matmul"]) == {"float32", "float64", "complex64", "complex128"}
    for command in ("attention", "cholesky 500 --refinement 3"):
        assert json.loads(cli(f"plan {command} --json")[1])["machine"] == "local"
