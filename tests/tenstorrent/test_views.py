import math
import random

import pytest
import torch

from twinyoke.devices.tenstorrent import Card
from twinyoke.ggml.devices.device import Window
from twinyoke.ggml.devices.stack_views import View, dense, gather
from twinyoke.kernels.tenstorrent.language import ttnn


def random_view(choose, x):
    """Heads are split off the rows, and then axes are cut and permuted, mostly at the edges of tiles."""
    size = choose([size for size in (8, 32, 64, x.shape[3]) if x.shape[3] % size == 0])
    view = choose([x, x.view(x.shape[1], x.shape[2], -1, size)])
    for axis, extent in enumerate(view.shape):
        start = choose([start for start in (0, 0, 0, 0, 1, 32) if start < extent])
        view = view.narrow(axis, start, min(extent - start, choose([1, 5, 32, 32, 999, 999, 999])))
    return view.permute(choose([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (1, 0, 2, 3), (0, 2, 3, 1)]))


def test_a_view_is_gathered_whole_with_zero_padding_or_not_at_all():
    card, choose, gathered = Card((2, 1)), random.Random(0).choice, 0
    for _ in range(500):
        x = 1 + torch.rand(1, choose([1, 2]), choose([1, 7, 32, 40, 64]), choose([8, 32, 40, 64, 128]))
        view = random_view(choose, x)
        a, b, rows, columns = view.shape
        shape = choose([(a, b, rows, columns), (1, a, b, rows * columns), (1, 1, a * b * rows, columns)])
        window = Window(tuple(view.shape), view.stride(), view.storage_offset())
        if stack := gather(card, View(card.upload(x), window), shape):
            gathered += 1
            assert torch.equal(card.download(stack), view.reshape(shape))
            assert ttnn.to_torch(stack.tensor).count_nonzero() == math.prod(shape)
    assert gathered > 100


@pytest.mark.parametrize("tokens", [1, 5, 32, 70])
def test_heads_are_split_and_joined_on_the_card(tokens):
    card, x = Card(), torch.randn(1, 1, tokens, 3 * 64)
    heads = Window((1, 3, tokens, 64), (0, 64, 3 * 64, 1), 0)
    split = gather(card, View(card.upload(x), heads), heads.shape)
    assert torch.equal(card.download(split), x.view(1, tokens, 3, 64).transpose(1, 2))
    by_token = Window((1, tokens, 3, 64), (0, 64, tokens * 64, 1), 0)
    assert torch.equal(card.download(gather(card, View(split, by_token), tuple(x.shape))), x)


def test_a_reshape_that_keeps_the_tiles_moves_nothing():
    card = Card()
    stack = card.upload(torch.randn(2, 3, 32, 40))
    assert gather(card, View(stack, dense((1, 1, 192, 40))), (1, 1, 192, 40)).tensor is stack.tensor
