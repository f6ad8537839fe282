import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ASCEND = "--machine kunpeng920-ascend910 --lowest-precision FLOAT16"
PIPELINE = str(EXAMPLES / "pipeline.c")


def test_the_report_has_the_choice_its_reasons_and_the_call(cli):
    status, out, _ = cli(
        f"analyze --set n=4096 {ASCEND} --plot graph.svg", str(EXAMPLES / "cholesky_blocked.c")
    )
    assert status == 0 and f"{4096 * 4097 * 8193 // 6:,} floating-point operations" in out
    for text in (
        "Chosen (*): syrk",
        "predicted speed-up",
        "Bound by trsm",
        "factorisation",
        "linalg.cholesky(",
    ):
        assert text in out
    assert "Ascend 910 cube" in Path("graph.svg").read_text()


def test_json_is_all_that_is_printed(cli):
    Path("k.py").write_text("import numba\nprint('loading')\n@numba.njit\ndef f(x):\n    x[0] *= x[1]\n")
    status, out, err = cli("analyze k.py --set x=float32[2] --json")
    content = json.loads(out)
    assert (status, content["total"]["flops"], content["figures"]) == (0, 1, "predicted") and "loading" in err


@pytest.mark.parametrize(
    ("budget", "used"),
    [("0", 0), ("1MB", 0), ("accelerators=2,memory=60MB", 2), ("memory=1GiB --budget 1", 1)],
)
def test_budgets(budget, used, cli):
    _, out, _ = cli(f"analyze --set n=8192,d=1024 {ASCEND} --json --budget {budget}", PIPELINE)
    assert json.loads(out)["accelerators"] == used


def test_an_unknown_count_is_printed_with_its_line_and_option(cli):
    Path("a.c").write_text("void f(double *x) {\nwhile (*x > LIMIT) *x /= 2;\n}")
    status, out, _ = cli("analyze a.c -DLIMIT=1 -I .")
    assert status == 0 and "an unknown number of" in out
    assert "Unknown, at line 2 of f" in out and "--set loop:2=N" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set n=8", "--set d=N"),
        ("--set n", "NAME=VALUE"),
        ("--set n=1 --set n=2", "twice"),
        ("--budget lots", "--budget takes"),
        ("--budget memory=0GB", "positive"),
        ("--entry main", "no function 'main'"),
        ("--plot a.txt", "must end in"),
        ("--refinement 0", "refinement must be"),
    ],
)
def test_mistakes_are_named(options, message, cli):
    status, out, err = cli(f"analyze {options}", PIPELINE)
    assert (status, out) == (1, "") and message in err
