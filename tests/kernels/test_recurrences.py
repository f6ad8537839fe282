"""The kernels of hybrids and experts against their definitions, on every target that this CPU runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.matmul.panels import Stack
from twinyoke.kernels.cpu.matmul.streaming import StreamingProduct
from twinyoke.kernels.cpu.step import delta, rows, streams
from twinyoke.kernels.cpu.step.experts import ExpertProduct
from twinyoke.kernels.cpu.target import host_targets

on_every_target = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
seeded = settings(max_examples=15, deadline=None, derandomize=True)


def stack(array):
    return Stack(array.ctypes.data, 0, 0, array.strides[0])


@on_every_target
@given(tokens=st.integers(1, 70), early=st.integers(0, 70), forgetting=st.sampled_from([0.0, 0.1, 5.0, 1e4]))
@seeded
def test_the_delta_rule_in_chunks_and_steps(target, tokens, early, forgetting):
    chance, early, kernel = np.random.default_rng(tokens), min(early, tokens), delta.GatedDelta(1, 2, 32, 48)
    q, k, v = (chance.standard_normal((tokens, size)) for size in (32, 32, 96))
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    log_decay = -chance.random((tokens, 2)) * np.where(chance.random((tokens, 2)) < 0.2, forgetting, 0.01)
    rate, before = chance.random((tokens, 2)), chance.standard_normal((2, 32, 48)).astype(np.float32)
    x = np.roll(np.hstack([q, k, v, log_decay, rate]), -early, 0).astype(np.float32)
    out, after, kept = np.full((tokens, 96), np.nan, np.float32), np.full_like(before, np.nan), before.copy()
    table = np.array(
        [streams.Stream(tokens, early, tokens - early, 0, before.ctypes.data, after.ctypes.data)]
    )
    arguments = streams.Arguments(table.ctypes.data, x.ctypes.data, x.shape[1], out.ctypes.data, 96, 0)
    threads.run([threads.Job(jit.load(kernel, target), 2, arguments)], 2)
    for head, columns in enumerate((slice(48), slice(48, 96))):
        expected, state = delta.reference(q, k, v[:, columns], log_decay[:, head], rate[:, head], kept[head])
        np.testing.assert_allclose(np.roll(out, early, 0)[:, columns], expected, atol=5e-5)
        np.testing.assert_allclose(after[head], state, atol=1e-5)
    assert np.array_equal(before, kept)


@on_every_target
@pytest.mark.parametrize("transposed", [False, True])
@given(tokens=st.integers(1, 256), experts=st.sampled_from([3, 40]), workers=st.integers(1, 3))
@seeded
def test_a_product_with_experts(target, transposed, tokens, experts, workers):
    chance = np.random.default_rng(tokens)
    weights, x = (chance.standard_normal(shape, np.float32) for shape in ((experts, 70, 21), (tokens, 3, 21)))
    choices = chance.random((tokens, experts)).argsort(1)[:, :3]
    stored, numbers = (
        np.ascontiguousarray(weights.swapaxes(1, 2) if transposed else weights),
        choices.astype(np.float32),
    )
    out, kernel = (
        np.full((tokens, 3, 70), np.nan, np.float32),
        ExpertProduct(StreamingProduct("float32", transposed, 21), 70, 3, False),
    )
    operands = stack(x), stack(numbers), tokens, stack(out)
    threads.run(
        [kernel.job(stored.ctypes.data, stored[0].nbytes, experts, *operands, workers, target)], workers
    )
    np.testing.assert_allclose(out, np.einsum("tjod,tjd->tjo", weights[choices], x), atol=1e-5)


@on_every_target
@given(st.lists(st.floats(width=32), min_size=11, max_size=11))
@seeded
def test_a_router_s_choices_are_distinct_and_in_range_whatever_the_scores(target, scores):
    x, out = np.array(scores, np.float32), np.empty(8, np.float32)
    kernel = jit.load(rows.RowProgram((None, None), (rows.Largest(0, 11, 4, 1),)), target)
    slots = rows.Slot(x.ctypes.data, 0), rows.Slot(out.ctypes.data, 0)
    threads.run([threads.Job(kernel, 1, (rows.Arguments(1, 1), *slots))], 1)
    choices = out[4:].astype(int)
    assert len(set(choices)) == 4 and np.array_equal(x[choices], out[:4], equal_nan=True)
    assert np.isnan(x).any() or np.array_equal(out[:4], np.sort(x)[:-5:-1])
