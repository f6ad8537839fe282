"""`twinyoke generate`: its options decide, its text joins the prompt, and it knows the model's limit."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import text, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from twinyoke.models import loading
from twinyoke.models.families import token_limit
from twinyoke.models.generation import Continuation

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture
def generate(cli, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("stock")
    assert cli("convert stock --out fast --lossless")[0] == 0

    def run(options=""):
        status, out, err = cli(f"generate fast --prompt The --max-new-tokens 30 {options}")
        assert status == 0, err
        return out

    return run


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_the_models_own_settings_decide_nothing(generate, monkeypatch):
    expected = generate(), generate("--temperature 2 --seed 1")
    edit("fast/config.json", use_cache=False)
    edit(
        "fast/generation_config.json",
        use_cache=False, repetition_penalty=3.0, num_beams=3, do_sample=True, top_k=2, top_p=0.1,
        temperature=0.1, cache_implementation="static", return_dict_in_generate=True, no_repeat_ngram_size=1,
        _from_model_config=False,
    )  # fmt: skip
    lengths, call = [], torch.nn.Module.__call__
    record = lambda module, **x: lengths.append(x["input_ids"].shape[1]) or call(module, **x)  # noqa: E731
    monkeypatch.setattr(type(tiny_model()), "__call__", record)
    assert (generate(), generate("--temperature 2 --seed 1")) == expected
    assert lengths.count(1) >= 58


def test_the_sampling_options(generate):
    greedy, hot = generate(), "--temperature 5 --seed 1"
    assert generate(hot) == generate(hot) != generate("--temperature 5 --seed 2")
    assert generate("--temperature 5") != generate("--temperature 5")
    assert generate(hot) != generate(f"{hot} --top-k 50")  # That is transformers' default.
    assert {generate(f"{hot} {limit}") for limit in ("--top-k 1", "--top-p 1e-6", "--min-p 1")} == {greedy}
    assert generate("--repetition-penalty 0.5") != greedy


@pytest.mark.parametrize("option", ["--top-k 5", "--temperature 1 --top-p 0", "--repetition-penalty nan"])
def test_options_that_make_no_sense(cli, option):
    assert cli(f"generate fast --prompt The {option}")[0] == 2


def sentencepiece_tokenizer():
    """As Llama 2's: a word's token starts with its space, and what has no token is spelled in bytes."""
    pieces = ["<end>", "▁", "▁The", "▁cat", "s", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [f"▁w{number}" for number in range(600 - len(pieces))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


@settings(max_examples=60)
@given(
    st.sampled_from([sentencepiece_tokenizer(), tiny_tokenizer()]),
    st.lists(st.sampled_from([" The", " cat", "s", "é", "猫", " ", " ."]), min_size=2, max_size=9),
    st.integers(1, 8),
)
def test_prompt_and_text_join_to_the_whole(tokenizer, words, split):
    prompt, whole = (tokenizer.encode("The" + "".join(part)) for part in (words[:split], words))
    written = []
    continuation = Continuation(tokenizer, prompt, written.append)
    for tokens in (prompt, *([token] for token in whole[len(prompt) :])):
        continuation.put(torch.tensor(tokens))
    continuation.end()
    if whole[: len(prompt)] == prompt:
        assert "".join(written) == continuation.text == "".join(words[split:])


def test_the_first_space_is_printed(generate, cli):
    sentencepiece_tokenizer().save_pretrained("fast")
    model, tokenizer = tiny_model(), sentencepiece_tokenizer()
    prompt = next(
        x
        for x in (f"w{i}" for i in range(50))
        if model(tokenizer(x, return_tensors="pt").input_ids).logits[0, -1].argmax() > 261
    )
    command = f"generate fast --prompt {prompt} --max-new-tokens 1"
    assert cli(command)[1].startswith(" w") and json.loads(cli(f"{command} --json")[1])["text"].startswith(
        " w"
    )


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        (YARN, 512),
        (YARN | {"factor": 1.5, "original_max_position_embeddings": 64}, 128),
        ({"rope_type": "linear", "factor": 2.0}, 256),
        ({"rope_type": "default"}, 128),
    ],
)
def test_the_limit_of_scaled_rope(rope, limit):
    assert (
        token_limit(AutoConfig.for_model("qwen2", max_position_embeddings=128, rope_parameters=rope)) == limit
    )


def test_sliding_layers_set_no_limit():
    rope = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    assert (
        token_limit(AutoConfig.for_model("gemma3_text", max_position_embeddings=128, rope_parameters=rope))
        == 512
    )


def test_a_model_that_yarn_extends_runs_at_its_full_length(cli, monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")
    for part in (tiny_model(max_position_embeddings=128, rope_parameters=YARN), tiny_tokenizer()):
        part.save_pretrained("stock")
    assert json.loads(cli("convert stock --out fast --context 300 --json")[1])["within_budget"]
    Path("prompt.txt").write_text(tiny_tokenizer().decode(tiny_tokenizer().encode(text())[:500]), "utf-8")
    status, _, err = cli("generate fast --prompt-file prompt.txt")
    assert status == 0 and "limit of 512 tokens leaves room for 12" in err and "uncaptured" not in err
