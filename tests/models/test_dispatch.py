"""Which calls the captured model takes, what it notices, and what it tells the user."""

import copy
import dataclasses
import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest
import torch
from captured import INT8_ERROR, all_captured, in_int8, in_portions, needs_int8, uncaptured
from support import assert_near
from tiny import CACHE, random_tokens, tiny_model
from transformers.models.llama import modeling_llama

from twinyoke.attention import Full, Linear, Window
from twinyoke.kernels.cpu.step import rows
from twinyoke.models import apply, load, save, stock
from twinyoke.models.engine import capture, guard, lowering, products
from twinyoke.models.integration import install, remove
from twinyoke.models.mapped import source_of, unread
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record

pytestmark = needs_int8


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def notes_of(call):
    with record() as recording:
        result = call()
    return result, " ".join(recording.notes)


def test_it_says_which_numbers_ran_and_warns_once_when_int8_does_not(caplog):
    model, tokens = in_int8(products="w8a16"), random_tokens(1, 20)
    assert "9 in w8a16; attention in int8 in 2 of 2 layers" in notes_of(lambda: model(tokens))[1]
    for _ in range(2):
        assert torch.equal(uncaptured(model, tokens), uncaptured(apply(tiny_model(), Full()), tokens))
    assert caplog.text.count("on its original weights, uncaptured and not in int8, because gradients") == 1


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda *io: -io[2]), "model.norm has hooks"),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", Doubling()), "act_fn is a Doubling"),
        (
            lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Softplus()),
            "no kernel computes aten.softplus",
        ),
        (lambda model: setattr(model, "lm_head", torch.nn.Identity()), "not the output layer"),
        (lambda model: model.model.layers.pop(-1), "its layers are not those"),
        (lambda model: apply(model.model, Window(3)), "its layers are not those"),
        (lambda model: model.double(), "computes in float64"),
        (lambda model: model.train(), "training mode"),
        (lambda model: apply(model, Linear()), "linear heads"),
    ],
)
def test_a_change_that_cannot_be_captured_runs_as_the_models_own_code(change, reason):
    model, tokens = in_int8(), random_tokens(1, 20)
    model(tokens)
    change(model)
    output, notes = notes_of(lambda: model(tokens))
    assert reason in notes and "the captured model runs" not in notes
    assert_near(output.logits, uncaptured(model, tokens))


def test_rope_that_depends_on_the_length_is_not_captured():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = apply(tiny_model(rope_parameters=rope), Full())
    assert "depends on the values of its input" in notes_of(lambda: model(random_tokens(1, 9)))[1]


def test_a_hook_that_is_removed_gives_int8_back_and_one_added_during_generate_runs():
    model, tokens, seen, hooks = in_int8(), random_tokens(1, 20), [], []
    expected = model(tokens).logits

    def add_hook(ids, scores):
        if ids.shape[1] == 22:
            hooks.append(model.model.norm.register_forward_hook(lambda *_: seen.append(1)))
        return scores

    model.generate(tokens, max_new_tokens=6, min_new_tokens=6, logits_processor=[add_hook])
    assert len(seen) == 3
    hooks[0].remove()
    with all_captured():
        assert torch.equal(model(tokens).logits, expected)


def _up(model):
    return model.model.layers[0].mlp.up_proj


CHANGES = {
    "in place": lambda model: _up(model).weight.mul_(-1),
    "through data": lambda model: _up(model).weight.data.mul_(-1),
    "one element through NumPy": lambda model: _up(model).weight.detach().numpy().__setitem__((30, 30), 50.0),
    "new data": lambda model: setattr(_up(model).weight, "data", -_up(model).weight.data),
    "a new parameter": lambda model: setattr(_up(model), "weight", torch.nn.Parameter(-_up(model).weight)),
    "pruned": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data[:300]),
    "load_state_dict": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("origin", ["exact", "int8", "loaded", "loaded and not yet called"])
def test_a_changed_weight_takes_effect(change, origin, tmp_path):
    model, tokens = apply(tiny_model(), Full()) if origin == "exact" else in_int8(), random_tokens(1, 20)
    if "loaded" in origin:
        save(model, tmp_path)
        model = load(tmp_path)
    if "not yet" not in origin:
        model(tokens)
    CHANGES[change](model)
    output, notes = notes_of(lambda: model(tokens))
    assert_near(output.logits, uncaptured(model, tokens))
    assert "the captured model runs: all in float32" in notes
    assert ("not in int8, because the weight of" in notes) == (origin != "exact")


@pytest.mark.parametrize("change", ["in place", "through data"])
def test_a_weight_that_changes_between_steps_takes_effect(change):
    model, tokens = in_int8(attention=None), random_tokens(1, 20)
    _, cache = in_portions(model, tokens, [19, 1])
    CHANGES[change](model)
    assert "has changed" in notes_of(lambda: model(tokens[:, :1], **{CACHE: cache}))[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.model.norm.weight.data.mul_(-2),
        lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: -x),
        lambda model, _: setattr(model.model.norm, "variance_epsilon", 5.0),
        lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
        lambda model, _: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3),
        lambda _, patch: patch.setattr(
            modeling_llama.LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x))
        ),
    ],
)
def test_other_changes_are_captured_anew(change, monkeypatch):
    model, tokens = in_int8(attention=None, products=None), random_tokens(1, 20)
    before = model(tokens).logits
    change(model, monkeypatch)
    with all_captured():
        after = model(tokens).logits
    assert_near(after, uncaptured(model, tokens))
    assert not torch.allclose(after, before, atol=0.01)


def test_a_one_token_prompt_sees_a_small_change_and_saving_keeps_what_then_runs(tmp_path):
    model, prompt = in_int8(), torch.tensor([[5]])
    token = model.generate(prompt, max_new_tokens=1)[0, 1]
    model.lm_head.weight.data[token] = 0
    assert model.generate(prompt, max_new_tokens=1)[0, 1] != token
    save(model, tmp_path)
    assert_near(load(tmp_path)(prompt).logits, model(prompt).logits)


def test_capturing_again_packs_nothing_and_moving_the_model_frees_the_old_weights(monkeypatch):
    model, tokens = in_int8(), random_tokens(1, 9)
    expected = model(tokens).logits
    monkeypatch.setattr(products, "_packed", None)
    for step in range(2):
        model.history = np.arange(3) + step
        assert torch.equal(model(tokens).logits, expected)
    old = weakref.ref(model.model.embed_tokens.weight.untyped_storage())
    model.bfloat16()
    gc.collect()
    assert old() is None


def test_attention_with_huge_scores_passes_the_check():
    model = tiny_model("qwen2")
    for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        projection.bias.data = 100 * torch.randn_like(projection.bias)
    with all_captured():
        in_int8(model)(random_tokens(1, 9))


def test_bidirectional_attention_is_still_refused():
    with pytest.raises(ValueError, match="bidirectional"):
        in_int8()(random_tokens(1, 9), is_causal=False)


def test_a_wrong_kernel_fails_the_check_and_is_never_used(monkeypatch):
    real = lowering._Program._apply

    def swapped(program, part):
        expression = real(program, part)
        return rows.Apply("relu", expression.operands) if part.function == "silu" else expression

    monkeypatch.setattr(lowering._Program, "_apply", swapped)
    model, tokens = in_int8(), random_tokens(1, 20)
    output, notes = notes_of(lambda: model(tokens))
    assert "differs from the model's own code at model.layers.0.mlp.down_proj" in notes
    assert_near(output.logits, uncaptured(model, tokens))


def test_code_that_mixes_tokens_fails_the_check(monkeypatch):
    real = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: real(mlp, x + x[:, :1]))
    assert "differs from" in notes_of(lambda: apply(tiny_model(), Full())(random_tokens(1, 9)))[1]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("token", [-1, 600, 2**40])
def test_a_token_outside_the_embedding_is_the_usual_error(family, token):
    with pytest.raises(IndexError):
        in_int8(tiny_model(family))(torch.tensor([[3, token]]))


def test_a_position_outside_the_embedding_is_the_usual_error():
    with pytest.raises(IndexError):
        in_int8(tiny_model("gpt2"))(random_tokens(1, 513))


@pytest.mark.parametrize(
    ("formats", "cause"),
    [
        ({"model.layers.0.self_attn.k_proj": "w8a8"}, "neither attention nor the first of a product"),
        ({"lm_head": "int8"}, "takes bf16 or w8a16 or w8a8"),
        ({"model.layers.0.self_attn": "w8a8"}, "takes int8"),
    ],
)
def test_formats_that_do_not_fit_the_model(formats, cause):
    model = apply(tiny_model(), Full())
    install(model, dataclasses.replace(plan_of(model), formats=formats))
    with pytest.raises(ValueError, match=cause):
        model(random_tokens(1, 5))


def test_it_is_freed_at_once_and_remove_gives_the_stock_class_back():
    model, tokens = in_int8(), random_tokens(1, 20)
    model(tokens)
    gc.collect()
    reference, twin = weakref.ref(model), copy.deepcopy(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
    remove(twin)
    assert type(twin) is modeling_llama.LlamaForCausalLM


@pytest.fixture
def folder(tmp_path):
    """Stored in bfloat16, in several files, with tied embeddings."""
    model = in_int8(
        tiny_model(tie_word_embeddings=True).bfloat16().float(), calibration=random_tokens(1, 99)[0]
    )
    model.generation_config.max_new_tokens = 3
    save(model.bfloat16(), tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "model", max_shard_size="60KB")
    return tmp_path / "model"


@unread()
def still_mapped(model):
    return all(source_of(weight) for weight in model.parameters() if weight.ndim == 2)


def test_a_loaded_model_holds_no_float_matrix_until_one_is_asked_for(folder):
    model, tokens = load(folder).to("cpu").float().eval().requires_grad_(False), random_tokens(1, 30)
    with all_captured():
        assert model.generate(tokens).shape == (1, 33)
        logits = model(tokens).logits
        with torch.inference_mode():
            assert torch.equal(load(folder)(tokens).logits, logits)
    assert still_mapped(model) and model.dtype == torch.float32 and model.name_or_path == str(folder)
    stock = load(folder, original=True, dtype=torch.float32)
    assert model.num_parameters() == stock.num_parameters() and still_mapped(model)
    assert_near(logits, stock(tokens).logits, INT8_ERROR)
    assert all(torch.equal(weight, stock.state_dict()[name]) for name, weight in model.state_dict().items())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with all_captured():
        assert torch.equal(model(tokens).logits, logits)


def test_a_file_that_is_written_over_is_an_error_and_one_that_is_deleted_is_not(folder):
    models, tokens, path = (load(folder), load(folder)), random_tokens(1, 9), next(folder.glob("*01-of*"))
    models[0](tokens)
    content = path.read_bytes()
    path.write_bytes(b"")
    for call in (lambda: models[0](tokens), lambda: models[1](tokens), models[1].state_dict):
        with pytest.raises(ValueError, match="written to after the model was loaded"):
            call()
    path.write_bytes(content)
    model = load(folder)
    shutil.rmtree(folder)
    assert_near(model(tokens).logits, uncaptured(model, tokens), INT8_ERROR)


def test_int8_plans_load_wherever_others_do(folder, tmp_path, monkeypatch, caplog):
    tokens = random_tokens(1, 9)
    expected = uncaptured(load(folder), tokens)
    assert still_mapped(load(folder, device_map="cpu", local_files_only=True))
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    offloaded = load(folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk")
    assert_near(offloaded(tokens).logits, expected)
    assert_near(torch.compile(load(folder), backend="eager")(tokens, use_cache=False).logits, expected)
    assert "not in int8, because it is being compiled" in caplog.text
    for module in (guard, capture, stock):
        monkeypatch.setattr(module, "host_target", lambda: None)
    assert_near(load(folder)(tokens).logits, expected)


def _gradient(model, tokens):
    with torch.enable_grad():
        model(tokens, labels=tokens).loss.backward()
    return _up(model).weight.grad


def _functional_gradient(model, tokens):
    def loss(weights):
        return (
            torch.func.functional_call(model, weights, (tokens,), {"use_cache": False}).logits.square().mean()
        )

    return torch.func.grad(loss)(dict(model.named_parameters()))["model.norm.weight"]


def _saved_over_its_own_folder(model, tokens):
    model(tokens)
    model.save_pretrained(model.name_or_path)
    return uncaptured(model, tokens)


@pytest.mark.parametrize(
    "use",
    [
        _gradient,
        _saved_over_its_own_folder,
        _functional_gradient,
        lambda model, tokens: torch.tensor(model.lm_head.weight),
        lambda model, tokens: torch.vmap(torch.sum)(next(model.parameters())),
        lambda model, tokens: torch.jit.trace(model.model.layers[0].mlp, torch.ones(1, 64))(
            torch.ones(2, 64)
        ),
        lambda model, tokens: uncaptured(pickle.loads(pickle.dumps(model)), tokens),
        lambda model, tokens: model.base_model(tokens)[0],
        lambda model, tokens: model.double()(tokens).logits.float(),
        lambda model, tokens: uncaptured(copy.deepcopy(model), tokens),
        lambda model, tokens: model(inputs_embeds=model.get_input_embeddings()(tokens)).logits,
        lambda model, tokens: (
            torch.compile(model, backend="aot_eager", fullgraph=True)(tokens, use_cache=False).logits
        ),
        lambda model, tokens: torch.compile(model.model, backend="aot_eager")(tokens, use_cache=False)[0],
    ],
)
def test_every_other_use_of_a_loaded_model_gets_the_original_weights(folder, use):
    tokens, stock = (
        random_tokens(1, 30),
        load(folder, original=True, dtype=torch.float32),
    )
    stock.name_or_path = str(folder.with_name("other"))
    assert_near(use(load(folder), tokens), use(stock, tokens), 1e-4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda path: path.unlink(), "is missing"), (lambda path: path.write_bytes(b"x"), "is damaged")],
)
def test_smoothing_constants_that_are_missing_or_damaged(folder, damage, cause):
    damage(folder / "twinyoke.smoothing")
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        load(folder)
