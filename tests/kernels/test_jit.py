import os

import emulated
import fusing
import llvmlite.binding as llvm
import pytest
import torch
from support import run_python

from twinyoke.fused.api import launch_of
from twinyoke.kernels.cpu.attention.band import BandedKeys
from twinyoke.kernels.cpu.attention.decode import Decode
from twinyoke.kernels.cpu.attention.grad_output import Dots
from twinyoke.kernels.cpu.attention.linear import Linear
from twinyoke.kernels.cpu.attention.linear_backward import LinearBackward
from twinyoke.kernels.cpu.attention.mask import MaskedKeys, Survey
from twinyoke.kernels.cpu.attention.masked_decode import MaskedDecode
from twinyoke.kernels.cpu.attention.operands import Sizes
from twinyoke.kernels.cpu.attention.softmax import Softmax
from twinyoke.kernels.cpu.attention.softmax_backward import SoftmaxBackward
from twinyoke.kernels.cpu.attention.tail import Tail
from twinyoke.kernels.cpu.checksum import Checksum
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.fused.kernel import Fused
from twinyoke.kernels.cpu.linalg import chase, dense, diamonds, panel
from twinyoke.kernels.cpu.matmul import bfloat, int8, update
from twinyoke.kernels.cpu.matmul.floating import FloatProduct
from twinyoke.kernels.cpu.matmul.formats import BLOCK_FORMATS
from twinyoke.kernels.cpu.matmul.integer import IntegerProduct, Quantize
from twinyoke.kernels.cpu.matmul.streaming import StreamingProduct
from twinyoke.kernels.cpu.step import rows
from twinyoke.kernels.cpu.step.convolution import CausalConvolution
from twinyoke.kernels.cpu.step.decode import PagedDecode
from twinyoke.kernels.cpu.step.delta import GatedDelta
from twinyoke.kernels.cpu.step.driver import Driver
from twinyoke.kernels.cpu.step.experts import ExpertProduct
from twinyoke.kernels.cpu.step.pages import Append, PageFormat
from twinyoke.kernels.cpu.step.prefill import PagedPrefill
from twinyoke.kernels.cpu.step.spans import LayerShape
from twinyoke.kernels.cpu.target import BYTE_TARGETS, TARGETS, host_target

CALL = """
    import sys, torch
    from twinyoke.attention import Full, attend
    x = torch.ones(1, 1, 8, 16)
    assert torch.equal(attend(x, x, x, Full()), x)
    assert "torch._dynamo" not in sys.modules  # Importing it takes seconds.
"""


def messages(cache):
    return run_python(CALL, env=os.environ | {"TWINYOKE_CACHE": str(cache)}).stderr


def test_code_is_compiled_once_with_a_message_and_again_if_damaged(tmp_path):
    assert "compiling kernels" in messages(tmp_path)
    assert messages(tmp_path) == ""
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100] + bytes(100))
    assert "compiling" in messages(tmp_path)


def test_a_cache_that_cannot_be_written_is_reported_and_not_fatal(tmp_path):
    (tmp_path / "file").touch()
    assert "set TWINYOKE_CACHE" in messages(tmp_path / "file")


def test_an_unknown_target_is_refused(monkeypatch):
    monkeypatch.setenv("TWINYOKE_CPU", "sse9")
    with pytest.raises(ValueError, match="TWINYOKE_CPU is 'sse9'"):
        host_target.__wrapped__()


def fused_source(function, dtype):
    launch = launch_of(lambda: function(*fusing.arguments(function, (4,), 5, 6, dtype)))
    return Fused(launch.operator)


def assert_compiles(source, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{'aarch64' if 'neon' in target.features else 'x86_64'}-unknown-linux-gnu"
    machine_code = jit.compile_object(source, target, triple)
    assert machine_code.startswith(b"\x7fELF")
    # A conversion that the CPU lacks would become a call to a library that is not there.
    assert b"__extend" not in machine_code and b"__trunc" not in machine_code


@pytest.mark.parametrize("target", BYTE_TARGETS, ids=lambda target: target.name)
def test_every_integer_kernel_compiles_for_every_target(target):
    for name in BLOCK_FORMATS:
        if not name.endswith("interleaved"):
            assert_compiles(Quantize(name), target)
        if not (name.endswith("interleaved") and "neon" in target.features):
            assert_compiles(IntegerProduct(name), target)


def step_sources(page):
    shape, x = LayerShape(page, 4, 2, True, True, True), rows.Place(0)
    steps = [
        rows.Loop(2, 21, rows.Apply(name, (x,)), x) for name in ("silu", "gelu", "gelu_tanh", "cos", "rsqrt")
    ]
    steps += [rows.Lookup(0, x, 2, "float16", 21, 0), Append(page, 2, 0, 0, 0, 0), rows.Largest(0, 21, 3, 0)]
    steps += [
        rows.Loop(1, 21, rows.Place(0, stride=2), rows.Place(0, stride=3)),
        rows.Loop(2, 21, x, x, "amax"),
    ]
    steps += [rows.Quantize(0, 1, 48, 16, 2, 0)] if page.is_int8 else []
    dense = int8.Int8Product(48, 1, False) if page.is_int8 else StreamingProduct("bfloat16", True, 50)
    both_ways = LayerShape(page, 4, 4, False, True, is_causal=False, has_biases=True)
    return (
        *(
            PagedPrefill(shape),
            PagedDecode(shape),
            PagedPrefill(both_ways),
            rows.RowProgram((None,), tuple(steps)),
        ),
        *(
            ExpertProduct(dense, 70, 2, False),
            CausalConvolution(48, 4) if page.is_int8 else GatedDelta(1, 2, 16, 48),
        ),
    )


@pytest.mark.parametrize(
    "target", emulated.INT8_TARGETS, ids=lambda target: f"{target.name} {target.byte_dot}"
)
def test_every_int8_kernel_compiles_for_every_target(target):
    products = int8.Int8Product(48, 1, True), int8.Int8Product(48, 2, False), int8.Pack("float16", 48)
    for source in (*products, *step_sources(PageFormat(16, True))):
        assert_compiles(source, source.tiling(target) if isinstance(source, PagedPrefill) else target)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_kernel_compiles_for_every_target(target):
    bf16, half = Sizes("bfloat16", 16, 32), Sizes("float16", 16, 16)
    for source in (
        Softmax(BandedKeys, bf16, "bfloat16", True),
        Decode(half, False, False),
        MaskedDecode("q8_0", 32, 20, "bfloat16", True, True, 3),
        Softmax(MaskedKeys, Sizes("q8_0", 32, 16), "float16", False, True),
        Softmax(BandedKeys, bf16, "bfloat16", False, True),
        Linear(half, 16, "favor", False),
        Linear(bf16, 16, "elu", True),
        Tail(bf16, 16, False),
        Tail(half, 32, True),
        update.Update("float64"),
        dense.Solve("float32"),
        dense.Factor("float64"),
        dense.Copy("float64", "float32"),
        update.Narrow("float64"),
        update.Short("float32"),
        panel.Panel("float64", 1),
        chase.Chase("float32", 2, 2),
        diamonds.Diamonds("float64", 2),
        Checksum(),
        FloatProduct("float16"),
        StreamingProduct("bfloat16", False, 70),
        StreamingProduct("float16", True, 70),
        *([bfloat.BFloatProduct("float32"), bfloat.RoundActivations()] if target.bf16_dot else []),
        *step_sources(PageFormat(16, False)),
        Driver(),
        Survey(),
        Dots(half),
        SoftmaxBackward(bf16, True),
        LinearBackward(half, 32, "favor", True),
        LinearBackward(bf16, 16, "elu", False),
        Softmax(MaskedKeys, Sizes("float16", 16, 32), "q8_0", True, True),
        Softmax(MaskedKeys, bf16, "bfloat16", False),
        fused_source(fusing.attention, torch.bfloat16),
        fused_source(fusing.dequantised, torch.float16),
        fused_source(fusing.residual_norm, torch.float64),
    ):
        assert_compiles(source, target)
