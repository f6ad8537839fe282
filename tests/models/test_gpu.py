"""Converted models on the GPU kernels."""

from unittest.mock import Mock

import pytest
import torch
from support import assert_near, needs_cuda
from tiny import CACHE, random_tokens, tiny_model
from transformers import DynamicCache

from twinyoke.attention import Full, Linear, Window, dispatch
from twinyoke.kernels.gpu import target
from twinyoke.models import apply

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton")]

PLAN = [
    [Window(5, sinks=2), Linear("elu"), Linear(), Linear()],
    [Window(9), Window(3, sinks=1), Full(), Window(4)],
]


def padded_batch(tokens):
    mask = torch.ones(2, tokens, dtype=torch.long)
    mask[0, :7] = 0
    return {"input_ids": random_tokens(2, tokens), "attention_mask": mask}


@pytest.mark.parametrize("family", ["llama", "gpt_neo", "gemma2"])
@torch.no_grad()
def test_full_heads_give_the_original_logits(family):
    model, batch = tiny_model(family), padded_batch(70)
    expected, real = model(**batch).logits, batch["attention_mask"] == 1
    assert_near(apply(model, Full())(**batch).logits[real], expected[real])


@torch.no_grad()
def test_tokens_through_the_cache_equal_all_at_once():
    model, tokens, cache = apply(tiny_model(), PLAN), random_tokens(2, 142), DynamicCache()
    logits = [model(part, **{CACHE: cache}).logits for part in tokens.split([100, 1, 1, 40], 1)]
    assert_near(torch.cat(logits, 1), model(tokens, use_cache=False).logits)


def test_beam_search_is_the_same_without_the_cache():
    model, batch = apply(tiny_model(), PLAN), padded_batch(20)
    cached, uncached = (
        model.generate(**batch, max_new_tokens=4, num_beams=2, use_cache=on) for on in (True, False)
    )
    assert torch.equal(cached, uncached)


@pytest.mark.parametrize(("plan", "use_cache"), [(PLAN, False), (PLAN[1], True)])
def test_training_takes_the_kernels(plan, use_cache, triton, monkeypatch):
    model, batch = apply(tiny_model(), plan), padded_batch(40)

    def gradients():
        loss = model(**batch, labels=batch["input_ids"], use_cache=use_cache).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    ours = gradients()
    assert not triton
    monkeypatch.setattr(target, "HAS_TRITON", False)
    assert dispatch.path_name(model.device) == "portable"
    assert_near(ours, gradients())
    triton.clear()


@torch.no_grad()
def test_no_value_is_read_while_a_graph_is_captured(monkeypatch):
    model, batch = apply(tiny_model(), PLAN), padded_batch(20)
    calls = [batch, {"input_ids": batch["input_ids"], "use_cache": False}]
    expected = [model(**call).logits for call in calls]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with monkeypatch.context() as patch:
        for owner, name in [(torch.Tensor, "__bool__"), (torch.Tensor, "item"), (torch, "equal")]:
            patch.setattr(owner, name, Mock(side_effect=AssertionError("a value was read")))
        found = [model(**call).logits for call in calls]
    assert all(map(torch.equal, found, expected))


@needs_cuda
@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_a_cuda_graph_captures_a_forward_pass(use_cache):
    model = apply(tiny_model(num_key_value_heads=4), [Full(), Window(8), Full(), Linear()])
    batch, graph = padded_batch(300), torch.cuda.CUDAGraph()
    expected = model(**batch, use_cache=use_cache).logits
    with torch.cuda.graph(graph):
        logits = model(**batch, use_cache=use_cache).logits
    graph.replay()
    assert_near(logits, expected)
