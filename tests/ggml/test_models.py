"""Whole models on each device, against ggml's CPU."""

import functools

import numpy as np
import pytest
import scipy.special
from with_llama import EXAMPLE, smollm2

from twinyoke.ggml.calibration import HostCalibration, _OpKind, kernel_profile
from twinyoke.ggml.model import Model
from twinyoke.ggml.registration import open_runner
from twinyoke.ggml.report import report
from twinyoke.ggml.watching import error_of
from twinyoke.io.text import bundled_text

pytestmark = pytest.mark.llama
LAYERS = 31
"""SmolLM2's 30 blocks, and the output, which llama.cpp counts as a layer."""


def perplexity(kind, count, device=None, layers=None):
    runner = device and open_runner(device)
    with Model(smollm2(kind), runner, layers=layers) as model, model.context(count) as context:
        tokens = model.encode(bundled_text()[5000:15000])[:count]
        if runner:
            runner.ran = set()
        logits = context.feed(tokens[:-1], every=True)
        assert not runner or runner.ran or layers == 0
    return np.exp(-scipy.special.log_softmax(logits, 1)[np.arange(count - 1), tokens[1:]].mean())


cpu_perplexity = functools.cache(perplexity)


def assert_coherent(kind, limit, device, layers=None):
    """Rounding alone moves a token's loss by about 0.1 either way, so a tighter limit needs more tokens."""
    count = round((0.32 / limit) ** 2)
    assert perplexity(kind, count, device, layers) == pytest.approx(cpu_perplexity(kind, count), rel=limit)


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0", "q4_k_m"])
def test_perplexity_on_the_host(kind):
    assert_coherent(kind, 0.01, "host:always")


@pytest.mark.parametrize("layers", [LAYERS // 2, LAYERS])
@pytest.mark.parametrize(("device", "limit"), [("cpu", 0.01), ("tile", 0.02)])
def test_perplexity_with_half_or_all_of_the_layers_offloaded(device, limit, layers):
    assert_coherent("q8_0", limit, device, layers)


@pytest.mark.parametrize(("device", "limit"), [(EXAMPLE, 0.01), ("tile:bfloat8_b", 0.02)])
def test_perplexity_on_other_devices(device, limit):
    assert_coherent("q8_0", limit, device)


def logits(path, runner, flash=None, layers=None, count=530):
    """Of a prompt, which by default crosses a batch, and of three decode steps."""
    tokens = np.random.default_rng(0).integers(0, 256, count).tolist()
    with Model(path, runner, layers=layers) as model, model.context(count, flash=flash) as context:
        return np.concatenate(
            [context.feed(tokens[:-3], every=True), *(context.feed([token]) for token in tokens[-3:])]
        )


@pytest.mark.parametrize("layers", range(LAYERS + 1))
@pytest.mark.parametrize(("device", "limit"), [("cpu", 0.04), ("tile", 0.05)])
def test_logits_at_every_cut(tiny, device, limit, layers):
    """A narrow model as deep as SmolLM2. With random weights, perplexity would hardly show wrong logits."""
    path, runner = tiny("llama", "q8_0", layers=LAYERS - 1), open_runner(device)
    runner.ran = set()
    assert error_of(logits(path, runner, layers=layers, count=70), logits(path, None, count=70)) < limit
    assert runner.ran or layers == 0


@pytest.mark.parametrize("family", ["llama", "gemma", "qwen2"])
@pytest.mark.parametrize(("device", "limit"), [("host:always", 0.005), ("cpu", 0.005), ("tile", 0.03)])
def test_the_three_families_match_in_logits(tiny, family, device, limit):
    assert error_of(logits(tiny(family), open_runner(device)), logits(tiny(family), None)) < limit


@pytest.mark.parametrize("family", ["llama", "gemma", "qwen2"])
def test_the_tile_device_rejects_no_op_of_the_three_families(tiny, family):
    with Model(tiny(family, "q8_0"), open_runner("tile")) as model:
        result = report(model, 40)
    assert not result.rejected and result.emulated
    assert {"MUL_MAT", "ROPE", "SOFT_MAX", "SET_ROWS", "GET_ROWS"} <= {row.op for row in result.taken}
    assert result.splits == 2  # llama.cpp looks the embeddings up on the CPU.


@pytest.mark.parametrize("op", ["MUL_MAT", "ROPE", "SOFT_MAX", "SET_ROWS", "CONT", "ADD", "RMS_NORM", "GLU"])
@pytest.mark.parametrize("side", ["only", "exclude"])
def test_any_op_may_be_on_the_other_side_of_the_boundary(tiny, op, side):
    result = logits(tiny(), open_runner("tile:float32", **{side: op}), flash=False)
    assert error_of(result, logits(tiny(), None, flash=False)) < 0.005


@pytest.mark.parametrize("device", ["cpu", "tile"])
def test_weights_and_the_cache_stay_on_the_device(tiny, device):
    with Model(tiny(), open_runner(device)) as model:
        step = report(model, 1)
    assert step.bytes_up < 4096
    assert (step.downloads, step.bytes_down) == (2, (128 + 256) * 4)  # The last norm and the logits.


def test_the_host_takes_prefill_and_leaves_decode_with_a_reason(monkeypatch):
    """With given rates, since measured ones would depend on what else the machine is doing."""
    profile = kernel_profile("given", {1: 5e10, 64: 6e10}, {1: 1e10, 64: 2e11}, 2e-5)
    monkeypatch.setattr(HostCalibration, "_load_profile", lambda self, kind: profile)
    with Model(smollm2("q8_0"), open_runner("host"), threads=2) as model:
        prefill, decode = report(model, 512), report(model, 1)
    assert {row.op: row.count for row in prefill.taken}["MUL_MAT"] > 100
    assert "FLASH_ATTN_EXT" in {row.op for row in [*prefill.taken, *prefill.rejected]}
    assert "no gain" in next(row.reason for row in decode.rejected if row.op == "MUL_MAT")
    assert prefill.bytes_up == prefill.bytes_down == 0


def test_the_host_measures_both_kernels_at_every_size():
    profile = open_runner("host").calibration._measure(_OpKind(("q8_0",)))
    for processor in profile.processors:
        rates = processor.engines[0].rates["matmul"]["float32"]
        assert list(rates) == [1, 4, 16, 64, 256] and all(1e6 < rate < 1e14 for rate in rates.values())
