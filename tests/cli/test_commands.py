import json
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from support import run_python
from tiny import chat_tokenizer, text, tiny_model, tiny_tokenizer
from transformers import LlamaModel

from twinyoke.attention import Full, Window, portable
from twinyoke.headplan.plan import Conversion, ModelPlan
from twinyoke.kernels.gpu import target
from twinyoke.models import apply, load, loading, save
from twinyoke.models.evaluate import probes
from twinyoke.models.evaluate.probe_kinds import ALL_KINDS, SCORING_KINDS
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of
from twinyoke.models.search import language


@pytest.fixture
def twinyoke(cli, tmp_path, monkeypatch):
    """Runs in a folder that holds the model `stock` and `text.txt`, as on a machine with no GPU."""
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    tiny_model().bfloat16().save_pretrained("stock")
    tiny_tokenizer().save_pretrained("stock")
    (tmp_path / "text.txt").write_text(text(), encoding="utf-8")
    return cli


def test_help_loads_no_torch():
    program = """
        import atexit, sys
        from twinyoke.cli import main
        atexit.register(lambda: print("torch" in sys.modules))
        sys.argv = ["twinyoke", "convert", "--help"]
        main()
    """
    assert run_python(program).stdout.endswith("False\n")


def test_convert_then_generate_and_evaluate(twinyoke):
    status, out, err = twinyoke("convert stock --out fast --max-kl 1 --head-map")
    assert status == 0 and "pydoc_data" in err and "Scoring each head" in err and "left in all" in err
    assert "the largest KL is" in err and out.startswith("Within the budget")
    titles = [
        "original",
        "exact kernels",
        "this plan",
        "prefill",
        "decode",
        "memory",
        "KL on text",
        "agreement",
    ]
    titles += ["perplexity", *ALL_KINDS, "512 tokens", "layers x heads"]
    assert re.search(".*".join(titles), out, re.DOTALL) and "Numbers that ran" in out
    # The exact kernels are only timed, so they are given no probes.
    assert len(re.findall(r"\d+/\d+", re.search("pass keys.*", out)[0])) == 2
    original, saved = load_file("stock/model.safetensors"), load_file("fast/model.safetensors")
    assert all(saved[name].dtype == x.dtype and torch.equal(saved[name], x) for name, x in original.items())

    prompt = "[bold]The {0} statement"
    status, out, _ = twinyoke("generate fast --max-new-tokens 9 --prompt", prompt)
    tokens = tiny_tokenizer()(prompt, return_tensors="pt").input_ids
    expected = load("fast", dtype="float32").generate(tokens, max_new_tokens=9)[0, tokens.shape[1] :]
    assert (status, out) == (0, tiny_tokenizer().decode(expected, skip_special_tokens=True) + "\n")

    converted, stock = (
        json.loads(twinyoke(f"evaluate {name} --text text.txt --json")[1]) for name in ("fast", "stock")
    )
    assert converted["before"]["perplexity"] == pytest.approx(stock["before"]["perplexity"])
    assert converted["after"]["cache_bytes"] < stock["before"]["cache_bytes"] == 2 * 2 * 2 * 512 * 16 * 4
    assert "after" not in stock


def test_converting_in_16_bits_saves_the_weights_unrounded(twinyoke):
    tiny_model().save_pretrained("stock")
    report = json.loads(
        twinyoke("convert stock --out fast --context 256 --device CPU --dtype BF16 --json")[1]
    )
    assert (report["device"], report["dtype"]) == ("cpu", "bfloat16")
    original, saved = load_file("stock/model.safetensors"), load_file("fast/model.safetensors")
    assert all(
        saved[name].dtype == torch.float32 and torch.equal(saved[name], x) for name, x in original.items()
    )
    assert (
        "(cpu; all in float16)"
        in twinyoke("generate fast --prompt The --max-new-tokens 3 --dtype float16")[2]
    )


@pytest.mark.parametrize("temperature", ["0", "1"])
def test_an_overflow_in_float16_is_named(twinyoke, temperature):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained("stock")
    status, _, err = twinyoke("generate stock --prompt The --dtype float16 --temperature", temperature)
    assert status == 1 and "try bfloat16" in err


@pytest.mark.gpu
def test_the_commands_on_the_gpu_path(twinyoke, monkeypatch):
    """Without the `triton` fixture's default device, which would hide a tensor left on the host."""
    pytest.importorskip("triton")
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(loading, "default_device", lambda: device)
    monkeypatch.setattr(target, "DEVICE_TYPE", torch.device(device).type)
    monkeypatch.setattr(language, "MOST_TEXTS", 1)
    monkeypatch.setattr(probes, "MOST_SAMPLES", 1)
    for kinds in (ALL_KINDS, SCORING_KINDS):  # Triton's interpreter is slow.
        for name in list(kinds)[:0:-1]:  # Last first, so that undoing it restores their order.
            monkeypatch.delitem(kinds, name)
    monkeypatch.setattr(portable, "run", None)
    report = json.loads(twinyoke("convert stock --out fast --context 192 --max-kl 1 --json")[1])
    assert (report["device"], report["kernels"]) == (device, "triton") and report["work_share"] < 1
    assert report["dtype"] == ("float32" if device == "cpu" else "bfloat16")
    status, out, err = twinyoke("generate fast --prompt The --max-new-tokens 3")
    assert status == 0 and out.strip() and device in err
    assert "triton kernels" in twinyoke("evaluate fast --text text.txt --stretches 1 --dtype float16")[1]


@pytest.mark.parametrize(
    ("stored", "generation", "expected"),
    [(None, 9, torch.bfloat16), (torch.float16, 7, torch.float16), (torch.bfloat16, 7, torch.float32)],
)
def test_a_gpu_is_the_default_with_a_dtype_that_it_has(stored, generation, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(loading, "usable_device", torch.device)
    config = SimpleNamespace(dtype=stored)
    assert loading.choose_hardware(None, None, config) == (torch.device("cuda"), expected)
    assert loading.choose_hardware("cpu", None, config) == (torch.device("cpu"), torch.float32)


def test_a_full_device_is_reported_without_a_traceback(twinyoke, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    status, _, err = twinyoke("generate stock --prompt The")
    assert status == 1 and "ran out of memory" in err


def test_json_is_all_that_is_printed(twinyoke):
    report = json.loads(twinyoke("convert stock --out fast --text text.txt --context 256 --json")[1])
    assert report["conversion"]["checked_kl"] <= report["conversion"]["max_kl"] == 0.01
    assert report["within_budget"] and report["conversion"]["max_loss"] is None
    assert [len(layer) for layer in report["plan"]] == [4, 4]


def test_generate_says_when_attention_is_stock_and_stops_at_the_limit(twinyoke, tmp_path):
    (tmp_path / "prompt.txt").write_text(
        tiny_tokenizer().decode(tiny_tokenizer().encode(text())[:505]), "utf-8"
    )
    status, _, err = twinyoke("generate stock --prompt-file prompt.txt --temperature 0.7")
    assert status == 0 and "stock attention" in err and "room for 7 new" in err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convert stock --out stock", "already holds other files"),
        ("convert stock --out text.txt/out", "cannot create"),
        ("convert stock --out out --device warp", "cannot use the device 'warp'"),
        ("generate stock --prompt a --device cuda:99", "cannot use the device 'cuda:99'"),
        ("evaluate stock --text text.txt --device meta", "cannot use the device 'meta'"),
        ("evaluate stock --text text.txt --dtype int8", "float32, bfloat16, float16, not 'int8'"),
        ("convert stock --out out --context 600", "limit of 512"),
        ("convert stock --out out --context 16", "too short for the probe"),
        ("convert stock --out out --max-loss -3", "0 or more"),
        ("convert stock --out out --text stock/config.json", 'line 1: the record has no "text"'),
        ("convert stock --out out --text missing.txt", "missing.txt"),
        ("convert stock --out out --text stock/model.safetensors", "not UTF-8"),
        ("convert ./missing --out out", "not a model folder"),
        ("convert stock --out out --max-kl -1", "0 or more nats"),
        ("convert stock --out out --max-kl 1 --max-work 50", "not both"),
        ("convert stock --out out --lossless --max-kl 1", "takes no max_kl"),
        ("convert stock --out out --questions text.txt", "text.txt"),
        ("generate stock --prompt-file text.txt", "limit of 512"),
        ("generate stock --prompt hi --chat", "chat template"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(twinyoke, tmp_path, command, cause):
    before = sorted(tmp_path.rglob("*"))
    status, out, err = twinyoke(command)
    assert (status, out) == (1, "") and cause in err.splitlines()[-1]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_without_a_tokenizer(twinyoke):
    save(apply(tiny_model("gpt2"), Full()), "bare")
    assert "no usable tokenizer" in twinyoke("generate bare --prompt hi")[2]


def test_a_prompt_must_be_given_once(twinyoke):
    assert (
        twinyoke("generate stock")[0] == twinyoke("generate stock --prompt a --prompt-file text.txt")[0] == 2
    )


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("config.json", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
        ("config.json", {"intermediate_size": 8}, "do not match its config"),
        ("config.json", {"vocab_size": 8}, "another model's"),
        ("tokenizer.json", {"model": {}}, "no usable tokenizer"),
    ],
)
def test_a_damaged_model_folder(twinyoke, tmp_path, file, change, cause):
    path = tmp_path / "stock" / file
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | change))
    status, _, err = twinyoke("generate stock --prompt hi")
    assert status == 1 and cause in err.splitlines()[-1]


def test_weights_finer_than_the_config_says_are_not_rounded_and_no_budget_keeps_every_head(
    twinyoke, tmp_path
):
    tiny_model().save_pretrained("fine")
    (tmp_path / "fine" / "model.safetensors").replace("stock/model.safetensors")
    status, out, _ = twinyoke("convert stock --out fast --context 256 --max-kl 0")
    original, saved = load_file("stock/model.safetensors"), load_file("fast/model.safetensors")
    assert status == 0 and all(torch.equal(saved[name], x) for name, x in original.items())
    assert out.startswith("Exact") and "No cheaper plan" in out and "convert again" not in out


def test_a_tiny_temperature_is_greedy(twinyoke):
    command = "generate stock --prompt hi --max-new-tokens 5 --temperature"
    assert twinyoke(command, "1e-45")[:2] == twinyoke(command, "0")[:2]


def test_lossless_reads_no_text_and_runs_no_model(twinyoke, monkeypatch):
    monkeypatch.setattr(LlamaModel, "forward", None)
    status, out, err = twinyoke("convert stock --out fast --lossless")
    assert status == 0 and "Every head is exact" in out and "pydoc_data" not in err
    assert {kind for layer in plan_of(load("fast")).layers for kind in layer} == {Full()}


def test_lossless_with_text_is_measured(twinyoke):
    report = json.loads(twinyoke("convert stock --out fast --lossless --text text.txt --json")[1])
    assert report["work_share"] == 1 and report["largest_kl"] < 1e-5 and report["within_budget"] is None


def test_several_texts_folders_chats_and_questions(twinyoke, tmp_path):
    """No one of the three texts is long enough alone."""
    chat_tokenizer().save_pretrained("stock")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.md").write_text(text()[:800], "utf-8")
    (tmp_path / "b.txt").write_text(text()[800:1600], "utf-8")
    chat = {"messages": [{"role": "user", "content": text()[1600:2400]}]}
    (tmp_path / "c.jsonl").write_text(json.dumps(chat), "utf-8")
    records = [{"context": text()[:300], "question": f"Is it {i}?", "answer": "No"} for i in range(3)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-8")
    data = "--text notes --text b.txt --text c.jsonl --questions q.jsonl --context 256 --json"
    for command in ("convert stock --out fast --max-kl 1", "evaluate fast"):
        status, out, err = twinyoke(f"{command} {data}")
        assert status == 0, err
        assert json.loads(out)["after"]["probes"]["your questions"]["asked"] == 3
    err = twinyoke("convert stock --out other --text notes --text b.txt --context 256")[2]
    assert "the text of notes, b.txt is too short" in err
    assert "your questions" in twinyoke("evaluate fast --questions q.jsonl --context 256")[1]


@pytest.mark.parametrize(
    ("option", "name", "content", "cause"),
    [
        ("--text", "empty.txt", "", "empty.txt is empty"),
        ("--text", "texts.jsonl", '{"text": "a"}\n\n{"title": "b"}', "texts.jsonl, line 3"),
        ("--text", "chats.jsonl", '[{"role": "user", "content": "a"}]\n' * 2, "line 1 is a chat"),
        ("--questions", "q.jsonl", '{"context": "a", "question": "b"}', 'q.jsonl, line 1: "answer"'),
    ],
)
def test_bad_data_is_named_before_the_weights_are_read(twinyoke, tmp_path, option, name, content, cause):
    (tmp_path / "stock/model.safetensors").unlink()
    (tmp_path / name).write_text(content, "utf-8")
    for command in ("convert stock --out fast", "evaluate stock"):
        status, _, err = twinyoke(command, option, name)
        assert status == 1 and cause in err.splitlines()[-1]


@pytest.mark.parametrize("budget", [{"max_loss": None, "max_kl": 0.01}, {"max_loss": 500.0}])
def test_evaluate_says_first_that_a_plan_is_over_its_budget(twinyoke, budget):
    """Also one that was made before there was a KL budget, and keeps its perplexity."""
    model = apply(tiny_model(), Window(3))
    install(
        model, ModelPlan(plan_of(model).layers, Conversion(context=256, checked_loss=0.0, **budget), {}, 256)
    )
    save(model, "fast", tokenizer=tiny_tokenizer())
    status, out, _ = twinyoke("evaluate fast --text text.txt --context 500")
    assert status == 0 and out.startswith("OVER THE BUDGET") and "layers x heads" not in out
    assert ("made with no KL budget" in out) == ("max_kl" not in budget)
    assert "gets no answer right in any probe" in out and "widen past the 256 tokens" in out
