import json
from pathlib import Path

import numpy as np
import pytest
from matrices import normal, svd_ratios

from twinyoke import linalg
from twinyoke.io.matrix_files import read_matrix, write_matrix


@pytest.mark.parametrize("suffix", ["npy", "mtx", "csv"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_svd_through_files(cli, dtype, suffix):
    write_matrix(Path(f"a.{suffix}"), a := normal((30, 12), dtype))
    status, out, _ = cli(f"svd a.{suffix} --out r.{suffix}")
    u, s, vh = (read_matrix(Path(f"r{name}.{suffix}")) for name in (".u", "", ".vh"))
    assert status == 0 and "numerical rank 12" in out and f"Wrote vh to r.vh.{suffix}" in out
    assert (svd_ratios(a, u, s.ravel(), vh) < 50).all()


def test_stages_progress_a_trace_and_a_plot(cli):
    np.save("a.npy", a := normal((40, 3)) @ normal((3, 50)) * 1e300)
    status, out, err = cli(
        "svd a.npy --out r.NPZ --full --band 4 --depth 2 --trace t.json --plot p.png --json"
    )
    report, saved = json.loads(out), np.load("r.NPZ")
    assert status == 0 and report["rank"] == 3 and 0 < report["residual"] < 1e-14
    assert saved["vh"].shape == (50, 50) and (svd_ratios(a, saved["u"], saved["s"], saved["vh"]) < 50).all()
    assert len(report["runs"]) == 5 and all(run["work"] in err for run in report["runs"])
    assert "unchase" in Path("t.json").read_text() and Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("a", "values"), [([3, 4], [5]), (np.zeros((2, 2)), [0, 0]), (np.empty((0, 3)), [])])
def test_a_vector_zeros_and_nothing(cli, a, values):
    np.save("a.npy", a)
    for more in ("", "--out r.npz --plot p.svg"):
        assert json.loads(cli(f"svd a.npy --json {more}")[1])["values"] == values


def test_pca_of_a_table_with_names(cli, caplog):
    x = normal((20, 3)) * [1, 5, 2]
    Path("x.csv").write_text(
        "\n".join(["name,a,b,c", *(f"n{i},{a},{b},{c}" for i, (a, b, c) in enumerate(x))])
    )
    report = json.loads(cli("pca x.csv -k 2 --out r.npz --plot p.svg --json")[1])
    expected, saved = linalg.pca(x, 2), np.load("r.npz")
    for name, array in (expected._asdict() | {"mean": x.mean(0)}).items():
        np.testing.assert_allclose(saved[name], array)
    shares = expected.explained_variance / x.var(0, ddof=1).sum()
    np.testing.assert_allclose(report["explained_variance_ratio"], shares)
    assert "column 1 ('name')" in caplog.text and "x.csv: column 1 ('name')" in report["skipped"]
    assert "100.00%" in cli("pca x.csv --out r.csv")[1] and np.loadtxt(
        "r.components.csv", delimiter=","
    ).shape == (3, 3)


def test_pca_stops_until_each_doubt_is_settled(cli):
    Path("x.csv").write_text("id,x,y,kind\n1,1,2,a\n2,3,4,b\n3,8,0,a\nTotal,12,6,\n")
    line = "pca x.csv --out r.npz --json"
    for option in ("--index", "--skip-totals"):
        status, out, err = cli(line)
        assert status == 1 and option in err and not out
        line += f" {option}"
    assert json.loads(cli(line)[1])["shape"] == [3, 2] and np.load("r.npz")["mean"].tolist() == [4, 2]


@pytest.mark.parametrize("command", ["svd", "pca"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,kind\n1,2,x\n3,4,y\n5,6,7\n", "column 3 ('kind') mixes text and numbers"),
        ("a,b,c\n1,2,3\n4,,6\n", "line 3, value 2 ('b') is empty"),
        ("a,b,c\n1,2,3\n4,5,\n7,8,9\n", "line 3, value 3 ('c') is empty"),
        ("a,b,c\n1,2,\n4,5,6\n", "line 2, value 3 ('c') is empty"),
        ("a,b,c\n1,2,3\n4,5,\n", "line 3, value 3 ('c') is empty"),
        ("a,b,c\n,2,3\n4,5,6\n7,8,9\n", "line 2, value 1 ('a') is empty"),
        ("a,b,c\n1,2,3\n,5,6\n7,8,9\n", "line 3, value 1 ('a') is empty"),
        (",2.5,3\n4,5,6\n7,8,9\n", "line 1, value 1 is empty"),
        ("n,a,b\nx,1,2\ny,3,\n", "line 3, value 3 ('b') is empty"),
        ("n,a,b\nx,1,2\n" + "y,3,\n" * 40, "line 3, value 3 ('b') is empty"),
        ("n,a,b\nx,1,\ny,2,3\nz,4,7\n", "line 2, value 3 ('b') is empty"),
        ("a,b\nNA,NA\n1,2\n4,7\n", "line 2, value 1 ('a'): 'NA' is not a number"),
        ("day,a,b\nMon,,\nTue,1,2\nWed,4,7\n", "line 2, value 2 ('a') is empty"),
        ("n,a,b\nx,1,2\ny,3,5\nSource: me\n", "line 4 has 1 values"),
        ("1,7\n3,inf\n", "row 2, column 2 of its numbers is inf"),
    ],
)
def test_a_bad_table_is_named(cli, command, text, message):
    Path("x.csv").write_text(text)
    status, _, err = cli(f"{command} x.csv --out r.npz")
    assert status == 1 and message in err and not Path("r.npz").exists()


def test_a_logarithmic_spectrum_has_plain_ticks(cli):
    np.save("a.npy", np.diag([1, 1e-3, 1e-6]))
    assert cli("svd a.npy --plot p.svg")[0] == 0 and "mathdefault" not in Path("p.svg").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("svd r.u.npy --out r.npy", "also an input"),
        ("svd r.u.npy --out r.png", "must end in .npz, .npy"),
        ("svd r.u.npy --plot r.doc", "must end in .png"),
        ("pca r.u.npy -k 3", "components must be from 1 to 2"),
        ("plan svd", "size"),
        ("plan svd 300 --model lapack --plot p.png", "has no band"),
        ("plan svd 500 --rows 1000000000", "too large"),
        ("svd r.u.npy --full --values-only", "asks for vectors"),
        ("plan svd 90 --model recursive", "for Cholesky"),
    ],
)
def test_a_bad_command_is_named(cli, command, message):
    np.save("r.u.npy", np.eye(2))
    status, _, err = cli(command)
    assert status == 1 and message in err


@pytest.mark.parametrize("options", ["--n 2000", "500 --rows 50000 --values-only", "1", "300 --band 8"])
def test_plan_svd(cli, options):
    report = json.loads(cli(f"plan svd {options} --json")[1])
    assert report["chosen"]["seconds"] == pytest.approx(sum(report["chosen"]["stages"].values()))
    status, out, _ = cli(f"plan svd {options} --plot p.svg --trace t.json")
    assert status == 0 and all(name in out for name in report["chosen"]["stages"]) and " *" in out
    assert Path("p.svg").exists() and "predicted" in Path("t.json").read_text()
