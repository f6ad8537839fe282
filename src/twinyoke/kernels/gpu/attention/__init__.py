"""Attention kernels. Each module gives its method."""
