"""The captured model gives the results of the model's own code."""

import copy
import dataclasses
import itertools
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import emulated
import pytest
import torch
from captured import INT8_ERROR, all_captured, in_int8, in_portions, needs_int8, uncaptured
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from tiny import CACHE, CONFIGS, random_tokens, tiny_model

from twinyoke.attention import Full, Window
from twinyoke.attention.gaps import outside_gaps
from twinyoke.kernels.cpu.step import driver
from twinyoke.kernels.cpu.target import TARGETS
from twinyoke.models import apply
from twinyoke.models.cache import cache_bytes
from twinyoke.models.engine import capture, running
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of

pytestmark = needs_int8
HEADS = [Window(5, sinks=2), Full(), Window(70, sinks=1), Window(9)]
both_numbers = pytest.mark.parametrize("is_int8", [False, True], ids=["exact", "int8"])


def converted(is_int8, model=None, heads=HEADS):
    """The model, and the tolerance of its logits."""
    return (in_int8(model, heads), INT8_ERROR) if is_int8 else (apply(model or tiny_model(), heads), 1e-5)


@pytest.mark.parametrize("family", CONFIGS)
@both_numbers
def test_every_family_in_chunks_and_steps_with_padding(family, is_int8):
    (model, tolerance), tokens = converted(is_int8, tiny_model(family)), random_tokens(3, 300)
    mask = torch.ones_like(tokens)
    mask[0, :70] = mask[1, 100:120] = mask[2, 280:295] = 0
    with all_captured():
        logits, _ = in_portions(model, tokens, [290, 1, 1, 3, 5], mask)
    # GPT-Neo does not scale its scores, so they are four times as large, and so are their errors.
    tolerance *= 2 if family == "gpt_neo" else 1
    is_defined = outside_gaps(mask.bool())  # What padding between tokens predicts depends on the path.
    assert_near(logits[is_defined], uncaptured(model, tokens, attention_mask=mask)[is_defined], tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {
            "hidden_size": 92,
            "intermediate_size": 101,
            "head_dim": 22,
            "num_key_value_heads": 1,
            "vocab_size": 601,
        },
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
        {
            "head_dim": 80,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4},
        },
    ],
    ids=["odd widths", "biases and tied embeddings", "wide heads and YaRN"],
)
@both_numbers
def test_other_shapes(changes, is_int8):
    model, tokens = tiny_model(**changes), random_tokens(2, 80)
    for name, weight in model.named_parameters():
        if "bias" in name or "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    expected = uncaptured(model, tokens)
    model, tolerance = converted(is_int8, model, Full())
    with all_captured():
        assert_near(in_portions(model, tokens, [78, 1, 1])[0], expected, 1.5 * tolerance)


@pytest.mark.parametrize(
    "target", emulated.INT8_TARGETS, ids=lambda target: f"{target.name} {target.byte_dot}"
)
def test_int8_attention_with_each_instruction(target, monkeypatch):
    monkeypatch.setattr(capture, "host_int8_target", lambda: emulated.emulate(target, monkeypatch))
    model, tokens = in_int8(heads=HEADS, products=None), random_tokens(1, 150)
    with all_captured():
        logits, _ = in_portions(model, tokens, [140, *[1] * 10])
    expected = uncaptured(model, tokens)
    assert_near(logits[:, :140], expected[:, :140], 0.025)
    assert_near(logits[:, 140:], expected[:, 140:], 0.025)


def test_bf16_rounds_where_the_cpu_has_the_instruction_and_is_exact_elsewhere(monkeypatch):
    tokens, errors = random_tokens(1, 40), []
    for target in (TARGETS[0], TARGETS[1]):
        target = dataclasses.replace(emulated.emulate(target, monkeypatch), byte_dot="vpdpbusd")
        monkeypatch.setattr(capture, "host_int8_target", lambda target=target: target)
        model = in_int8(products="bf16", attention=None)
        with all_captured() as recording:
            logits = model(tokens).logits
        expected = uncaptured(model, tokens)
        errors.append(float((logits - expected).norm() / expected.norm()))
        assert ("9 in bf16" if target.bf16_dot else "9 in float32") in recording.notes[-1]
    assert 1e-3 < errors[0] < 2e-2 and errors[1] < 1e-5


_GROWING = apply(tiny_model("qwen2"), HEADS)
install(_GROWING, dataclasses.replace(plan_of(_GROWING), grows_after=100))


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 140), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(0, 130),
    st.integers(0, 150),
)
def test_any_portions_padding_and_number_of_wanted_logits(portions, batch, padding, keep):
    tokens = random_tokens(batch, sum(portions))
    mask = torch.ones_like(tokens)
    mask[-1, :padding] = 0
    expected, start = uncaptured(_GROWING, tokens, attention_mask=mask), sum(portions[:-1])
    with all_captured():
        cache = in_portions(_GROWING, tokens[:, :start], portions[:-1], mask)[1] if start else None
        logits = _GROWING(
            tokens[:, start:], attention_mask=mask, **{CACHE: cache}, logits_to_keep=keep
        ).logits
    assert_near(logits, expected[:, start:][:, -keep:])


@both_numbers
@pytest.mark.parametrize("keep", [0, 1, 100])
def test_the_size_of_a_chunk_changes_nothing(is_int8, keep, monkeypatch):
    tokens, results = random_tokens(2, 330), []
    for chunk in (64, 512):
        monkeypatch.setattr(running, "CHUNK", chunk)
        with all_captured():
            results.append(converted(is_int8)[0](tokens, logits_to_keep=keep).logits)
    assert results[0].shape[1] == (keep or 330)
    # A sum in another order can flip a rounding, so int8 is held only to its own error.
    assert_near(*results, INT8_ERROR / 2 if is_int8 else 1e-5)


def test_a_step_is_one_launch_and_unwanted_tokens_skip_the_last_layer(monkeypatch):
    model, tokens, launches = in_int8(), random_tokens(1, 200), []
    with all_captured():
        cache = model(tokens)[CACHE]
        real = driver.JobList.run
        monkeypatch.setattr(
            driver.JobList, "run", lambda jobs, output: launches.append(jobs._jobs) or real(jobs, output)
        )
        model(tokens[:, :1], **{CACHE: cache})
        assert len(launches) == 1
        model(tokens, logits_to_keep=1)
    counts = [job.arguments.tokens for job in launches[1] if hasattr(job.arguments, "tokens")]
    assert counts == [200] * 5 + [1] * 4


def test_in_int8_a_token_never_changes_earlier_logits_or_another_rows():
    model, tokens = in_int8(heads=HEADS), random_tokens(2, 150)
    with all_captured():
        before = model(tokens).logits
        tokens[0, 101] = tokens[0, 101] % 500 + 1
        after = model(tokens).logits
    assert torch.equal(after[0, :101], before[0, :101]) and torch.equal(after[1], before[1])
    assert not torch.equal(after[0, 101], before[0, 101])


def test_outliers_in_one_channel_and_in_the_first_token():
    model, tokens = tiny_model(), random_tokens(1, 200).clamp(min=2)
    tokens[0, 0] = 1
    model.model.embed_tokens.weight.data[1, 5] *= 1e4
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        layer.input_layernorm.weight.data[3] *= 1e4
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight.data[:, 3] /= 1e4
        attention.k_proj.weight.data.view(2, 2, 8, -1)[:, :, 1] *= 1e4
        attention.q_proj.weight.data.view(4, 2, 8, -1)[:, :, 1] /= 1e4
        mlp.up_proj.weight.data[9] *= 1e4
        mlp.down_proj.weight.data[:, 9] /= 1e4
    expected = uncaptured(model, tokens)
    model = in_int8(model, calibration=torch.cat([tokens[0, :1], random_tokens(1, 200)[0]]))
    with all_captured():
        assert_near(model(tokens).logits, expected, INT8_ERROR)


@both_numbers
def test_zeros_stay_finite_and_nan_reaches_only_the_tokens_that_see_it(is_int8):
    model, tokens = tiny_model(), random_tokens(2, 140).clamp(min=3)
    model.model.layers[0].mlp.down_proj.weight.data[:9] = 0
    model.model.embed_tokens.weight.data[0], model.model.embed_tokens.weight.data[2] = 0, torch.nan
    tokens[:, :4], tokens[0, 130], tokens[1, 50] = 0, 2, 2
    mask = torch.ones_like(tokens)
    mask[1, 50] = 0
    with all_captured():
        logits, cache = in_portions(model := converted(is_int8, model, Full())[0], tokens, [139, 1], mask)
        assert logits[0, :130].isfinite().all() and logits[0, 130:].isnan().all()
        assert logits[1, :50].isfinite().all() and logits[1, 51:].isfinite().all()
        cache.crop(-11)
        assert in_portions(model, tokens[:, 129:130].repeat(1, 11), [1, 10], mask, cache)[0].isfinite().all()


@both_numbers
def test_beams_share_pages_and_find_what_they_do_without_a_cache(is_int8):
    model, tokens = converted(is_int8)[0], random_tokens(2, 60)
    options = {
        "attention_mask": torch.ones_like(tokens),
        "num_beams": 3,
        "max_new_tokens": 12,
        "min_new_tokens": 12,
    }
    with all_captured():
        found = model.generate(
            tokens, return_dict_in_generate=True, output_scores=True, length_penalty=0.0, **options
        )
    log_p = (
        uncaptured(model, found.sequences)[:, 59:-1].log_softmax(2).gather(2, found.sequences[:, 60:, None])
    )
    assert_near(found.sequences_scores, log_p.sum((1, 2)), 0.02 if is_int8 else 1e-5)


@both_numbers
@pytest.mark.parametrize(
    "copy_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["fork", "pickle"]
)
def test_copies_of_a_cache_never_write_to_each_other(is_int8, copy_of):
    model, tokens, other = converted(is_int8)[0], random_tokens(1, 160), random_tokens(1, 40)
    with all_captured():
        expected, _ = in_portions(model, tokens, [135, 10, 15])
        _, cache = in_portions(model, tokens[:, :135], [135])
        twins = [copy_of(cache), copy_of(cache)]
        first, _ = in_portions(model, tokens[:, 135:145], [10], cache=cache)
        in_portions(model, other, [40], cache=twins[0])
        in_portions(model, other[:, :1], [1], cache=twins[1])
        twins[1].crop(-20)
        in_portions(model, other, [40], cache=twins[1])
        second, _ = in_portions(copy_of(model), tokens[:, 145:], [15], cache=cache)
    assert torch.equal(torch.cat([first, second], 1), expected[:, 135:])


def test_windows_bound_the_cache_int8_quarters_it_and_a_refused_crop_changes_nothing():
    model, tokens = apply(tiny_model(), Window(40, sinks=2)), random_tokens(1, 500)
    with all_captured():
        short, long = (model(tokens[:, :count])[CACHE] for count in (244, 500))
        assert cache_bytes(short) == cache_bytes(long)
        with pytest.raises(ValueError, match="cannot take back 200"):
            long.crop(-200)
        long.crop(-32)
        logits = model(tokens[:, 468:], **{CACHE: long}).logits
        sizes = [cache_bytes(converted(flag, heads=Full())[0](tokens)[CACHE]) for flag in (False, True)]
    assert_near(logits, uncaptured(model, tokens)[:, 468:])
    assert sizes[1] / sizes[0] == (16 + 4) / (4 * 16)


@both_numbers
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_models_own_code_continues_a_captured_cache(is_int8, family):
    (model, tolerance), tokens = converted(is_int8, tiny_model(family)), random_tokens(2, 320)
    mask = torch.ones_like(tokens)
    mask[0, :70] = 0
    with all_captured():
        _, cache = in_portions(model, tokens[:, :300], [300], mask)
    with torch.no_grad():
        middle = model(
            tokens[:, 300:310], attention_mask=mask[:, :310], **{CACHE: cache}, output_hidden_states=True
        )
        last, _ = in_portions(model, tokens[:, 310:], [10], mask, cache)
    assert len(middle.hidden_states) == 3
    assert_near(
        torch.cat([middle.logits, last], 1),
        uncaptured(model, tokens, attention_mask=mask)[:, 300:],
        tolerance,
    )


def test_an_interrupted_call_leaves_the_cache_as_it_was(monkeypatch):
    model, tokens = apply(tiny_model(), Window(40, sinks=2)), random_tokens(1, 500)
    monkeypatch.setattr(running, "CHUNK", 64)
    real, calls = driver.JobList.run, itertools.count()

    def run(jobs, output):
        if next(calls) == 4:
            raise KeyboardInterrupt
        real(jobs, output)

    with all_captured():
        _, cache = in_portions(model, tokens[:, :100], [100])
        monkeypatch.setattr(driver.JobList, "run", run)
        with pytest.raises(KeyboardInterrupt):
            model(random_tokens(1, 400), **{CACHE: cache})
        logits, _ = in_portions(model, tokens[:, 100:], [400], cache=cache)
    assert_near(logits, uncaptured(model, tokens)[:, 100:])


def _greedy(model, tokens):
    return model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=30, min_new_tokens=30
    ).tolist()


def test_threads_share_one_model_from_its_first_call():
    prompts = [random_tokens(1, 20 + 30 * number) for number in range(6)]
    with ThreadPoolExecutor(3) as pool:
        model = in_int8(heads=HEADS)
        found = list(pool.map(lambda tokens: _greedy(model, tokens), prompts))
    with all_captured():
        assert found == [_greedy(model, tokens) for tokens in prompts]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
def test_a_forked_child_generates_the_same():
    model, tokens, context = in_int8(), random_tokens(1, 70), multiprocessing.get_context("fork")
    expected, results = _greedy(model, tokens), context.Queue()
    child = context.Process(target=lambda: results.put(_greedy(model, tokens)), daemon=True)
    child.start()
    assert results.get(timeout=120) == expected


def test_a_loss_tuples_and_no_cache():
    model, tokens = in_int8(), random_tokens(5, 100)
    with all_captured():
        whole = model(tokens, labels=tokens)
        loss, logits = model(tokens, labels=tokens, use_cache=False, return_dict=False)
    assert torch.equal(logits, whole.logits) and loss == whole.loss
    assert_near(
        loss, torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    )
