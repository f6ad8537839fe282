import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from support import run_python
from tiny import text, tiny_model, tiny_tokenizer

from twinyoke.attention import Full, portable
from twinyoke.cli import hardware, inputs
from twinyoke.devices import torch_device
from twinyoke.kernels.gpu import target
from twinyoke.models import apply, conversion, load, save, storage


@pytest.fixture
def twinyoke(cli, tmp_path, monkeypatch):
    """Runs in a folder that holds the model `stock` and `text.txt`, as on a machine with no GPU."""
    monkeypatch.setattr(hardware, "default_device", lambda: "cpu")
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
    status, out, err = twinyoke("convert stock --out fast --max-loss 50")
    assert status == 0 and "pydoc_data" in err and "Scoring each head" in err
    for words in (
        "layers x heads",
        "prefill time",
        "cache size",
        "perplexity",
        "pass-key accuracy",
        "512 tokens",
    ):
        assert words in out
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
    assert "(cpu, float16)" in twinyoke("generate fast --prompt The --max-new-tokens 3 --dtype float16")[2]


def test_weights_that_were_not_rounded_are_not_read_again(twinyoke, monkeypatch):
    monkeypatch.setattr(storage, "load_stock", Mock(wraps=storage.load_stock))
    assert twinyoke("convert stock --out fast --context 256 --dtype bfloat16")[0] == 0
    assert storage.load_stock.call_count == 1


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
    monkeypatch.setattr(hardware, "default_device", lambda: device)
    monkeypatch.setattr(target, "DEVICE_TYPE", torch.device(device).type)
    monkeypatch.setattr(conversion, "MOST_STRETCHES", 1)
    monkeypatch.setattr(portable, "run", None)
    report = json.loads(twinyoke("convert stock --out fast --context 192 --max-loss 50 --json")[1])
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
    monkeypatch.setattr(torch_device, "usable_device", torch.device)
    config = SimpleNamespace(dtype=stored)
    assert hardware.choose_hardware(None, None, config) == (torch.device("cuda"), expected)
    assert hardware.choose_hardware("cpu", None, config) == (torch.device("cpu"), torch.float32)


def test_a_full_device_is_reported_without_a_traceback(twinyoke, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    status, _, err = twinyoke("generate stock --prompt The")
    assert status == 1 and "ran out of memory" in err


def test_json_is_all_that_is_printed(twinyoke):
    report = json.loads(twinyoke("convert stock --out fast --text text.txt --context 256 --json")[1])
    assert report["conversion"]["checked_loss"] <= report["conversion"]["max_loss"] == 5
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
        ("convert stock --out out --context 16", "pass-key"),
        ("convert stock --out out --max-loss -3", "0 or more"),
        ("convert stock --out out --text stock/config.json", "too short"),
        ("convert stock --out out --text missing.txt", "missing.txt"),
        ("convert stock --out out --text stock/model.safetensors", "not UTF-8"),
        ("convert ./missing --out out", "not a model folder"),
        ("evaluate stock --text stock", "Is a directory"),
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


def test_text_as_windows_saves_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert inputs.read_text(tmp_path / "a.txt") == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        ("é".encode("cp1252"), "UTF-8"),
        ("ab".encode("utf-16-le"), "UTF-8"),
        (b"a" * 99, "limit"),
    ],
)
def test_text_that_cannot_be_used(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(inputs, "MAX_TEXT_BYTES", 50)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        inputs.read_text(tmp_path / "a.txt")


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


def test_weights_finer_than_the_config_says_are_not_rounded_and_no_budget_is_no_warning(twinyoke, tmp_path):
    tiny_model().save_pretrained("fine")
    (tmp_path / "fine" / "model.safetensors").replace("stock/model.safetensors")
    status, out, _ = twinyoke("convert stock --out fast --context 256 --max-loss 0")
    original, saved = load_file("stock/model.safetensors"), load_file("fast/model.safetensors")
    assert status == 0 and all(torch.equal(saved[name], x) for name, x in original.items())
    assert "No cheaper plan" not in out or "lost more" not in out


def test_a_tiny_temperature_is_greedy(twinyoke):
    command = "generate stock --prompt hi --max-new-tokens 5 --temperature"
    assert twinyoke(command, "1e-45")[:2] == twinyoke(command, "0")[:2]
