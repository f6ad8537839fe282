"""The ggml device for torch on the strict device, against the same on the CPU.

ggml/test_backend_ops.py compares that one with ggml itself.
"""

import math

import numpy as np
import pytest
import strict_device
import torch

from twinyoke.ggml.choices import open_device
from twinyoke.ggml.devices import operations
from twinyoke.ggml.devices.device import Op, Tensor, Window
from twinyoke.ggml.devices.on_torch import DTYPES, OnTorch

DEVICE = strict_device.register()

SHAPE = 2, 6, 5, 16
ROPE = {
    "dims": 8, "mode": 0, "exact_ramp": 0, "context": 64, "base": 1e4, "freq_scale": 1.0, "ext_factor": 0.0,
    "attn_factor": 1.0, "beta_fast": 32.0, "beta_slow": 1.0, "offset": 0,
}  # fmt: skip
YARN = ROPE | {"mode": 2, "offset": 4, "freq_scale": 0.25, "ext_factor": 1.0}


def described(kind, shape):
    return Tensor("", kind, tuple(shape), (0, 0, 0, 0), 1, 0, 0, "", None)


def floats(*shape, kind="f32"):
    """An input as `upload` gets it. Every float type holds these values exactly."""
    values = np.random.default_rng(shape).integers(-128, 128, shape) / 64
    return kind, values.astype("float16" if kind == "f16" else "float32")


def integers(*values, kind="i32"):
    return kind, np.array(values, f"int{kind[1:]}").reshape(1, 1, 1, -1)


def mask(queries, keys):
    """ALiBi's distances. The first query sees nothing."""
    distance = np.arange(queries)[:, None] - np.arange(keys) - 1
    return "f16", np.where(distance < 0, -math.inf, -distance).astype("float16")[None, None]


X, SINKS = floats(*SHAPE), floats(1, 1, 1, 6)
CACHE, POSITIONS = floats(1, 1, 9, 16, kind="f16"), integers(0, 1, 2, 30, 31, 900)
KEYS = [floats(2, 3, 7, 16, kind="f16"), floats(2, 3, 7, 12, kind="f16")]
WITH_OPTIONS = {
    "NORM": {"eps": 1e-5},
    "RMS_NORM": {"eps": 1e-5},
    "L2_NORM": {"eps": 1e-5},
    "GROUP_NORM": {"groups": 4, "eps": 1e-5},
    "SCALE": {"scale": 0.3, "bias": 1.0},
    "CLAMP": {"low": -0.5, "high": 1.0},
    "LEAKY_RELU": {"slope": 0.1},
}
POSITIVE, DIVISOR = ("f32", abs(X[1]) + 1), ("f16", abs(floats(1, 3, 1, 8, kind="f16")[1]) + 1)
PLAIN, ALIBI = {"scale": 0.3, "max_bias": 0.0}, {"scale": 0.3, "max_bias": 8.0}
LATER_ROWS = {"window": Window((1, 1, 6, 16), (144, 144, 16, 1), 32)}
TRANSPOSED = {"window": Window((1, 1, 4, 3), (0, 0, 1, 16), 18)}


def case(name, *inputs, kind="f32", shape=SHAPE, **options):
    """`kind` and `shape` are the result's."""
    return name, inputs, options, kind, shape


CASES = [
    *(case(name, POSITIVE if name in ("LOG", "SQRT") else X) for name in operations._UNARY),
    *(case(name, X, **options) for name, options in WITH_OPTIONS.items()),
    *(case(name, X, DIVISOR) for name in operations._BINARY),
    *(case(name, X, POSITIVE, swapped=0) for name in operations.GATES),
    case("SWIGLU", X, None, swapped=1, shape=(2, 6, 5, 8)),
    *(
        case("MUL_MAT", floats(1, 3, 7, 16, kind=kind), X, hint=0, shape=(2, 6, 5, 7))
        for kind in ("f32", "f16", "bf16", "q8_0")
    ),
    case("SOFT_MAX", X, None, None, **PLAIN),
    case("SOFT_MAX", X, mask(8, 16), SINKS, **ALIBI),
    case("FLASH_ATTN_EXT", X, *KEYS, mask(8, 7), None, None, **PLAIN, softcap=0.0, shape=(2, 5, 6, 12)),
    case("FLASH_ATTN_EXT", X, *KEYS, mask(8, 7), SINKS, None, **ALIBI, softcap=3.0, shape=(2, 5, 6, 12)),
    case("ROPE", X, POSITIONS, None, **ROPE),
    case("ROPE", floats(*SHAPE, kind="f16"), POSITIONS, ("f32", abs(SINKS[1]) + 1), **YARN, kind="f16"),
    case("SUM_ROWS", X, shape=(2, 6, 5, 1)),
    case("CONCAT", X, floats(2, 6, 3, 16), axis=1, shape=(2, 6, 8, 16)),
    case("CONCAT", X, floats(2, 6, 0, 16), axis=1),
    case("GET_ROWS", floats(1, 1, 9, 16, kind="q4_K"), integers(8, 0, 8), shape=(1, 1, 3, 16)),
    case(
        "SET_ROWS",
        floats(1, 1, 2, 16),
        integers(5, 0, kind="i64"),
        CACHE,
        **LATER_ROWS,
        kind="f16",
        shape=(1, 1, 9, 16),
    ),
    case("VIEW", X, **TRANSPOSED, shape=(1, 1, 4, 3)),
    case("WRITE", CACHE, floats(1, 1, 4, 3), **TRANSPOSED, kind="f16", shape=(1, 1, 9, 16)),
    *(case("CPY", X, kind=kind, shape=(1, 1, 60, 16)) for kind in DTYPES),
    case("CONT", X),
    case("DUP", POSITIONS, kind="i32", shape=(1, 1, 1, 6)),
]


def fetched(device, value):
    device.download(value, into := np.full(value.shape, np.nan, np.float32))
    return into


def run(device, name, inputs, options, kind, shape):
    """The result, and the inputs as the device holds them afterwards."""
    tensors = tuple(x and described(x[0], x[1].shape) for x in inputs)
    op = Op(name, tensors, described(kind, shape), options)
    assert device.refuses(op) is None
    values = [x and device.upload(x[1], tensor) for x, tensor in zip(inputs, tensors, strict=True)]
    return device.run(op, values), values


def test_every_op_has_a_case():
    assert {name for name, *_ in CASES} == set(OnTorch.ops)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_op_gives_the_cpu_s_result_and_leaves_it_on_the_device(case):
    name, inputs, _, kind, shape = case
    device, on_cpu = OnTorch("strict"), OnTorch("cpu")
    expected, _ = run(on_cpu, *case)
    with DEVICE:  # As torch's default device, it also gets the tensors that are made with none.
        result, values = run(device, *case)
    assert (result.device, result.dtype, result.shape) == (DEVICE, DTYPES[kind], shape)
    torch.testing.assert_close(fetched(device, result), fetched(on_cpu, expected))
    if name not in ("VIEW", *operations.IN_PLACE):
        assert result.is_contiguous()
        result.zero_()  # A new value shares no memory with an input.
    for value, given in zip(values, inputs, strict=True):
        if given and not (name in operations.IN_PLACE and value is result):
            assert np.array_equal(fetched(device, value), given[1])


@pytest.mark.parametrize("kind", ["f32", "f16", "i8", "i16", "i32", "i64"])
def test_any_strides_cross_both_ways(kind):
    device, dtype = OnTorch("strict"), torch.empty(0, dtype=DTYPES[kind]).numpy().dtype
    view = np.arange(120, dtype=dtype).reshape(2, 3, 4, 5).transpose(2, 0, 3, 1)[::-1, :, ::2]
    value, expected = device.upload(view, described(kind, view.shape)), view.copy()
    view[...] = 0
    device.download(value, view)
    assert value.dtype == DTYPES[kind] and np.array_equal(view, expected)


def test_quantized_weights_take_half_precision_and_the_rounding_says_so():
    device, weights = OnTorch("strict"), np.random.default_rng(0).uniform(1, 2, SHAPE).astype("float32")
    value = device.upload(weights, described("q4_K", SHAPE))
    error = np.abs(fetched(device, value) / weights - 1).max()
    assert value.dtype == torch.float16 and device.rounding / 2 < error <= device.rounding


def test_it_is_opened_by_name_and_has_a_profile_and_memory_to_report():
    device = open_device(None, "strict")
    assert device.name == device._profile().name == "strict:0" and device.free_bytes() > 0
