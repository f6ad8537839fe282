"""One flash loop serves `attend` and ggml, so a mask that spells out a window must give that window."""

import dataclasses
import math

import emulated
import pytest
import torch

from twinyoke.attention import Window, attend, dispatch
from twinyoke.attention.reference import attend_reference
from twinyoke.ggml.devices import host
from twinyoke.ggml.devices.device import Op, Tensor
from twinyoke.kernels.cpu.matmul import microkernel
from twinyoke.kernels.cpu.target import host_target

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@pytest.fixture(autouse=True, params=["as it is", "with bf16 dots"])
def cpu(request, monkeypatch, tmp_path):
    """The loop has a branch for a bf16 dot instruction. Emulating that runs the branch on any CPU."""

    if request.param == "with bf16 dots":
        monkeypatch.setenv("TWINYOKE_CACHE", str(tmp_path))
        monkeypatch.setattr(microkernel, "_multiply_add", emulated.multiply_add)
        for module in (host, dispatch):
            monkeypatch.setattr(
                module, "host_target", lambda: dataclasses.replace(host_target(), bf16_dot="emulated")
            )


def described(x):
    strides = tuple(stride * x.itemsize for stride in x.stride())
    return Tensor("", TYPES[x.dtype], tuple(x.shape), strides, 1, x.itemsize, x.data_ptr(), "", None)


def under_mask(q, k, v, window):
    distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    mask = torch.where((distance >= 0) & (distance < window), 0, -math.inf).half()[None, None]
    out = torch.full((len(q), q.shape[2], q.shape[1], v.shape[3]), math.nan)
    inputs = (*map(described, (q, k, v, mask)), None, None)
    op = Op("FLASH_ATTN_EXT", inputs, described(out), {"scale": 0.2, "max_bias": 0.0, "softcap": 0.0})
    host.Host().repeat(0, lambda: op, 2)
    return out.transpose(1, 2)


@pytest.mark.parametrize(("queries", "keys", "window"), [(70, 301, 1000), (333, 333, 41), (5, 17, 3)])
@pytest.mark.parametrize("dtype", TYPES, ids=TYPES.values())
def test_a_mask_is_as_accurate_as_the_band_that_it_spells_out(dtype, queries, keys, window):
    """In bfloat16 both round the weights, where the CPU has a dot instruction for it."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, queries, 24).to(dtype), torch.randn(2, 2, 2, keys, 24).to(dtype)
    expected = attend_reference(q, k, v, Window(window), scale=0.2)
    band_error = (attend(q, k, v, Window(window), scale=0.2) - expected).abs().max()
    assert (under_mask(q.float(), k, v, window) - expected).abs().max() <= band_error + 1e-6


def test_queries_are_rounded_for_a_bfloat16_cache_and_never_truncated():
    """The first two keys tie unless q's first half is just over 1. Truncation would make it 1."""
    q, (k, v) = torch.ones(1, 1, 2, 24), torch.zeros(2, 1, 1, 3, 24)
    q[..., :12] = 1 + 2**-7 - 2**-16
    k[:, :, 0, :12], k[:, :, 1, 12:], v[:, :, 0] = 8, 8, 1
    found = under_mask(q, k.bfloat16(), v.bfloat16(), 3)
    torch.testing.assert_close(
        found.double(), attend_reference(q, k, v, Window(3), scale=0.2), atol=3e-3, rtol=0
    )
