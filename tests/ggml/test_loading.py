"""The two ways in, and the ggml on the other side."""

import ctypes
import json
import subprocess
import time
from pathlib import Path

import pytest
from support import run_python
from with_llama import FOLDER, call, completion, smollm2, stock

from twinyoke.ggml import bindings, structs

pytestmark = pytest.mark.llama


def test_our_structs_and_constants_are_those_of_the_headers(tmp_path):
    facts = {
        "GGML_BACKEND_API_VERSION": structs.API_VERSION,
        "GGML_STATUS_SUCCESS": structs.SUCCESS,
        "GGML_STATUS_FAILED": structs.FAILED,
        "GGML_BACKEND_DEVICE_TYPE_CPU": structs.CPU,
        "GGML_BACKEND_DEVICE_TYPE_GPU": structs.GPU,
        "GGML_BACKEND_DEVICE_TYPE_ACCEL": structs.ACCELERATOR,
        "GGML_BACKEND_BUFFER_USAGE_COMPUTE": structs.FOR_COMPUTE,
        "GGML_TENSOR_FLAG_OUTPUT": structs.IS_OUTPUT,
        "GGML_TENSOR_FLAG_COMPUTE": structs.IS_COMPUTED,
        "GGML_OP_COUNT": bindings._OPS,
        "GGML_UNARY_OP_COUNT": bindings._UNARY_OPS,
        "GGML_GLU_OP_COUNT": bindings._GLU_OPS,
        "GGML_TYPE_COUNT": bindings._TYPES,
    }
    for name in (name for name in vars(structs) if name.startswith("ggml_")):
        facts[f"sizeof(struct {name})"] = ctypes.sizeof(layout := getattr(structs, name))
        for field, _ in layout._fields_:
            facts[f"offsetof(struct {name}, {field})"] = getattr(layout, field).offset
            facts[f"sizeof(((struct {name} *) 0)->{field})"] = getattr(layout, field).size
    assert len(facts) > 200
    source = tmp_path / "layout.c"
    checks = [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    source.write_text("\n".join(['#include "ggml-backend-impl.h"', *checks]))
    folders = [f"-I{FOLDER}/source/ggml/{name}" for name in ("include", "src")]
    done = subprocess.run(
        ["cc", "-fsyntax-only", *folders, source], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("module", "name", "value", "cause"),
    [
        (bindings, "_OP_NAMES_DIGEST", "0", "other ops"),
        (bindings, "_FUNCTIONS", {"of_the_future": (None,)}, "not all there"),
        (structs, "API_VERSION", 2, "has version 3"),
        (structs.ggml_backend_device, "reg", structs.ggml_backend_device.context, "laid out differently"),
    ],
)
def test_another_ggml_is_refused(monkeypatch, module, name, value, cause):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(ValueError, match=f"not the one that twinyoke knows.*{cause}"):
        bindings.in_process.__wrapped__()


def test_another_llama_cpp_python_is_refused(monkeypatch):
    monkeypatch.setattr("llama_cpp.__version__", "0.3.1")
    with pytest.raises(ValueError, match=r"it is from llama-cpp-python 0\.3\.1"):
        bindings.llama_cpp.__wrapped__()


@pytest.mark.parametrize("device", ["host:always", "tile"])
def test_llama_cpp_python_generates_the_same_text_on_a_registered_device(device):
    program = f"""
        import llama_cpp, twinyoke.ggml

        def text():
            model = llama_cpp.Llama({str(smollm2("q8_0"))!r}, n_gpu_layers=4, verbose=False)
            return model("One, two, three, four, five,", max_tokens=6, temperature=0)["choices"][0]["text"]

        with twinyoke.ggml.register({device!r}) as registration:
            ran = registration.backend.runner.ran = set()
            assert text() == " six, seven, eight,"
        assert ran
        ran.clear()
        assert text() == " six, seven, eight," and not ran
    """
    run_python(program)


@pytest.mark.parametrize("device", ["host", "tile"])
def test_stock_llama_bench_loads_the_library(tiny, device):
    done = call("llama-bench", "-m", tiny(), "-p", 32, "-n", 4, "-r", 1, "-o", "json", device=device)
    assert done.returncode == 0, done.stderr
    assert f"twinyoke: device {device}" in done.stderr
    assert [run["backends"] for run in json.loads(done.stdout)] == ["twinyoke"] * 2


@pytest.mark.parametrize(
    ("device", "flags"), [("host:always", "-ot twinyoke=CPU"), ("cpu", "--device twinyoke")]
)
def test_stock_llama_server_answers_through_the_library(tmp_path, device, flags):
    path, deadline = tmp_path / "s.sock", time.monotonic() + 120
    options = stock(
        "llama-server", "-m", smollm2("q8_0"), "-c", 1024, "--host", path, *flags.split(), device=device
    )
    with (tmp_path / "log").open("w") as log, subprocess.Popen(**options, stderr=log) as server:
        try:
            while (
                not (answer := completion(path, "One, two, three, four, five,"))
                and server.poll() is None
                and time.monotonic() < deadline
            ):
                time.sleep(0.1)
            assert answer["content"] == " six, seven, eight,"
        finally:
            server.terminate()
    assert f"twinyoke: device {device.partition(':')[0]}" in (tmp_path / "log").read_text(errors="replace")


def test_a_stock_program_is_told_of_an_unknown_device(tiny):
    done = call("llama-bench", "-m", tiny(), "-p", 8, "-n", 0, "-r", 1, device="tiel")
    assert "twinyoke: the backend is not loaded: the device 'tiel' is not" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_example_in_the_manual_runs(tmp_path):
    (tmp_path / "model.gguf").symlink_to(smollm2("q8_0"))
    page = (Path(__file__).parents[2] / "docs/llama-cpp/backend.md").read_text(encoding="utf-8")
    assert run_python(page.partition("```python\n")[2].partition("```")[0], cwd=tmp_path).stdout.strip()
