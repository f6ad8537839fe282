"""Predict what work costs on a machine, and choose how to split it. Nothing here runs a kernel."""

from .head_split import plan_attention
from .linalg.cholesky import plan_cholesky
from .linalg.plan import Plan
from .linalg.svd.search import plan_svd
from .profiles import load_machine

__all__ = ["Plan", "load_machine", "plan_attention", "plan_cholesky", "plan_svd"]
