"""Kernels for fused operators."""
