"""The device in llama.cpp, against ggml's CPU."""

import json
import shutil
import sys

import numpy as np
import pytest
from with_llama import backend_ops

from twinyoke.ggml.devices.tenstorrent import Tenstorrent
from twinyoke.ggml.diff import diff
from twinyoke.ggml.model import Model
from twinyoke.ggml.registration import open_runner
from twinyoke.ggml.report import report
from twinyoke.ggml.watching import error_of

pytestmark = pytest.mark.llama
DEVICE = "tenstorrent:2x1"
"""The simulator's time grows with the number of cores."""
PROMPT = "A prompt of one tile and a ragged rest."


@pytest.mark.parametrize("layers", range(4))
def test_only_rounding_at_every_cut(tiny, layers):
    """llama.cpp counts the output as a third layer."""
    result = diff(tiny("llama", "q8_0"), open_runner(DEVICE), PROMPT, layers=layers)
    assert not result.diverges and result.simulated
    assert result.offloaded == 0 if layers == 0 else result.finding.kind == "rounding"
    assert layers < 2 or set(result.unchecked) <= {"DUP"}  # llama.cpp has one among its inputs, on the CPU.


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("family", ["llama", "gemma", "qwen2"])
def test_it_takes_whole_layers_and_keeps_them_on_the_card(tiny, family, tokens):
    with Model(tiny(family, layers=1), open_runner(DEVICE)) as model:
        result = report(model, tokens)
    assert not result.rejected and not result.through_host and result.splits == 2
    assert {"MUL_MAT", "ROPE", "SOFT_MAX", "SET_ROWS", "GET_ROWS"} <= {row.op for row in result.taken}
    assert result.downloads == 2 + 4  # The last norm and the logits, and whether picked rows are finite.


def test_an_infinity_in_the_cache_does_not_outlast_its_cell(tiny, tmp_path):
    import gguf

    path = shutil.copy(tiny(layers=1), tmp_path / "infinite.gguf")
    (table,) = (x for x in gguf.GGUFReader(path, "r+").tensors if x.name == "token_embd.weight")
    table.data[7] = np.inf

    def after_a_bad_prompt(runner):
        with Model(path, runner) as model, model.context(64, flash=False) as context:
            assert np.isnan(context.feed([1, 2, 7])).all()
            context.clear()
            return context.feed([1, 2, 3, 4], every=True)

    expected = after_a_bad_prompt(None)
    assert np.isfinite(expected).all() and error_of(after_a_bad_prompt(open_runner(DEVICE)), expected) < 0.005


# Extents under 600; three types, since all arrive as float32; and not the tallest stacks of thin matrices.
SMALL = (
    r"^(?!.*[=,\[](\d{4,}|[6-9]\d\d)(?![\d.]))(?!.*type\w*=(?!f32|f16|q4_0|i32|i64))"
    r"(?!.*(,7,\d+\],nr23|320,320|ne_src=\[\d+,(32,|\d+,32|\d+,\d+,32)))"
)
PRODUCTS = {"MUL_MAT", "ROPE", "GET_ROWS", "SET_ROWS"}


@pytest.mark.parametrize("ops", [PRODUCTS, Tenstorrent.ops - PRODUCTS - {"VIEW"}], ids=["products", "rest"])
def test_no_small_case_of_test_backend_ops_fails(ops):
    cases = backend_ops(DEVICE, "-o", ",".join(ops), "-p", SMALL)
    assert not cases.failed
    assert all(cases.passed[op] >= 2 for op in ops) and cases.passed.total() > 400


def logits(path, runner):
    with Model(path, runner) as model, model.context(64, flash=False) as context:
        parts = range(30), range(30, 35), [35]
        return np.concatenate([context.feed(list(part), every=True) for part in parts])


@pytest.mark.parametrize("shape", [{"family": "gemma"}, {"family": "qwen2", "width": 72, "head_size": 18}])
def test_other_models_match_in_logits(tiny, shape):
    path = tiny(**shape, layers=1)
    assert error_of(logits(path, open_runner(DEVICE)), logits(path, None)) < 0.005


def test_the_report_says_what_the_host_did_and_why(tiny, cli):
    command = f"ggml report {tiny(layers=1, head_size=16, experts=4)} --device {DEVICE} --tokens 3"
    status, out, _ = cli(command)
    text = " ".join(out.split())
    assert status == 0 and f"Device {DEVICE}, simulated" in text
    assert "for ROPE, since its operand is a view or reshape that cuts through tiles" in text
    result = json.loads(cli(f"{command} --json")[1])
    assert result["simulated"] and result["through_host"]
    assert any("single numbers" in row["reason"] for row in result["rejected"] if row["op"] == "GET_ROWS")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ttl", None)
    with pytest.raises(ValueError, match=r"extra \[tenstorrent\]"):
        open_runner(DEVICE)


@pytest.mark.parametrize(("grid", "cause"), [("many", "such as 4x2"), ("0x1", "no grid of 0 x 1")])
def test_a_bad_grid_is_refused(grid, cause):
    with pytest.raises(ValueError, match=cause):
        open_runner(f"tenstorrent:{grid}")
