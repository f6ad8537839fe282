import pytest
import safetensors.torch
import torch
from support import assert_near

from twinyoke.attention import Linear, MixedAttention, Window
from twinyoke.attention.reference import attend_reference
from twinyoke.planning import plan_attention


@pytest.mark.parametrize("causal", [True, False])
def test_its_output_and_gradients_are_the_references(causal):
    layer = MixedAttention(96, 4, window=9, sinks=1, kv_heads=2, causal=causal)
    assert layer.heads == [Window(9, 1), *[Linear()] * 3]
    x, mask = torch.randn(2, 70, 96), torch.arange(70) < torch.tensor([[70], [41]])
    q, k, v = (
        projection(x).view(2, 70, -1, 24).transpose(1, 2)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    heads = attend_reference(q, k, v, layer.heads, causal=causal, key_mask=mask)
    results = [layer(x, mask), layer.out_proj(heads.float().transpose(1, 2).flatten(2))]
    assert_near(*results)
    weights = [projection.weight for projection in layer.children()]
    for found, wanted in zip(
        *(torch.autograd.grad(out.square().sum(), weights) for out in results), strict=True
    ):
        assert_near(found, wanted)


def test_auto_is_the_planners_split():
    layer = MixedAttention(1024, 16, window_share="auto", window=64, causal=False, machine="gaudi1")
    planned = plan_attention(heads=16, dim=64, tokens=4096, window=64, causal=False, machine="gaudi1")
    assert 0 < layer.heads.count(Window(64)) == planned.chosen.window_heads < 16


def test_the_split_and_redrawn_features_travel_in_the_state_dict():
    layer, x = MixedAttention(96, 4, window_share=0.5, window=9), torch.randn(1, 30, 96)
    before = layer(x)
    layer.redraw_features()
    assert not torch.allclose(layer(x), before, atol=1e-3)
    other = MixedAttention(96, 4, window_share="auto", window=9)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    assert torch.equal(other(x), layer(x))
    layer.redraw_features(0)
    assert torch.equal(layer(x), before)


def test_a_state_of_format_1_loads():
    layer = MixedAttention(96, 4)
    layer.load_state_dict(layer.state_dict() | {"_extra_state": torch.tensor([1, 3, 77])})
    assert layer.heads == [*[Window(128)] * 3, Linear(seed=77)]
    with pytest.raises(ValueError, match="format 1"):
        layer.set_extra_state(torch.tensor([2, 3, 77]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"heads": 5}, "divide"),
        ({"heads": 0}, "heads"),
        ({"kv_heads": 3}, "divide"),
        ({"window_share": 3}, "0 to 1"),
        ({"window_share": "auto", "tail": 16}, "give a share"),
        ({"causal": False, "tail": 16}, "only a causal"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        MixedAttention(96, **({"heads": 4} | options))


def test_it_compiles_with_its_gradients():
    layer, x = MixedAttention(96, 4, window=9), torch.randn(1, 30, 96, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_near(*(torch.autograd.grad(module(x).square().sum(), x)[0] for module in (compiled, layer)))
