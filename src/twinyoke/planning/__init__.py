"""Predict what work costs on a machine, and choose how to split it. Nothing here runs a kernel."""

from .head_split import plan_attention
from .profiles import load_machine
from .refinement import Plan, plan_cholesky
from .svd.search import plan_svd

__all__ = ["Plan", "load_machine", "plan_attention", "plan_cholesky", "plan_svd"]
