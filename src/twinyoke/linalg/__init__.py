"""Cholesky, triangular solves and the SVD with SciPy's signatures, run by the planner."""

from twinyoke.planning.linalg.plan import Plan

from .api import cho_factor, cho_solve, cholesky, solve, solve_triangular
from .singular_api import pca, svd, svdvals

__all__ = [
    "Plan", "cho_factor", "cho_solve", "cholesky", "pca", "solve", "solve_triangular", "svd", "svdvals",
]  # fmt: skip
