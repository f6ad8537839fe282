"""Compiled kernels. They know nothing of plans or models, and are not public."""
