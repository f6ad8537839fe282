"""Tools that take a folder's path run its plan, or stop and say how."""

import copy
import json
import os
import pickle

import pytest
import torch
import transformers
from support import assert_near, run_python
from tiny import chat_tokenizer, random_tokens, tiny_encoder, tiny_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from twinyoke.attention import Window
from twinyoke.models import apply, load, save
from twinyoke.models.saving import plan_of

PROMPT = "The import statement is executed in two steps, and the first of them finds a module"


@pytest.fixture
def folder(tmp_path):
    """Its weights are stored in bfloat16, as most are."""
    save(apply(tiny_model().bfloat16(), Window(3)), tmp_path / "fast", tokenizer=chat_tokenizer())
    return tmp_path / "fast"


def continued(model, tokens):
    return chat_tokenizer().decode(model.generate(tokens, max_new_tokens=8)[0, tokens.shape[1] :])


def test_four_tools_in_a_program_that_does_not_import_twinyoke(folder, tmp_path):
    program = f"""
        import json, sys, transformers
        from fastapi.testclient import TestClient
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM
        from transformers.cli.serve import Serve
        import uvicorn

        folder, prompt, results = {str(folder)!r}, {PROMPT!r}, {{}}
        for tool in (
            transformers.AutoModelForCausalLM.from_pretrained,
            transformers.LlamaForCausalLM.from_pretrained,
            lambda name: transformers.pipeline("text-generation", name),
            lambda name: HFLM(name, device="cpu"),
        ):
            try:
                tool(folder)
            except ValueError as error:
                assert "trust_remote_code=True" in str(error), error
            else:
                sys.exit(f"{{tool}} ran the original")
        assert "twinyoke" not in sys.modules

        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(tokens, max_new_tokens=8)[0, tokens.shape[1] :]
        results["from_pretrained"] = tokenizer.decode(new)
        pipe = transformers.pipeline("text-generation", folder, trust_remote_code=True, device="cpu")
        options = {{"max_new_tokens": 8, "do_sample": False, "clean_up_tokenization_spaces": False}}
        results["pipeline"] = pipe(prompt, return_full_text=False, **options)[0]["generated_text"]
        request = Instance("loglikelihood", {{}}, (prompt, " and loads it"), 0)
        results["lm-eval"] = HFLM(folder, trust_remote_code=True, device="cpu").loglikelihood([request])[0][0]

        def ask(server, *_, **__):  # In place of listening on a port.
            chat = {{"model": folder, "messages": [{{"role": "user", "content": prompt}}], "max_tokens": 8}}
            with TestClient(server.config.app) as client:
                answer = client.post("/v1/chat/completions", json=chat | {{"temperature": 0}})
            assert answer.is_success, answer.text
            results["serve"] = answer.json()["choices"][0]["message"]["content"]

        uvicorn.Server.run = ask
        Serve(force_model=folder, trust_remote_code=True, device="cpu")
        print("\\n" + json.dumps(results))
    """
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    results = json.loads(run_python(program, env=environment, input="").stdout.splitlines()[-1])

    tokenizer, messages = chat_tokenizer(), [{"role": "user", "content": PROMPT}]
    prompt, whole = (
        tokenizer(text, return_tensors="pt").input_ids for text in (PROMPT, PROMPT + " and loads it")
    )
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]

    @torch.no_grad()
    def expected(model):
        chances = model(whole).logits.log_softmax(-1)[0, :-1].gather(1, whole[0, 1:, None])
        texts = dict.fromkeys(["from_pretrained", "pipeline"], continued(model, prompt))
        likelihood = pytest.approx(float(chances[prompt.shape[1] - 1 :].sum()), abs=1e-3)
        return texts | {"lm-eval": likelihood, "serve": continued(model, chat)}

    assert results == expected(load(folder))
    assert all(
        results[tool] != x for tool, x in expected(load(folder, original=True, dtype="float32")).items()
    )


def test_once_twinyoke_is_imported_no_code_from_the_folder_is_needed(folder):
    (folder / "twinyoke_config.py").write_text("raise SystemExit")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, attention_dropout=0.5)
    assert plan_of(model) and model.dtype == torch.float32 and model.config.attention_dropout == 0.5
    assert isinstance(model.config, transformers.LlamaConfig) and model.config.architectures == [
        "LlamaForCausalLM"
    ]
    assert AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").dtype == torch.bfloat16


def test_a_stock_class_stops_whatever_it_is_given(folder):
    for options in ({"attn_implementation": "sdpa"}, {"config": AutoConfig.from_pretrained(folder)}):
        with pytest.raises(ValueError, match=r"original=True"):
            transformers.LlamaForCausalLM.from_pretrained(folder, **options)


def test_a_pipeline_does_not_fall_back_on_the_original(tmp_path):
    save(apply(tiny_encoder(), Window(4)), tmp_path, tokenizer=chat_tokenizer())
    assert plan_of(transformers.pipeline("text-classification", str(tmp_path), device="cpu").model)
    (tmp_path / "twinyoke.json").write_text("{}")
    with pytest.raises(ValueError, match="is not valid"):
        transformers.pipeline("text-classification", str(tmp_path), device="cpu")


def test_a_config_that_is_edited_and_saved_again_keeps_the_mark(folder):
    config = pickle.loads(pickle.dumps(copy.deepcopy(AutoConfig.from_pretrained(folder))))
    config.use_cache, before = False, json.loads((folder / "config.json").read_text())
    config.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text()) == before | {"use_cache": False}


@torch.no_grad()
def test_other_heads_get_the_plan(folder):
    tokens = random_tokens(1, 20)
    assert_near(AutoModel.from_pretrained(folder)(tokens)[0], load(folder).base_model(tokens)[0])
    classifier = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    assert plan_of(classifier) and classifier(tokens).logits.shape == (1, 3)


def test_the_original_comes_back_as_a_plain_folder(folder, tmp_path):
    load(folder, original=True).save_pretrained(tmp_path / "plain")
    tiny_model().bfloat16().save_pretrained(tmp_path / "stock")
    for path in (tmp_path / "stock").glob("[cm]*"):
        assert (tmp_path / "plain" / path.name).read_bytes() == path.read_bytes()
    assert not list((tmp_path / "plain").glob("twinyoke*"))


def test_a_newer_mark_is_refused(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        load(folder)
