import json
from pathlib import Path

import pytest

from twinyoke.planning import load_machine, plan_attention, plan_cholesky
from twinyoke.planning.cost import rate_at
from twinyoke.planning.linalg.plan import Plan
from twinyoke.planning.profiles import cached_profile, write_profile

STORED = Path(__file__).with_name("machine_format_1.json")


@pytest.mark.parametrize("name", ["gaudi1", "Gaudi2", "kunpeng920-ascend910", "wormhole-n300", "local"])
def test_a_shipped_machine_plans_both_jobs_and_survives_saving(name, tmp_path):
    write_profile(load_machine(name), tmp_path / "m.json")
    machine = load_machine(tmp_path / "m.json")
    assert machine == load_machine(name) and "Assumed" in machine.source
    assert plan_attention(heads=4, dim=64, tokens=512, window=64, machine=machine).chosen.seconds > 0
    assert plan_cholesky(2000, machine=machine, plan=Plan(refinement=4)).chosen.seconds > 0


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_every_format_loads_whole(number):
    path = STORED.with_name(f"machine_format_{number}.json")
    assert json.loads(load_machine(path).model_dump_json(exclude_unset=True)) == json.loads(path.read_text())


def edited(tmp_path, path, value):
    content = node = json.loads(STORED.read_text())
    *parents, last = [int(key) if key in "01" else key for key in path.split(".")]
    for key in parents:
        node = node[key]
    if value == "missing":
        del node[last]
    else:
        node[last] = value
    (tmp_path / "m.json").write_text(json.dumps(content))
    return tmp_path / "m.json"


@pytest.mark.parametrize("value", [-1.0, 0, None, "fast", float("nan"), True, {}])
@pytest.mark.parametrize(
    "field",
    [
        "host.engines.0.rates.matmul.float64",
        "host.engines.0.rates.factor.float64.256",
        "host.memory_bandwidth",
        "accelerators.0.link.bandwidth",
    ],
)
def test_a_bad_rate_is_named(tmp_path, field, value):
    with pytest.raises(ValueError, match=f"m.json is not valid: {field}:"):
        load_machine(edited(tmp_path, field, value))


@pytest.mark.parametrize("field", ["host.engines.0.rates", "accelerators.0.link.bandwidth", "format"])
def test_a_missing_field_is_named(tmp_path, field):
    with pytest.raises(ValueError, match=f"{field}: Field required"):
        load_machine(edited(tmp_path, field, "missing"))


def test_a_missing_rate_is_named_when_work_needs_it(tmp_path):
    machine = edited(tmp_path, "host.engines.0.rates.factor", "missing")
    with pytest.raises(ValueError, match=r"no engine of host has rates\.factor\.float64"):
        plan_cholesky(900, machine=machine, plan=Plan(model="overlap"))
    assert "rates.factor.float64" in plan_cholesky(900, machine=machine).notes[0]


def test_unknown_newer_and_damaged_profiles(tmp_path):
    with pytest.raises(ValueError, match=r"'gaudi9' is no file.*gaudi1"):
        load_machine("gaudi9")
    with pytest.raises(ValueError, match=r"format 5.*upgrade"):
        load_machine(edited(tmp_path, "format", 5))
    for content, cause in (("{", "not JSON"), ("[]", "not a JSON object"), (" " * (2 << 20), "larger than")):
        (tmp_path / "m.json").write_text(content)
        with pytest.raises(ValueError, match=cause):
            load_machine(tmp_path / "m.json")


def test_a_damaged_cache_is_reported_and_assumed_rates_serve(profile_path, caplog):
    profile_path.write_text("{")
    assert load_machine().name == "assumed" and "twinyoke calibrate" in caplog.text


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_cached_profile_is_measured_once_and_leaves_the_local_one_alone(
    profile_path, monkeypatch, is_calibrated
):
    monkeypatch.setenv("TWINYOKE_CACHE", str(profile_path.parent))
    if is_calibrated:
        profile_path.write_bytes(STORED.read_bytes())
    first, second = load_machine("gaudi1"), load_machine("gaudi2")
    assert cached_profile("a build", lambda: first) == cached_profile("a build", lambda: second) == first
    (stored,) = profile_path.parent.glob("profiles/*")
    assert cached_profile("another build", lambda: second) == second and load_machine(stored) == first
    stored.write_text("{")
    assert cached_profile("a build", lambda: second) == load_machine(stored) == second
    assert load_machine() == load_machine(STORED if is_calibrated else "assumed")


def test_a_profile_that_cannot_be_cached_still_serves(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path / "file"))
    assert cached_profile("a build", lambda: load_machine("gaudi1")).name == "gaudi1"


def test_time_for_each_operation_is_linear_in_the_reciprocal_of_size():
    rate = {100: 1 / (1 + 50 / 100), 400: 1 / (1 + 50 / 400)}
    assert rate_at(rate, 250) == pytest.approx(1 / (1 + 50 / 250))
    assert rate_at(rate, 9000) == rate[400] and rate_at(rate, 50) == pytest.approx(rate[100] / 2)
