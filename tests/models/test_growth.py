import copy
import pickle

import pytest
import torch
from support import assert_near
from tiny import CACHE, random_tokens, tiny_encoder, tiny_model
from transformers import AttentionInterface, DynamicCache

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.learned import FeatureMap
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.growth import Growth
from twinyoke.headplan.plan import ModelPlan
from twinyoke.models.attending import attend_layer
from twinyoke.models.cache import cache_bytes
from twinyoke.models.costs import work_share
from twinyoke.models.families import layers_of
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of

CHECKED, STEP = 80, 32
WINDOWS = ((Window(5, 2), Window(9), Window(3, 1), Full()), (Window(9), Window(3, 1), Window(4), Window(4)))
MIX = ((Window(5, 2), Linear("elu"), Linear(), Linear()), WINDOWS[1])
LEARNED = ((Window(5, 2, 16), Linear("learned", 16), Window(9), Window(3, 1)), WINDOWS[1])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def planned(model, layers, grows_after=CHECKED):
    learned = {"0": FeatureMap(4, 16, 16)} if layers is LEARNED else {}
    install(model, ModelPlan(layers, learned=learned, grows_after=grows_after))
    return model


def grown(kind, position, local_window=None):
    if position >= CHECKED:
        slides = isinstance(kind, Window) and not kind.tail
        kind = Window(kind.size + (position - CHECKED) // STEP * STEP, kind.sinks) if slides else Full()
    if local_window and not isinstance(kind, Linear) and getattr(kind, "size", local_window) >= local_window:
        return Window(local_window)
    return kind


def reference_model(family, plan):
    """It attends one query at a time."""
    model = tiny_model(family)
    local_windows = [layer.local_window for layer in layers_of(model)]

    def attention(module, q, k, v, mask, scaling, softcap=None, **kwargs):
        index, rows = module.layer_idx, []
        options = {"scale": scaling, "softcap": softcap, "feature_map": plan.learned.get(str(index))}
        for i in range(q.shape[2]):
            kinds = [grown(kind, i, local_windows[index]) for kind in plan.layers[index]]
            inputs = q[:, :, i : i + 1], k[:, :, : i + 1], v[:, :, : i + 1]
            rows.append(attend_reference(*inputs, kinds, **options))
        return torch.cat(rows, 2).float().transpose(1, 2), None

    AttentionInterface.register("reference", attention)
    model.config._attn_implementation = "reference"
    return model


def record_calls(model):
    """(queries, keys, kinds) of each call in the first layer."""
    calls = []

    def attend(q, k, v, kinds, *settings):
        calls.append((q.shape[2], k.shape[2], tuple(kinds)))
        return attend_layer(q, k, v, kinds, *settings)

    layers_of(model)[0].attention.twinyoke.attend = attend
    return calls


def generate(model, tokens, count, **options):
    options.setdefault("attention_mask", torch.ones_like(tokens))
    return model.generate(tokens, max_new_tokens=count, min_new_tokens=count, **options)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("layers", [WINDOWS, MIX, LEARNED], ids=["windows", "linear", "learned"])
def test_each_query_has_the_kinds_of_its_position(family, layers):
    model, tokens = planned(tiny_model(family), layers), random_tokens(1, 150)
    expected = reference_model(family, plan_of(model))(tokens, use_cache=False).logits
    assert_near(model(tokens, use_cache=False).logits, expected)
    for portions in ([148, 2], [79, 1, 1, 30, 1, 1, 37], [75, 75]):
        cache = DynamicCache()
        logits = [model(part, **{CACHE: cache}).logits for part in tokens.split(portions, 1)]
        assert_near(torch.cat(logits, 1), expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_gradients(use_cache, caplog):
    model, tokens = planned(tiny_model(), WINDOWS), random_tokens(1, 120)
    gradients = []
    for each in (model, reference_model("llama", plan_of(model))):
        with torch.enable_grad():
            loss = each(tokens, labels=tokens, use_cache=use_cache).loss
            gradients += torch.autograd.grad(loss, each.model.layers[0].self_attn.k_proj.weight)
    assert_near(*gradients)
    assert "portable" not in caplog.text


@pytest.mark.parametrize("use_cache", [True, False])
def test_up_to_the_checked_length_nothing_changes(use_cache):
    tokens = random_tokens(2, CHECKED)
    growing, fixed = (planned(tiny_model(), MIX, grows_after) for grows_after in (CHECKED, None))
    assert torch.equal(growing(tokens, use_cache=use_cache).logits, fixed(tokens, use_cache=use_cache).logits)


@pytest.mark.parametrize(
    ("family", "layers", "tokens", "runs"),
    [
        ("llama", MIX, 80, [(80, 80)]),
        ("llama", MIX, 81, [(80, 80), (1, 81)]),
        ("llama", WINDOWS, 150, [(112, 112), (32, 144), (6, 150)]),
        ("mistral", WINDOWS, 300, [(112, 112), (188, 300)]),
        ("llama", ((Full(),) * 4,) * 2, 300, [(300, 300)]),
    ],
)
def test_queries_with_the_same_kinds_take_one_call(family, layers, tokens, runs):
    model = planned(tiny_model(family), layers)
    calls = record_calls(model)
    model(random_tokens(1, tokens), use_cache=False)
    assert [call[:2] for call in calls] == runs


def test_a_step_is_an_eighth_of_the_checked_length():
    runs = Growth(4096).runs([Window(256, 4)], 0, 8192)
    assert [run.start for run in runs] == [0, *range(4608, 8192, 512)]
    assert runs[-1] == (7680, 8192, (Window(256 + 3584, 4),))


@pytest.mark.parametrize(("family", "layers"), [("llama", MIX), ("gpt_neo", WINDOWS)])
def test_beams_of_padded_rows_are_the_same_without_the_cache(family, layers):
    model, tokens = planned(tiny_model(family), layers), random_tokens(2, 77)
    mask = torch.ones_like(tokens)
    mask[0, :7] = 0
    cached, uncached = (
        generate(model, tokens, 40, attention_mask=mask, num_beams=2, use_cache=on) for on in (True, False)
    )
    assert torch.equal(cached, uncached)


def test_speculative_decoding():
    model, tokens = planned(tiny_model(), WINDOWS), random_tokens(1, 19).repeat(1, 4)
    expected = generate(model, tokens, 45)
    assert torch.equal(generate(model, tokens, 45, prompt_lookup_num_tokens=6), expected)
    assistant = planned(tiny_model(), (WINDOWS[1],) * 2)
    assert torch.equal(generate(model, tokens, 45, assistant_model=assistant), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_growing(clone):
    model, tokens = planned(tiny_model(), MIX), random_tokens(1, 150)
    expected = model(tokens).logits
    cache = clone(model(tokens[:, :90])[CACHE])
    assert_near(clone(model)(tokens[:, 90:], **{CACHE: cache}).logits, expected[:, 90:])
    cache.reset()
    assert_near(model(tokens, **{CACHE: cache}).logits, expected)


def test_the_cache_goes_on_saving_what_it_saved():
    def saved(count):
        tokens = random_tokens(1, count)
        caches = (planned(tiny_model(), ((kind,) * 4,) * 2, 200)(tokens) for kind in (Full(), Window(9, 2)))
        full, windows = (cache_bytes(output[CACHE]) for output in caches)
        return full - windows

    assert saved(500) == saved(200) > 0


def test_a_cache_that_grew_otherwise_is_refused():
    tokens = random_tokens(1, 9)
    cache = planned(tiny_model(), WINDOWS, None)(tokens)[CACHE]
    with pytest.raises(ValueError, match="another attention plan"):
        planned(tiny_model(), WINDOWS)(tokens, **{CACHE: cache})


@pytest.mark.parametrize("grows_after", [0, -1, 2.5, True])
def test_a_bad_length_changes_nothing(grows_after):
    model = planned(tiny_model(), WINDOWS)
    with pytest.raises(ValueError, match="grows_after must be a positive"):
        planned(model, MIX, grows_after)
    assert plan_of(model).layers == WINDOWS


@pytest.mark.parametrize(("use_cache", "lengths"), [(True, [120]), (False, [120, 150])])
def test_a_compiled_decoder(use_cache, lengths):
    torch.compiler.reset()
    model = planned(tiny_model(num_hidden_layers=1), MIX[:1])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not use_cache)
    for count in lengths:
        tokens = random_tokens(1, count)
        assert_near(compiled(tokens, use_cache=use_cache).logits, model(tokens).logits)


def test_a_compiled_encoder():
    torch.compiler.reset()
    model = planned(tiny_encoder(num_hidden_layers=1), MIX[:1])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for count in (90, 100):
        tokens = random_tokens(1, count)
        assert_near(compiled(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("tokens", "kinds"),
    [
        (80, (Window(5, 2), Window(157), Window(158), Linear())),
        (90, (Window(25, 2), Window(177), Full(), Full())),
    ],
)
def test_an_encoders_windows_grow_on_both_sides(tokens, kinds):
    model = planned(tiny_encoder(), ((Window(5, 2), Window(157), Window(158), Linear()),) * 2)
    fixed = planned(tiny_encoder(), (kinds,) * 2, None)
    calls, inputs = record_calls(model), random_tokens(2, tokens)
    with torch.enable_grad():  # So that neither is captured, and both run the same kernels.
        assert torch.equal(model(inputs).logits, fixed(inputs).logits)
    assert calls == [(tokens, tokens, kinds)]
    assert work_share(model, plan_of(model), tokens) == work_share(fixed, plan_of(fixed), tokens)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("context", [50, 80, 200])
def test_the_work_share_counts_grown_windows(family, context):
    model = tiny_model(family)

    def scores(layers):
        total = 0
        for layer, kinds in zip(layers_of(model), layers, strict=True):
            for i in range(context):
                for kind in (grown(kind, i, layer.local_window) for kind in kinds):
                    total += i + 1 if kind == Full() else min(i + 1, kind.size + kind.sinks)
        return total

    expected = scores(WINDOWS) / scores([[Full()] * 4] * 2)
    assert work_share(model, ModelPlan(WINDOWS, grows_after=CHECKED), context) == pytest.approx(expected)
