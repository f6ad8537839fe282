"""Cholesky and triangular solves with SciPy's signatures, run by the planner."""

from twinyoke.planning.refinement import Plan

from .api import cho_factor, cho_solve, cholesky, solve, solve_triangular

__all__ = ["Plan", "cho_factor", "cho_solve", "cholesky", "solve", "solve_triangular"]
