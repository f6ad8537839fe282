"""What tests/cli/test_conventions.py and test_doctor.py cannot check without llama.cpp."""

import json
from pathlib import Path

import pytest
from with_llama import smollm2

from twinyoke.ggml.bindings import PACKAGE_VERSION

pytestmark = pytest.mark.llama


def test_run_takes_a_prompt_file_and_prints_json(cli):
    Path("prompt.txt").write_text("One, two, three, four, five,")
    status, out, _ = cli(f"ggml run {smollm2('q8_0')} --prompt-file prompt.txt --max-new-tokens 6 --json")
    report = json.loads(out)
    assert (status, report["text"], report["new_tokens"]) == (0, " six, seven, eight,", 6)


def test_the_path_of_the_library_as_json(cli):
    assert json.loads(cli("ggml library --json")[1])["path"] + "\n" == cli("ggml library")[1]


def test_doctor_finds_the_backend(cli):
    sections = json.loads(cli("doctor --json")[1]).values()
    found = {finding["name"]: finding for section in sections for finding in section}
    assert (found["llama-cpp-python"]["value"], found["ggml host"]["status"]) == (PACKAGE_VERSION, "ok")
