"""A converted folder's plan in llama.cpp."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoModelForCausalLM
from with_llama import call, completion, smollm2, stock

from twinyoke.attention import Full, Sparse, Window
from twinyoke.ggml.model import DeviceFailed, Model
from twinyoke.ggml.registration import open_runner
from twinyoke.ggml.watching import error_of
from twinyoke.headplan.plan import Digests, ModelPlan, plan_text
from twinyoke.io.text import bundled_text
from twinyoke.models.identity import identity_of

pytestmark = pytest.mark.llama


@pytest.fixture(scope="module")
def identity():
    return identity_of(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M"))


@pytest.fixture
def folder(identity, tmp_path_factory):
    def make(kind, **changes):
        made_for, path = identity.model_copy(update=changes), tmp_path_factory.mktemp("plan")
        plan = ModelPlan(((kind,) * made_for.heads,) * made_for.layers)
        (path / "twinyoke.json").write_text(plan_text(plan, made_for, Digests()))
        return path

    return make


def logits(plan, flash=True):
    """Of a prompt's last tokens, and of two decode steps."""
    with (
        Model(smollm2("f16"), open_runner("host:always", plan=plan)) as model,
        model.context(300, flash=flash) as context,
    ):
        tokens = model.encode(bundled_text()[5000:8000])[:300]
        return context.feed(tokens[:-2], every=True)[-20:], np.concatenate(
            [context.feed([x]) for x in tokens[-2:]]
        )


def test_sparse_heads_skip_in_prefill_and_decode_and_windows_are_exact(folder):
    exact = logits(None)
    assert all(map(np.array_equal, logits(folder(Window(4))), exact))
    for mild, harsh, expected in zip(
        logits(folder(Sparse(1e-6))), logits(folder(Sparse(0.1))), exact, strict=True
    ):
        assert error_of(mild, expected) < 0.01 and error_of(harsh, expected) > 0.05


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"heads": 6}, "it has 6 heads on 3 key/value heads, and this model has 9 on 3"),
        ({"layers": 29}, "more than its 29 layers"),
        ({"first_norm": [0.5] * 64}, "first norm differ"),
    ],
)
def test_a_plan_for_another_model_is_refused(folder, changes, cause):
    with pytest.raises(DeviceFailed, match=f"is for another model: .*{cause}"):
        logits(folder(Full(), **changes))


def test_a_plan_that_cannot_apply_says_so(folder, tmp_path, caplog):
    with pytest.raises(ValueError, match="not a converted model's folder"):
        open_runner("host", plan=tmp_path)
    with pytest.raises(ValueError, match="for the device host"):
        open_runner("tile", plan=folder(Full()))
    with pytest.raises(ValueError, match="not among the ops chosen"):
        open_runner("host", only="MUL_MAT", plan=folder(Full()))
    logits(folder(Sparse(0.1)), flash=False)
    assert caplog.text.count("the plan is not applied, because flash attention is off") == 1


def test_a_stock_program_stops_at_another_models_plan(folder):
    plan = str(folder(Full(), heads=6))
    done = call(
        "llama-bench",
        "-m",
        smollm2("q8_0"),
        "-p",
        64,
        "-n",
        0,
        "-r",
        1,
        device="host",
        TWINYOKE_GGML_PLAN=plan,
    )
    assert done.returncode and "is for another model" in done.stderr


def test_the_command_takes_a_plan(folder, cli):
    status, out, err = cli(
        f"ggml run {smollm2('q8_0')} --plan {folder(Sparse(1e-4))} --json --max-new-tokens 2 --prompt",
        "One, two,",
    )
    assert status == 0 and json.loads(out)["text"] == " three," and "270 of 270 heads sparse" in err


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_llama_server_with_two_slots_and_a_reused_prompt(folder, tmp_path, cache):
    path, deadline, filler = tmp_path / "s.sock", time.monotonic() + 120, bundled_text()[5000:6500]
    keys = "48213", "70956"
    prompts = [f"The pass key is {key}. Remember it.\n{filler}\nThe pass key is" for key in keys]
    flags = f"-c 2048 -np 2 {cache} -fa on -ctk q8_0 -ctv q8_0 -ot twinyoke=CPU".split()
    options = stock(
        "llama-server", "-m", smollm2("q8_0"), "--host", path, *flags,
        device="host:always", TWINYOKE_GGML_PLAN=str(folder(Sparse(1e-3))),
    )  # fmt: skip
    with (tmp_path / "log").open("w") as log, subprocess.Popen(**options, stderr=log) as server:
        try:
            while not completion(path, "One,") and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
            with ThreadPoolExecutor(2) as pool:
                first, again = (list(pool.map(completion, [path] * 2, prompts)) for _ in range(2))
        finally:
            server.terminate()
    assert [answer["content"] for answer in first + again] == [f" {key}" for key in keys] * 2
    assert all(answer["timings"]["cache_n"] > 200 for answer in again)
    assert "270 of 270 heads sparse" in (tmp_path / "log").read_text(errors="replace")
