import copy

import pytest
import torch
from support import assert_near
from tiny import random_tokens, tiny_encoder, tiny_model
from transformers import Trainer, TrainingArguments

from twinyoke.attention import Full, Linear, Window, portable
from twinyoke.models import apply, load, save

MIX = [Full(), Window(9, 1), Linear(), Linear("elu")]


def gradients(model, **inputs):
    torch.manual_seed(0)
    model.zero_grad()
    model(**inputs).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neo"])
def test_full_heads_give_the_originals_gradients(family):
    stock, tokens = tiny_model(family), random_tokens(2, 40)
    mask = torch.arange(40) < torch.tensor([[40], [30]])
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)}
    assert_near(gradients(apply(copy.deepcopy(stock), Full()), **inputs), gradients(stock, **inputs), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_checkpointing_changes_no_gradient_even_with_other_dropout(family, reentrant):
    tokens = random_tokens(2, 40)
    if family == "bert":
        model, inputs = tiny_encoder(attention_probs_dropout_prob=0.0), {"labels": torch.tensor([0, 1])}
    else:
        model, inputs = tiny_model(family, attn_pdrop=0.0), {"labels": tokens, "use_cache": False}
    expected = gradients(apply(model, MIX).train(), input_ids=tokens, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(gradients(model, input_ids=tokens, **inputs), expected)


def test_the_stock_trainer_trains_resumes_and_leaves_a_model_to_save(tmp_path, monkeypatch):
    monkeypatch.setattr(portable, "announce", pytest.fail)
    data = [{"input_ids": row, "labels": row} for row in random_tokens(4, 40)]
    settings = TrainingArguments(
        tmp_path / "run",
        max_steps=20,
        save_steps=10,
        learning_rate=0.01,
        gradient_checkpointing=True,
        use_cpu=True,
    )

    def trainer():
        return Trainer(apply(tiny_model(), MIX), settings, train_dataset=data, eval_dataset=data)

    first, second = trainer(), trainer()
    before = first.evaluate()["eval_loss"]
    first.train()
    assert first.evaluate()["eval_loss"] < before / 2
    second.train(str(tmp_path / "run/checkpoint-10"))
    save(second.model, tmp_path / "out")
    tokens = data[0]["input_ids"][None]
    with torch.no_grad():
        assert_near(load(tmp_path / "out")(tokens).logits, first.model.eval()(tokens).logits, 1e-2)


def test_attention_dropout_is_refused_by_the_name_of_its_setting():
    for model, name in ((tiny_model("gpt2"), "attn_pdrop"), (tiny_encoder(), "attention_probs_dropout_prob")):
        with pytest.raises(ValueError, match=f"{name}=0.0"):
            apply(model, MIX).train()(random_tokens(1, 5))
