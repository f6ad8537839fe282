"""Helpers that several test files share."""

import subprocess
import sys
import textwrap

import pytest
import torch

from twinyoke.attention import Full, Linear, Window

KINDS = [Full(), Window(20), Window(7, sinks=3), Linear(), Linear("elu")]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 1e-2}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def qkv(queries, keys=None, *, batch=2, heads=2, kv_heads=None, dim=24, value_dim=None, dtype=torch.float32):
    keys, kv_heads = keys or queries, kv_heads or heads
    shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)]
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def assert_near(result, expected, tolerance=None):
    """In relative norm, by default within what is promised for the result's dtype."""
    assert result.shape == expected.shape
    error = (result.double() - expected.double()).norm()
    assert error <= (tolerance or TOLERANCE[result.dtype]) * expected.double().norm()


def run_python(program, **options):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done
