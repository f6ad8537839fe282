"""The rules of docs/commands.md, for every command."""

import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import typing
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import typer
from tiny import text, tiny_model, tiny_tokenizer

from twinyoke.cli import commands, exits
from twinyoke.models import loading

ROOT = Path(__file__).parents[2]


def leaves(command, path=()):
    if not hasattr(command, "commands"):
        return {" ".join(path): command}
    return {
        key: leaf
        for name, child in command.commands.items()
        for key, leaf in leaves(child, (*path, name)).items()
    }


COMMANDS = leaves(typer.main.get_command(commands.app))
ARGUMENTS = {
    "convert": "./model --out fast --context 192",
    "generate": "./model --prompt The --max-new-tokens 3",
    "evaluate": "./model --text text.txt --context 192 --samples 1",
    "serve": "./model --lossless --port 0",
    "chat": "./model --lossless",
    "cholesky": "./a.npy --out l.npy",
    "solve": "./a.npy a.npy --out x.npy",
    "svd": "./a.npy",
    "pca": "./a.npy",
    "analyze": "./k.c",
    "calibrate": "",
    "doctor": "",
    "bench": "",
    "plan attention": "--machine gaudi1",
    "plan cholesky": "--n 500",
    "plan fused": "--machine gaudi1",
    "plan svd": "--n 200",
    "ggml library": "",
    "ggml run": "./model.gguf --prompt The",
    "ggml report": "./model.gguf",
    "ggml diff": "./model.gguf",
}
"""A line that works, for each command. Its main input starts with ./."""
RUN_ELSEWHERE = ("calibrate", "bench", "ggml", "serve", "chat")
"""These have their own test files, because they take measurements, need llama.cpp or wait for users."""
SYNONYMS = {
    "--output": "--out",
    "--out-dir": "--out",
    "--devices": "--device",
    "--profile": "--machine",
    "--precision": "--dtype",
    "--max-tokens": "--max-new-tokens",
    "--n-threads": "--threads",
    "--format": "--json",
}


def options(command):
    """Each option's names, and the type of one of its values."""
    parameters = inspect.signature(command.callback).parameters
    flags = [parameter for parameter in command.params if parameter.opts[0].startswith("-")]
    return [(flag.opts, value_type(parameters[flag.name].annotation)) for flag in flags]


def value_type(hint):
    return value_type(typing.get_args(hint)[0]) if typing.get_args(hint) else hint


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    (folder / "text.txt").write_text(text(), "utf-8")
    (folder / "k.c").write_text("void f(float *x) { for (int i = 0; i < 99; i++) x[i] *= 2; }")
    (folder / "model.gguf").write_bytes(b"GGUF")
    np.save(folder / "a.npy", np.eye(5) + 0.1)
    return folder


@pytest.fixture
def twinyoke(cli, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    return cli


def assert_refused(result, statuses=(1,)):
    status, out, err = result
    assert status in statuses and not out, result
    assert re.search(r"^error: \S", err, re.MULTILINE) if status == 1 else "Usage: twinyoke" in err


def test_every_command_is_listed_here_and_in_the_docs():
    page = (ROOT / "docs/commands.md").read_text("utf-8")
    assert set(COMMANDS) == set(ARGUMENTS) and all(f"`{name}`" in page for name in COMMANDS)
    statuses = {0, 2, exits.MISTAKE, exits.FAULT_FOUND, exits.INTERRUPTED, exits.CLOSED_PIPE}
    assert set(map(int, re.findall(r"^\| (\d+) \|", page, re.MULTILINE))) == statuses


def test_a_name_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for command in COMMANDS.values():
        for names, kind in options(command):
            for name in names:
                kinds[name].add(kind)
    assert not {name: types for name, types in kinds.items() if len(types) > 1}
    assert not {name: SYNONYMS[name] for name in kinds if name in SYNONYMS}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_and_a_line_that_does_not_parse(cli, name):
    names = {flag for flags, _ in options(COMMANDS[name]) for flag in flags}
    assert "--json" in names and ("--prompt" in names) == ("--prompt-file" in names) and COMMANDS[name].help
    status, out, err = cli(f"{name} -h")
    assert (status, err) == (0, "") and "Usage: twinyoke" in out
    assert_refused(cli(f"{name} {ARGUMENTS[name]} --no-such-option"), [2])


@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.startswith(RUN_ELSEWHERE)])
def test_json_is_one_object_and_all_of_the_output(twinyoke, name):
    status, out, _ = twinyoke(f"{name} {ARGUMENTS[name]} --json")
    assert status == 0 and isinstance(json.loads(out, parse_constant=pytest.fail), dict)


@pytest.mark.parametrize("name", [name for name, line in ARGUMENTS.items() if line.startswith("./")])
@pytest.mark.parametrize("damage", ["missing", "empty", "noise", "folder"])
def test_an_input_that_cannot_be_read(twinyoke, name, damage):
    path = Path(ARGUMENTS[name].split()[0])
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if damage == "folder":
        path.mkdir()
    elif damage != "missing":
        path.write_bytes(bytes(range(255, -1, -1)) if damage == "noise" else b"")
    assert_refused(twinyoke(f"{name} {ARGUMENTS[name]} --json"))


@pytest.mark.parametrize("name", COMMANDS)
def test_numbers_that_make_no_sense(twinyoke, name):
    for names, kind in options(COMMANDS[name]):
        if kind in (int, float):
            for value in ("-1", "nan", "many"):
                assert_refused(twinyoke(f"{name} {ARGUMENTS[name]} {names[0]}={value}"), [1, 2])


def test_the_version(cli):
    status, out, err = cli("--version")
    assert (status, err) == (0, "") and re.fullmatch(r"twinyoke \d+\.\d+\S*\n", out)


def test_generated_text_as_json(twinyoke):
    line = f"generate {ARGUMENTS['generate']}"
    report = json.loads(twinyoke(line, "--json")[1])
    assert report["text"] + "\n" == twinyoke(line)[1] and report["new_tokens"] == 3


@pytest.mark.parametrize(
    ("line", "module", "advice"),
    [
        ("analyze k.py", "numba", "pip install numba"),
        ("analyze k.c", "ziglang", "pip install ziglang"),
        ("ggml run model.gguf --prompt The", "llama_cpp", "pip install llama-cpp-python=="),
        ("svd a.npy --plot s.png", "matplotlib", "twinyoke doctor"),
    ],
)
def test_a_missing_package_says_what_to_do(inputs, line, module, advice):
    program = f"import sys; sys.modules[{module!r}] = None; from twinyoke.cli import main; main()"
    command, environment = [sys.executable, "-c", program, *line.split()], os.environ | {"PATH": ""}
    done = subprocess.run(command, cwd=inputs, env=environment, capture_output=True, text=True, timeout=120)
    assert_refused((done.returncode, done.stdout, done.stderr))
    assert advice in done.stderr


def start(line, **streams):
    command = [sys.executable, "-c", "from twinyoke.cli import main; main()", *line.split()]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.parametrize("line", ["--help", "--version", "plan cholesky 500", "plan cholesky 500 --json"])
def test_a_closed_pipe(line):
    reader, writer = os.pipe()
    os.close(reader)
    with start(line, stdout=writer) as process:
        os.close(writer)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 141)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk():
    with Path("/dev/full").open("w") as full, start("--version", stdout=full) as process:
        err = process.communicate(timeout=60)[1]
    assert (process.returncode, err) == (1, "error: No space left on device\n")


def test_ctrl_c(tmp_path):
    os.mkfifo(tmp_path / "prompt")
    # Opening the pipe waits until the command does.
    with (
        start("generate model --prompt-file prompt", cwd=tmp_path) as process,
        (tmp_path / "prompt").open("w"),
    ):
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 130)


def test_ctrl_c_that_a_library_has_wrapped(cli, monkeypatch):
    error = RuntimeError("initialisation failed")
    error.__context__ = KeyboardInterrupt()
    monkeypatch.setattr(commands, "app", Mock(side_effect=error))
    assert cli("doctor") == (130, "", "")


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(commands, "app", Mock(side_effect=KeyError("bug")))
    with pytest.raises(KeyError):
        cli("doctor")
