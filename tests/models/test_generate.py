import copy

import pytest
import torch
from support import assert_near
from tiny import CACHE, CONFIGS, random_tokens, tiny_model
from transformers import DynamicCache

from twinyoke.attention import Full, Linear, Window
from twinyoke.models import apply
from twinyoke.models.cache import cache_bytes

PLAN = [
    [Window(5, sinks=2), Linear("elu"), Linear(), Linear()],
    [Window(9), Window(3, sinks=1), Full(), Window(4)],
]
some_families = pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neo", "gemma2"])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def generate(model, tokens, count=12, **options):
    torch.manual_seed(1)
    options.setdefault("attention_mask", torch.ones_like(tokens))
    return model.generate(tokens, max_new_tokens=count, min_new_tokens=count, **options)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("portions", [[5, 3], [100, 1, 1, 40]])
def test_tokens_through_the_cache_equal_all_at_once(family, portions):
    model, tokens = apply(tiny_model(family), PLAN), random_tokens(2, sum(portions))
    cache = DynamicCache()
    logits = [model(part, **{CACHE: cache}).logits for part in tokens.split(portions, 1)]
    assert_near(torch.cat(logits, 1), model(tokens, use_cache=False).logits)


@some_families
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 3, "num_return_sequences": 3}],
    ids=["greedy", "sampling", "beams"],
)
def test_generation_is_the_same_without_the_cache(family, options):
    model, tokens = apply(tiny_model(family), PLAN), random_tokens(2, 65)
    mask = torch.ones_like(tokens)
    mask[0, :7] = 0
    cached, uncached = (
        generate(model, tokens, attention_mask=mask, use_cache=on, **options) for on in (True, False)
    )
    assert torch.equal(cached, uncached)


@some_families
def test_full_heads_generate_what_the_original_does(family):
    model, tokens = tiny_model(family), random_tokens(2, 30)
    expected = generate(model, tokens, 60, num_beams=2)
    assert torch.equal(generate(apply(model, Full()), tokens, 60, num_beams=2), expected)


@some_families
def test_a_left_padded_row_generates_what_it_does_alone(family):
    model, tokens = apply(tiny_model(family), PLAN), random_tokens(2, 100)
    mask = torch.ones_like(tokens)
    mask[0, :97] = 0
    assert torch.equal(
        generate(model, tokens, 40, attention_mask=mask)[0, 97:], generate(model, tokens[:1, 97:], 40)[0]
    )


@some_families
def test_a_second_turn_on_the_same_cache_or_a_copy(family):
    model, cache = apply(tiny_model(family), PLAN), DynamicCache()
    first = generate(model, random_tokens(1, 90), **{CACHE: cache})
    tokens = torch.cat([first, random_tokens(1, 9)], 1)
    expected = generate(model, tokens)
    assert torch.equal(generate(model, tokens, **{CACHE: copy.deepcopy(cache)}), expected)
    assert torch.equal(generate(model, tokens, **{CACHE: cache}), expected)
    cache.reset()
    assert torch.equal(generate(model, tokens, **{CACHE: cache}), expected)


def test_speculative_decoding():
    model, tokens = apply(tiny_model(), PLAN[1]), random_tokens(1, 20).repeat(1, 5)
    expected = generate(model, tokens, 50)
    assert torch.equal(generate(model, tokens, 50, prompt_lookup_num_tokens=6), expected)
    assistant = apply(tiny_model(), Window(6, sinks=1))
    assert torch.equal(generate(model, tokens, 50, assistant_model=assistant), expected)


def test_the_cache_of_windows_and_linear_heads_does_not_grow():
    model = apply(tiny_model(), PLAN[0])
    short, long = (cache_bytes(model(random_tokens(1, count))[CACHE]) for count in (100, 500))
    assert short == long < cache_bytes(tiny_model()(random_tokens(1, 100))[CACHE])


def test_a_cache_from_elsewhere_is_refused():
    stock, model, tokens = tiny_model(), apply(tiny_model(), PLAN), random_tokens(1, 9)
    with pytest.raises(ValueError, match="another attention plan"):
        model(tokens, **{CACHE: stock(tokens)[CACHE]})
    with pytest.raises(ValueError, match="another attention plan"):
        apply(tiny_model(), Full())(tokens, **{CACHE: model(tokens)[CACHE]})
    with pytest.raises(ValueError, match="filled by a converted model"):
        stock(tokens, **{CACHE: model(tokens)[CACHE]})
    with pytest.raises(ValueError, match="DynamicCache"):
        generate(model, tokens, cache_implementation="static")


def test_masking_a_cached_token_afterwards_is_refused():
    model, tokens = apply(tiny_model(), PLAN), random_tokens(1, 3)
    cache = model(tokens)[CACHE]
    with pytest.raises(ValueError, match="must not change"):
        model(tokens, attention_mask=torch.tensor([[1, 0, 1, 1, 1, 1]]), **{CACHE: cache})
