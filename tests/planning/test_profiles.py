import json
from pathlib import Path

import pytest

from twinyoke.planning import hardware, load_machine, plan_attention, plan_cholesky, profiles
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


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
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
    with pytest.raises(ValueError, match=r"format 6.*upgrade"):
        load_machine(edited(tmp_path, "format", 6))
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


@pytest.fixture
def move_to(monkeypatch):
    """Makes this another machine with the same cache, and returns a profile as measured there."""

    def move(cpu):
        for module in (hardware, profiles):
            monkeypatch.setattr(module, "this_cpu", lambda: cpu)
        profiles.local_machine.cache_clear()
        machine = load_machine(STORED.with_name("machine_format_5.json"))
        return machine.model_copy(update={"host": machine.host.model_copy(update={"hardware": cpu})})

    return move


def test_machines_that_share_a_cache_each_plan_with_their_own_profile(move_to, profile_path, caplog):
    profiles.write_local_profile(first := move_to("first"))
    second = move_to("second")
    assert load_machine().name == "assumed" and "another CPU (first)" in caplog.text
    assert load_machine(profile_path) == first
    profiles.write_local_profile(second)
    assert load_machine() == second
    move_to("first")
    assert load_machine() == first
    profile_path.unlink()
    move_to("first")
    assert load_machine().name == "assumed"


@pytest.mark.parametrize("is_this_cpu", [True, False])
def test_an_older_profile_names_its_cpu_in_its_source(is_this_cpu, profile_path):
    cpu = hardware.this_cpu().split(",")[0] if is_this_cpu else "pentium4"
    source = f"Measured on {cpu} with 2 threads, 2026-01-05."
    write_profile(load_machine(STORED).model_copy(update={"source": source}), profile_path)
    assert (load_machine().source == source) == is_this_cpu


def test_a_cached_profile_is_measured_on_each_cpu(move_to, monkeypatch, tmp_path):
    monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path))
    first = move_to("first")
    assert cached_profile("a build", lambda: first) == first
    second = move_to("second")
    assert cached_profile("a build", lambda: second) == second
    move_to("first")
    assert cached_profile("a build", pytest.fail) == first


def test_a_profile_that_cannot_be_cached_still_serves(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path / "file"))
    assert cached_profile("a build", lambda: load_machine("gaudi1")).name == "gaudi1"


def test_time_for_each_operation_is_linear_in_the_reciprocal_of_size():
    rate = {100: 1 / (1 + 50 / 100), 400: 1 / (1 + 50 / 400)}
    assert rate_at(rate, 250) == pytest.approx(1 / (1 + 50 / 250))
    assert rate_at(rate, 9000) == rate[400] and rate_at(rate, 50) == pytest.approx(rate[100] / 2)
