"""Every Triton kernel compiles for Ampere and Hopper in every tile, and fits their shared memory."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from twinyoke.kernels.gpu import target
from twinyoke.kernels.gpu.attention import tiles

pytestmark = pytest.mark.skipif(not target.HAS_TRITON, reason="Triton is not installed")

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
SMALLEST_SHARED_BYTES = 99 << 10
"""Of the GPUs that take sm_80's code: the GeForce 30 and 40 series, the A10, the L4 and their kin."""


@pytest.fixture(scope="module")
def compiled():
    """In other processes, because one that has the interpreter cannot compile."""

    def compile_for(capability):
        command = [sys.executable, Path(__file__).parents[1] / "ahead_of_time.py", str(capability)]
        env = os.environ | {"TRITON_INTERPRET": "0"}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=3000, check=False)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_shared_memory(compiled, capability):
    assert [own for own in compiled[capability] if own["shared"] > SHARED_BYTES[capability]] == []


def test_all_but_large_linear_heads_fit_the_smallest_gpus(compiled):
    assert {own["group"] for own in compiled[80] if own["shared"] > SMALLEST_SHARED_BYTES} <= {"large linear"}
    assert SHARED_BYTES[80] == tiles.LARGE_LINEAR_SHARED_BYTES


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_whole_table_was_compiled(compiled, capability):
    def found(kernel, *fields):
        return {
            tuple(map(own["tile"].get, fields)) for own in compiled[capability] if own["kernel"] == kernel
        }

    kernels = {"decode": "decode", "queries": "query_gradients", "keys": "key_gradients"}
    for name, by_size in tiles.SOFTMAX.items():
        listed = {(dim, *tile) for by_dim in by_size.values() for dim, tile in by_dim.items()}
        assert listed <= found(kernels.get(name, "forward"), "dim", "queries", "keys", "warps", "stages")
    listed = {tile for by_dtype in tiles.LINEAR.values() for tile in by_dtype.values()}
    assert listed | {tiles.LARGE_TILE} == found("sweep", "tokens", "warps")
    helpers = [own for own in compiled[capability] if not own["matrix_units"] and own["case"] != "every_op"]
    assert {own["kernel"] for own in helpers} == {"find_extents", "merge", "row_dots"}


def test_another_length_compiles_nothing(compiled):
    assert {own["case"] for own in compiled[90] if own["group"] == "usual"} == {0}


def test_each_fused_operator_compiles_once_for_any_rows(compiled):
    fused = Counter((own["case"], own["dtype"]) for own in compiled[90] if own["group"] == "fused")
    assert fused.pop(("attention", "torch.float32")) == 2  # With a head size of 64, and of 13.
    assert len(fused) == 10 and set(fused.values()) == {1}


def test_the_usual_softmax_kernels_spill_no_registers_on_hopper(compiled):
    usual = [own for own in compiled[90] if own["group"] == "usual" and own["kernel"] != "sweep"]
    assert {own["spilled"] for own in usual} == {0}
