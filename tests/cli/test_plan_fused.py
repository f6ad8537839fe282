import json

import pytest


@pytest.mark.parametrize("operator", ["matmul-leaky-relu", "MLP", "attention"])
@pytest.mark.parametrize("machine", ["local", "gaudi1", "gaudi2", "kunpeng920-ascend910", "wormhole-n300"])
def test_every_operator_is_planned_on_every_machine(cli, operator, machine):
    status, out, _ = cli(f"plan fused {operator} --machine {machine} --json")
    report = json.loads(out)
    assert status == 0 and report["figures"] == "predicted" and report["bytes_saved"] > 0
    assert report["chosen"]["seconds"] == min(candidate["seconds"] for candidate in report["candidates"])


def test_both_timelines_are_printed_plotted_and_traced(cli, tmp_path):
    status, out, _ = cli("plan fused --machine kunpeng920-ascend910 --plot p.svg --trace t.json")
    assert status == 0 and "separate: " in out and "fused: " in out and out.count("cube") >= 2
    assert "separate" in (tmp_path / "p.svg").read_text()
    names = {event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    assert {"matmul", "leaky_relu", "matrix", "vector"} <= names


def test_a_card_that_lacks_the_type_gets_no_work_unless_a_lower_one_is_allowed(cli):
    command = "plan fused --machine kunpeng920-ascend910 --dtype float32 --json"
    report = json.loads(cli(command)[1])
    assert "on Ascend" not in report["work"] and "only float16" in report["notes"][0]
    assert "on Ascend" in json.loads(cli(f"{command} --lowest-precision float16")[1])["work"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [("conv", "mlp"), ("--rows 0", "rows must"), ("--dtype int8", "dtype"), ("--plot p.doc", "must end in")],
)
def test_bad_options_are_named(cli, options, cause):
    status, _, err = cli(f"plan fused {options}")
    assert status != 0 and cause in err
