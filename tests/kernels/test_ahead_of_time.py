"""Every Triton kernel compiles for Ampere and Hopper in every tile, and fits their shared memory."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from support import run_python
from user_cache import VERSIONS_KEPT, cached_folder

from twinyoke.kernels.gpu import target
from twinyoke.kernels.gpu.attention import tiles

pytestmark = pytest.mark.skipif(not target.HAS_TRITON, reason="Triton is not installed")

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
SMALLEST_SHARED_BYTES = 99 << 10
"""Of the GPUs that take sm_80's code: the GeForce 30 and 40 series, the A10, the L4 and their kin."""


def declarations():
    """The classes and constants of the modules that use Triton.

    Triton's key has its own version, the target, the options, the argument types, and the text of a kernel
    and of all it calls. It misses the fields of a record that a kernel makes, and a constant that is read as
    `module.NAME` or as a default. A change to those must empty the cache, or an old entry would hide it.
    """
    sources = [path.read_text() for path in sorted(Path(target.__file__).parent.rglob("*.py"))]
    statements = [
        node for source in sources if "triton.language" in source for node in ast.parse(source).body
    ]
    return [
        ast.unparse(node)
        for node in statements
        if isinstance(node, ast.ClassDef | ast.Assign | ast.AnnAssign)
    ]


def prune(cache, used):
    """Triton never deletes an entry. Keep the most recently used, a few runs' worth."""
    for entry in used:
        os.utime(entry)
    entries = sorted(filter(Path.is_dir, cache.iterdir()), key=os.path.getmtime, reverse=True)
    for entry in entries[VERSIONS_KEPT * len(used) :]:
        shutil.rmtree(entry)


@pytest.fixture(scope="module")
def compiled():
    """In other processes, because one that has the interpreter cannot compile.

    A kernel that fails to compile is never cached, and the sizes are read from the binaries on every run.
    """
    cache = cached_folder("triton", (version("triton"), declarations()), build=lambda folder: None)

    def compile_for(capability):
        command = [sys.executable, Path(__file__).parents[1] / "ahead_of_time.py", str(capability)]
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=3000, check=False)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        kernels = dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))
    prune(cache, [kernel["cache_entry"] for of_gpu in kernels.values() for kernel in of_gpu])
    return kernels


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_shared_memory(compiled, capability):
    assert [kernel for kernel in compiled[capability] if kernel["shared"] > SHARED_BYTES[capability]] == []


def test_all_but_large_linear_heads_fit_the_smallest_gpus(compiled):
    assert {kernel["group"] for kernel in compiled[80] if kernel["shared"] > SMALLEST_SHARED_BYTES} <= {
        "large linear"
    }
    assert SHARED_BYTES[80] == tiles.LARGE_LINEAR_SHARED_BYTES


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_whole_table_was_compiled(compiled, capability):
    def found(name, *fields):
        named = [kernel for kernel in compiled[capability] if kernel["name"] == name]
        return {tuple(map(kernel["tile"].get, fields)) for kernel in named}

    kernels = {"decode": "decode", "queries": "query_gradients", "keys": "key_gradients"}
    for name, by_size in tiles.SOFTMAX.items():
        listed = {(dim, *tile) for by_dim in by_size.values() for dim, tile in by_dim.items()}
        assert listed <= found(kernels.get(name, "forward"), "dim", "queries", "keys", "warps", "stages")
    for kernel, names in (("summarise", ["summarise"]), ("sweep", ["forward", "backward", "decode"])):
        listed = {tile for name in names for tile in tiles.LINEAR[name].values()}
        assert listed | {tiles.LARGE_TILE} == found(kernel, "tokens", "warps", "stages")
    helpers = [
        kernel
        for kernel in compiled[capability]
        if not kernel["matrix_units"] and kernel["case"] != "every_op"
    ]
    assert {kernel["name"] for kernel in helpers} == {"find_extents", "merge", "row_dots"}


def test_another_length_compiles_nothing(compiled):
    assert {kernel["case"] for kernel in compiled[90] if kernel["group"] == "usual"} == {0}


def test_each_fused_operator_compiles_once_for_any_rows(compiled):
    fused = Counter(
        (kernel["case"], kernel["dtype"]) for kernel in compiled[90] if kernel["group"] == "fused"
    )
    assert fused.pop(("attention", "torch.float32")) == 2  # With a head size of 64, and of 13.
    assert len(fused) == 10 and set(fused.values()) == {1}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_a_fused_kernel_takes_integers_and_its_rows_in_64_bits(compiled, capability):
    """The interpreter ignores an argument's declared type, so only the compiled signature shows it."""
    (signature,) = (kernel["signature"] for kernel in compiled[capability] if kernel["case"] == "every_op")
    assert {kind for name, kind in signature.items() if re.fullmatch(r"n\d+", name)} == {"i64", "fp32"}
    assert signature["rows"] == "i64"


def test_the_usual_softmax_kernels_spill_no_registers_on_hopper(compiled):
    usual = [kernel for kernel in compiled[90] if kernel["group"] == "usual" and kernel["name"] != "sweep"]
    assert {kernel["spilled"] for kernel in usual} == {0}


def test_a_prepared_launch_gives_the_driver_what_triton_would():
    """The interpreter compiles nothing, so only here does a launch take its short cut without a GPU."""
    program = """
        import torch, triton
        from ahead_of_time import Driver
        from triton.compiler.compiler import CompiledKernel
        from twinyoke.attention import Window, attend
        from twinyoke.attention.gpu import passes
        from twinyoke.kernels.gpu import target

        def plain(x):
            if isinstance(x, tuple):
                return [plain(field) for field in x]
            return x.shape if isinstance(x, torch.Tensor) else x

        def load(kernel):
            # After the grid, stream and function come the kernel's metadata, three hooks, and its arguments.
            kernel._run = lambda *given: launches.append((kernel.hash, given[:4], plain(given[9:])))
            kernel.module = kernel.function = 1

        target.DEVICE_TYPE, CompiledKernel._init_handles, launches, looked_up = "cpu", load, [], []
        triton.runtime.driver.set_active(Driver(90))
        run = triton.JITFunction.run
        triton.JITFunction.run = lambda *given, **named: looked_up.append(1) or run(*given, **named)
        padded = torch.empty(1, 1, 600, 80, dtype=torch.bfloat16)

        def step(keys, first=0):
            x = padded[:, :, :keys, first : first + 64]
            attend(x[:, :, :1], x, x, Window(9))
            return launches[-1], len(looked_up)

        (_, first), (prepared, second), (unaligned, third) = step(520), step(521), step(521, 1)
        passes.groups.cache_clear()
        assert (first, second, third) == (1, 1, 2) and step(521) == (prepared, 3)
        assert unaligned[0] != prepared[0]
    """
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    run_python(program, env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths})
