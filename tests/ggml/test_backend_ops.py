"""llama.cpp's own test-backend-ops, less its large cases. benchmarks/ggml_ops.py runs them all."""

import pytest
from with_llama import backend_ops

SMALL = r"^(?!.*[=,\[](\d{4,}|[6-9]\d\d)(?![\d.]))(?!hsk=(?!64,))"
LAYERS = {"MUL_MAT", "ADD", "MUL", "SCALE", "RMS_NORM", "NORM", "SILU", "SWIGLU", "CPY", "CONT", "SET_ROWS"}
LAYERS |= {"ROPE", "SOFT_MAX", "GET_ROWS"}


@pytest.mark.llama
@pytest.mark.parametrize(
    ("device", "ops"),
    [("host:always", {"MUL_MAT", "FLASH_ATTN_EXT"}), ("cpu", {*LAYERS, "FLASH_ATTN_EXT"}), ("tile", LAYERS)],
)
def test_no_case_fails(device, ops):
    cases = backend_ops(device, "-p", SMALL)
    assert not cases.failed
    assert all(cases.passed[op] >= 2 for op in ops) and cases.passed.total() > 1000
