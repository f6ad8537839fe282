"""Helpers for tests of the captured model."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from tiny import CACHE, tiny_model

from twinyoke.attention import Full
from twinyoke.kernels.cpu.target import host_int8_target
from twinyoke.models import apply
from twinyoke.models.engine.capture import graph_of
from twinyoke.models.engine.dispatch import captured_part
from twinyoke.models.evaluate.running import evaluating
from twinyoke.models.evaluate.sample import Sample
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of
from twinyoke.models.search.rounding import calibrate
from twinyoke.runtime import record

needs_int8 = pytest.mark.skipif(host_int8_target() is None, reason="this CPU cannot multiply bytes")
INT8_ERROR = 0.06
"""Of a tiny model's logits. Each int8 product loses 0.01, and its large random weights amplify that."""


def in_int8(model=None, heads=Full(), products="w8a8", attention="int8", calibration=None):  # noqa: B008
    """Every product and attention in one format. `calibration` is tokens to take smoothing constants from."""
    model = apply(model or tiny_model(), heads)
    graph = graph_of(captured_part(model))
    formats = {node.name: products for node in graph.roundable_products if products}
    formats |= {node.name: attention for node in graph.roundable_attentions if attention}
    with evaluating(model):
        smoothing = {} if calibration is None else calibrate(model, graph, [Sample.of_text(calibration)])
    install(model, dataclasses.replace(plan_of(model), formats=formats, smoothing=smoothing))
    return model


@contextmanager
def all_captured():
    """No call inside may fall back."""
    with record() as recording, torch.no_grad():
        yield recording
    assert recording.notes and all(
        "the captured model runs" in note or "blocks are" in note for note in recording.notes
    ), recording.notes
    assert any("the captured model runs" in note for note in recording.notes)


def uncaptured(model, tokens, **options):
    """The logits of the model's own code, under its plan's heads."""
    with torch.enable_grad():
        return model(tokens, use_cache=False, **options).logits.detach()


def in_portions(model, tokens, portions, mask=None, cache=None):
    """The logits, and the cache."""
    parts, stop = [], 0 if cache is None else int(cache.get_seq_length())
    for part in tokens.split(portions, 1):
        stop += part.shape[1]
        output = model(part, attention_mask=None if mask is None else mask[:, :stop], **{CACHE: cache})
        parts.append(output.logits)
        cache = output[1]
    return torch.cat(parts, 1), cache
