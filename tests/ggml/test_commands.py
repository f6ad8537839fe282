"""`twinyoke ggml`, and its bad input."""

import json
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import faulty_devices
import pytest
from support import run_python
from with_llama import EXAMPLE, call, smollm2, stock

from twinyoke.ggml import bindings
from twinyoke.ggml.model import Model
from twinyoke.ggml.registration import open_runner

llama = pytest.mark.llama
COMMANDS = ["run --prompt hello", "report", "diff"]


def assert_refused(result, cause):
    status, out, err = result
    assert status == 1 and not out and cause in err and err.count("\n") == 1, err


def device_file(folder, base, *arguments):
    path = folder / "device.py"
    path.write_text(
        f"import sys\nsys.path.append({str(Path(faulty_devices.__file__).parent)!r})\nimport faulty_devices\n"
        f"class Mine(faulty_devices.{base}):\n    def __init__(self): super().__init__(*{arguments!r})\n"
    )
    return str(path)


@llama
@pytest.mark.parametrize("device", ["host", "cpu", EXAMPLE])
def test_run_prints_the_text_and_the_speed(cli, device):
    arguments = "--prompt", "One, two, three, four, five,", "--device", device
    status, out, err = cli(f"ggml run {smollm2('q8_0')} --max-new-tokens 6", *arguments)
    assert (status, out) == (0, " six, seven, eight,\n")
    assert "Prompt: 10 tokens at" in err and "Decode: 5 tokens at" in err


@llama
def test_report_ranks_what_is_rejected_by_its_saving(cli, tiny):
    command = f"ggml report {tiny()} --device TILE --except rope,soft_max"
    result = json.loads(cli(f"{command} --json")[1])
    assert {rejection["op"]: rejection["count"] for rejection in result["rejected"]} == {
        "ROPE": 4,
        "SOFT_MAX": 2,
    }
    savings = [rejection["predicted_saving"] for rejection in result["rejected"]]
    assert savings == sorted(savings, reverse=True) and savings[-1] > 0
    assert result["splits"] == 2 + 2 * 6
    assert (
        result["bytes_down"] > json.loads(cli(f"ggml report {tiny()} --device tile --json")[1])["bytes_down"]
    )
    status, out, _ = cli(command)
    assert status == 0 and "emulated" in out and "not among the ops chosen" in out


@llama
def test_diff_exits_with_3_on_a_divergence(cli, tiny, tmp_path):
    status, out, _ = cli(f"ggml diff {tiny()} --device tile")
    assert status == 0 and "No divergence." in out
    command = f"ggml diff {tiny()} --except ROPE --device {device_file(tmp_path, 'UploadsAsContiguous')}"
    status, out, _ = cli(command)
    assert status == 3 and "A wrong transfer, to the device" in out and "Bisection" in out
    status, out, _ = cli(f"{command} --json")
    assert status == 3 and json.loads(out)["finding"]["kind"] == "upload"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n<!DOCTYPE html><html>", "a web page"), (b"", "empty"), (None, "does not exist")],
)
def test_a_file_that_is_no_gguf(cli, command, content, cause):
    if content is not None:
        Path("model.gguf").write_bytes(content)
    assert_refused(cli(f"ggml {command} model.gguf"), cause)


@llama
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kept", [4, 20, 300, 2000, 100_000, -1])
def test_a_truncated_gguf(cli, tiny, command, kept):
    Path("model.gguf").write_bytes(tiny().read_bytes()[:kept])
    assert_refused(cli(f"ggml {command} model.gguf"), "cut short")


@llama
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--device tiel", "'tiel' is not host"),
        ("--device tile:fp4", "stores bfloat16"),
        ("--device missing.py", "does not exist"),
        ("--only MATMUL", "MUL_MAT"),
        ("--only VIEW", "computes nothing"),
        ("--only ADD --except MUL", "not both"),
        ("--layers 1", "host chooses op by op"),
    ],
)
def test_bad_options(cli, tiny, options, cause):
    assert_refused(cli(f"ggml report {tiny()} {options}"), cause)


def test_without_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    bindings.llama_cpp.cache_clear()
    bindings.in_process.cache_clear()
    Path("model.gguf").write_bytes(b"GGUF")
    assert_refused(cli("ggml report model.gguf"), "[llama]")


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "was not found"), ("false", "failed")])
def test_a_missing_compiler(cli, monkeypatch, tmp_path, compiler, cause):
    monkeypatch.setattr("twinyoke.ggml.library._libpython", lambda: "libpython.so")
    monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert_refused(cli("ggml library"), cause)


def test_a_missing_libpython(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    assert_refused(cli("ggml library"), "no shared libpython")


@llama
@pytest.mark.parametrize(
    ("method", "after"),
    [("run", 0), ("run", 30), ("upload", 0), ("upload", 24), ("download", 0), ("refuses", 0)],
)
def test_an_exception_in_a_device_gives_its_traceback_and_no_logits(tiny, capfd, method, after):
    runner = open_runner(faulty_devices.Raises(method, after))
    with (
        pytest.raises(ValueError, match="the fan has stopped"),
        Model(tiny(), runner) as model,
        model.context(8) as context,
    ):
        context.feed([1, 2, 3])
    assert capfd.readouterr().err.count("Traceback") == 1


@llama
@pytest.mark.parametrize("method", ["run", "upload", "download", "refuses"])
def test_an_exception_in_a_device_stops_a_stock_program(tiny, tmp_path, method):
    done = call("llama-bench", "-m", tiny(), "-p", 8, "-n", 0, device=device_file(tmp_path, "Raises", method))
    assert done.returncode == 1 and "pp8" not in done.stdout
    assert "Traceback" in done.stderr and "the fan has stopped" in done.stderr


@llama
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("    ops = ['mul_mat']", "lists 'mul_mat'"),
        ("    ops = [", "SyntaxError"),
        ("    import no_such_module", "at line 3: ModuleNotFoundError"),
        ("    def run(self, op, inputs): pass", "run returned nothing (in RMS_NORM, making norm-0)"),
        ("    def refuses(self, op): return op.name == 'SOFT_MAX' and op.inputs[2].shape", "AttributeError"),
    ],
)
def test_mistakes_in_a_device_file(cli, tiny, body, cause):
    Path("beside.py").write_text("from twinyoke.ggml.devices.tile import Tile")
    Path("mine.py").write_text(f"import beside\nclass Mine(beside.Tile):\n{body}\n")
    status, out, err = cli(f"ggml report {tiny()} --device mine.py")
    assert status == 1 and not out and cause in err.splitlines()[-1]


@llama
def test_ctrl_c_reaches_the_caller_and_skips_no_op():
    program = f"""
        import os, signal, threading, time, llama_cpp, twinyoke.ggml

        signal.signal(signal.SIGINT, signal.default_int_handler)
        twinyoke.ggml.register("host:always", only="FLASH_ATTN_EXT")
        model = llama_cpp.Llama({str(smollm2("q8_0"))!r}, flash_attn=True, verbose=False)

        def decode():
            model.reset()
            model.eval(range(200))

        def logits():
            return llama_cpp.llama_get_logits(model.ctx)[:100]

        decode()
        expected = logits()
        for delay in (0.03, 0.05, 0.08):
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                decode()
                time.sleep(5)
            except KeyboardInterrupt:
                print(logits() == expected)
    """
    done = run_python(program)
    assert done.stdout.split() == ["True"] * 3 and "ignored" not in done.stderr


@llama
def test_ctrl_c_ends_a_stock_program(tiny):
    options = stock("llama-bench", "-m", tiny(), "-r", 10**6, device="host:always")
    with subprocess.Popen(
        **options, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            next(line for line in process.stderr if "twinyoke: device" in line)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            process.kill()
