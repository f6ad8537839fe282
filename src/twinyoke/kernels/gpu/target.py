"""Which devices the kernels run on. torch.compile must be able to trace the functions that choose a path."""

import functools
import importlib.util
from typing import Any

import torch

DEVICE_TYPE = "cuda"
"""Tests make it "cpu", where Triton's interpreter runs the kernels."""
HAS_TRITON = importlib.util.find_spec("triton") is not None
OLDEST_GENERATION = 8
"""Earlier matrix units have neither bfloat16 nor TF32."""
_INTERPRETER_MULTIPROCESSORS = 8
_INTERPRETER_SHARED_BYTES = 1 << 20


def is_for_cpu_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and DEVICE_TYPE != "cpu"


def why_no_kernels(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return f"there are no kernels for {device.type} devices"
    if not HAS_TRITON:
        return "Triton is not installed (pip install triton)"
    if device.type == "cuda" and torch.version.hip:
        return "there are no kernels for AMD GPUs"
    if device.type == "cuda" and torch.cuda.get_device_properties(device).major < OLDEST_GENERATION:
        return f"the kernels need a GPU of compute capability {OLDEST_GENERATION}.0 or later"
    return _why_no_driver() if device.type == "cuda" and not torch.compiler.is_compiling() else None


@functools.cache
def _why_no_driver() -> str | None:
    """Triton builds its link to CUDA on first use, and slim images lack what that takes."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It raises every class, from AssertionError to CalledProcessError.
        cause = str(error).strip().partition("\n")[0]
        return f"Triton cannot start; it needs a C compiler and Python's headers ({cause})"
    return None


def compiles_favor(device: torch.device) -> bool:
    """Triton fails to compile the FAVOR+ kernel for GPUs that have tensor memory, such as the B200."""
    return device.type != "cuda" or torch.cuda.get_device_properties(device).major not in (10, 11)


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that no value can be read or uploaded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def shared_bytes(device: torch.device) -> int:
    """The most shared memory that one program can have."""
    if device.type != "cuda":
        return _INTERPRETER_SHARED_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)
