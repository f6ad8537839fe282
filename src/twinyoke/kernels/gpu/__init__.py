"""Triton kernels for NVIDIA GPUs. Only `target` and `streams` can be imported without Triton."""
