import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.ggml.devices.device import Op, Tensor, Window
from twinyoke.ggml.devices.on_torch import OnTorch
from twinyoke.ggml.devices.tile import Tile
from twinyoke.ggml.devices.tiles import Tiled


def described(shape):
    return Tensor("", "f32", tuple(shape), (0, 0, 0, 4), 1, 4, 0, "", None)


def test_a_tile_is_four_row_major_faces_padded_with_zeros():
    x = torch.arange(1.0, 1 + 20 * 40).reshape(1, 1, 20, 40)
    memory = Tiled.of(x, torch.float32).faces.flatten()
    assert len(memory) == 2 * 32 * 32
    corners = [memory[at] for at in (0, 16, 256, 512, 768, 1024)]
    assert corners == [x[0, 0, *at] for at in ((0, 0), (1, 0), (0, 16), (16, 0), (16, 16), (0, 32))]
    assert memory.count_nonzero() == x.numel()


def test_bfloat8_b_shares_an_exponent_among_16_and_rounds_ties_to_even():
    x = torch.zeros(1, 1, 1, 17)
    x[..., :6], x[..., 16] = torch.tensor([64, 0.5, 1.5, -2.5, 3.3, 127.9]), 0.5
    tiled = Tiled.of(x, None)
    assert tiled.bytes == 1088
    assert tiled.logical().flatten().tolist() == [64, 0, 2, -2, 3, 127, *[0] * 10, 0.5]


@pytest.mark.parametrize("device", [Tile("float32"), Tile(), OnTorch("cpu")], ids=lambda device: device.name)
@given(st.lists(st.sampled_from([1, 2, 5, 33]), min_size=4, max_size=4), st.permutations(range(4)))
def test_any_layout_crosses_both_ways_and_any_view_is_the_hosts(device, shape, order):
    host = np.random.default_rng(0).integers(-100, 100, shape).astype(np.float32)
    view = host.transpose(order)
    into = np.full_like(view, np.nan)
    device.download(device.upload(view, described(view.shape)), into)
    assert np.array_equal(into, view)
    window = Window(view.shape, tuple(stride // 4 for stride in view.strides), 0)
    op = Op("VIEW", (described(shape),), described(view.shape), {"window": window})
    value = device.run(op, [device.upload(host, described(shape))])
    host[...] = 0
    device.download(value, plain := np.empty(view.shape, np.float32))
    assert np.array_equal(plain, into)


def test_bfloat16_refuses_an_exponential_whose_overflow_rounding_would_hide():
    x = torch.tensor(88.74)
    assert x.exp().isinf() and x.bfloat16().exp().isfinite()
    tensor = Tensor("", "f32", (1, 1, 1, 1), (4, 4, 4, 4), 1, 4, 0, "", None)
    op = Op("EXP", (tensor,), tensor, {})
    assert "overflow" in Tile().refuses(op) and Tile("float32").refuses(op) is None
