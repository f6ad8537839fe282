import copy

import pytest
import torch
from support import assert_near
from tiny import CONFIGS, ENCODERS, random_tokens, tiny_model
from transformers import AttentionInterface, T5Config, T5Model

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.reference import attend_reference
from twinyoke.models import apply
from twinyoke.models.families import FAMILIES
from twinyoke.models.integration import remove

MIX = [Window(5, sinks=2), Linear("elu"), Linear(), Full()]
every_family = pytest.mark.parametrize("family", CONFIGS)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_every_family_is_tested():
    assert {*CONFIGS, *ENCODERS, "mpnet"} == FAMILIES.keys()


@every_family
@pytest.mark.parametrize("use_cache", [True, False])
def test_full_heads_give_the_original_logits(family, use_cache):
    model, tokens = tiny_model(family), random_tokens(2, 70)
    mask = torch.ones_like(tokens)
    mask[0, :5] = mask[1, -9:] = 0
    expected = model(tokens, attention_mask=mask).logits
    assert apply(model, Full()) is model
    logits = model(tokens, attention_mask=mask, use_cache=use_cache).logits
    assert_near(logits[mask == 1], expected[mask == 1])


def test_each_head_of_each_layer_gets_its_own_kind():
    plan = [MIX, MIX[::-1]]

    def reference(module, q, k, v, mask, **kwargs):
        return attend_reference(q, k, v, plan[module.layer_idx]).float().transpose(1, 2), None

    AttentionInterface.register("reference", reference)
    model, tokens = tiny_model(), random_tokens(1, 40)
    model.config._attn_implementation = "reference"
    expected = model(tokens).logits
    assert_near(apply(model, plan)(tokens).logits, expected)


@pytest.mark.parametrize("family", ["mistral", "gpt_neo"])
def test_a_wide_window_leaves_a_local_layer_local(family):
    model, tokens = tiny_model(family), random_tokens(1, 70)
    expected = model(tokens).logits
    assert_near(apply(model, Window(70, sinks=4))(tokens).logits, expected)


@every_family
def test_a_token_never_changes_earlier_logits(family):
    model, tokens = apply(tiny_model(family), MIX), random_tokens(1, 70)
    before = model(tokens).logits
    tokens[0, 41] = tokens[0, 41] % 500 + 1
    after = model(tokens).logits
    assert torch.equal(after[:, :41], before[:, :41]) and not torch.equal(after[:, 41], before[:, 41])


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_copies_and_models_that_share_a_config_are_independent(family):
    model, tokens = tiny_model(family), random_tokens(1, 40)
    sibling = type(model)(model.config).eval()
    stock, sibling_stock = model(tokens).logits, sibling(tokens).logits
    planned = apply(model, MIX)(tokens).logits
    twin = copy.deepcopy(model)
    assert torch.equal(twin(tokens).logits, planned)
    remove(twin)
    assert torch.equal(twin(tokens).logits, stock)
    assert torch.equal(model(tokens).logits, planned)
    assert torch.equal(sibling(tokens).logits, sibling_stock)
    assert_near(apply(model, Full())(tokens).logits, stock)


def test_gradients_of_full_heads_are_the_originals():
    model, tokens = tiny_model(), random_tokens(2, 30)
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(tokens, labels=tokens).loss, weight)
        (gradient,) = torch.autograd.grad(apply(model, Full())(tokens, labels=tokens).loss, weight)
    assert_near(gradient, expected)


def test_autocast():
    model, tokens = apply(tiny_model(), MIX), random_tokens(1, 30)
    expected = model(tokens).logits
    with torch.autocast("cpu"):
        assert_near(model(tokens).logits, expected, 0.1)  # Every matmul is rounded to bf16.


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_compiled_model(use_cache):
    model, tokens = apply(tiny_model(), MIX), random_tokens(1, 30)
    compiled = torch.compile(model, backend="aot_eager")
    assert_near(compiled(tokens, use_cache=use_cache).logits, model(tokens).logits)


def test_a_compiled_model_refuses_packed_sequences():
    compiled = torch.compile(apply(tiny_model(), MIX), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="packed sequences"):
        compiled(random_tokens(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)


def test_unsupported_models():
    other = T5Model(T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, vocab_size=9))
    with pytest.raises(ValueError, match=r"'t5' are not supported, because .* bert"):
        apply(other, Full())
    with pytest.raises(ValueError, match="cross-attention"):
        apply(tiny_model("gpt2", add_cross_attention=True), Full())
    with pytest.raises(TypeError, match="Linear is not supported"):
        apply(torch.nn.Linear(2, 2), Full())


@pytest.mark.parametrize(
    ("heads", "cause"),
    [([Full()] * 3, "3 kinds"), ([MIX] * 3, "3 layers"), ([MIX, MIX[:2]], "2 kinds"), ([], "0 kinds")],
)
def test_a_plan_that_does_not_fit_changes_nothing(heads, cause):
    model, tokens = apply(tiny_model(), MIX), random_tokens(1, 20)
    before = model(tokens).logits
    with pytest.raises(ValueError, match=cause):
        apply(model, heads)
    assert torch.equal(model(tokens).logits, before)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_neo"])
def test_unsupported_masks(family):
    model, tokens = apply(tiny_model(family), MIX), random_tokens(1, 6)
    with pytest.raises(ValueError, match=r"mask of shape \[1, 1, 6, 6\] is not supported"):
        model(tokens, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))
    with pytest.raises(ValueError, match="packed sequences"):
        model(tokens, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=False)


def test_attention_dropout_is_refused_not_ignored():
    with pytest.raises(ValueError, match="dropout"):
        apply(tiny_model("gpt2"), Full()).train()(random_tokens(1, 6))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo"])
def test_attention_weights_are_refused_not_left_empty(family):
    with pytest.raises(ValueError, match="output_attentions"):
        apply(tiny_model(family), MIX)(random_tokens(1, 6), output_attentions=True)


def test_switching_the_implementation_is_refused():
    model = apply(tiny_model(), MIX)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="cannot switch to 'sdpa'"):
        model.generate(random_tokens(1, 6), max_new_tokens=2)


def test_a_model_built_from_a_converted_config():
    model = apply(tiny_model(), MIX)
    twin, tokens = type(model)(model.config).eval(), random_tokens(1, 20)
    with pytest.raises(ValueError, match="has no plan"):
        twin(tokens)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(apply(twin, MIX)(tokens).logits, model(tokens).logits)
