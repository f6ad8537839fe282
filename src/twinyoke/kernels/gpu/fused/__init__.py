"""Triton kernels for fused operators."""
