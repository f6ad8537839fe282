"""Kernels for Cholesky, triangular solves and the SVD. Each launch is for one thread."""
