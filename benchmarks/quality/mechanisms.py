"""The four kinds of attention, put into a transformers model."""

import functools

import torch
import torch.nn.functional as F

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.api import attend_checked
from twinyoke.models import apply
from twinyoke.models.families import family_of, head_counts, layers_of

NAMES = ("softmax", "performer", "bigbird", "mix")


@functools.lru_cache(maxsize=256)
def big_bird_mask(tokens, window, causal, seed):
    """[queries, keys]: the window, 2 global tokens, and a quarter as many random keys as the window has."""
    i, j = torch.arange(tokens)[:, None], torch.arange(tokens)
    # A query's draws do not depend on the length, so padding a batch changes little.
    draws = torch.rand(tokens, max(1, window // 4), generator=torch.Generator().manual_seed(seed))
    mask = ((i - j < window) if causal else (i - j).abs() <= window // 2) | (i < 2) | (j < 2)
    mask.scatter_(1, (draws * (i + 1 if causal else tokens)).long(), True)
    return mask & (j <= i) if causal else mask


def big_bird(window, seed, q, k, v, heads, causal, scale, key_mask, *_):
    """As a dense mask, since only its quality is measured."""
    mask = big_bird_mask(q.shape[2], window, causal, seed).to(q.device)
    mask = mask if key_mask is None else mask & key_mask[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def without_class_token(q, k, v, heads, causal, scale, key_mask, softcap, *_):
    return attend_checked(q, k, v, heads, causal, scale, key_mask, softcap)


def give_attention(model, name, options, seed, last=None):
    """To the `last` layers, or to all. The mix has the paper's 3 windows in 16 heads if causal, else 4."""
    layers, heads = layers_of(model), head_counts(model.config)[0]
    windows = max(1, int(heads * (3 if family_of(model.config).causal else 4) / 16 + 0.5))
    first = max(0, len(layers) - (last or len(layers)))

    def kinds(index):
        if index < first or name in ("softmax", "bigbird"):
            return [Full()] * heads
        count = windows if name == "mix" else 0
        linear = Linear(features=options.features, seed=1000 * seed + index)
        return [Window(options.window)] * count + [linear] * (heads - count)

    apply(model, [kinds(index) for index in range(len(layers))])
    for index, layer in enumerate(layers[first:], first):
        # The paper gives the class token no exact attention, as `apply` would.
        sparse = functools.partial(big_bird, options.window, 1000 * seed + index)
        layer.attention.twinyoke.attend = sparse if name == "bigbird" else without_class_token
    return model.to(options.device)
